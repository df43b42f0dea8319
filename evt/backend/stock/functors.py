"""Gathers pointwise math into functors that CUTLASS's compute nodes can run.

Such a node has one output, and converts all its inputs to one type. So math on 32-bit integers has
functors of its own, and a value that two functors need is the output of a third.
"""

from collections import defaultdict

from evt.backend.stock.visitor import refusal
from evt.ir import Node, nodes
from evt.ir.dtypes import DType, Kind, f32, i32
from evt.ir.graph import Graph, walk
from evt.ir.ops import Typing

_MATH = (nodes.Pointwise, nodes.Cast)
_BIT_CASTS = (Typing.TO_BITS, Typing.FROM_BITS)


def with_functors(graph: Graph) -> Graph:
    """The element form, with a `Fused` node in the place of all math."""
    graph = graph.rewrite(_unwidened)
    # For each node of math, the output of the functor that computes it.
    owners: dict[Node, Node] = {}
    users: dict[Node, set[Node | None]] = defaultdict(set)
    for node in reversed(graph.nodes):
        if isinstance(node.action, _MATH):
            user, *others = users[node]
            is_inner = user is not None and not others and _type_of(user) is _type_of(node)
            owners[node] = user if user and is_inner else node
        for operand in node.operands:
            users[operand].add(owners.get(node))

    replaced: dict[Node, Node] = {}
    for node in graph.nodes:
        if node not in owners:
            replaced[node] = node.with_operands(tuple(replaced[x] for x in node.operands))
        elif owners[node] is node:
            replaced[node] = _functor(node, owners, replaced)
    return graph.with_roots(replaced[root] for root in graph.roots)


def compute_type(fused: nodes.Fused) -> DType:
    return _type_of(fused.outputs[0])


def _unwidened(node: Node) -> Node:
    """Every node widens its inputs by itself."""
    is_widening = isinstance(node.action, nodes.Cast) and node.operands[0].dtype.wide is node.dtype
    return node.operands[0] if is_widening else node


def _type_of(node: Node) -> DType:
    """The type of its functor's inputs. A float holds every boolean and 8-bit integer too."""
    dtypes = {x.dtype for x in (node, *node.operands)}
    if isinstance(node.action, nodes.Pointwise) and node.action.op.typing in _BIT_CASTS:
        raise refusal(node, "a compute node converts between floats and integers by their values")
    return i32 if i32 in dtypes and all(x.kind is not Kind.FLOAT for x in dtypes) else f32


def _functor(output: Node, owners: dict[Node, Node], replaced: dict[Node, Node]) -> Node:
    body: dict[Node, Node] = {}
    inputs: list[Node] = []
    compute = _type_of(output)
    for node in walk([output], enter=lambda x: owners.get(x) is output):
        if owners.get(node) is output or isinstance(node.action, nodes.Constant):
            body[node] = node.with_operands(tuple(body[x] for x in node.operands))
        else:
            # Among floats, all that can happen to an i32 is the conversion that the node does.
            dtype = compute if node.dtype is i32 else node.dtype
            body[node] = node.derive(nodes.Input(len(inputs)), dtype=dtype)
            inputs.append(node)
    action = nodes.Fused(tuple(body[x] for x in inputs), (body[output],))
    return output.derive(action, *(replaced[x] for x in inputs))
