"""Joins a product and the one sum that uses it into a fused multiply-add.

Kernels are compiled without contraction, so the bits of a result depend on the graph alone.
"""

from evt.ir import OPS, Node, Target, nodes
from evt.ir.dtypes import f32
from evt.ir.graph import Graph, count_uses, rewrite

_ADD, _MUL, _FMA = (nodes.Pointwise(OPS[name]) for name in ("add", "mul", "fma"))


def form_fma(graph: Graph, target: Target) -> Graph:
    uses = count_uses(graph.nodes)

    def rule(node: Node, old: Node) -> Node:
        if node.dtype is f32 and node.action == _ADD:
            for side, operand in enumerate(old.operands):
                if operand.action == _MUL and uses[operand] == 1:
                    return node.derive(_FMA, *node.operands[side].operands, node.operands[1 - side])
        return node

    return graph.with_roots(rewrite(graph.roots, rule))
