"""Splits the graph into kernel launches: the GEMM, and the small kernels that finish reductions.

No tile sees a whole row. So each leaves its partial result in the workspace, and a later phase
combines those in a fixed order: no atomics, nothing to initialise, and the same bits on each run.
"""

from collections import defaultdict
from dataclasses import replace

from evt.ir import Node, Target, nodes
from evt.ir.dtypes import boolean
from evt.ir.graph import Graph, walk
from evt.ir.reducers import AMAX, LOGSUMEXP, SHIFTED_LOGSUMEXP


def split_phases(graph: Graph, target: Target) -> Graph:
    peaks = _peaks_of_log_sums(graph)
    own = [node for node, _ in graph.find(nodes.ReduceAxes) if node not in peaks]
    finishes = {node: nodes.Finish(slot) for slot, node in enumerate(own)}
    finishes |= {node: replace(finishes[log_sum], peak=True) for node, log_sum in peaks.items()}
    # The first round of launches in which a node's value can be had. The GEMM is round 0.
    rounds: dict[Node, int] = {}
    sinks: dict[tuple[int, str | None], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        rounds[node] = max((rounds[operand] for operand in node.operands), default=0)
        if isinstance(action := node.action, nodes.Store | nodes.ReduceAxes):
            when = 0 if action.domain is None else max(rounds[node], 1)
            rounds[node] = when + 1
            if isinstance(action, nodes.Store):
                sinks[when, action.domain].append(node)
            elif node not in peaks:
                partial = nodes.Partial(finishes[node].slot, action)
                sinks[when, action.domain].append(node.derive(partial, *node.operands))

    ordered = sorted(sinks, key=lambda phase: phase[0])
    phases = (_phase(domain, sinks[when, domain], finishes) for when, domain in ordered)
    return graph.with_roots(phases)


def _peaks_of_log_sums(graph: Graph) -> dict[Node, Node]:
    """Each `amax` that needs no partial results, and the log-sum-exp whose own hold it."""
    reductions = graph.find(nodes.ReduceAxes)
    log_sums = {
        (replace(action, reducer=AMAX), node.operands): node
        for node, action in reductions
        if action.reducer in (LOGSUMEXP, SHIFTED_LOGSUMEXP)
    }
    keys = {node: (action, node.operands) for node, action in reductions}
    return {node: log_sums[key] for node, key in keys.items() if key in log_sums}


def _phase(domain: str | None, sinks: list[Node], finishes: dict[Node, nodes.Finish]) -> Node:
    """A phase over copies of the nodes, since each launch computes its own."""
    copies: dict[Node, Node] = {}
    for node in walk(sinks, enter=lambda node: node not in finishes):
        if node in finishes:
            copies[node] = node.derive(finishes[node])
        else:
            copies[node] = node.derive(node.action, *(copies[x] for x in node.operands))
    return Node(nodes.Phase(domain), tuple(copies[sink] for sink in sinks), boolean)
