"""A few whole kernels, which between them hold every node of every family, compile cleanly."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import evt
from evt.backend.families import FAMILIES
from evt.build.nvcc_log import LOG, spill_bytes
from tests.cases import CASES
from tests.cases.views import rotate, swiglu
from tests.passes.lowering import graph_of, lower


def everything(acc, c, other, row, column, scale, table, rows, alpha):
    x = alpha * acc * scale + c * row + other - column + table[rows]
    turned = rotate(x, 0.8, 0.6) + evt.iota(acc, -1) / acc.shape[-1]
    heads = turned.unflatten(-1, (-1, 32))
    normed = heads / heads.abs().amax(-1, keepdim=True)
    return x, normed.flatten(-2), x.argmax(-1), (x * x).mean(0)


def boxes(acc, window):
    return swiglu(acc + window[:, 8 : acc.shape[-1] + 8]), evt.logsumexp(acc, -1)


def by_rows(acc, table, columns):
    return (acc + table[:, columns])[:, 1:], acc[:, ::3], acc[:, :-3]


_SPECS = ("bf16[m,n]", "i8[m,n]", "f32[n]", "f32[m,1]", "f32[]", "bf16[p,n]", "i32[m]", 0.5)
_FP8 = {"a": "e4m3[m,k]", "b": "e4m3[n,k].T"}
KERNELS = {
    "everything-sm80": lambda: lower(everything, *_SPECS, target="sm80"),
    "fp8-sm89": lambda: lower(boxes, "bf16[m,wide]", target="sm89", **_FP8),
    "everything-sm90": lambda: lower(everything, *_SPECS, target="sm90"),
    "boxes-sm90": lambda: lower(boxes, "bf16[m,wide]", target="sm90", **_FP8),
    "experts-sm90": lambda: CASES["experts"].kernel("sm90"),
    "by-group-sm90": lambda: CASES["by_group_along_m"].kernel("sm90"),
    "three-weights-sm90": lambda: CASES["qkv_of_three_weights"].kernel("sm90"),
    "rows-sm90": lambda: lower(by_rows, "bf16[m,p]", "i32[n]"),
    "scaled-sm90": lambda: CASES["scaled_experts"].kernel("sm90"),
    "packed-sm90": lambda: CASES["int4_reordered"].kernel("sm90"),
    "row-blocks-sm90": lambda: CASES["row_blocks"].kernel("sm90"),
    "everything-sm100": lambda: lower(everything, *_SPECS, target="sm100"),
    "boxes-sm100": lambda: lower(boxes, "bf16[m,wide]", target="sm100"),
}
# Small changes to their loops have made these slow.
MAIN_LOOPS = {
    "promoting": lambda: evt.recipes.scaled_mm.options(config={"tile": (256, 128, 128)}).lower(
        *map(evt.spec, (*_FP8.values(), "f32[m,1]", "f32[n]"))
    ),
    "scaling": lambda: CASES["scaled"].kernel("sm90"),
    "decoding": lambda: CASES["int4_few"].kernel("sm90"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernels_hold_every_node(family):
    graphs = (graph_of(make()) for name, make in KERNELS.items() if name.endswith(family))
    actions = (node.action for graph in graphs for node in graph.nodes)
    held = {(type(action), getattr(action, "access", None)) for action in actions}
    assert not FAMILIES[family].implementations.keys() - held


@pytest.fixture(scope="module")
def builds(request):
    """Those of the selected tests, two at a time."""
    tests = (item for item in request.session.items if "builds" in item.fixturenames)
    names = [item.callspec.params["name"] for item in tests if item.module is request.module]
    with ThreadPoolExecutor(2) as pool:
        yield {name: pool.submit((KERNELS | MAIN_LOOPS)[name]().build) for name in names}


@pytest.mark.kernels
@pytest.mark.parametrize("name", KERNELS)
def test_compiles_with_no_warning(builds, name):
    """To try another release of CUTLASS, set CUTLASS_PATH."""
    log = builds[name].result().with_name(LOG).read_text(encoding="utf-8")
    assert not re.findall(r"^.*\bwarning\b.*", log, re.MULTILINE)


@pytest.mark.kernels
@pytest.mark.parametrize("name", MAIN_LOOPS)
def test_a_main_loop_neither_spills_nor_waits_for_each_instruction(builds, name):
    library = builds[name].result()
    assert spill_bytes(library) == 0
    assert "are serialized" not in library.with_name(LOG).read_text(encoding="utf-8")


@pytest.mark.kernels
def test_the_expert_layers_sort_compiles_with_no_warning():
    pytest.importorskip("torch")
    from evt.torch.sorting import build_sorter

    assert "warning" not in build_sorter(90).with_name(LOG).read_text(encoding="utf-8")
