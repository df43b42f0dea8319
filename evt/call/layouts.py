"""Chooses the layouts that a graph is lowered for."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from evt.backend.interface import make_interface
from evt.backend.plan.batch_merge import mergeable_strides
from evt.call.checks import check_result
from evt.call.inputs import Leaf, dtype_of, layout_of, shapes_of
from evt.compiler.lowering import Lowered, Specs, Traced
from evt.frontend.arguments.tensors import Tensor
from evt.ir import Form
from evt.ir.binding import bind_sizes, check_guards, extents
from evt.ir.errors import FusionError, ShapeError, TargetError
from evt.ir.spec import VECTOR_BYTES, Parameter, Spec
from evt.runtime.layout import Layout

# Each number of rows up to this gets a kernel of its own. Decoding has 1, or a few if speculative.
_FEW_ROWS = 8


def lower_for(
    traced: Traced,
    inputs: Sequence[Leaf],
    out: Sequence[Leaf],
    sizes: Mapping[str, int],
    device: int | None,
) -> tuple[Lowered, Mapping[str, int]]:
    """What a call runs, and the call's sizes in its terms."""
    target = traced.target(device)
    lowered = traced.lower(choose_specs(traced, inputs, out, sizes), target)
    check_guards(lowered.graph.guards, sizes)
    if _wastes_tiles(lowered, inputs[0]):
        merged = traced.with_rows_merged(sizes["m"])
        with suppress(FusionError, ShapeError, TargetError):  # The batch runs as it is, then.
            own = bind_sizes(merged.graph, shapes_of(inputs))
            return lower_for(merged, inputs, out, own, device)
    return lowered, sizes


def _wastes_tiles(lowered: Lowered, a: Leaf) -> bool:
    """Whether it is a batch of short matrices that could be one, but for the function's views."""
    graph, product = lowered.graph, lowered.graph.product
    if not (product.is_batched and isinstance(a, Tensor) and 0 < a.shape[-2] <= _FEW_ROWS):
        return False
    leading = range(len(a.shape) - 1)
    return (
        lowered.traced.graph.form is Form.TENSOR
        and product.shares_b
        and not product.extra("a.scales")
        and product.a.unit_axis == len(leading)
        and math.prod(a.shape[:-2]) > 1
        and layout_of(a).is_even_along(leading)
        and mergeable_strides(graph, make_interface(graph, lowered.traced.name)) is None
    )


def choose_specs(
    traced: Traced, inputs: Sequence[Leaf], out: Sequence[Leaf], sizes: Mapping[str, int] | None
) -> Specs:
    """`sizes` is None where some input is only a spec."""
    graph = traced.graph
    laid_out = [_laid_out(x.spec, y) for x, y in zip(graph.inputs, inputs, strict=True)]
    matrices = tuple(laid_out[: len(graph.product.matrices)])
    results = []
    for path, result, leaf in zip(traced.result_paths, graph.results, out, strict=True):
        spec = result.spec
        if leaf is not None:
            check_result(Parameter(path, spec), leaf, sizes)
            results.append(_laid_out(replace(spec, dtype=dtype_of(leaf)), leaf))
        elif sizes is not None:
            results.append(Layout.dense(spec.dtype, extents(spec, sizes)).describe(spec))
        else:
            results.append(_as_aligned_as(spec, matrices))
    return Specs(matrices, tuple(laid_out[len(graph.product.operands) :]), tuple(results))


def _laid_out(spec: Spec, leaf: Leaf) -> Spec:
    if isinstance(leaf, Tensor):
        return layout_of(leaf).describe(spec)
    if isinstance(leaf, Spec):
        return replace(spec, unit_axis=leaf.unit_axis, align=leaf.align)
    return spec


def _as_aligned_as(result: Spec, operands: Sequence[Spec]) -> Spec:
    """An operand that allows any n, by a low `align`, says the same of a dense result."""
    if result.unit_axis is None:
        return result
    align = result.align
    for operand in operands:
        if operand.unit_axis is not None and operand.align * operand.dtype.size < VECTOR_BYTES:
            is_same_axis = operand.shape[operand.unit_axis] == result.shape[result.unit_axis]
            align = min(align, operand.align) if is_same_axis else align
    return replace(result, align=align)
