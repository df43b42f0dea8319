"""A phase's visitor: the nodes' declarations, their tree, and its arguments."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from evt.backend.interface import make_interface
from evt.backend.names import Scope, type_name
from evt.backend.ports import Braces
from evt.backend.visitors.implementations import OPS, Context, Implementations, Visitor, action_of
from evt.ir import Node, nodes
from evt.ir.errors import FusionError
from evt.ir.graph import Graph, walk
from evt.ir.tiling import first_of_block

# Loads, stores, reductions and functors in one phase. C++ compilers give up not far beyond.
MAX_VISITORS = 128

# The types that the templates declare, and that an alias might otherwise hide.
_FIXED_TYPES = ("Sizes", "Scratch", "Tiling", "TileShape", "ThreadMap", "Tree", "Node", "Steps")


class Tree(NamedTuple):
    alias: str
    arguments: Braces
    children: tuple["Tree", ...] = ()


class Edge(NamedTuple):
    step: str  # The alias of its tree's root.
    member: str | None  # One of a functor's several outputs, as `math::Y::Outputs::pre`.


class Step(NamedTuple):
    tree: Tree
    edges: tuple[Edge, ...]


@dataclass(frozen=True)
class Phase:
    name: str
    domain: str | None  # None for the GEMM.
    visitors: dict[str, Visitor]  # By alias.
    steps: tuple[Step, ...]
    row_step: int  # A finisher does nothing in the rows between.

    @property
    def extents(self) -> tuple[str, ...]:
        """A finisher's `evt::Domain`."""
        l, m, n = (f"args.{axis}" if axis in (self.domain or "") else "1" for axis in "lmn")
        step = self.row_step
        return (l, m, n) if step == 1 else (l, f"{m} / {step}", n, f"/*row_step=*/{step}")

    def mentions(self, word: str) -> bool:
        """Whether a node's type or arguments need what has this name."""
        texts = (f"{x.type} {x.arguments}" for x in self.visitors.values())
        return any(re.search(rf"(?<![\w.:]){word}\b", text) for text in texts)


def make_phases(
    graph: Graph, in_gemm: Implementations, *, name: str = "kernel", fast_math: bool = True
) -> tuple[Context, tuple[Phase, ...]]:
    """The phases, and a context that holds the functors and views that they name."""
    context = Context(graph, make_interface(graph, name), fast_math)
    outer, phases = Scope(_FIXED_TYPES, separator=""), []
    for root in graph.roots:
        if root.action == nodes.Phase(None):
            phases.append(_make_phase(context, root, "Tree", outer, in_gemm))
            continue
        # A finisher is named after the first result that it stores, or else what it leaves.
        actions = (step.action for step in root.operands)
        stored = (graph.results[x.result].name for x in actions if isinstance(x, nodes.Store))
        choices = (*stored, context.labels[root.operands[-1]])
        own = outer.claim(*(type_name(x, "finisher") for x in choices))
        phases.append(_make_phase(context, root, own, Scope((*_FIXED_TYPES, own), ""), OPS))
    return context, tuple(phases)


def _make_phase(
    context: Context, phase: Node, name: str, aliases: Scope, implementations: Implementations
) -> Phase:
    order = [x for x in walk(phase.operands) if not isinstance(x.action, nodes.Field)]
    if len(order) > MAX_VISITORS:
        raise FusionError(
            f"the epilogue has {len(order)} loads, stores, reductions and pair operations, "
            f"and one kernel can have {MAX_VISITORS}",
            order[-1].location,
        )

    visitors: dict[str, Visitor] = {}
    trees: dict[Node, Tree] = {}
    steps: list[Step] = []
    listed = set(phase.operands)
    for node in order:
        key = type(node.action), getattr(node.action, "access", None)
        visitor = implementations[key](context, node)
        alias = aliases.claim(visitor.name, visitor.name + type_name("as", context.labels[node]))
        visitors[alias] = visitor
        has_edges = not listed.isdisjoint(node.operands)
        children = () if has_edges else tuple(trees[operand] for operand in node.operands)
        trees[node] = Tree(alias, visitor.arguments, children)
        if node in listed:
            edges = (_edge(context, operand, trees) for operand in node.operands if has_edges)
            steps.append(Step(trees[node], tuple(edges)))
    domain = action_of(phase, nodes.Phase).domain
    return Phase(name, domain, visitors, tuple(steps), _row_step(context.graph, phase))


def _edge(context: Context, source: Node, trees: dict[Node, Tree]) -> Edge:
    if not isinstance(source.action, nodes.Field):
        return Edge(trees[source].alias, None)
    (fused,) = source.operands
    functor = context.functors[fused]
    output = functor.outputs[source.action.position]
    return Edge(trees[fused].alias, f"math::{functor.name}::Outputs::{output.name}")


def _row_step(graph: Graph, phase: Node) -> int:
    """More than 1 where all that it does is store the first row of each block."""
    blocks = {x.reduction.block for _, x in graph.find(nodes.Partial)} - {0}
    if not blocks:
        return 1
    sinks = [x.action for x in walk([phase]) if isinstance(x.action, nodes.Store | nodes.Partial)]
    for block in sorted(blocks, reverse=True):
        stores = (x.view for x in sinks if isinstance(x, nodes.Store))
        if sum(first_of_block(view, block) in view.bounds for view in stores) == len(sinks):
            return block
    return 1
