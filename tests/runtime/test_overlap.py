import itertools
import random

import pytest

import evt
from evt.runtime.layout import Layout
from evt.runtime.overlap import OverlapCheck, Region, find_aliasing


def bytes_of(layout, address):
    size = layout.dtype.size
    return {
        address + size * sum(i * s for i, s in zip(index, layout.strides, strict=True)) + byte
        for index in itertools.product(*map(range, layout.shape))
        for byte in range(size)
    }


def test_exactly_the_tensors_that_share_a_byte_are_refused():
    rng = random.Random(0)
    refused = 0
    for _ in range(400):
        shape = rng.randint(0, 4), rng.randint(1, 4)
        read = Layout(evt.f32, shape, (rng.randint(-8, 8), rng.randint(0, 2)))
        written = Layout(evt.f16, (rng.randint(1, 4), 3), (rng.randint(3, 16), 1))
        addresses = 1024 + 4 * rng.randint(0, 16), 1024 + 2 * rng.randint(0, 32)
        overlaps = OverlapCheck([Region(0, "x", read)], [Region(1, "out", written)], frozenset())
        if bytes_of(read, addresses[0]) & bytes_of(written, addresses[1]):
            refused += 1
            with pytest.raises(evt.Error, match="`out` overlaps `x`"):
                overlaps.check(addresses)
        else:
            overlaps.check(addresses)
    assert 40 < refused < 360


@pytest.mark.parametrize(
    ("function", "results"),
    [
        (lambda acc, x: acc + x, {0}),
        (lambda acc, x: (acc * x, acc + x), {0, 1}),
        (lambda acc, x: (acc + x).sum(dim=0), set()),
        (lambda acc, x: acc + x + x[0], set()),
        (lambda acc, x: (acc + x).T, set()),
        (lambda acc, x: (acc + x)[:, ::2], set()),
    ],
)
def test_which_results_may_replace_an_argument(function, results):
    graphs = []
    fused = evt.epilogue(function, dump=lambda name, graph: graphs.append(graph))
    fused.lower(*map(evt.spec, ("f16[m,k]", "f16[n,k].T", "f16[m,n]")))
    assert {result for result, _ in find_aliasing(graphs[-1]).in_place} == results
