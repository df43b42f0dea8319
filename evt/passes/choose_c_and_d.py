"""Hands one loaded and one stored tile to the collective epilogue, as its C and D.

They are the cheapest of their kind: D's buffer exists in any case, and C can share it.
"""

from dataclasses import replace

from evt.ir import Graph, Target, nodes
from evt.ir.dtypes import f32
from evt.ir.nodes import Access, Node
from evt.ir.tiling import plain_axes


def choose_c_and_d(graph: Graph, target: Target) -> Graph:
    def is_row_major(action: nodes.Load | nodes.Store) -> bool:
        return (plain_axes(action.view) or {})["n"] == graph.spec_of(action).unit_axis

    def suits_c(node: Node, load: nodes.Load) -> bool:
        # The collective may hold any other C in the accumulator's type, and so change its values.
        # SM100's does so for a column-major C of 16 bits, which only an f32 holds exactly.
        accumulator = graph.product.accumulator
        is_kept = node.dtype.size == 2 and (is_row_major(load) or accumulator is f32)
        return is_kept or node.dtype is accumulator

    def suits_d(store: nodes.Store) -> bool:
        return is_row_major(store) or target.column_major_d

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
