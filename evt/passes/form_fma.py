"""Joins a product and the one sum that uses it into a fused multiply-add.

Kernels are compiled without contraction, so the bits of a result depend on the graph alone.
"""

from evt.ir import nodes
from evt.ir.dtypes import f32
from evt.ir.graph import Graph, count_uses
from evt.ir.nodes import Node
from evt.ir.ops import OPS
from evt.ir.target import Target

_ADD, _MUL, _FMA = (nodes.Pointwise(OPS[name]) for name in ("add", "mul", "fma"))


def form_fma(graph: Graph, target: Target) -> Graph:
    uses = count_uses(graph.nodes)
    replaced: dict[Node, Node] = {}
    for node in graph.nodes:
        operands = tuple(replaced[operand] for operand in node.operands)
        replaced[node] = node.with_operands(operands)
        if node.dtype is f32 and node.action == _ADD:
            for side, operand in enumerate(node.operands):
                if operand.action == _MUL and uses[operand] == 1:
                    replaced[node] = node.derive(_FMA, *operands[side].operands, operands[1 - side])
                    break
    return graph.with_roots(replaced[root] for root in graph.roots)
