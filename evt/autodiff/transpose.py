"""For `differentiate`: carries cotangents from the stores back to the loads and the product.

This works on the element form, where views need no rule: a store's cotangent is a load through the
same view. So whatever could be fused forwards has its cotangents in the threads that need them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from evt.autodiff.formulas import Reduce, through_op, through_reduction
from evt.ir import OPS, Graph, Node, nodes
from evt.ir.dims import Dim
from evt.ir.dtypes import Kind, f32
from evt.ir.index import Index
from evt.ir.product import Product
from evt.ir.reducers import AMAX, AMIN, MAX, SHIFTED_LOGSUMEXP, SUM, Reducer
from evt.ir.views import Bound, View
from evt.passes.arithmetic import apply, constant, select
from evt.passes.fold_loads import Elements
from evt.passes.propagate import cast

_ZERO = constant(0.0, f32)


# Booleans that all have to hold.
Conditions = tuple[Node, ...]


class Cotangent(NamedTuple):
    value: Node
    # Where it counts. Elsewhere, as outside a slice, the function's values are arbitrary, so a
    # cotangent of zero would not do: a NaN would survive being multiplied.
    live: Conditions = ()
    # This many neighbouring columns hold the same cotangent, which counts once.
    width: int = 1

    def within(self, *conditions: Node) -> "Cotangent":
        return self._replace(live=tuple(dict.fromkeys((*self.live, *conditions))))

    def given(self, conditions: Collection[Node]) -> "Cotangent":
        return self._replace(live=tuple(x for x in self.live if x not in conditions))

    @property
    def masked(self) -> Node:
        return select(_all(self.live), self.value, _ZERO) if self.live else self.value


def kept_axes(product: Product, reduction: nodes.ReduceAxes) -> str:
    return reduction.kept(product.axes_of(reduction.domain))


def axes_beyond(product: Product, domain: str | None, kept: Collection[str]) -> str:
    """What to reduce in a domain to leave `kept`. Along a grouped product's rows, l changes too."""
    axes = "".join(x for x in product.axes_of(domain) if x not in kept)
    return "l" * (product.grouped and "m" in axes and "l" not in kept) + axes


def reduced_over(
    product: Product, axes: str, domain: str | None, reducer: Reducer, value: Node, *_: Node
) -> Node:
    """With a reducer that can reduce its own results.

    A grouped product's rows go group by group, and then the groups do, if `axes` has l.
    """
    if not (product.grouped and "m" in axes):
        return _reduced(nodes.ReduceAxes(reducer, axes, domain), reducer, value)
    rows = nodes.ReduceAxes(reducer, axes.removeprefix("l"), domain, by_group=True)
    each = _reduced(rows, reducer, value)
    return (
        reduced_over(product, "l", kept_axes(product, rows), reducer, each) if "l" in axes else each
    )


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
        self._conditions: dict[Bound, Node] = {}
        self._bounds: dict[Node, Bound] = {}
        # A value that several phases use has a cotangent in the domain of each.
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

    def inside(self, view: View) -> Conditions:
        return tuple(map(self._condition, view.where().bounds))

    def narrowed(self, cotangent: Cotangent, width: int = 1) -> Cotangent:
        """The same cotangent, left to the first `width` of the columns that hold it."""
        if cotangent.width == width:
            return cotangent
        place = Index.of(self._graph.product.axes[2]) % cotangent.width
        is_first = self._condition(Bound(place, Dim.of(width)))
        return cotangent.within(is_first)._replace(width=width)

    def _condition(self, bound: Bound) -> Node:
        if bound not in self._conditions:
            self._conditions[bound] = self._elements.inside((bound,))
            self._bounds[self._conditions[bound]] = bound
        return self._conditions[bound]

    def _steady(self, live: Conditions, axes: str, width: int | None = None) -> Conditions:
        """Those that plainly do not change along `axes`, or within runs of `width` columns."""
        column = Index.of(self._graph.product.axes[2])

        def is_steady(index: Index, limit: Dim) -> bool:
            if width is None or index.terms != column.terms:
                return index.variables <= set("lmn") - set(axes)
            return Dim.of(width).divides(index.offset) and Dim.of(width).divides(limit)

        return tuple(x for x in live if x in self._bounds and is_steady(*self._bounds[x]))

    def _send(self, node: Node, domain: str | None, cotangent: Cotangent | None) -> None:
        if cotangent is not None and node in self._varying:
            earlier = self._pending[node].get(domain)
            self._pending[node][domain] = self._add(earlier, cotangent) if earlier else cotangent

    def _add(self, left: Cotangent, right: Cotangent) -> Cotangent:
        width = min(left.width, right.width)
        left, right = self.narrowed(left, width), self.narrowed(right, width)
        shared = tuple(x for x in left.live if x in right.live)
        left, right = left.given(shared), right.given(shared)
        total = Cotangent(_plus(left.masked, right.masked), shared, width)
        if not left.live or not right.live or _are_opposite(left.live, right.live):
            return total
        return total.within(apply("or", _all(left.live), _all(right.live)))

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
                steady = self._steady(live, "n", 2)
                return (
                    Cotangent(pick(j, value), steady, 2).within(
                        *(pick(j, x) for x in live if x not in steady)
                    )
                    for j in (0, 1)
                )
            case nodes.ReduceGroup(reducer, width) as group:
                value, live, _ = self._widened(cotangent, width)
                over = partial(_reduced, group)
                onward = through_reduction(reducer, value, node, node.operands, over)
                return [Cotangent(onward, live), *(None for _ in node.operands[1:])]
        raise AssertionError(f"{node.action} has no gradient rule")

    def _widened(self, cotangent: Cotangent, width: int) -> Cotangent:
        """The sum over each group of `width` columns."""
        if cotangent.width == width:
            return cotangent
        over = _over_pair if width == 2 else partial(_reduced, nodes.ReduceGroup(SUM, width))
        return self._summed(cotangent, over, "n", width)._replace(width=width)

    def _summed(
        self, cotangent: Cotangent, over: Reduce, axes: str, width: int | None = None
    ) -> Cotangent:
        """The sum along `axes`, or within runs of `width` columns. It counts if any part does."""
        steady = self._steady(cotangent.live, axes, width)
        parts = cotangent.given(steady)
        each_once = self.narrowed(parts) if "n" in axes else parts
        total = Cotangent(over(SUM, each_once.masked), steady, each_once.width)
        if not parts.live:
            return total
        return total.within(apply("gt", over(AMAX, cast(_all(parts.live), f32)), _ZERO))

    def _through_axes(
        self, node: Node, action: nodes.ReduceAxes, arrived: dict[str | None, Cotangent]
    ) -> None:
        product = self._graph.product
        kept, parts = kept_axes(product, action), []
        for domain, part in arrived.items():
            if spread := axes_beyond(product, domain, kept):
                over = partial(reduced_over, product, spread, domain)
                parts.append(self._summed(part, over, spread))
            else:
                parts.append(part)
        total = reduce(self._add, parts)
        if action.block:  # Only a block's first row has its cotangent.
            over = partial(_reduced, replace(action, domain=kept))
            total = self._summed(total, over, "m")

        value, (operand, *positions) = total.value, node.operands
        if action.axes:
            compared = operand
            if action.reducer in (AMAX, AMIN) and action.domain is not None:
                # Kept in memory, so that each phase compares the very same bits.
                compared = _reduced(replace(action, axes="", by_group=False), AMAX, operand)
            may_have_it = action.reducer in (SHIFTED_LOGSUMEXP, MAX)
            find = self._forward_reduction if may_have_it else _reduced
            operands = compared, *positions
            value = through_reduction(action.reducer, value, node, operands, partial(find, action))
        self._send(operand, action.domain, total._replace(value=value))

    def _forward_reduction(self, like: nodes.ReduceAxes, reducer: Reducer, *operands: Node) -> Node:
        """The forward pass's own, if it has one: that is saved, and a new one takes another run."""
        new = _reduced(like, reducer, *operands)
        same = (x for x in self._graph.nodes if (x.action, x.operands) == (new.action, operands))
        return next(same, new)


def _all(conditions: Conditions) -> Node:
    return reduce(partial(apply, "and"), conditions)


def _are_opposite(left: Conditions, right: Conditions) -> bool:
    """Whether they are the two sides of one `where`."""
    return any(
        len(x) == 1 and x[0].action == nodes.Pointwise(OPS["invert"]) and x[0].operands == y
        for x, y in ((left, right), (right, left))
    )


def _reduced(like: nodes.ReduceGroup | nodes.ReduceAxes, reducer: Reducer, *operands: Node) -> Node:
    return Node(
        replace(like, reducer=reducer), operands, reducer.result_type(f32), name=reducer.name
    )


def _over_pair(reducer: Reducer, value: Node, *_: Node) -> Node:
    return apply("add" if reducer is SUM else "maximum", pick(0, value), pick(1, value))


def pick(parity: int, value: Node) -> Node:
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
