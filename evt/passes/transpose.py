"""For `differentiate`: carries cotangents from the stores back to the loads and the product.

This works on the element form, where views need no rule: a store's cotangent is a load through the
same view. So whatever could be fused forwards has its cotangents in the threads that need them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from evt.ir import nodes
from evt.ir.dims import Dim
from evt.ir.dtypes import Kind, f32
from evt.ir.graph import Graph, Product
from evt.ir.index import Index
from evt.ir.nodes import Node
from evt.ir.ops import OPS
from evt.ir.reducers import AMAX, AMIN, SUM, Reducer
from evt.ir.views import Bound, View
from evt.passes.elements import Elements, apply, constant, select
from evt.passes.formulas import Reduce, through_op, through_reduction
from evt.passes.propagate import cast

_ZERO = constant(0.0, f32)


class Cotangent(NamedTuple):
    value: Node
    # Where it counts; None for everywhere. Elsewhere, as outside a slice, the function's values
    # are arbitrary, so a cotangent of zero would not do: a NaN would survive being multiplied.
    live: Node | None = None
    # This many neighbouring columns hold the same cotangent, which counts once.
    width: int = 1

    def within(self, condition: Node | None) -> "Cotangent":
        if self.live is None or condition is None:
            return self._replace(live=self.live or condition)
        return self._replace(live=apply("and", self.live, condition))

    @property
    def masked(self) -> Node:
        return self.value if self.live is None else select(self.live, self.value, _ZERO)


def axes_of(product: Product, domain: str | None) -> str:
    return ("lmn" if product.is_batched else "mn") if domain is None else domain


def kept_axes(product: Product, reduction: nodes.ReduceAxes) -> str:
    return "".join(x for x in axes_of(product, reduction.domain) if x not in reduction.axes)


def varying_nodes(graph: Graph, wanted: Collection[int | None]) -> set[Node]:
    """The floats that depend on a wanted argument. None stands for the product."""
    varying: set[Node] = set()
    for node in graph.nodes:
        match node.action:
            case nodes.Accumulator():
                varies = None in wanted
            case nodes.Load(argument):
                varies = argument in wanted
            case _:
                varies = not varying.isdisjoint(node.operands)
        if varies and node.dtype.kind is Kind.FLOAT:
            varying.add(node)
    return varying


class Transposer:
    def __init__(self, graph: Graph, wanted: Collection[int | None]) -> None:
        self._graph = graph
        self._varying = varying_nodes(graph, wanted)
        self._elements = Elements()
        self._conditions: dict[tuple[Bound, ...], Node | None] = {(): None}
        # A value that several stages use has a cotangent in the domain of each.
        self._pending: dict[Node, dict[str | None, Cotangent]] = defaultdict(dict)

    def seed(self, store: Node, action: nodes.Store, argument: int) -> None:
        """Take the cotangent of what `store` writes from an argument."""
        value, *lookups = store.operands
        load = Node(nodes.Load(argument, action.view), tuple(lookups), store.dtype)
        named = {f"i{j}": self._elements.lookup(x) for j, x in enumerate(lookups)}
        live = self.inside(action.view.substitute(named) if named else action.view)
        self._send(value, action.domain, Cotangent(cast(load, f32), live, action.width))

    def run(self) -> Iterator[tuple[Node, str | None, Cotangent]]:
        """The cotangents of the product and of the wanted loads, each with its domain."""
        for node in reversed(self._graph.nodes):
            arrived = self._pending.pop(node, {})
            if arrived and isinstance(node.action, nodes.ReduceAxes):
                self._through_axes(node, node.action, arrived)
                continue
            for domain, cotangent in arrived.items():
                named = cotangent._replace(value=_named_after(node, cotangent.value))
                if isinstance(node.action, nodes.Accumulator | nodes.Load):
                    yield node, domain, named
                    continue
                for operand, onward in zip(node.operands, self._through(node, named), strict=True):
                    self._send(operand, domain, onward)

    def inside(self, view: View) -> Node | None:
        return self._condition(view.bounds)

    def narrowed(self, cotangent: Cotangent, width: int = 1) -> Cotangent:
        """The same cotangent, left to the first `width` of the columns that hold it."""
        if cotangent.width == width:
            return cotangent
        place = Index.of(self._graph.product.axes[2]) % cotangent.width
        is_first = self._condition((Bound(place, Dim.of(width)),))
        return cotangent.within(is_first)._replace(width=width)

    def _condition(self, bounds: tuple[Bound, ...]) -> Node | None:
        if bounds not in self._conditions:
            self._conditions[bounds] = self._elements.inside(bounds)
        return self._conditions[bounds]

    def _send(self, node: Node, domain: str | None, cotangent: Cotangent | None) -> None:
        if cotangent is not None and node in self._varying:
            earlier = self._pending[node].get(domain)
            self._pending[node][domain] = self._add(earlier, cotangent) if earlier else cotangent

    def _add(self, left: Cotangent, right: Cotangent) -> Cotangent:
        width = min(left.width, right.width)
        left, right = self.narrowed(left, width), self.narrowed(right, width)
        if left.live is right.live:
            return left._replace(value=_plus(left.value, right.value))
        live = left.live and right.live and apply("or", left.live, right.live)
        return Cotangent(_plus(left.masked, right.masked), live, width)

    def _through(self, node: Node, cotangent: Cotangent) -> Iterable[Cotangent | None]:
        match node.action:
            case nodes.Cast():
                return [cotangent]
            case nodes.Pointwise(op) if op is OPS["where"]:
                # Bounds have become such nodes, so the side that is not taken may be arbitrary.
                chosen = node.operands[0]
                return None, cotangent.within(chosen), cotangent.within(apply("invert", chosen))
            case nodes.Pointwise(op):
                values = through_op(op, cotangent.value, node)
                return (None if x is None else cotangent._replace(value=x) for x in values)
            case nodes.Pick(parity):
                value, live, _ = self._widened(cotangent, 2)
                columns = (_ZERO, value) if parity else (value, _ZERO)
                return [Cotangent(Node(nodes.Interleave(), columns, f32), live)]
            case nodes.Interleave():
                value, live, _ = self.narrowed(cotangent)
                return (Cotangent(_pick(j, value), live and _pick(j, live), 2) for j in (0, 1))
            case nodes.ReduceGroup(reducer, width) as group:
                value, live, _ = self._widened(cotangent, width)
                over, (operand,) = partial(_reduced, group), node.operands
                return [Cotangent(through_reduction(reducer, value, node, operand, over), live)]
        raise AssertionError(f"{node.action} has no gradient rule")

    def _widened(self, cotangent: Cotangent, width: int) -> Cotangent:
        """The sum over each group of `width` columns."""
        if cotangent.width == width:
            return cotangent
        over = _over_pair if width == 2 else partial(_reduced, nodes.ReduceGroup(SUM, width))
        return self._summed(cotangent, over, across_columns=True)._replace(width=width)

    def _summed(self, cotangent: Cotangent, over: Reduce, *, across_columns: bool) -> Cotangent:
        live = cotangent.live and apply("gt", over(AMAX, cast(cotangent.live, f32)), _ZERO)
        each_once = self.narrowed(cotangent) if across_columns else cotangent
        return Cotangent(over(SUM, each_once.masked), live, each_once.width)

    def _through_axes(
        self, node: Node, action: nodes.ReduceAxes, arrived: dict[str | None, Cotangent]
    ) -> None:
        kept, parts = kept_axes(self._graph.product, action), []
        for domain, part in arrived.items():
            if spread := "".join(x for x in axes_of(self._graph.product, domain) if x not in kept):
                over = partial(_reduced, nodes.ReduceAxes(SUM, spread, domain))
                parts.append(self._summed(part, over, across_columns="n" in spread))
            else:
                parts.append(part)
        total = reduce(self._add, parts)

        value, (operand,) = total.value, node.operands
        if action.axes:
            compared = operand
            if action.reducer in (AMAX, AMIN) and action.domain is not None:
                # Kept in memory, so that each stage compares the very same bits.
                compared = _reduced(replace(action, axes=""), AMAX, operand)
            value = through_reduction(
                action.reducer, value, node, compared, partial(_reduced, action)
            )
        self._send(operand, action.domain, total._replace(value=value))


def _reduced(like: nodes.ReduceGroup | nodes.ReduceAxes, reducer: Reducer, value: Node) -> Node:
    return Node(replace(like, reducer=reducer), (value,), f32, name=reducer.name)


def _over_pair(reducer: Reducer, value: Node) -> Node:
    return apply("add" if reducer is SUM else "maximum", _pick(0, value), _pick(1, value))


def _pick(parity: int, value: Node) -> Node:
    if isinstance(value.action, nodes.Interleave):
        return value.operands[parity]
    return Node(nodes.Pick(parity), (value,), value.dtype)


def _plus(left: Node, right: Node) -> Node:
    def add(x: Node, y: Node) -> Node:
        return y if x is _ZERO else x if y is _ZERO else apply("add", x, y)

    if left.action == right.action == nodes.Interleave():
        return Node(left.action, tuple(map(add, left.operands, right.operands)), f32)
    return add(left, right)


def _named_after(node: Node, value: Node) -> Node:
    if node.name is None or value.name is not None or not value.operands:
        return value
    return replace(value, name=f"d_{node.name}", location=node.location)
