"""Derives an epilogue's backward pass, as another epilogue of the same product.

A reduction over whole axes cannot feed a tile of the kernel that computes it. Those of the forward
pass are *saved*: the forward kernel stores them too. Those that only the backward pass has are
*carried*: they are both results and arguments of its kernel, which runs until they are all known.
The product may be saved too. It is then *kept*, and the backward kernel does not multiply.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import NamedTuple

from evt.autodiff.transpose import (
    Cotangent,
    Transposer,
    axes_beyond,
    kept_axes,
    pick,
    reduced_over,
    varying_nodes,
)
from evt.ir import Node, nodes
from evt.ir.dims import ONE, ZERO, Dim, Shape, volume
from evt.ir.dtypes import DType, bf16, f32
from evt.ir.errors import FusionError
from evt.ir.graph import Graph, rewrite, uses_l, walk
from evt.ir.index import Index
from evt.ir.pairing import Pairing
from evt.ir.product import Product
from evt.ir.reducers import SUM
from evt.ir.sizes import PRODUCT_SIZES
from evt.ir.spec import Parameter, Spec
from evt.ir.views import View
from evt.passes.propagate import cast


class Term(NamedTuple):
    """One summand of a gradient."""

    argument: int | None  # None for the product.
    # Its place among the backward kernel's results, or else among the cotangents.
    position: int
    is_cotangent: bool = False
    # If not None, the term has the shape of this view's axes. Each of its elements is to be added
    # to the argument's at the view's one, row-major coordinate.
    scatter: View | None = None


@dataclass(frozen=True)
class Backward:
    graph: Graph  # In the element form. It has no results if no term needs a kernel.
    terms: tuple[Term, ...]
    # What the graph's first arguments are, in this order, by their positions in the forward pass.
    arguments: tuple[int, ...]
    cotangents: tuple[int, ...]
    saved: tuple[int, ...]
    kept: int | None  # The product's place among the graph's arguments.
    # How many of its last arguments are the last results of the run before, and how many runs.
    carried: int
    runs: int


def differentiate(
    graph: Graph, wanted: Collection[int | None], given: Collection[int], keeps: bool
) -> Backward:
    """The backward pass of a graph in the element form.

    `wanted` has the arguments that need a gradient, with None for the product, and `given` the
    results that have a cotangent. `keeps` says whether the product may be saved.
    """
    return _Assembler(graph, wanted, given).finish(keeps)


def differentiable_results(graph: Graph, wanted: Collection[int | None]) -> frozenset[int]:
    varying = varying_nodes(graph, wanted)
    return frozenset(store.result for node, store in graph.find(nodes.Store) if node in varying)


def kept_type(product: Product) -> DType:
    """Never f16, whose range may not hold sums that the function goes on to scale down."""
    return bf16 if product.a.dtype is bf16 else product.accumulator


def with_saved(graph: Graph, saved: Sequence[int]) -> Graph:
    """The forward pass, with the nodes at these positions as further results."""
    values, results, roots = [graph.nodes[x] for x in saved], [*graph.results], [*graph.roots]
    kept = [node for node in values if _is_product(node)]

    def rounded(node: Node, _: Node) -> Node:
        """Saved reductions have to be of the very numbers that the backward pass will see."""
        return cast(cast(node, kept_type(graph.product)), node.dtype) if node in kept else node

    for node, value in zip(values, rewrite(tuple(values), rounded), strict=True):
        parameter, view, domain = _in_memory(graph.product, node, "saved")
        store, dtype = nodes.Store(len(results), view, 1, domain), parameter.spec.dtype
        roots.append(node.derive(store, node if node in kept else value, dtype=dtype))
        results.append(parameter)
    return replace(graph, results=tuple(results), roots=tuple(roots))


def overwritable(backward: Backward) -> dict[int, int]:
    """The result `d_acc` and the kept product, if each element is read before it is written."""
    graph = backward.graph
    own = [x.position for x in backward.terms if x.argument is None and not x.is_cotangent]
    if backward.kept is None or backward.runs > 1:
        return {}
    kept = graph.arguments[backward.kept].spec
    return {
        store.result: backward.kept
        for node, store in graph.find(nodes.Store)
        if store.result in own and store.width == 1 and graph.spec_of(store) == kept
        if backward.kept in map(_argument_of, walk([node]))
    }


class _Assembler:
    def __init__(
        self, graph: Graph, wanted: Collection[int | None], given: Collection[int]
    ) -> None:
        self._graph, self._product = graph, graph.product
        # All that the kernel might read: arguments, cotangents, and then what is saved or carried.
        self._readable = [*graph.arguments, *map(_gradient_of, graph.results)]
        self._results: list[Parameter] = []
        self._stores: list[Node] = []
        self._final: set[Node] = set()  # The reductions that are gradients, and feed nothing.

        self._transposer = Transposer(graph, wanted)
        for node, store in graph.find(nodes.Store):
            if store.result in given:
                self._transposer.seed(node, store, len(graph.arguments) + store.result)
        sources = list(self._transposer.run())
        self._term_counts = Counter(_argument_of(node) for node, _, _ in sources)
        self._terms = tuple(self._term(*source) for source in sources)

    def _term(self, node: Node, domain: str | None, cotangent: Cotangent) -> Term:
        product, argument = self._product, _argument_of(node)
        if isinstance(node.action, nodes.Load):
            parameter, view = self._graph.arguments[node.action.argument], node.action.view
        else:
            parameter = Parameter("acc", Spec.dense(product.a.dtype, product.shape))
            view = product.plain_view(product.axes_of(None))
            if product.pairing:
                return self._unpaired(product.pairing, view, cotangent)
        if node.operands:
            raise FusionError(
                f"`{parameter.name}` requires grad, but a table that is indexed by a tensor has no "
                "gradient; detach it, or index it outside the epilogue and pass the rows",
                node.location,
            )

        shape, over = parameter.spec.shape, axes_beyond(product, domain, view.variables)
        # In a grouped product, the sum over each group's rows puts l in the place of m.
        all_axes = "l" * (product.grouped and "m" in over) + product.axes_of(domain)
        axes = "".join(axis for axis in all_axes if axis in view.variables)
        if "l" in view.variables and "l" not in axes:
            raise FusionError(
                f"`{parameter.name}` is read by both a row and its group, which has no gradient",
                node.location,
            )
        flat = view.then(View.reshape(shape, (volume(shape),)))
        is_direct = _is_one_to_one(flat, volume(shape), axes, cotangent.width)
        if not is_direct or "n" not in axes:
            cotangent = self._transposer.narrowed(cotangent)
        value = cotangent.within(*self._transposer.inside(view)).masked

        # An argument's gradient is zero in the rows of no group, whatever the cotangent has there.
        may_pass = is_direct and (argument is None or not product.grouped or "m" not in axes)
        if over:
            summand, value = value, reduced_over(product, over, domain, SUM, value)
            self._final.update(set(walk([value], enter=lambda x: x is not summand)) - {summand})
            domain = axes
        elif may_pass and (passed := self._bare_cotangent(value, view, shape)) is not None:
            return Term(argument, passed, is_cotangent=True)

        scatter = None
        if not is_direct:
            scatter = View(tuple(x for x in product.axes if x.name in axes), flat.coordinates)
            view, shape = product.plain_view(axes), product.extents(axes)
        is_last = is_direct and self._term_counts[argument] == 1 and not parameter.spec.flexible
        dtype = parameter.spec.dtype if is_last else f32
        store = nodes.Store(len(self._results), view, cotangent.width, domain)
        self._stores.append(Node(store, (value,), dtype, location=node.location))
        self._results.append(_dense(f"d_{parameter.name}", dtype, shape))
        return Term(argument, store.result, scatter=scatter)

    def _unpaired(self, pairing: Pairing, plain: View, cotangent: Cotangent) -> Term:
        """The product's term, with its columns back in the order of b's."""
        product, position = self._product, len(self._results)
        value = self._transposer.narrowed(cotangent).masked
        shape, views = product.shape, list(pairing.sources(plain))
        if pairing.period == product.n and pairing.rest == ZERO:
            # With an axis for the two halves, each ends at an edge of the tensor, as TMA needs.
            *rows, column = plain.coordinates
            shape = (*shape[:-1], Dim.of(2), pairing.distance)
            views = [(j, plain.at((*rows, Index.of(Dim.of(j)), column // 2))) for j in (0, 1)]
        for parity, view in views:
            store = nodes.Store(position, view.within("n", 2), 2, None)
            self._stores.append(Node(store, (pick(parity, value),), product.a.dtype))
        self._results.append(_dense("d_acc", product.a.dtype, shape))
        return Term(None, position)

    def _bare_cotangent(self, value: Node, view: View, shape: Shape) -> int | None:
        """The result whose cotangent, as it lies in memory, is `value` stored through `view`."""
        load = (value.operands[0] if isinstance(value.action, nodes.Cast) else value).action
        if not isinstance(load, nodes.Load) or load.view != view:
            return None
        result = load.argument - len(self._graph.arguments)
        return result if result >= 0 and self._graph.results[result].spec.shape == shape else None

    def finish(self, keeps: bool) -> Backward:
        graph = self._graph
        savable = (nodes.ReduceAxes, nodes.Accumulator) if keeps else (nodes.ReduceAxes,)
        forward = {x: j for j, x in enumerate(graph.nodes) if isinstance(x.action, savable)}
        used = list(walk(self._stores, enter=lambda node: node not in forward))
        saved = [node for node in used if node in forward]
        carried = [
            node
            for node in used
            if isinstance(node.action, nodes.ReduceAxes)
            and node not in forward
            and node not in self._final
        ]
        loads = {node: self._load(node, "saved") for node in saved}
        loads |= {node: self._load(node, "carried") for node in carried}

        # Each node with loads for the reductions that it uses, and the run in which it is right.
        cut: dict[Node, Node] = {}
        runs: dict[Node, int] = dict.fromkeys(saved, 1)
        for node in used:
            if node not in forward:
                cut[node] = node.with_operands(tuple(loads.get(x) or cut[x] for x in node.operands))
                runs[node] = max((runs[x] for x in node.operands), default=1) + (node in loads)
        roots = [*(cut[store] for store in self._stores), *(self._carry(cut[x]) for x in carried)]

        _check_groups_are_known(graph.product, roots)

        read = self._needed_arguments(roots)
        count, first_reduction = len(graph.arguments), len(graph.arguments) + len(graph.results)
        first_saved = len(read) - len(loads)
        return Backward(
            replace(
                graph,
                arguments=tuple(self._readable[position] for position in read),
                results=tuple(self._results),
                roots=_renumbered(roots, read),
            ),
            self._terms,
            arguments=tuple(x for x in read if x < count),
            cotangents=tuple(x - count for x in read if count <= x < first_reduction),
            saved=tuple(forward[node] for node in saved),
            kept=next((j for j, x in enumerate(saved, first_saved) if _is_product(x)), None),
            carried=len(carried),
            runs=max((runs[store] for store in self._stores), default=0),
        )

    def _load(self, node: Node, prefix: str) -> Node:
        parameter, view, _ = _in_memory(self._product, node, prefix)
        self._readable.append(parameter)
        load = nodes.Load(len(self._readable) - 1, view)
        return cast(node.derive(load, dtype=parameter.spec.dtype), node.dtype)

    def _carry(self, node: Node) -> Node:
        parameter, view, axes = _in_memory(self._product, node, "next")
        self._results.append(parameter)
        return node.derive(nodes.Store(len(self._results) - 1, view, 1, axes), node)

    def _needed_arguments(self, roots: Sequence[Node]) -> list[int]:
        """Those that are read, and those from whose shapes a launch learns a size."""
        actions = (node.action for node in walk(roots))
        read = {x.argument for x in actions if isinstance(x, nodes.Load | nodes.Scalar)}
        for position, parameter in enumerate(self._graph.arguments):
            if any(dim.symbols.difference(PRODUCT_SIZES) for dim in parameter.spec.shape):
                read.add(position)
        return sorted(read)


def _check_groups_are_known(product: Product, roots: Sequence[Node]) -> None:
    for node in walk(roots):
        if not isinstance(action := node.action, nodes.Store | nodes.ReduceAxes):
            continue
        if product.lacks_group(action.domain) and uses_l(node.operands):
            raise FusionError(
                "its gradient needs a row's group after a reduction along the row, where that is "
                "not known; apply the row's own factors before that reduction",
                node.location,
            )


def _renumbered(roots: Sequence[Node], arguments: Sequence[int]) -> tuple[Node, ...]:
    positions = {old: new for new, old in enumerate(arguments)}

    def rule(node: Node, _: Node) -> Node:
        if not isinstance(action := node.action, nodes.Load | nodes.Scalar):
            return node
        return node.derive(replace(action, argument=positions[action.argument]), *node.operands)

    return rewrite(tuple(roots), rule)


def _is_one_to_one(flat: View, size: Dim, axes: str, width: int) -> bool:
    """True only where each of `size` elements is at one point, or one run of `width` columns."""
    steps = {axis: width if axis.name == "n" else 1 for axis in flat.axes if axis.name in axes}
    digits = [(Index.of(x) // step, (x.extent or ONE) / step) for x, step in steps.items()]
    if flat.bounds or volume(extent for _, extent in digits) != size:
        return False
    for order in permutations(digits):
        position = Index()
        for digit, extent in order:
            position = position * extent + digit
        if (position,) == flat.coordinates:
            return True
    return False


def _in_memory(product: Product, node: Node, prefix: str) -> tuple[Parameter, View, str | None]:
    """The tensor that holds a reduction or the product, its view, and the domain of its store."""
    if isinstance(node.action, nodes.ReduceAxes):
        name, dtype = node.name or node.action.reducer.name, node.dtype
        domain = kept_axes(product, node.action)
    else:
        name, dtype, domain = "acc", kept_type(product), None
    axes = product.axes_of(domain)
    parameter = _dense(f"{prefix}_{name}", dtype, product.extents(axes))
    return parameter, product.plain_view(axes), domain


def _is_product(node: Node) -> bool:
    return isinstance(node.action, nodes.Accumulator)


def _argument_of(node: Node) -> int | None:
    return node.action.argument if isinstance(node.action, nodes.Load) else None


def _gradient_of(result: Parameter) -> Parameter:
    return replace(result, name=f"d_{result.name}")


def _dense(name: str, dtype: DType, shape: Shape) -> Parameter:
    return Parameter(name, Spec.dense(dtype, shape))
