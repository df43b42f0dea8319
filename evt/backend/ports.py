"""A tensor of the C struct as C++ expressions: its address, its strides and its default."""

from evt.backend import cpp
from evt.backend.interface import Port
from evt.ir.dims import ONE

# A braced initialiser: its items are expressions, or further initialisers.
Braces = tuple["str | Braces", ...]


def long_axes(port: Port) -> list[int]:
    return [axis for axis, extent in enumerate(port.spec.shape) if extent != ONE]


def address(port: Port) -> str:
    is_const = port.member.c_type.startswith("const")
    return f"static_cast<{port.spec.dtype.cpp}{' const' * is_const}*>(args.{port.member.name})"


def stride(port: Port, axis: int | None) -> str:
    member = None if axis is None else port.strides[axis]
    if member is not None:
        return f"args.{member.name}"
    return "1" if axis is not None and axis == port.spec.unit_axis else "0"


def absent(port: Port) -> str:
    """What an optional tensor reads as where it is left out."""
    spec = port.spec
    return "{}" if spec.default is None else cpp.literal(spec.default, spec.dtype)


def absent_element(port: Port) -> str:
    """The same in the tensor's own type, for CUTLASS's nodes."""
    return "{}" if port.spec.default is None else f"{port.spec.dtype.cpp}({absent(port)})"


def tensor(port: Port) -> Braces:
    """An `evt::Tensor`."""
    strides = tuple(stride(port, axis) for axis in long_axes(port)) or ("0",)
    return address(port), strides, "sizes"
