"""What the launcher checks before it touches the GPU, and the strides of dense tensors.

CUTLASS's `can_implement` sees neither addresses nor strides, and a bad TMA descriptor gives no
status. So the launcher has to check these itself.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from evt.backend import cpp
from evt.backend.interface import Interface, Port
from evt.backend.names import string_literal
from evt.backend.visitors.implementations import Alignment
from evt.ir import Graph
from evt.ir.dims import ONE, Guard, volume
from evt.ir.sizes import PRODUCT_SIZES


class Check(NamedTuple):
    condition: str
    message: str | None = None  # Without one, the condition is a call that gives a status.


def size_checks(graph: Graph, interface: Interface) -> Iterator[Check]:
    for name in interface.sizes:
        yield Check(
            f"evt::is_size(args.{name})", f"{name} must be at least 0 and below 2^31 - 2^16"
        )
    for guard in _strictest(graph.guards):
        yield Check(cpp.guard(guard, "args"), str(guard))


def _strictest(guards: Iterable[Guard]) -> Iterable[Guard]:
    """Of lower limits on one size, only the highest."""
    kept: dict[object, Guard] = {}
    for guard in guards:
        slack = guard.left - guard.right
        key = tuple(term for term in slack.terms if term[0]) if guard.relation == ">=" else guard
        known = kept.setdefault(key, guard)
        if (known.left - known.right - slack).is_positive:
            kept[key] = guard
    return kept.values()


def address_checks(ports: Iterable[Port], *, may_be_empty: bool = True) -> Iterator[Check]:
    for port in ports:
        name, pointer, spec = port.parameter.name, f"args.{port.member.name}", port.spec
        if spec.default is None:
            sizes = (
                cpp.size(dim, "args") for dim in spec.shape if may_be_empty and not dim.constant
            )
            condition = " || ".join((pointer, *(f"{size} == 0" for size in sizes)))
            yield Check(condition, f"{name} is null")
        unit = None if spec.unit_axis is None else port.strides[spec.unit_axis]
        if unit is not None:
            stride = f"args.{unit.name}"
            yield Check(f"{stride} == 0 || {stride} == 1", f"{name} must have stride 0 or 1")


def alignment_checks(port: Port, alignment: Alignment) -> Iterator[Check]:
    name, spec, count = port.parameter.name, port.spec, alignment.elements
    values = [string_literal(name), f"args.{port.member.name}"]
    if count > 1:
        assert spec.unit_axis is not None
        pairs = zip(spec.shape, port.strides, strict=True)
        strides = [f'{{"{extent}", args.{member.name}}}' for extent, member in pairs if member]
        values.append(f"{{{', '.join(strides)}}}")
        if alignment.whole_runs and (extent := spec.shape[spec.unit_axis]).symbols:
            values.append(f"{{{string_literal(str(extent))}, {cpp.size(extent, 'args')}}}")
    if (size := count * spec.dtype.size) > 1:
        yield Check(f"evt::check_aligned<{count}, /*kBytes=*/{size}>({', '.join(values)})")
    # TMA describes no empty tensor. An empty product is dealt with before it is asked to.
    for dim in spec.shape if alignment.uses_tma else ():
        if dim.symbols and dim.symbol not in PRODUCT_SIZES:
            text = cpp.size(dim, "args")
            yield Check(f"{text} > 0 && evt::is_size({text})", f"{name} is empty, or too large")


def dense_strides(port: Port) -> Iterator[tuple[str, str]]:
    """Each stride's member, and its value if the tensor has no gaps."""
    spec = port.spec
    inner_first = sorted(range(len(spec.shape)), key=lambda axis: (axis != spec.unit_axis, -axis))
    for place, axis in enumerate(inner_first):
        if member := port.strides[axis]:
            inner = volume(spec.shape[other] for other in inner_first[:place]) if place else ONE
            yield member.name, cpp.size(inner, "args")
