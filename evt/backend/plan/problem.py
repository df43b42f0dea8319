"""How the C struct's operands become the `evt::Problem` of core/launch.hpp, and their checks."""

from collections.abc import Iterator

from evt.backend import cpp
from evt.backend.fit import contiguous_axis, operand_alignment
from evt.backend.interface import Interface, Port
from evt.backend.plan.checks import Check, alignment_checks
from evt.backend.ports import Braces, stride
from evt.backend.visitors.implementations import Alignment
from evt.ir import Target
from evt.ir.dims import ONE
from evt.ir.product import Product


def members(product: Product, interface: Interface) -> Iterator[tuple[str, Braces | str]]:
    """Each that the product has, beside the sizes, with its value."""
    ports = {port.parameter.name: port for port in interface.operands}
    for place, (name, spec) in enumerate((x.name, x.spec) for x in product.matrices):
        operand = _operand(product, ports[name], ports.get(f"{name}.scales"))
        if place and product.parts:
            yield f"parts[{place - 1}]", (operand, f"int({cpp.size(spec.shape[-1], 'args')})")
        else:
            yield name, operand
    if port := ports.get("offsets"):
        yield "offsets", _address(port)
    if port := ports.get("a.rows"):
        yield "gather", (_address(port), f"int({cpp.size(product.a.shape[0], 'args')})")
    if port := ports.get("b.order"):
        yield "order", f"static_cast<int32_t const*>({_address(port)})"


def operand_checks(product: Product, target: Target, interface: Interface) -> Iterator[Check]:
    for port in interface.operands:
        count = operand_alignment(port.spec) if port.parameter in product.matrices else 1
        yield from alignment_checks(port, Alignment(count, whole_runs=target.family == "sm80"))
        if len(axes := _merged_axes(product, port)) > 1:
            yield Check(
                f"evt::is_evenly_spaced({_extents_and_strides(port, axes)})",
                f"the entries along the leading axes of {port.parameter.name} "
                "must be evenly spaced",
            )


def _operand(product: Product, port: Port, scales: Port | None) -> Braces:
    rank, is_a = len(port.spec.shape), port.parameter.name == "a"
    other_axis = rank - 1 if contiguous_axis(port.spec, -1 if is_a else -2) == -2 else rank - 2
    merged = _merged_stride(product, port)
    strides = (merged, "0") if is_a and product.merges_rows else (stride(port, other_axis), merged)
    if scales is None:
        return _address(port), *strides
    line, depth = (stride(scales, axis) for axis in (rank - 2, rank - 1)[:: 1 if is_a else -1])
    own = _address(scales), line, depth, _merged_stride(product, scales)
    return _address(port), *strides, own


def _address(port: Port) -> str:
    return f"args.{port.member.name}"


def _merged_stride(product: Product, port: Port) -> str:
    if len(axes := _merged_axes(product, port)) > 1:
        return f"evt::spacing({_extents_and_strides(port, axes)})"
    return stride(port, next(iter(axes), None))


def _merged_axes(product: Product, port: Port) -> list[int]:
    return [axis for axis in product.merged_axes(port.parameter) if port.spec.shape[axis] != ONE]


def _extents_and_strides(port: Port, axes: list[int]) -> str:
    pairs = (f"{{{cpp.size(port.spec.shape[x], 'args')}, {stride(port, x)}}}" for x in axes[::-1])
    return f"{{{', '.join(pairs)}}}"
