"""The functions whose stock trees are tested, and how such a tree gets a kernel around it."""

from dataclasses import replace
from pathlib import Path

import numpy as np

import evt
from evt.api.export import bundle_of
from evt.api.kernel import compiled_of, export_of, plan_of
from evt.backend.fit import is_k_major, operand_alignment
from evt.build.library import build
from tests.cases import peer, recipes
from tests.cases.case import Case, sizes

_BOTH = ("sm80", "sm90")
_BATCHES = sizes((8, 16, 64), (136, 496, 80), (1000, 1008, 336), l=3)


def every_load(acc, c, tile, turned, shared, absent, row, column, scale, strided, alpha):
    x = alpha * acc + c * tile + turned.mT + shared + absent
    return x * row + column * scale + strided / acc.shape[-1]


def every_store(acc, mask):
    x = evt.where(mask, acc * 20, 0.5)
    return x.to(evt.e4m3), x.mT, x > 1, x.to(evt.i8), x.to(evt.i32), x.float(), x


def sums(acc):
    x = abs(acc)
    return x.sum(), x.sum((1, 2)), x.sum(-1), acc.sum((0, 1))


def two_reductions(acc):
    x = acc * 3
    return x.amin(-1).to(evt.bf16), x.amin(-2), x


def integers(acc, offset):
    exact = acc * 4099 + offset
    return exact, exact.amax(-1), exact >> 3 & 255


def integers_and_floats(acc, offset, scale):
    x = (acc * 4099 + offset) * scale
    return x, evt.where(acc % 3 == 0, evt.gelu(x), -x)


def _case(function, arguments=None, **fields):
    batched = {"a": "bf16[l,m,k]", "b": "bf16[l,n,k].T", "sizes": _BATCHES, "targets": _BOTH}
    return Case(function.__name__, function, arguments or {}, **batched | fields)


def _sometimes_absent(rng, shape, sizes):
    return None if sizes["m"] == 136 else rng.standard_normal(shape)


_TILE, _INT8 = "bf16[l,m,n]", {"a": "i8[l,m,k]", "b": "i8[l,n,k].T"}
_LOADS = {
    "c": _TILE,
    "tile": "f32[l,m,n]",
    "turned": "f16[l,n,m]",
    "shared": "e4m3[m,n]",
    "absent": "f32[n|1] or 0",
    "row": "i8[l,1,n]",
    "column": "f16[l,m|1,1]",
    "scale": "f32[l,1,1]",
    "strided": evt.spec("i32[l,m,n]", align=1),
    "alpha": 0.5,
}
# Between them, these have every node.
OWN = [
    _case(every_load, _LOADS, data={"absent": _sometimes_absent}),
    _case(every_store, {"mask": "bool[l,m,n]"}),
    _case(sums, sizes=sizes((8, 16, 64), (136, 496, 16), l=3)),  # Few enough to add up exactly.
    _case(two_reductions, targets=("sm90",)),
    _case(integers, {"offset": "i32[n]"}, **_INT8),
    _case(
        integers_and_floats,
        {"offset": "i32[l,m,n]", "scale": "f32[l,m,1]"},
        data={"scale": lambda rng, shape, sizes: np.full(shape, 2.0**-26)},
        **_INT8,
    ),
]
RECIPES = [
    replace(recipes.BY_NAME[name], targets=targets)
    for name, targets in {
        "linear": _BOTH,
        "linear_gelu_aux": _BOTH,
        "scaled_mm": ("sm89", "sm90"),
        "scaled_mm_zero_point": _BOTH,
    }.items()
]
CASES = {case.name: case for case in (*OWN, *RECIPES, *peer.CASES)}


def header_of(kernel):
    (text,) = bundle_of([export_of(kernel)], None, types_only=True, stock=True).files.values()
    return text


def hosted(case, target):
    """The case's kernel, under the name that `host.cu` expects."""
    epilogue = case.epilogue(target).options(name="hosted")
    return case.call(epilogue.lower, case.specs, out=case.out)


def build_under_cutlass(kernel, architecture):
    plan, product = plan_of(kernel), plan_of(kernel).graph.product
    family = plan.target.family
    lines = [
        '#include "hosted.hpp"',
        "#include <cutlass/arch/mma.h>",
        f"#define FAMILY {family.removeprefix('sm')}",
        "struct Operand { void const* data; int64_t stride, batch_stride; };",
        "inline int batch([[maybe_unused]] hosted_arguments const& args) "
        f"{{ return {'args.l' if product.is_batched else '1'}; }}",
    ]
    for name, port, k_axis in zip("ab", plan.interface.operands, (-1, -2), strict=True):
        spec = port.spec
        layout = "RowMajor" if is_k_major(spec, k_axis) == (name == "a") else "ColumnMajor"
        *batch, leading = (f"args.{member.name}" for member in port.strides if member)
        members = f"args.{name}", leading, *(batch or "0")
        lines += [
            f"using Element{name.upper()} = {spec.dtype.cpp};",
            f"using Layout{name.upper()} = cutlass::layout::{layout};",
            f"constexpr int kAlignment{name.upper()} = {operand_alignment(spec)};",
            f"inline Operand operand_{name}(hosted_arguments const& args) "
            f"{{ return {{{', '.join(members)}}}; }}",
        ]
    if family == "sm80":
        tag, operator = plan.tiling.instruction
        lines += [
            f"using Architecture = cutlass::arch::{tag};",
            f"using Operator = cutlass::arch::{operator};",
            f"constexpr int kEpilogueStages = {plan.config.epilogue_stages};",
        ]
    sources = replace(
        compiled_of(kernel).sources,
        source=Path(__file__).with_name("host.cu").read_text(encoding="utf-8"),
        includes={"hosted.hpp": header_of(kernel), "problem.hpp": "\n".join(lines) + "\n"},
    )
    return build(sources, architecture)
