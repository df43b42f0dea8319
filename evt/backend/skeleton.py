"""A plan with holes in place of its math, which is the same for all math of the same tensors."""

from dataclasses import replace
from typing import NamedTuple

from evt.backend.families import FAMILIES
from evt.backend.functors import Functor
from evt.backend.plan import Plan, make_plan
from evt.backend.stages import make_stages
from evt.ir import nodes
from evt.ir.graph import Graph, count_uses, walk
from evt.ir.nodes import Node


class Hole(NamedTuple):
    empty: Functor  # What the skeleton declares. Only its name and its types count.
    math: Functor  # What belongs there.
    arguments: tuple[int, ...]  # For each parameter of `math`, its position in `empty`.
    results: tuple[int, ...]  # For each output of `empty`, its position in `math`.


def hollow_out(plan: Plan) -> tuple[Plan, list[Hole]]:
    outputs = _outputs_by_use(plan.graph)
    graph, copies = _without_math(plan.graph, outputs)
    hollow = make_plan(
        graph,
        plan.target,
        plan.config,
        name=plan.interface.name,
        fast_math=False,
        python_source="",
        reason=plan.reason,
    )
    empty = _functors(hollow)
    holes = [
        Hole(
            empty[copies[node]],
            math,
            tuple(copies[node].operands.index(copies[operand]) for operand in node.operands),
            tuple(outputs[node]),
        )
        for node, math in _functors(plan).items()
    ]
    return replace(hollow, family=plan.family), holes


def _functors(plan: Plan) -> dict[Node, Functor]:
    context, _ = make_stages(plan.graph, FAMILIES[plan.target.family].implementations)
    return dict(zip(context.functors, plan.functors, strict=True))


def _outputs_by_use(graph: Graph) -> dict[Node, list[int]]:
    """The positions of each functor's outputs, in the order in which the steps take them."""
    positions: dict[Node, list[int]] = {node: [] for node, _ in graph.find(nodes.Fused)}
    for node, field in graph.find(nodes.Field):
        positions[node.operands[0]].append(field.position)
    return {node: taken or [0] for node, taken in positions.items()}


def _without_math(graph: Graph, outputs: dict[Node, list[int]]) -> tuple[Graph, dict[Node, Node]]:
    """Also without local names, and the order in which the math happens to read and give values."""
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        action, operands = node.action, [copies[operand] for operand in node.operands]
        match action:
            case nodes.Fused(outputs=given):
                operands.sort(key=_rank)
                action = nodes.Fused(
                    tuple(Node(nodes.Input(i), (), x.dtype) for i, x in enumerate(operands)),
                    tuple(Node(nodes.Constant(0), (), given[i].dtype) for i in outputs[node]),
                )
            case nodes.Field(position):
                action = nodes.Field(outputs[node.operands[0]].index(position))
            case nodes.Stage():
                steps, uses = set(operands), count_uses(walk(operands))
                operands = [x for x in walk(x for x in operands if not uses[x]) if x in steps]
        copies[node] = Node(action, tuple(operands), node.dtype)

    results = tuple(
        replace(result, name=f"out[{i}]" if len(graph.results) > 1 else "out")
        for i, result in enumerate(graph.results)
    )
    return replace(
        graph, results=results, roots=tuple(map(copies.__getitem__, graph.roots))
    ), copies


def _rank(node: Node) -> tuple[int, str, list[str]]:
    """The product first, and arguments last, in the order of the signature."""
    action = node.action
    return getattr(action, "argument", -1), str(action), [str(x.action) for x in node.operands]
