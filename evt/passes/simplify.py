"""Folds constants, drops operations that change nothing, and computes each value once."""

import math
from dataclasses import replace

import numpy as np

from evt.ir import OPS, Graph, Target, nodes
from evt.ir.dtypes import DType, Kind, boolean, f32
from evt.ir.evaluate import evaluate_math
from evt.ir.nodes import Action, Node
from evt.ir.ops import STAND_IN
from evt.ir.reducers import WITHOUT_POSITIONS

_MATH = (nodes.Pointwise, nodes.Cast)


def simplify(graph: Graph, target: Target, *, keeps_gradients: bool = False) -> Graph:
    seen: dict[tuple[Action, tuple[Node, ...], DType], Node] = {}

    def rule(node: Node) -> Node:
        if node.action == nodes.Pointwise(STAND_IN) and not keeps_gradients:
            return node.operands[0]
        node = _simplest(node if keeps_gradients else _without_positions(node))
        return seen.setdefault((node.action, node.operands, node.dtype), node)

    with np.errstate(all="ignore"):
        return _pass_as_floats(graph).rewrite(rule)


def _without_positions(node: Node) -> Node:
    """Where only the gradient needs them."""
    action = node.action
    if not isinstance(action, nodes.ReduceGroup | nodes.ReduceAxes):
        return node
    if (plain := WITHOUT_POSITIONS.get(action.reducer)) is None:
        return node
    name = plain.name if node.name == action.reducer.name else node.name
    return replace(
        node, action=replace(action, reducer=plain), operands=node.operands[:1], name=name
    )


def _simplest(node: Node) -> Node:
    operands = node.operands
    values = [x.action.value if isinstance(x.action, nodes.Constant) else None for x in operands]
    if isinstance(node.action, _MATH) and None not in values:
        folded = evaluate_math(node, [evaluate_math(operand, ()) for operand in operands])
        return node.derive(nodes.Constant(folded.astype(node.dtype.wide.numpy).item()))

    match node.action:
        case nodes.SizeOf(size) if size.constant is not None:
            return node.derive(nodes.Constant(size.constant))
        case nodes.Cast():
            source = _unwidened(operands[0])
            return source if source.dtype is node.dtype else node.with_operands((source,))
        case nodes.Store() if _is_rounding(operands[0]) and operands[0].dtype is node.dtype:
            # A store rounds by itself, and two values at a time.
            return node.with_operands((operands[0].operands[0], *operands[1:]))
        case nodes.Pointwise(op):
            return _without_identities(node, op.name if OPS.get(op.name) is op else "", values)
    return node


def _without_identities(node: Node, op: str, values: list[float | None]) -> Node:
    """Only what is exact for every input: `x + 0` is not x, for x = -0.0."""
    match op, values:
        case "where", [condition, _, _] if condition is not None:
            return node.operands[1 if condition else 2]
        case "mul" | "and", _ if 1 in values and (op == "mul" or node.dtype is boolean):
            return node.operands[1 - values.index(1)]
        case "div", [_, divisor] if divisor and _has_exact_inverse(divisor):
            inverse = Node(nodes.Constant(1 / divisor), (), f32)
            return node.derive(nodes.Pointwise(OPS["mul"]), node.operands[0], inverse)
    return node


def _has_exact_inverse(number: float) -> bool:
    mantissa, exponent = math.frexp(number)
    return abs(mantissa) == 0.5 and abs(exponent) < 126


def _unwidened(node: Node) -> Node:
    is_widening = isinstance(node.action, nodes.Cast) and node.operands[0].dtype.wide is node.dtype
    return node.operands[0] if is_widening else node


def _is_rounding(node: Node) -> bool:
    """From f32 only: CUTLASS does not convert between every two of the narrow types."""
    return (
        isinstance(node.action, nodes.Cast)
        and node.dtype.kind is Kind.FLOAT
        and node.operands[0].dtype is f32
    )


def _pass_as_floats(graph: Graph) -> Graph:
    """A number that is used only as a float is passed as one, so `1` and `0.5` share a kernel."""
    exact = {
        operand.action.argument
        for node in graph.nodes
        for operand in node.operands
        if isinstance(operand.action, nodes.Scalar)
        and not (isinstance(node.action, nodes.Cast) and node.dtype.kind is Kind.FLOAT)
    }
    floats = {
        index
        for index, parameter in enumerate(graph.arguments)
        if parameter.by_value and parameter.spec.dtype is not f32 and index not in exact
    }
    if not floats:
        return graph

    def rule(node: Node) -> Node:
        is_changed = isinstance(node.action, nodes.Scalar) and node.action.argument in floats
        return node.derive(node.action, dtype=f32) if is_changed else node

    arguments = tuple(
        replace(x, spec=replace(x.spec, dtype=f32)) if index in floats else x
        for index, x in enumerate(graph.arguments)
    )
    return replace(graph.rewrite(rule), arguments=arguments)
