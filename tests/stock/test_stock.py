"""Headers of CUTLASS's own nodes: what they compute, what they refuse, and what they say."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import evt
from evt.api.kernel import plan_of
from evt.backend.stock.excerpt import math_for
from evt.build.nvcc_log import LOG
from evt.ir import OPS
from evt.ir.binding import bind_sizes
from evt.ir.errors import FusionError
from tests.cases import on_targets
from tests.cases.case import Case, assert_close, leaves
from tests.passes.random_dags import Program

pytest.importorskip("torch")

from tests.stock.cases import CASES, build_under_cutlass, header_of, hosted
from tests.stock.emulator import Header, compiled, emulate, struct_of

needs_gxx = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
GOLDEN = Path(__file__).parents[1] / "golden" / "stock"


@needs_gxx
@on_targets(CASES.values())
def test_the_header_gives_the_reference(case, target):
    kernel = case.kernel(target)
    text = header_of(kernel)
    assert not re.search(r"evt::|EVT_|#include [^<]|#include <evt", text)
    for sizes in sorted(case.sizes, key=lambda x: x["m"] * x["n"])[:2]:
        inputs = case.inputs(sizes)
        expected = leaves(getattr(case, "expected", case.reference)(inputs))
        for actual, wanted in zip(emulate(text, kernel, inputs, sizes), expected, strict=True):
            assert_close(actual, wanted, case.tolerance)


@needs_gxx
@pytest.mark.parametrize("target", ["sm80", "sm90"])
@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda acc: acc, {}),
        (lambda acc: (acc, evt.where(True, 2.0, acc)), {}),
        (lambda acc: acc.amax(), {}),
        (lambda acc, x: (acc + x, x.half(), x), {"x": "bf16[m,n]"}),
        (lambda acc, x: (acc * x).sum(0), {"x": "f32[m|1,n|1]"}),
        (lambda acc, args, tree: acc * args + tree, {"args": 2, "tree": "u8[]"}),
        (lambda acc, x: acc + x.flatten(), {"x": "f32[2,8]"}),
    ],
)
def test_trees_of_unusual_shapes(function, arguments, target):
    case, sizes = Case("unusual", function, arguments), {"m": 24, "n": 16, "k": 32}
    kernel, inputs = case.kernel(target), case.inputs(sizes)
    results = emulate(header_of(kernel), kernel, inputs, sizes)
    for actual, wanted in zip(results, leaves(case.reference(inputs)), strict=True):
        assert_close(actual, wanted, 1e-6)


def is_emitted_and_right(seed):
    program = Program(seed)
    # Few of its reductions are plain enough, and then the tiles would go untested too.
    tiles = [x for x in program.results if program.values[x].shape == program.values["acc"].shape]
    program.results = tiles or program.results
    function = evt.epilogue(program.function(), target=("sm80", "sm90")[seed % 2])
    inputs = {"a": program.a, "b": program.b, **program.arguments}
    kernel = function.lower(*inputs.values())
    try:
        text = header_of(kernel)
    except FusionError:
        return False
    sizes = bind_sizes(plan_of(kernel).graph, list(map(np.shape, inputs.values())))
    expected = function.reference(*inputs.values())
    for actual, wanted in zip(emulate(text, kernel, inputs, sizes), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, str(program), strict=True)
    return True


@needs_gxx
def test_random_functions_of_mixed_types_are_right_or_refused():
    assert sum(map(is_emitted_and_right, range(40))) >= 20


@pytest.mark.parametrize(
    ("target", "name"),
    [
        *((x, y) for x in ("sm80", "sm90") for y in ("linear", "24_mixed", "sums")),
        ("sm89", "scaled_mm"),
        ("sm90", "scaled_mm"),
        ("sm90", "scaled_mm_zero_point"),
    ],
)
def test_the_header_is_as_recorded(target, name, request):
    text, path = header_of(CASES[name].kernel(target)), GOLDEN / f"{name}_{target}.hpp"
    if request.config.getoption("--update-golden"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    assert text == path.read_text(encoding="utf-8"), "if that is meant, pass --update-golden"


def test_it_says_which_sums_have_another_order():
    said = r"`out\[(\d)\]` differs .* order of its terms, which (\w+)"
    for target, orders in {"sm80": "varies " * 4, "sm90": "varies varies is is"}.items():
        found = re.findall(said, header_of(CASES["sums"].kernel(target)))
        assert found == list(zip("0123", orders.split(), strict=True))
    assert "order of its terms" not in header_of(CASES["24_mixed"].kernel("sm80"))


def test_two_reductions_get_a_visitor_that_lays_out_its_workspace_as_it_clears_it():
    def function(acc):
        x = acc * 3
        return x.amin(-1), x.amin(-2)

    header = Header(header_of(Case("short", function).kernel("sm90")))
    assert len(header.parsed("Edges")[1]) == 5


@pytest.mark.parametrize(
    ("target", "name", "change", "message"),
    [
        ("sm90", "linear", {"m": 0}, "m must be at least 1"),
        ("sm90", "linear", {"bias": None}, "bias is null"),
        ("sm90", "linear", {"n": 252}, "of c must be aligned to 16 bytes"),
        ("sm90", "linear", {"out_stride_m": -256}, "out of TMA's range"),
        ("sm80", "linear", {"out_stride_m": 260}, "of out must be aligned"),
        ("sm89", "scaled_mm", {"scale_a_stride_m": 2}, "stride 0 or 1"),
        ("sm80", "11_reshape", {"e_stride_0": 40}, "axes 0 and 1 of e"),
        ("sm80", "12_reshape2", {"l": 5}, "l must equal 6"),
        ("sm80", "sums", {"out_2_stride_l": 12}, r"out\[2\] must have no gaps"),
    ],
)
def test_check_finds_what_cutlass_would_not(target, name, change, message):
    case = CASES[name]
    kernel, sizes = case.kernel(target), case.sizes[0]
    args, _ = struct_of(kernel, case.inputs(sizes), sizes)
    vars(args).update(change)
    assert re.search(message, Header(header_of(kernel)).complaint(args))


def shared_beside_integers(acc, x):
    y = acc * 2
    return y, (y > 0) + x


_ROWS = {"x": "i32[m]"}


@pytest.mark.parametrize(
    ("function", "arguments", "target", "reason"),
    [
        (lambda acc: acc[:, 0::2] * acc[:, 1::2], {}, "sm90", "pairs two columns"),
        (lambda acc: acc.unflatten(-1, (-1, 32)).amax(-1), {}, "sm90", "a group of columns"),
        (lambda acc: acc.tril(), {}, "sm80", "coordinates"),
        (lambda acc: acc.argmax(-1), {}, "sm90", "not by argmax"),
        (lambda acc: acc.unflatten(0, (-1, 128)).sum(1), {}, "sm90", "blocks of rows"),
        (lambda acc: acc.mean(-1), {}, "sm90", "no math can follow"),
        (lambda acc: acc.amin(-1), {}, "sm80", "atomic `amin`"),
        (lambda acc: acc.prod(), {}, "sm90", "atomic `prod`"),
        (lambda acc: acc.sum(0).bfloat16(), {}, "sm80", "round `out` to bf16 many times"),
        (lambda acc: acc[:, 8:], {}, "sm90", r"does not describe `out\[m, n - 8\]"),
        (lambda acc: acc.view(evt.i32), {}, "sm90", "by their values"),
        (lambda acc, x: evt.scatter(acc, x), _ROWS, "sm90", "tensor of indices"),
        (lambda acc, x: (acc, x * 2), _ROWS, "sm90", "lacks one of its axes"),
        (lambda acc, x: acc + x, {"x": "i64[n]"}, "sm90", "64-bit integers"),
        (lambda acc, x: acc + x, {"x": "bf16[m,n] or 0"}, "sm80", "null pointer"),
        (shared_beside_integers, {"x": "i32[n]"}, "sm90", "hold 32-bit integers as floats"),
        (lambda acc: acc, {}, "sm100", "not sm100"),
    ],
)
def test_what_stock_nodes_cannot_do_is_refused(function, arguments, target, reason, tmp_path):
    kernel = Case("refused", function, arguments).kernel(target)
    with pytest.raises(evt.Error, match=reason):
        kernel.save(tmp_path, types_only=True, stock=True)
    assert not list(tmp_path.iterdir())


def test_a_grouped_product_is_refused():
    case = Case("grouped", lambda acc: acc, b="bf16[l,n,k].T", grouped=True)
    with pytest.raises(evt.Error, match="a grouped product needs evt's own kernel"):
        header_of(case.kernel("sm90"))


def test_users_passes_run_first():
    def cheapen(graph, target):
        gelu, tanh = (evt.ir.nodes.Pointwise(OPS[name]) for name in ("gelu", "gelu_tanh"))
        return graph.rewrite(lambda x: x.derive(tanh, *x.operands) if x.action == gelu else x)

    options = {"passes": [evt.Pass("cheaper", cheapen, takes=evt.ir.Form.ELEMENT)]}
    case = Case("activated", lambda acc: evt.gelu(acc), options=options)
    assert "ops::fast::gelu_tanh(acc)" in header_of(case.kernel("sm90"))


@needs_gxx
def test_each_op_brings_all_the_math_that_it_needs():
    spellings = (x for op in OPS.values() for x in (op.cpp, op.fast_cpp, op.integer_cpp))
    names = {x for text in filter(None, spellings) for x in re.findall(r"evt::([\w:]+)", text)}
    names |= {f"to_{dtype}" for dtype in ("f16", "bf16", "e4m3", "e5m2", "i8", "u8", "i32")}
    lines = ["#include <math.h>", "#include <stdint.h>", "#include <string.h>"]
    for number, name in enumerate(sorted(names)):
        excerpt = math_for(f"evt::{name}")
        assert f" {name.rpartition(':')[2]}(" in excerpt
        lines.append(f"namespace n{number}::evt {{\n{excerpt}}}")
    assert compiled("#define EVT_FUNCTION inline\n" + "\n".join(lines))
    assert "sin" not in math_for("evt::fast::gelu(x)")


@pytest.mark.kernels
@pytest.mark.parametrize(("name", "target"), [("sums", "sm80"), ("24_mixed", "sm90")])
def test_it_compiles_under_cutlasss_builders(name, target):
    library = build_under_cutlass(
        hosted(CASES[name], target), {"sm80": "80", "sm90": "90a"}[target]
    )
    log = library.with_name(LOG).read_text(encoding="utf-8")
    # CUTLASS's and CUDA's headers are named by absolute paths, and ours by relative ones.
    assert not re.findall(r"^(?!/)\S+[(:]\d+\S* warning.*", log, re.MULTILINE)
    assert set(re.findall(r"(\d+) bytes spill stores", log)) == {"0"}
