"""A phase's visitor: the nodes' declarations, their tree, and its arguments."""

from dataclasses import dataclass
from typing import NamedTuple

from evt.backend.interface import make_interface
from evt.backend.names import Scope
from evt.backend.visitors.implementations import (
    OPS,
    Braces,
    Context,
    Implementations,
    Visitor,
    action_of,
)
from evt.ir import nodes
from evt.ir.errors import FusionError
from evt.ir.graph import Graph, walk
from evt.ir.nodes import Node

# Loads, stores, reductions and functors in one phase. C++ compilers give up not far beyond.
MAX_VISITORS = 128

# The types that the templates declare.
_FIXED_TYPES = ("Sizes", "Scratch", "Epilogue", "Tiling", "TileShape", "ThreadMap", "Tree", "Node")


class Tree(NamedTuple):
    alias: str
    arguments: Braces
    children: tuple["Tree", ...] = ()


class Edge(NamedTuple):
    step: int
    member: str | None  # One of a functor's several outputs, as `Math::Outputs::pre`.


class Step(NamedTuple):
    tree: Tree
    edges: tuple[Edge, ...]


@dataclass(frozen=True)
class Phase:
    name: str
    domain: str | None  # None for the GEMM.
    visitors: dict[str, Visitor]  # By alias.
    steps: tuple[Step, ...]


def make_phases(
    graph: Graph, in_gemm: Implementations, *, name: str = "kernel", fast_math: bool = True
) -> tuple[Context, tuple[Phase, ...]]:
    """The phases, and a context that holds the functors and views that they name."""
    context = Context(
        graph, make_interface(graph, name), fast_math, Scope(_FIXED_TYPES, separator="")
    )
    return context, tuple(_make_phase(context, root, in_gemm) for root in graph.roots)


def _make_phase(context: Context, phase: Node, in_gemm: Implementations) -> Phase:
    domain = action_of(phase, nodes.Phase).domain
    implementations = in_gemm if domain is None else OPS
    order = [x for x in walk(phase.operands) if not isinstance(x.action, nodes.Field)]
    if len(order) > MAX_VISITORS:
        raise FusionError(
            f"the epilogue has {len(order)} loads, stores, reductions and pair operations, "
            f"and one kernel can have {MAX_VISITORS}",
            order[-1].location,
        )

    visitors: dict[str, Visitor] = {}
    trees: dict[Node, Tree] = {}
    numbers: dict[Node, int] = {}
    steps: list[Step] = []
    listed = set(phase.operands)
    for node in order:
        key = type(node.action), getattr(node.action, "access", None)
        visitor = implementations[key](context, node)
        alias = context.types.claim(visitor.name)
        visitors[alias] = visitor
        has_edges = not listed.isdisjoint(node.operands)
        children = () if has_edges else tuple(trees[operand] for operand in node.operands)
        trees[node] = Tree(alias, visitor.arguments, children)
        if node in listed:
            edges = (_edge(context, operand, numbers) for operand in node.operands if has_edges)
            numbers[node] = len(steps)
            steps.append(Step(trees[node], tuple(edges)))
    name = "Tree" if domain is None else context.types.claim("Finisher")
    return Phase(name, domain, visitors, tuple(steps))


def _edge(context: Context, source: Node, numbers: dict[Node, int]) -> Edge:
    if not isinstance(source.action, nodes.Field):
        return Edge(numbers[source], None)
    (fused,) = source.operands
    functor = context.functors[fused]
    return Edge(
        numbers[fused], f"{functor.name}::Outputs::{functor.outputs[source.action.position].name}"
    )
