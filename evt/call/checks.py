"""Refuses arrays that a kernel cannot take, by their names."""

from collections.abc import Iterable, Mapping

from evt.call.inputs import Leaf, dtype_of
from evt.frontend.arguments.tensors import Tensor
from evt.ir.binding import check_shape
from evt.ir.dims import format_shape
from evt.ir.dtypes import Kind, i32, i64
from evt.ir.errors import ArgumentError, ShapeError
from evt.ir.spec import Parameter, Spec
from evt.runtime import driver
from evt.runtime.frameworks.dispatch import device_of
from evt.runtime.layout import Layout


def refuse_specs(named: Iterable[tuple[str, Leaf]]) -> None:
    for name, leaf in named:
        if isinstance(leaf, Spec):
            raise ArgumentError(f"`{name}` is a spec, which has no data; only `.lower` takes specs")


def common_device(named: Iterable[tuple[str, Leaf]]) -> int:
    """The device of `a`, which comes first, if all other tensors are there with it."""
    tensors = [(name, leaf) for name, leaf in named if isinstance(leaf, Tensor)]
    first = tensors[0][1]
    device = device_of(first)
    for name, tensor in tensors:
        own = device_of(tensor)
        if own is None:
            problem = driver.why_no_gpu() if device is None else None
            advice = f", and {problem}" if problem else "; move it to one"
            raise ArgumentError(
                f"`{name}` is not on a GPU, which is where a call runs{advice}. "
                f"{driver.WITHOUT_A_GPU}"
            )
        if own != device:
            raise ArgumentError(
                f"`{name}` is on cuda:{own}, but `a` is on cuda:{device}; move them to one device"
            )
        if tensor.framework != first.framework:
            raise ArgumentError(
                f"`{name}` is a {tensor.framework} array, but `a` is a {first.framework} one, and "
                "nothing orders the streams of the two; convert one with `from_dlpack`, which "
                "makes no copy"
            )
        if tensor.framework == "torch" and not tensor.address and 0 not in tensor.shape:
            raise ArgumentError(f"`{name}` has no memory: it is a fake tensor, or was freed")
        if tensor.address % tensor.dtype.size:
            raise ArgumentError(f"the address of `{name}` is not aligned even to one element")
    assert device is not None
    return device


def check_type(parameter: Parameter, leaf: Leaf) -> None:
    name, spec = parameter.name, parameter.spec
    if leaf is None:
        if spec.default is None:
            raise ArgumentError(
                f"`{name}` is None, but the kernel was lowered for {spec}; a tensor that may be "
                'left out has a spec like "f32[n] or 0"'
            )
        return
    given = dtype_of(leaf)
    if not parameter.by_value:
        if not isinstance(leaf, Tensor | Spec):
            raise ArgumentError(f"`{name}` must be a tensor, {spec}, not the number {leaf}")
        if given is not spec.dtype:
            raise ArgumentError(f"`{name}` is {given}, but the kernel takes {spec}")
    elif isinstance(leaf, Tensor):
        raise ArgumentError(
            f"`{name}` must be a Python number, not a tensor; for a scalar in device memory, "
            f'lower with evt.spec("{spec.dtype}[]")'
        )
    elif given.kind > spec.dtype.kind or (given, spec.dtype) == (i64, i32):
        example = "a float" if given.kind is Kind.FLOAT else "such a number"
        raise ArgumentError(
            f"`{name}` is {leaf}, which is not {spec.dtype}; lower with {example} in its place"
        )


def check_unit_axis(parameter: Parameter, layout: Layout) -> None:
    spec = parameter.spec
    if spec.unit_axis is None:
        return
    axis = spec.unit_axis - (len(spec.shape) - len(layout.shape))  # Flexible axes may be left out.
    if axis >= 0 and not layout.is_contiguous_along(axis):
        raise ArgumentError(
            f"`{parameter.name}` has strides {layout.strides}, but must be contiguous along axis "
            f"{spec.unit_axis}, since this kernel takes {spec}; pass a tensor of that layout"
        )


def check_leading_axes(matrix: Parameter, layout: Layout, axes: range) -> None:
    if not layout.is_even_along(axes):
        raise ArgumentError(
            f"`{matrix.name}` has strides {layout.strides}, but its first {len(axes)} axes are one "
            "to the kernel, so their entries must be evenly spaced; make it contiguous"
        )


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
