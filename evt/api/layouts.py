"""Chooses the layouts that a trace is lowered for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from evt.api.inputs import Inputs, Leaf, dtype_of, layout_of
from evt.api.stages import Specs, Trace
from evt.frontend.arguments.tensors import Tensor
from evt.ir.binding import check_shape, extents
from evt.ir.dims import format_shape
from evt.ir.dtypes import i32, i64
from evt.ir.errors import ArgumentError, ShapeError
from evt.ir.spec import VECTOR_BYTES, Parameter, Spec
from evt.runtime.layout import Layout


def choose_specs(
    trace: Trace, inputs: Inputs, out: Sequence[Leaf], sizes: Mapping[str, int] | None
) -> Specs:
    """`sizes` is None where some input is only a spec."""
    graph = trace.graph
    a, b = _laid_out(graph.product.a, inputs.a), _laid_out(graph.product.b, inputs.b)
    arguments = zip(graph.arguments, inputs.arguments, strict=True)
    results = []
    for parameter, leaf in zip(trace.named_results, out, strict=True):
        spec = parameter.spec
        if leaf is not None:
            check_result(parameter, leaf, sizes)
            results.append(_laid_out(replace(spec, dtype=dtype_of(leaf)), leaf))
        elif sizes is not None:
            results.append(Layout.dense(spec.dtype, extents(spec, sizes)).describe(spec))
        else:
            results.append(_as_aligned_as(spec, (a, b)))
    return Specs(a, b, tuple(_laid_out(p.spec, leaf) for p, leaf in arguments), tuple(results))


def check_result(
    parameter: Parameter, leaf: Leaf, sizes: Mapping[str, int] | None, *, may_narrow: bool = True
) -> None:
    """Check what `out=` gives for one result. As in PyTorch's sums, an i32 can take an i64."""
    name, spec = parameter.name, parameter.spec
    if not isinstance(leaf, Tensor | Spec):
        raise ArgumentError(f"`{name}` must be a tensor or None, not {type(leaf).__name__}")
    narrows = may_narrow and (spec.dtype, leaf.dtype) == (i64, i32)
    if leaf.dtype is not spec.dtype and not narrows:
        raise ArgumentError(
            f"`{name}` is {leaf.dtype}, but the function's result is {spec.dtype}; to store "
            f"{leaf.dtype}, return `.to(evt.{leaf.dtype})` of it or set the option `out_dtype`"
        )
    if isinstance(leaf, Tensor) and sizes is not None:
        check_shape(parameter, leaf.shape, sizes)
    elif len(leaf.shape) != len(spec.shape):
        raise ShapeError(
            f"`{name}` has shape {format_shape(leaf.shape)}, but must be {format_shape(spec.shape)}"
        )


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
