"""Shape and type propagation: puts each size in its final terms, and spells out promotion."""

from dataclasses import fields, replace

from evt.ir import Graph, Target, nodes
from evt.ir.dims import Dim
from evt.ir.dtypes import DType
from evt.ir.nodes import Action, Node


def propagate(graph: Graph, target: Target) -> Graph:
    bindings = dict(graph.bindings)

    def resolve(action: Action) -> Action:
        attributes = {field.name: getattr(action, field.name) for field in fields(action)}
        sizes = {k: x.substitute(bindings) for k, x in attributes.items() if isinstance(x, Dim)}
        return replace(action, **sizes) if sizes else action

    def rule(node: Node) -> Node:
        operands = tuple(map(cast, node.operands, _operand_types(node)))
        shape = tuple(dim.substitute(bindings) for dim in node.shape)
        return Node(resolve(node.action), operands, node.dtype, shape, node.name, node.location)

    return replace(graph.rewrite(rule), bindings=())


def is_promoted(graph: Graph) -> bool:
    return all(_operand_types(x) == tuple(y.dtype for y in x.operands) for x in graph.nodes)


def cast(node: Node, dtype: DType) -> Node:
    if node.dtype is dtype:
        return node
    return Node(nodes.Cast(), (node,), dtype, node.shape, location=node.location)


def _operand_types(node: Node) -> tuple[DType, ...]:
    dtypes = tuple(operand.dtype for operand in node.operands)
    match node.action:
        case nodes.Pointwise(op):
            return op.operand_types(dtypes)
        case nodes.Reduce(reducer):
            return (reducer.operand_type(dtypes[0]),)
        case nodes.Pad() | nodes.Stack() | nodes.Concatenate():
            return (node.dtype,) * len(dtypes)
    return dtypes
