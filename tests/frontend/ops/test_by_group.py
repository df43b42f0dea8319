"""Reductions over each group's rows, in every form of the graph, against NumPy's `ufunc.at`."""

import numpy as np
import pytest

import evt
from evt.ir.binding import bind_sizes
from evt.ir.evaluate import evaluate
from evt.ir.text import from_text, to_text
from tests.passes.emulator import emulate
from tests.passes.lowering import graph_of

M, N, K = 70, 16, 8
OFFSETS = {
    "empty groups": (M, [0, 9, 9, M]),
    "rows of no group": (M, [3, 8, 8, 65]),
    "out of range": (M, [-5, 8, 400, 500]),
    "no rows in groups": (M, [0, 0]),
    "no groups": (M, []),
    "one group": (M, [M]),
    "one row": (1, [0, 1]),
    "no rows": (0, [0, 0]),
    "as many groups as rows": (4, [1, 1, 3, 4]),
}


def statistics(acc, bias):
    group = evt.group(acc)
    h = acc + bias[group]
    sums = acc.new_zeros(bias.shape).index_add_(0, group.long(), h)
    peaks = bias.T.index_reduce(1, group, h.T, "amax")
    positive = acc.new_zeros(bias.shape[0], dtype=evt.i64).index_add(0, group, (h > 0).sum(-1))
    return sums * bias, peaks, positive, sums.sum(0)


def expect(a, b, offsets, bias):
    group = np.searchsorted(offsets, np.arange(len(a)), side="right")
    group = group[group < len(offsets)]
    h = np.einsum("mk,mkn->mn", a[: len(group)], b[group]).astype(np.float32) + bias[group]
    sums, peaks, positive = np.zeros_like(bias), bias.copy(), np.zeros(len(bias), np.int64)
    np.add.at(sums, group, h)
    np.maximum.at(peaks, group, h)
    np.add.at(positive, group, (h > 0).sum(-1))
    return sums * bias, peaks.T, positive, sums.sum(0)


def lower(function, *specs, m="m", l="l", **options):
    b = evt.grouped(evt.spec(f"f16[{l},k,n]"), evt.spec(f"i32[{l}]"))
    fused = evt.epilogue(function, target="sm90", **options)
    return fused.lower(evt.spec(f"f16[{m},k]"), b, *map(evt.spec, specs))


@pytest.mark.parametrize("is_fixed", [False, True], ids=["symbols", "numbers"])
@pytest.mark.parametrize("name", OFFSETS)
def test_every_form_agrees_with_numpy(name, is_fixed):
    (m, ends), rng, forms = OFFSETS[name], np.random.default_rng(0), {}
    a, b = (rng.integers(-2, 3, x).astype(np.float16) for x in ((m, K), (len(ends), K, N)))
    bias = rng.integers(-9, 9, (len(ends), N)).astype(np.float32)
    inputs = a, b, np.array(ends, np.int32), bias
    sizes = {"m": m, "l": len(ends)} if is_fixed and m and ends else {"l": "l"}
    kernel = lower(statistics, f"f32[{sizes['l']},n]", **sizes, dump=forms.__setitem__)
    graphs = [from_text(to_text(forms[x])) for x in ("propagate", "simplify", "form_trees")]
    found = [evaluate(x, inputs, bind_sizes(x, list(map(np.shape, inputs)))) for x in graphs]
    for results in (*found, emulate(graph_of(kernel), a, b, inputs[2:])):
        for actual, wanted in zip(results, expect(*inputs), strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda acc, x, i: acc.sum(0), "only group by group"),
        (lambda acc, x, i: x.index_add(0, i, acc), "must be `evt.group"),
        (lambda acc, x, i: x.index_add(0, evt.group(acc) // 2, acc), "must be `evt.group"),
        (lambda acc, x, i: x.int().index_add(0, evt.group(acc), acc), "i32 cannot hold"),
        (lambda acc, x, i: x[0].index_add(0, evt.group(acc), acc), "for each group"),
        (lambda acc, x, i: x.index_add(0, evt.group(acc), acc[1:]), "for each row"),
        (lambda acc, x, i: x.index_reduce(0, evt.group(acc), acc, "mean"), "for a mean"),
        (
            lambda acc, x, i: x.index_reduce(0, evt.group(acc), acc, "amax", include_self=False),
            "include_self=True",
        ),
        (
            lambda acc, x, i: x.index_add(0, evt.group(acc), acc.T.reshape(acc.shape)),
            "rows, in their order",
        ),
        (
            lambda acc, x, i: acc - x.index_add(0, evt.group(acc), acc)[evt.group(acc)],
            "only arguments can be gathered from",
        ),
    ],
)
def test_refusals(function, message):
    with pytest.raises(evt.Error, match=message):
        lower(function, "f32[l,n]", "i32[m]")
