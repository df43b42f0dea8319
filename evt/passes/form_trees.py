"""Cuts each phase's DAG into trees, which become the phase's steps.

A CUTLASS tree evaluates all of its own children. So a value with several users is a step of its
own, and so is each node downstream of one, with its operands: these are joined by edges instead.
"""

from evt.ir import Target, nodes
from evt.ir.graph import Graph, count_uses, walk
from evt.ir.nodes import Access, Node


def form_trees(graph: Graph, target: Target) -> Graph:
    return graph.with_roots(map(_with_steps, graph.roots))


def has_trees(graph: Graph) -> bool:
    steps = {step for phase in graph.roots for step in phase.operands}
    return all(count == 1 or node in steps for node, count in count_uses(graph.nodes).items())


def _with_steps(phase: Node) -> Node:
    # What the last step returns goes to D.
    sinks = sorted(phase.operands, key=_is_d)
    order = list(walk(sinks))
    uses = count_uses(order)
    # A finisher has no trees: it runs its nodes one by one.
    steps = set(sinks if phase.action == nodes.Phase(None) else order)
    for node in order:
        has_edges = isinstance(node.action, nodes.Field) or any(x in steps for x in node.operands)
        if has_edges:
            steps.update((node, *node.operands))
        elif uses[node] > 1:
            steps.add(node)
    return phase.with_operands(tuple(node for node in order if node in steps))


def _is_d(node: Node) -> bool:
    return isinstance(node.action, nodes.Store) and node.action.access is Access.D
