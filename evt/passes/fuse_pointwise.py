"""Gathers pointwise math into as few functors as possible, usually one for each phase.

Whatever is shared inside a functor is a local variable, so the visitor stays small however tangled
the math is. Only a node that looks beyond its own element, such as a `Pick`, starts another.
"""

from collections import defaultdict

from evt.ir import Node, Target, nodes
from evt.ir.graph import Graph, walk

_MATH = (nodes.Pointwise, nodes.Cast, nodes.Constant)


def fuse_pointwise(graph: Graph, target: Target) -> Graph:
    return graph.with_roots(map(_fuse_phase, graph.roots))


def is_fused(graph: Graph) -> bool:
    return not any(isinstance(node.action, _MATH) for node in graph.nodes)


def _fuse_phase(phase: Node) -> Node:
    order = list(walk([phase]))
    # The most nodes other than math on a path to the end. Math of equal depth cannot have such a
    # node in its midst, so it can run as one.
    depth: dict[Node, int] = defaultdict(int)
    for node in reversed(order):
        below = depth[node] + (not isinstance(node.action, _MATH))
        for operand in node.operands:
            depth[operand] = max(depth[operand], below)

    # Constants are written into each functor that needs them, so only other nodes ask for one.
    needed_outside = {
        operand
        for node in order
        for operand in node.operands
        if not isinstance(node.action, _MATH)
        or (depth[operand] != depth[node] and not isinstance(operand.action, nodes.Constant))
    }
    levels: dict[int, list[Node]] = defaultdict(list)
    for node in order:
        levels[depth[node]].append(node)

    replaced: dict[Node, Node] = {}
    for _, level in sorted(levels.items(), reverse=True):
        math = [node for node in level if isinstance(node.action, _MATH)]
        for node in level:
            if not isinstance(node.action, _MATH):
                replaced[node] = node.with_operands(tuple(replaced[x] for x in node.operands))
        if outputs := [node for node in math if node in needed_outside]:
            replaced |= _functor(outputs, set(math), replaced)
    return replaced[phase]


def _functor(outputs: list[Node], math: set[Node], replaced: dict[Node, Node]) -> dict[Node, Node]:
    """What takes the place of each output."""
    body: dict[Node, Node] = {}
    inputs: list[Node] = []
    for node in walk(outputs, enter=math.__contains__):
        if node in math or isinstance(node.action, nodes.Constant):
            body[node] = node.with_operands(tuple(body[x] for x in node.operands))
        else:
            body[node] = node.derive(nodes.Input(len(inputs)))
            inputs.append(node)
    action = nodes.Fused(tuple(body[x] for x in inputs), tuple(body[x] for x in outputs))
    fused = outputs[-1].derive(action, *(replaced[x] for x in inputs))
    if len(outputs) == 1:
        return {outputs[0]: fused}
    return {x: x.derive(nodes.Field(position), fused) for position, x in enumerate(outputs)}
