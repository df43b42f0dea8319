"""Recognises a function that gives only values for each row, and sums of those over all rows.

Each chunk of the product's rows can then be computed, used for all gradients, and dropped. Those of
a single sum are known in the forward pass, but for one factor: its cotangent.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from evt.autodiff.transpose import varying_nodes
from evt.ir import OPS, Graph, Node, nodes
from evt.ir.dims import Dim, Guard, Shape, volume
from evt.ir.dtypes import f32
from evt.ir.graph import rewrite, walk
from evt.ir.index import Index
from evt.ir.reducers import SUM
from evt.ir.resize import substituted
from evt.ir.spec import Parameter, Spec
from evt.ir.views import View

_M = Dim.of("m")


class RowSum(NamedTuple):
    # Gives the factors that depend on all rows, such as the count that a mean divides by. It does
    # not use the product, and may have no results.
    factors: Graph
    # Takes those as further arguments. Over all chunks its scalars add up to the whole's, and its
    # other results join. Both graphs may take an argument with its leading axes flattened.
    chunk: Graph
    loss: int | None  # The scalar result that has a gradient, if there is just one.


def row_axis(shape: Shape) -> int | None:
    """The axis of a tensor of a `RowSum` that has the rows, as its last factor."""
    return next((axis for axis, size in enumerate(shape) if "m" in size.symbols), None)


def as_row_sum(graph: Graph, wanted: Collection[int | None]) -> RowSum | None:
    """Of a graph in the element form."""
    graph = reduce(_with_rows_on_one_axis, range(len(graph.arguments)), graph)
    if not _takes_any_rows(graph):
        return None
    varying = varying_nodes(graph, wanted)
    # What is the same in a chunk as in the whole; what adds up; and what cannot be had beforehand.
    local, sums, late = set[Node](), set[Node](), set(varying)
    for node in graph.nodes:
        if isinstance(node.action, nodes.Accumulator) or not late.isdisjoint(node.operands):
            late.add(node)
        if local.issuperset(node.operands) and _is_local(graph, node):
            local.add(node)
        elif node in late and _adds_up(node, local, sums, late):
            sums.add(node)

    stores = graph.find(nodes.Store)
    for node, store in stores:
        spec = graph.spec_of(store)
        is_by_row = node in local and row_axis(spec.shape) is not None and store.domain is not None
        is_total = not spec.shape and spec.dtype is f32 and node.operands[0] in sums
        if not (is_by_row or is_total):
            return None
    losses = [x.result for node, x in stores if node in varying and node not in local]
    used = walk(graph.roots, enter=late.__contains__)
    factors = [x for x in used if x not in local and x not in late]
    return _split(graph, factors, losses[0] if len(losses) == 1 else None)


def _with_rows_on_one_axis(graph: Graph, position: int) -> Graph:
    """Of the axes of `labels` in `labels.flatten()`, only the product is known to be the rows."""
    old, rows = graph.arguments[position].spec, graph.product.l * graph.product.m
    equal = [{x.left, x.right} for x in graph.guards if x.relation == "=="]
    cuts = (x for x in range(2, len(old.shape) + 1) if {volume(old.shape[:x]), rows} in equal)
    if not (cut := next(cuts, 0)) or not all(size.symbol for size in old.shape[:cut]):
        return graph
    own, rest = volume(old.shape[:cut]).symbols, old.shape[cut:]
    if len(own - rows.symbols) < cut or old.flexible or old.default is not None:
        return graph
    flatten = View.reshape(old.shape, (volume(old.shape[:cut]), *rest))
    # Where nothing but that product matters, this leaves none of its factors.
    sizes = {str(old.shape[0].symbol): rows / volume(old.shape[1:cut])}
    symbols: set[str] = set()

    def rule(node: Node) -> Node:
        match action := node.action:
            case nodes.Load(view=view) | nodes.Store(view=view):
                is_own = isinstance(action, nodes.Load) and action.argument == position
                view = (view.then(flatten) if is_own else view).substitute({}, sizes)
                symbols.update(view.symbols)
                return node.derive(replace(action, view=view), *node.operands)
            case nodes.SizeOf(size):
                symbols.update(size.substitute(sizes).symbols)
                return node.derive(nodes.SizeOf(size.substitute(sizes)))
        return node

    arguments = list(graph.arguments)
    arguments[position] = replace(arguments[position], spec=Spec.dense(old.dtype, (rows, *rest)))
    flat = substituted(replace(graph.rewrite(rule), arguments=tuple(arguments)), sizes)
    symbols.update(*(size.symbols for x in (*flat.inputs, *flat.results) for size in x.spec.shape))
    # The whole call has met the other guards.
    guards = tuple(guard for guard in flat.guards if own.isdisjoint(guard.symbols))
    is_sound = own.isdisjoint(symbols) and flat.product == graph.product
    return replace(flat, guards=guards, bindings=graph.bindings) if is_sound else graph


def _takes_any_rows(graph: Graph) -> bool:
    def is_cut(spec: Spec) -> bool:
        sizes = [size / _M for size in spec.shape if "m" in size.symbols]
        are_multiples = all(x.is_whole and "m" not in x.symbols for x in sizes)
        return len(sizes) <= 1 and are_multiples and not spec.flexible and spec.default is None

    def allows_fewer(guard: Guard) -> bool:
        is_limit = guard.relation == ">=" and "m" not in guard.left.symbols
        return "m" not in guard.symbols or (is_limit and guard.right.is_nonnegative)

    product = graph.product
    return (
        product.m == product.a.shape[-2] == _M
        and product.shares_b
        and all(row_axis(x.spec.shape) is None for x in product.operands[1:])
        and all(is_cut(x.spec) for x in (*graph.inputs, *graph.results))
        and all(map(allows_fewer, graph.guards))
    )


def _is_local(graph: Graph, node: Node) -> bool:
    match action := node.action:
        case nodes.Load() | nodes.Store():
            return _follows_rows(action.view, row_axis(graph.spec_of(action).shape))
        case nodes.Coordinate(axis):
            return axis != "m"
        case nodes.SizeOf(size):
            return "m" not in size.symbols
        case nodes.ReduceAxes():
            return "m" not in action.axes
    return True


def _follows_rows(view: View, axis: int | None) -> bool:
    if axis is not None:
        outer, row = view.coordinates[axis].split(_M)
        if row != Index.of(view.axes[1]):
            return False
        view = view.along(axis, outer)
    return "m" not in view.variables | view.symbols


def _adds_up(node: Node, local: set[Node], sums: set[Node], late: set[Node]) -> bool:
    def is_factor(operand: Node) -> bool:
        return operand in local or operand not in late

    match node.action, node.operands:
        case nodes.ReduceAxes(reducer, block=0), [operand]:
            return reducer is SUM and operand in local
        case nodes.Pointwise(op), operands if op in (OPS["add"], OPS["sub"], OPS["neg"]):
            return sums.issuperset(operands)
        case nodes.Pointwise(op), [left, right] if op in (OPS["mul"], OPS["div"]):
            is_swapped = op is OPS["mul"] and right in sums
            return is_factor(left) if is_swapped else left in sums and is_factor(right)
    return False


def _split(graph: Graph, factors: list[Node], loss: int | None) -> RowSum:
    single = graph.product.plain_view("")
    parameters = tuple(Parameter(f"factor{j}", Spec.dense(f32, ())) for j in range(len(factors)))
    stores = (x.derive(nodes.Store(j, single, 1, ""), x) for j, x in enumerate(factors))
    first = len(graph.arguments)
    loads = {x: x.derive(nodes.Load(j, single)) for j, x in enumerate(factors, first)}
    roots = rewrite(graph.roots, lambda node, old: loads.get(old, node))
    return RowSum(
        replace(graph, results=parameters, roots=tuple(stores)),
        replace(graph, arguments=(*graph.arguments, *parameters), roots=roots),
        loss,
    )
