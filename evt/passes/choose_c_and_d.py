"""Hands one loaded and one stored tile to the collective epilogue, as its C and D.

They are the cheapest of their kind: D's buffer exists in any case, and C can share it.
"""

from dataclasses import replace

from evt.ir import nodes
from evt.ir.graph import Graph
from evt.ir.nodes import Access, Node
from evt.ir.target import Target
from evt.ir.tiling import plain_axes


def choose_c_and_d(graph: Graph, target: Target) -> Graph:
    def suits_c(node: Node, load: nodes.Load) -> bool:
        # The collective may hold any other C in the accumulator's type, and so change its values.
        return node.dtype.size == 2 or node.dtype is graph.product.accumulator

    def suits_d(store: nodes.Store) -> bool:
        along_n = (plain_axes(store.view) or {})["n"] == graph.results[store.result].spec.unit_axis
        return along_n or target.column_major_d

    loads = [
        x for node, x in graph.find(nodes.Load) if x.access is Access.TILE and suits_c(node, x)
    ]
    stores = [x for _, x in graph.find(nodes.Store) if x.access is Access.TILE and suits_d(x)]
    chosen: dict[nodes.Action, nodes.Action] = {}
    if loads and Access.C in target.loads:
        chosen[loads[0]] = replace(loads[0], access=Access.C)
    if stores and Access.D in target.stores:
        chosen[stores[0]] = replace(stores[0], access=Access.D)

    def rule(node: Node) -> Node:
        return node.derive(chosen[node.action], *node.operands) if node.action in chosen else node

    return graph.rewrite(rule) if chosen else graph
