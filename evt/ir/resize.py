"""A graph with its sizes put in other terms."""

from collections.abc import Mapping
from dataclasses import replace

from evt.ir.dims import Dim, Guard
from evt.ir.graph import Graph
from evt.ir.nodes import Accumulator, Node, Reshape
from evt.ir.sizes import PRODUCT_SIZES
from evt.ir.spec import Parameter


def substituted(graph: Graph, sizes: Mapping[str, Dim]) -> Graph:
    """All at once. Its nodes keep their symbols, until `propagate` applies the bindings."""

    def resized(parameter: Parameter) -> Parameter:
        return replace(parameter, spec=parameter.spec.substitute(sizes))

    bindings = {**sizes, **{name: dim.substitute(sizes) for name, dim in graph.bindings}}
    guards = (guard.substitute(sizes) for guard in graph.guards)
    return replace(
        graph,
        product=graph.product.substitute(sizes),
        arguments=tuple(map(resized, graph.arguments)),
        results=tuple(map(resized, graph.results)),
        guards=tuple(dict.fromkeys(guard for guard in guards if not guard.is_trivial)),
        bindings=tuple(sorted(bindings.items())),
    )


def fixed(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """For these values alone. The product's sizes are passed even so, and need guards."""
    numbers = {name: Dim.of(size) for name, size in sizes.items()}
    guards = (Guard(Dim.of(x), "==", numbers[x]) for x in PRODUCT_SIZES if x in numbers)
    graph = substituted(graph, numbers)
    return replace(graph, guards=(*guards, *graph.guards))


def with_rows_merged(graph: Graph, rows: int) -> Graph:
    """In the tensor form: a batch of matrices with this many rows, against one b, as one."""
    shape = graph.product.l * graph.product.m, graph.product.n

    def rule(node: Node) -> Node:
        is_product = isinstance(node.action, Accumulator)
        return node.derive(Reshape(), replace(node, shape=shape)) if is_product else node

    graph = substituted(graph.rewrite(rule), {"l": Dim.of("m") / rows, "m": Dim.of(rows)})
    return replace(graph, product=replace(graph.product, merges_rows=True))
