"""The graph, and the two things that every pass does with it: walk it and rewrite it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from evt.ir.dims import ONE, Dim, Guard, Shape
from evt.ir.dtypes import DType, Kind, f32, i32
from evt.ir.index import Index, Var
from evt.ir.nodes import Accumulator, Action, Load, Node, Reduce, Stage, Store
from evt.ir.spec import Spec
from evt.ir.views import View

# Past this many nodes a graph is refused. Up to it, every step takes linear time.
MAX_NODES = 20_000

A = TypeVar("A", bound=Action)


@dataclass(frozen=True)
class Parameter:
    """An argument or a result. `name` is its path as the user would write it: `quant.scale`."""

    name: str
    spec: Spec
    by_value: bool = False  # A number on the host, not a tensor.


@dataclass(frozen=True)
class Product:
    """The GEMM. In a grouped one, l counts the groups, and only `b` has that axis."""

    a: Spec
    b: Spec
    grouped: bool = False

    @property
    def l(self) -> Dim:
        batches = (*self.a.shape[:-2], *self.b.shape[:-2])
        return next((size for size in batches if size != ONE), ONE)

    @property
    def m(self) -> Dim:
        return self.a.shape[-2]

    @property
    def n(self) -> Dim:
        return self.b.shape[-1]

    @property
    def k(self) -> Dim:
        return self.a.shape[-1]

    @property
    def is_batched(self) -> bool:
        return not self.grouped and 3 in (len(self.a.shape), len(self.b.shape))

    @property
    def shape(self) -> Shape:
        return self.extents(self.axes_of(None))

    @property
    def accumulator(self) -> DType:
        return i32 if self.a.dtype.kind is Kind.INTEGER else f32

    @property
    def axes(self) -> tuple[Var, ...]:
        """The variables of the element form."""
        return Var("l", self.l), Var("m", self.m), Var("n", self.n)

    def axes_of(self, domain: str | None) -> str:
        """Those over which a stage runs. None is the GEMM's domain."""
        return ("lmn" if self.is_batched else "mn") if domain is None else domain

    def extents(self, axes: Iterable[str]) -> Shape:
        return tuple((self.l, self.m, self.n)["lmn".index(axis)] for axis in axes)

    def plain_view(self, axes: Iterable[str]) -> View:
        """Of a tensor that has just these axes."""
        return View(self.axes, tuple(Index.of(self.axes["lmn".index(axis)]) for axis in axes))


@dataclass(frozen=True, eq=False)
class Graph:
    product: Product
    arguments: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    roots: tuple[Node, ...]  # Outputs at first, then stores, and at last stages.
    guards: tuple[Guard, ...] = ()
    # What tracing learnt of the symbols that nodes still name. `propagate` puts it to use.
    bindings: tuple[tuple[str, Dim], ...] = ()

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Every node, each after its operands."""
        return tuple(walk(self.roots))

    @cached_property
    def gemm_nodes(self) -> frozenset[Node]:
        """Once there are stages, the nodes of the one that is the GEMM."""
        return frozenset(walk(root for root in self.roots if root.action == Stage(None)))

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
        return self.with_roots(rewrite(self.roots, rule))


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


def rewrite(roots: tuple[Node, ...], rule: Callable[[Node], Node]) -> tuple[Node, ...]:
    replaced: dict[Node, Node] = {}
    for node in walk(roots):
        replaced[node] = rule(node.with_operands(tuple(replaced[x] for x in node.operands)))
    return tuple(replaced[root] for root in roots)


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
