"""b in runs: the C++ puts each column where the graph says, and what no run can do is refused."""

import numpy as np
import pytest

import evt
from evt.ir.dims import Dim
from evt.ir.index import Index, Var
from evt.ir.pairing import Pairing
from evt.ir.views import View
from tests.backend.test_schedules import printed_by
from tests.cases.weights import gate, rope_in
from tests.passes.lowering import lower

# As in runs_check.cu: the parts' widths, and the distance and period of the pairs.
FOLLOWED = [
    ([1000], (500, 1000)),
    ([496], (248, 496)),
    ([250, 250], (250, 500)),
    ([512, 128, 128], (64, 128)),
    ([384], (48, 128)),
    ([160, 80], (16, 80)),
    ([24, 80, 401], None),
    ([96, 0, 200], None),
]


def sources(n, pairing):
    columns, found, axis = np.arange(n), np.arange(n), Var("n", Dim.of(n))
    plain = View((axis,), (Index.of(axis),))
    for parity, view in Pairing(*map(Dim.of, pairing)).sources(plain) if pairing else ():
        inside = columns % 2 == parity
        for index, limit in view.bounds:
            inside &= np.isin(index.evaluate({"n": columns}, {}), range(limit.constant))
        found[inside] = view.coordinates[0].evaluate({"n": columns}, {})[inside]
    return found


@pytest.mark.nvcc
def test_each_column_arrives_where_the_graph_has_it(tmp_path):
    lines = printed_by("runs_check.cu", tmp_path).splitlines()
    for line, (widths, pairing) in zip(lines, FOLLOWED, strict=True):
        places = [f"{part}:{j}" for part, width in enumerate(widths) for j in range(width)]
        order = sources(len(places), pairing)
        assert sorted(order) == list(range(len(places)))
        assert line.split() == [places[j] for j in order]


def parts(*texts):
    return evt.concatenated(list(map(evt.spec, texts)))


def identity(acc):
    return acc


@pytest.mark.parametrize(
    ("function", "arguments", "options", "message"),
    [
        (gate, ["f32[n]"], {"target": "sm80"}, "evt.interleave"),
        (gate, ["f32[n]"], {"target": "sm100"}, "evt.interleave"),
        (gate, ["f32[n]"], {"b": evt.spec("bf16[n,k].T", align=1)}, "evt.interleave"),
        (gate, ["f32[n]"], {"config": {"tile": (128, 96, 64)}}, "a multiple of 64, up to 256"),
        (gate, ["f32[n]"], {"config": {"tile": (8, 64, 64)}}, "cannot be swapped"),
        (rope_in(96), ["f32[m,24]"] * 2, {}, "multiple of 8 columns, but one starts at 12"),
        (rope_in(96), ["f32[m,96]"] * 2, {"b": "bf16[k,n]"}, "multiple of 32 columns"),
        (identity, [], {"b": parts("bf16[20,k].T", "bf16[8,k].T")}, "one starts at 20"),
        (identity, [], {"b": parts("bf16[64,k].T", "bf16[k,64]")}, "all be contiguous along k"),
        (identity, [], {"b": parts("bf16[64,k].T", "f16[64,k].T")}, r"`b\[1\]` is f16"),
        (identity, [], {"b": parts("bf16[n,k].T", "bf16[n,k].T")}, "add up to 2 \\* n"),
        (identity, [], {"b": parts("bf16[x,k].T", "bf16[y,k].T"), "target": "sm80"}, "torch.cat"),
    ],
)
def test_refusals_name_their_cause(function, arguments, options, message):
    with pytest.raises(evt.Error, match=message):
        lower(function, *arguments, **options)


def test_the_types_alone_are_refused():
    with pytest.raises(evt.Error, match="only in evt's own kernel"):
        _ = lower(gate, "f32[n]").types_header


@pytest.mark.parametrize("given", [[], [np.zeros((8, 8))] * 9, np.zeros((2, 8, 8))])
def test_concatenated_takes_a_short_list(given):
    with pytest.raises(evt.Error, match="a list of 1 to 8"):
        evt.concatenated(given)
