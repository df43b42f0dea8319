"""The C struct through which a kernel takes its arguments, from C++ and from Python alike.

It depends on the specs alone, so one function has the same struct on every target.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from evt.backend.names import Scope, identifier
from evt.ir import Graph
from evt.ir.dims import ONE, Dim
from evt.ir.dtypes import boolean, f32, i32, i64
from evt.ir.nodes import Load, Store
from evt.ir.sizes import PRODUCT_SIZES
from evt.ir.spec import Parameter, Spec

_SCALAR_TYPES = {f32: "float", i32: "int32_t", i64: "int64_t", boolean: "int32_t"}


class Member(NamedTuple):
    c_type: str  # "int64_t", "int32_t", "float", "void*" or "const void*".
    name: str


@dataclass(frozen=True)
class Port:
    """The members that pass one parameter."""

    parameter: Parameter
    member: Member  # The address, or the number itself.
    # For each axis, its stride's member; None where the stride is known, as 1, or is of no use.
    strides: tuple[Member | None, ...]

    @property
    def spec(self) -> Spec:
        return self.parameter.spec

    @property
    def members(self) -> tuple[Member, ...]:
        return self.member, *filter(None, self.strides)


@dataclass(frozen=True)
class Interface:
    name: str  # The prefix of every C symbol.
    sizes: tuple[str, ...]  # Each is an `int64_t` member of that name.
    operands: tuple[Port, ...]  # The product's.
    arguments: tuple[Port, ...]
    results: tuple[Port, ...]

    @property
    def a(self) -> Port:
        return self.operands[0]

    @cached_property
    def ports(self) -> tuple[Port, ...]:
        return *self.operands, *self.arguments, *self.results

    @cached_property
    def members(self) -> tuple[Member, ...]:
        """In the struct's order."""
        sizes = (Member("int64_t", name) for name in self.sizes)
        return *sizes, *(member for port in self.ports for member in port.members)

    def port_of(self, action: Load | Store) -> Port:
        if isinstance(action, Load):
            return self.arguments[action.argument]
        return self.results[action.result]


def make_interface(graph: Graph, name: str) -> Interface:
    product = graph.product
    parameters = (*graph.inputs, *graph.results)
    symbols = {s for parameter in parameters for dim in parameter.spec.shape for s in dim.symbols}
    has_l = product.is_batched or product.grouped
    sizes = ("m", "n", "k", *["l"] * has_l, *sorted(symbols.difference(PRODUCT_SIZES)))
    scope = Scope((*sizes, "l"))

    def port(parameter: Parameter, pointer: str = "const void*") -> Port:
        spec = parameter.spec
        own = scope.claim(identifier(parameter.name))
        member = Member(_SCALAR_TYPES[spec.dtype] if parameter.by_value else pointer, own)
        strides = (
            Member("int64_t", scope.claim(identifier(f"{own} stride {_axis_name(axis, extent)}")))
            if extent != ONE and (axis != spec.unit_axis or axis in spec.flexible)
            else None
            for axis, extent in enumerate(spec.shape)
        )
        return Port(parameter, member, tuple(strides))

    return Interface(
        identifier(name),
        sizes,
        tuple(map(port, product.operands)),
        tuple(port(parameter) for parameter in graph.arguments),
        tuple(port(parameter, "void*") for parameter in graph.results),
    )


def _axis_name(axis: int, extent: Dim) -> str:
    return extent.symbol if extent.symbol in PRODUCT_SIZES else str(axis)
