"""The graph, and the two things that every pass does with it: walk it and rewrite it.

Nothing recurses over a graph, so long chains are legal.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import TypeVar

from evt.ir.dims import ZERO, Dim, Guard, volume
from evt.ir.errors import PassError
from evt.ir.nodes import (
    Accumulator,
    Action,
    Coordinate,
    Load,
    Node,
    Output,
    Phase,
    Reduce,
    ReduceAxes,
    Slice,
    Store,
)
from evt.ir.product import Product
from evt.ir.spec import Parameter, Spec

# Past this many nodes a graph is refused. Up to it, every step takes linear time.
MAX_NODES = 20_000

A = TypeVar("A", bound=Action)


class Form(Enum):
    """The forms that a graph takes in turn. `evt.ir.verify` has the rules of each."""

    TENSOR = "tensor"  # A node is a whole tensor. The roots are outputs.
    ELEMENT = "element"  # A node is one value at a point (l, m, n). The roots are stores.
    PHASED = "phased"  # As ELEMENT, but each root is a phase: one kernel's launch.


@dataclass(frozen=True, eq=False)
class Graph:
    product: Product
    arguments: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    roots: tuple[Node, ...]
    guards: tuple[Guard, ...] = ()
    # What tracing learnt of the symbols that nodes still name. `propagate` puts it to use.
    bindings: tuple[tuple[str, Dim], ...] = ()

    @property
    def form(self) -> Form:
        kinds = {type(root.action) for root in self.roots}
        return Form.TENSOR if Output in kinds else Form.PHASED if Phase in kinds else Form.ELEMENT

    @property
    def inputs(self) -> tuple[Parameter, ...]:
        return *self.product.operands, *self.arguments

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Every node, each after its operands."""
        return tuple(walk(self.roots))

    @cached_property
    def gemm_nodes(self) -> frozenset[Node]:
        """Once there are phases, the nodes of the one that is the GEMM."""
        return frozenset(walk(root for root in self.roots if root.action == Phase(None)))

    @cached_property
    def zeros(self) -> frozenset[Dim]:
        """The sizes that are 0 at every launch: `m * n` may equal 4096 only by a guard."""
        differences = [x.left - x.right for x in self.guards if x.relation == "=="]
        return frozenset((ZERO, *differences, *(-x for x in differences)))

    @cached_property
    def n_factor(self) -> int:
        """The largest number that the guards say divides n."""
        multiples = (x for x in self.guards if x.relation == "%")
        known = (x.right.constant for x in multiples if x.right.divides(x.left - Dim.of("n")))
        return math.lcm(*filter(None, known))

    def find(self, kind: type[A]) -> list[tuple[Node, A]]:
        return [(node, node.action) for node in self.nodes if isinstance(node.action, kind)]

    def spec_of(self, action: Load | Store) -> Spec:
        if isinstance(action, Load):
            return self.arguments[action.argument].spec
        return self.results[action.result].spec

    def with_roots(self, roots: Iterable[Node]) -> "Graph":
        return replace(self, roots=tuple(roots))

    def rewrite(self, rule: Callable[[Node], Node]) -> "Graph":
        """Replace each node by `rule(node)`. The rule sees operands that are already replaced."""
        return self.with_roots(rewrite(self.roots, lambda node, _: rule(node)))


def walk(roots: Iterable[Node], enter: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """Depth first, operands before their users. Skips the operands of nodes not to `enter`."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(tuple(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if enter is None or enter(node):
                stack.extend((operand, False) for operand in reversed(node.operands))


def rewrite(roots: tuple[Node, ...], rule: Callable[[Node, Node], Node]) -> tuple[Node, ...]:
    """The rule gets each node with its operands replaced, and as it was."""
    replaced: dict[Node, Node] = {}
    for node in walk(roots):
        replaced[node] = rule(node.with_operands(tuple(replaced[x] for x in node.operands)), node)
        if not isinstance(replaced[node], Node):
            raise PassError(f"a rule gave {replaced[node]!r} for {node}, and must give a node")
    return tuple(replaced[root] for root in roots)


def within_phase(roots: Iterable[Node]) -> Iterator[Node]:
    """As `walk`, but only what is computed with the roots: not the reductions that come earlier."""
    found = walk(roots, enter=lambda node: not isinstance(node.action, ReduceAxes))
    return (node for node in found if not isinstance(node.action, ReduceAxes))


def uses_l(values: Iterable[Node]) -> bool:
    """Whether the phase that computes these has to know its batch entry or group."""
    return any(
        node.action == Coordinate("l")
        or (isinstance(node.action, Load) and "l" in node.action.view.variables)
        for node in within_phase(values)
    )


def count_uses(nodes: Iterable[Node]) -> Counter[Node]:
    return Counter(operand for node in nodes for operand in node.operands)


def tile_values(nodes: Iterable[Node]) -> set[Node]:
    """Those of `nodes`, in the order of `walk`, that see the product through no reduction."""
    tiles: set[Node] = set()
    for node in nodes:
        sees_tile = isinstance(node.action, Accumulator) or not tiles.isdisjoint(node.operands)
        if sees_tile and not isinstance(node.action, Reduce):
            tiles.add(node)
    return tiles


def tile_slices(graph: Graph) -> list[tuple[Dim, Dim]]:
    """In elements: where each slice of a tile value starts, and how long its axis is."""
    tiles = tile_values(graph.nodes)
    slices = ((node.operands[0].shape, x) for node, x in graph.find(Slice) if node in tiles)
    return [(x.start * volume(shape[x.axis + 1 :]), volume(shape[x.axis :])) for shape, x in slices]
