"""The roots of the tensor form."""

from dataclasses import replace

from evt.ir import nodes
from evt.ir.dtypes import DType
from evt.ir.nodes import Node


def output(result: int, node: Node) -> Node:
    return Node(nodes.Output(result), (node,), node.dtype, node.shape, None, node.location)


def cast_result(node: Node, dtype: DType) -> Node:
    """A scatter can only be returned, so its values are cast."""
    if isinstance(node.action, nodes.Scatter):
        values, indices = node.operands
        return replace(node, operands=(cast_result(values, dtype), indices), dtype=dtype)
    return Node(nodes.Cast(), (node,), dtype, node.shape, None, node.location)
