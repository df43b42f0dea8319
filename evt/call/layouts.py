"""Chooses the layouts that a graph is lowered for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from evt.call.checks import check_result
from evt.call.inputs import Leaf, dtype_of, layout_of
from evt.compiler.lowering import Specs, Traced
from evt.frontend.arguments.tensors import Tensor
from evt.ir.binding import extents
from evt.ir.spec import VECTOR_BYTES, Parameter, Spec
from evt.runtime.layout import Layout


def choose_specs(
    traced: Traced, inputs: Sequence[Leaf], out: Sequence[Leaf], sizes: Mapping[str, int] | None
) -> Specs:
    """`sizes` is None where some input is only a spec."""
    graph = traced.graph
    a, b, *_ = laid_out = [_laid_out(x.spec, y) for x, y in zip(graph.inputs, inputs, strict=True)]
    results = []
    for path, result, leaf in zip(traced.result_paths, graph.results, out, strict=True):
        spec = result.spec
        if leaf is not None:
            check_result(Parameter(path, spec), leaf, sizes)
            results.append(_laid_out(replace(spec, dtype=dtype_of(leaf)), leaf))
        elif sizes is not None:
            results.append(Layout.dense(spec.dtype, extents(spec, sizes)).describe(spec))
        else:
            results.append(_as_aligned_as(spec, (a, b)))
    return Specs(a, b, tuple(laid_out[len(graph.product.operands) :]), tuple(results))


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
