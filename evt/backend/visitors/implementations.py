"""What a node implementation gives, and the implementations that every family shares.

An implementation is a function from a node to a `Visitor`: its type, its `Arguments`, and what it
needs of shared memory and of its tensor. None of them knows the tile: in C++, that is `Tiling`.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from evt.backend import cpp
from evt.backend.interface import Interface, Port
from evt.backend.names import Scope, type_name
from evt.backend.ports import Braces, absent, absent_element, address, long_axes, stride, tensor
from evt.backend.visitors.functors import Functor, make_functor
from evt.backend.visitors.labels import label_values
from evt.ir import Graph, nodes
from evt.ir.nodes import Access, Action, Node
from evt.ir.reducers import Reducer
from evt.ir.tiling import direct_width, plain_axes, vector_length
from evt.ir.views import View

A = TypeVar("A", bound=Action)


class SharedNeed(NamedTuple):
    """Bytes of shared memory for each..."""

    loaded: float = 0  # element of a subtile, in each load stage,
    stored: float = 0  # element of a subtile, in each store stage,
    stored_row: int = 0  # row of a subtile, likewise,
    row: int = 0  # row of the tile,
    column: int = 0  # column of the tile,
    tile: int = 0  # and tile, in each of a vector's buffers.
    if_swapped: bool = False  # Whether only swapped operands need them.

    @property
    def is_loaded(self) -> bool:
        return any((self.loaded, self.row, self.column, self.tile))


class Alignment(NamedTuple):
    """What the launcher must check of a tensor."""

    elements: int = 1  # Divides the address and the strides.
    whole_runs: bool = False  # Whether it divides the size of the unit axis, too.
    uses_tma: bool = False


@dataclass(frozen=True)
class Visitor:
    name: str  # What its alias would like to be called.
    type: str
    arguments: Braces = ()
    shared: SharedNeed = field(default_factory=SharedNeed)
    port: Port | None = None
    alignment: Alignment = field(default_factory=Alignment)
    is_op: bool = False  # One of evt's ops, which a family wraps in its `Node`.


class ViewStruct(NamedTuple):
    """The function from a point of the product to a tensor's coordinates."""

    unit_axis: int
    is_optional: bool
    lookups: int
    coordinates: tuple[str, ...]
    conditions: tuple[str, ...]

    def uses(self, name: str) -> bool:
        return any(re.search(rf"(?<![\w.]){name}\b", x) for x in self.coordinates + self.conditions)


class Context:
    """What implementations can ask for, and where the structs that they need are collected."""

    def __init__(self, graph: Graph, interface: Interface, fast_math: bool) -> None:
        self.graph, self.interface, self.fast_math = graph, interface, fast_math
        self.labels = label_values(graph)
        self.functors: dict[Node, Functor] = {}
        # Each one's name, and the accesses that it serves, as Python would write them.
        self.views: dict[ViewStruct, tuple[str, list[str]]] = {}
        self.functor_names = Scope(["Outputs"], separator="")
        self._view_names, members = Scope(["Sizes"], separator=""), Scope()
        self.partials = {action.slot: node for node, action in graph.find(nodes.Partial)}
        # Each one's member of `Scratch`.
        self.slots = {slot: members.claim(self.labels[x]) for slot, x in self.partials.items()}

    def view(self, move: "Move", view: View) -> str:
        """Declare the struct for a load's or a store's view, and give its name."""
        _, node, _, port = move
        axes, unit_axis, flexible = long_axes(port), port.spec.unit_axis, port.spec.flexible
        conditions = []
        for coordinate, limit in view.bounds:
            position = cpp.index(coordinate, "size")
            conditions += [f"0 <= {position}"] * (not coordinate.is_nonnegative)
            conditions.append(f"{position} < {cpp.size(limit, 'size')}")
        struct = ViewStruct(
            axes.index(unit_axis) if unit_axis in axes and unit_axis not in flexible else -1,
            port.spec.default is not None,
            sum(name.startswith("i") for name in view.variables),
            tuple(cpp.index(view.coordinates[axis], "size") for axis in axes) or ("0",),
            tuple(conditions) or ("true",),
        )
        if struct not in self.views:
            is_plain = plain_axes(view) is not None and not struct.is_optional
            plain = [type_name("along", *struct.coordinates) if axes else "Single"] * is_plain
            own = type_name(port.member.name)
            name = self._view_names.claim(*plain, own, type_name(self.labels[node], "in") + own)
            self.views[struct] = name, []
        name, accesses = self.views[struct]
        accesses.append(f"{port.parameter.name}{view}")
        return f"view::{name}"


Implementation = Callable[[Context, Node], Visitor]
# By action, and for loads and stores by access too.
Implementations = Mapping[tuple[type[Action], Access | None], Implementation]


def action_of(node: Node, kind: type[A]) -> A:
    assert isinstance(node.action, kind)
    return node.action


class Move(NamedTuple):
    """A load or a store, with its tensor."""

    context: Context
    node: Node
    action: nodes.Load | nodes.Store
    port: Port

    @property
    def element(self) -> str:
        return self.node.dtype.cpp

    @property
    def is_load(self) -> bool:
        return isinstance(self.action, nodes.Load)

    def stride(self, axis: str) -> str:
        """The tensor's stride along that axis of the product."""
        return stride(self.port, (plain_axes(self.action.view) or {}).get(axis))

    def visitor(self, cpp_type: str, arguments: Braces = (), **fields: Any) -> Visitor:
        name = type_name(type(self.action).__name__, self.port.member.name)
        return Visitor(name, cpp_type, arguments, port=self.port, **fields)


def of_move(implementation: Callable[[Move], Visitor]) -> Implementation:
    def of_node(context: Context, node: Node) -> Visitor:
        assert isinstance(node.action, nodes.Load | nodes.Store)
        return implementation(
            Move(context, node, node.action, context.interface.port_of(node.action))
        )

    return of_node


def _number(context: Context, node: Node) -> tuple[str, str]:
    """The name and the value of a scalar that the host knows."""
    if isinstance(node.action, nodes.Scalar):
        member = context.interface.arguments[node.action.argument].member
        return type_name("scalar", member.name), f"args.{member.name}"
    size = cpp.size(action_of(node, nodes.SizeOf).size, "args")
    return type_name(context.labels[node]), f"{cpp.fragment_type(node.dtype)}({size})"


def scalar_broadcasts(template: str) -> Implementations:
    """Scalars by value and by address. CUTLASS's node has the same form on SM80 and SM100."""

    def by_value(context: Context, node: Node) -> Visitor:
        name, value = _number(context, node)
        return Visitor(name, f"{template}<{cpp.fragment_type(node.dtype)}>", ((value,), (), ()))

    def by_address(move: Move) -> Visitor:
        default = () if move.port.spec.default is None else (absent_element(move.port),)
        kind = f"{template}<{move.element}, cute::Stride<_0, _0, _{move.stride('l')}>>"
        return move.visitor(kind, (default, (address(move.port),), ()))

    return {
        (nodes.Scalar, None): by_value,
        (nodes.SizeOf, None): by_value,
        (nodes.Load, Access.SCALAR): of_move(by_address),
    }


def _value(context: Context, node: Node) -> Visitor:
    name, value = _number(context, node)
    return Visitor(name, f"evt::Value<{cpp.fragment_type(node.dtype)}>", (value,), is_op=True)


def _coordinate(context: Context, node: Node) -> Visitor:
    axis = action_of(node, nodes.Coordinate).axis
    return Visitor(type_name("coordinate", axis), f"evt::Coordinate<'{axis}'>", is_op=True)


def _compute(context: Context, node: Node) -> Visitor:
    name = context.functor_names.claim(type_name(context.labels[node]))
    fused, fast_math = action_of(node, nodes.Fused), context.fast_math
    context.functors[node] = make_functor(name, fused, context.labels, fast_math=fast_math)
    return Visitor(f"Compute{name}", f"evt::Compute<math::{name}>", is_op=True)


def _pick(context: Context, node: Node) -> Visitor:
    parity = action_of(node, nodes.Pick).parity
    return Visitor(type_name("pick", context.labels[node]), f"evt::Pick<{parity}>", is_op=True)


def _interleave(context: Context, node: Node) -> Visitor:
    return Visitor(type_name("interleave", context.labels[node]), "evt::Interleave", is_op=True)


@of_move
def _direct(move: Move) -> Visitor:
    context, node, action, port = move
    # A finisher's threads hold one element each.
    vector = vector_length(action.view, port.spec) if node in context.graph.gemm_nodes else 1
    return move.visitor(
        f"evt::{type(action).__name__}<{move.element}, {context.view(move, action.view)}, "
        f"/*kVector=*/{vector}, /*kWidth=*/{direct_width(action)}>",
        (tensor(port), absent(port)) if move.is_load else tensor(port),
        alignment=Alignment(vector, whole_runs=True),
        is_op=True,
    )


def reducer_type(reducer: Reducer, reduction: Node) -> str:
    return f"{reducer.cpp}<{cpp.fragment_type(reduction.operands[0].dtype)}>"


def _flags(**flags: bool | str) -> str:
    """A string is a condition in C++."""
    spelled: dict[bool | str, str] = {True: "true", False: "false"}
    return ", ".join(f"/*{name}=*/{spelled.get(flag, flag)}" for name, flag in flags.items())


def _reduce_group(context: Context, node: Node) -> Visitor:
    action = action_of(node, nodes.ReduceGroup)
    columns = context.graph.product.n.constant or 0
    sizes = f"/*kWidth=*/{action.width}" + f", /*kEnd=*/{columns}" * (0 < columns < action.width)
    return Visitor(
        type_name("group", context.labels[node]),
        f"evt::ReduceGroup<{reducer_type(action.reducer, node)}, {sizes}>",
        is_op=True,
    )


def _partial(context: Context, node: Node) -> Visitor:
    action = action_of(node, nodes.Partial)
    reduction, member = action.reduction, context.slots[action.slot]
    in_tile = reduction.axes if reduction.domain is None else ""
    condition = f"evt::kIsWholeTiles<Tiling, {reduction.block}>" if reduction.block else True
    flags = _flags(kOverRows="m" in in_tile and condition, kOverColumns="n" in in_tile)
    return Visitor(
        type_name("reduce", member),
        f"evt::Partial<{reducer_type(reduction.reducer, node)}, Sizes, {flags}>",
        (f"scratch.{member}", "sizes"),
        is_op=True,
    )


def _finish(context: Context, node: Node) -> Visitor:
    action = action_of(node, nodes.Finish)
    source, member = context.partials[action.slot], context.slots[action.slot]
    reduction = action_of(source, nodes.Partial).reduction
    axes = reduction.axes
    flags = _flags(kOverL="l" in axes, kOverRows="m" in axes, kOverColumns="n" in axes)
    reducer, (rows, given) = reducer_type(reduction.reducer, source), _own_rows(context, reduction)
    reader = "evt::Peak" if action.peak else reducer if rows else None
    return Visitor(
        type_name("peak_of" if action.peak else "finish", member),
        f"evt::Finish<{', '.join(filter(None, (reducer, flags, reader, rows)))}>",
        (f"scratch.{member}", *given),
        is_op=True,
    )


def _own_rows(context: Context, reduction: nodes.ReduceAxes) -> tuple[str | None, Braces]:
    """The type that tells `Finish` a point's rows of partials, if not all, and its arguments."""
    if block := reduction.block:
        partials = block if reduction.domain else f"evt::partial_rows<Tiling, {block}>({block})"
        return f"evt::BlockRows</*kBlock=*/{block}, /*kPartialRows=*/{partials}>", ()
    if reduction.by_group and (offsets := context.graph.product.extra("offsets")):
        offset = offsets.dtype.cpp
        rows = f"GroupRows<{offset}>" if reduction.domain else f"GroupBands<{offset}, Tiling>"
        extent = ("int(args.m)", "int(args.n)"), f"static_cast<{offset} const*>(args.offsets)"
        return f"evt::{rows}", ((extent,),)
    return None, ()


# evt's own ops. A finisher has only these, and each family adds CUTLASS's nodes.
OPS: Implementations = {
    (nodes.Scalar, None): _value,
    (nodes.SizeOf, None): _value,
    (nodes.Coordinate, None): _coordinate,
    (nodes.Fused, None): _compute,
    (nodes.Pick, None): _pick,
    (nodes.Interleave, None): _interleave,
    (nodes.Load, Access.DIRECT): _direct,
    (nodes.Store, Access.DIRECT): _direct,
    (nodes.ReduceGroup, None): _reduce_group,
    (nodes.Partial, None): _partial,
    (nodes.Finish, None): _finish,
}
