"""Splits the graph into kernel launches: the GEMM, and the small kernels that finish reductions.

No tile sees a whole row. So each leaves its partial result in the workspace, and a later phase
combines those in a fixed order: no atomics, nothing to initialise, and the same bits on each run.
"""

from collections import defaultdict

from evt.ir import nodes
from evt.ir.dtypes import boolean
from evt.ir.graph import Graph, walk
from evt.ir.nodes import Node
from evt.ir.target import Target


def split_phases(graph: Graph, target: Target) -> Graph:
    slots = {node: slot for slot, (node, _) in enumerate(graph.find(nodes.ReduceAxes))}
    # The first round of launches in which a node's value can be had. The GEMM is round 0.
    rounds: dict[Node, int] = {}
    sinks: dict[tuple[int, str | None], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        rounds[node] = max((rounds[operand] for operand in node.operands), default=0)
        if isinstance(action := node.action, nodes.Store | nodes.ReduceAxes):
            when = 0 if action.domain is None else max(rounds[node], 1)
            rounds[node] = when + 1
            sink = node
            if isinstance(action, nodes.ReduceAxes):
                sink = node.derive(nodes.Partial(slots[node], action), *node.operands)
            sinks[when, action.domain].append(sink)

    ordered = sorted(sinks, key=lambda phase: phase[0])
    return graph.with_roots(_phase(domain, sinks[when, domain], slots) for when, domain in ordered)


def has_phases(graph: Graph) -> bool:
    return all(isinstance(root.action, nodes.Phase) for root in graph.roots)


def _phase(domain: str | None, sinks: list[Node], slots: dict[Node, int]) -> Node:
    """A phase over copies of the nodes, since each launch computes its own."""
    copies: dict[Node, Node] = {}
    for node in walk(sinks, enter=lambda node: node not in slots):
        if node in slots:
            copies[node] = node.derive(nodes.Finish(slots[node]))
        else:
            copies[node] = node.derive(node.action, *(copies[x] for x in node.operands))
    return Node(nodes.Phase(domain), tuple(copies[sink] for sink in sinks), boolean)
