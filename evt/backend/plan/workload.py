"""Sums up a lowered graph for those who choose its tile."""

from evt.backend.families import FAMILIES
from evt.backend.family import Workload
from evt.backend.visitors.tree import make_phases
from evt.ir import Target, nodes
from evt.ir.graph import Graph, walk
from evt.ir.nodes import Access, Node
from evt.ir.reducers import AMAX, AMIN, PROD, SUM


def workload_of(graph: Graph, target: Target) -> Workload:
    _, phases = make_phases(graph, FAMILIES[target.family].implementations)
    visitors = (item for phase in phases if phase.domain is None for item in phase.visitors.items())
    needs = {alias: visitor.shared for alias, visitor in visitors}
    return Workload(graph, target, needs, sum(map(_instructions, graph.gemm_nodes)))


def _instructions(node: Node) -> int:
    match node.action:
        case nodes.Fused(_, outputs):
            actions = (inner.action for inner in walk(outputs))
            return sum(action.op.cost for action in actions if isinstance(action, nodes.Pointwise))
        case nodes.Load(access=access) | nodes.Store(access=access):
            if access is Access.DIRECT:
                return 8
            if access is Access.ROWS:
                return 3
            return int(access not in (Access.SCALAR, Access.ROW, Access.COLUMN))
        case nodes.Partial(_, reduction):
            return 3 if reduction.reducer in (SUM, PROD, AMAX, AMIN) else 7
        case nodes.ReduceGroup():
            return 1
    return 0
