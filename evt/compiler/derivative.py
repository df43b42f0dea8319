"""The graphs that training needs beside a traced one. Each is traced like any other."""

from dataclasses import replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from evt.autodiff.differentiate import (
    Backward,
    differentiable_results,
    differentiate,
    kept_type,
    with_saved,
)
from evt.autodiff.row_sums import as_row_sum
from evt.compiler.lowering import Specs, Traced, with_specs
from evt.compiler.memo import Memo
from evt.ir import Form, Graph, Node, Target
from evt.ir.dims import Dim
from evt.ir.dtypes import Kind, f16
from evt.ir.errors import Error
from evt.ir.graph import walk
from evt.ir.nodes import Accumulator, Store
from evt.ir.product import Product
from evt.ir.reducers import MAX, MIN
from evt.passes.simplify import simplify


class Gradients(NamedTuple):
    backward: Backward
    kernel: Traced | None
    # Whether the kernel takes the real a and b. Otherwise any with k = 0 will do.
    multiplies: bool


class Chunks(NamedTuple):
    """A `RowSum`, ready to be launched."""

    factors: Traced | None  # It does not use the product, so k = 0 will do.
    derivative: "Derivative"
    loss: int | None  # The result whose gradients can be had in the forward pass.


class Keeping(Enum):
    """When the forward pass keeps the product for the backward pass."""

    NEVER = auto()
    BESIDE_A_TILE = auto()  # A function that only reduces is there to spare that memory.
    ALWAYS = auto()


# An H100 does about 256 flops of 16-bit operands while it moves a byte. Multiplying again is 2 k
# flops for each element, and keeping is a write and a read of it.
_FLOPS_PER_BYTE = 256


def is_keeping_faster(product: Product, depth: Any) -> bool:
    return bool(depth * product.a.dtype.size >= 2 * _FLOPS_PER_BYTE * kept_type(product).size)


class Derivative:
    """How to differentiate a graph by some of its arguments. None stands for the product."""

    def __init__(
        self, traced: Traced, target: Target, wanted: frozenset[int | None], keeping: Keeping
    ) -> None:
        self._origin, self._target, self._wanted = traced, target, wanted
        self._gradients: Memo[frozenset[int], Gradients] = Memo(64)

        elements = traced.passes.run(traced.graph, target, until=Form.ELEMENT)
        self.graph = simplify(elements, target, keeps_gradients=True)
        has_tile = any(store.domain is None for _, store in self.graph.find(Store))
        may_keep = has_tile if keeping is Keeping.BESIDE_A_TILE else keeping is Keeping.ALWAYS
        self.results = differentiable_results(self.graph, wanted)
        self._keeps = (
            may_keep and _is_depth_free(self.graph) and _outlasts_rounding(self.graph, self.results)
        )
        # Fewer cotangents never need more saved than all of them do.
        self.complete = self.gradients(self.results)
        self.saved = self.complete.backward.saved
        if kernel := self.complete.kernel:
            try:
                kernel.lower(Specs.of(kernel.graph), target).best(None)
            except Error as error:
                error.message = (
                    f"the backward pass of `{traced.name}` has no kernel: {error.message}"
                )
                raise

    @cached_property
    def forward(self) -> Traced:
        """Gives the graph's results, and then what is saved."""
        return self._traced("forward", with_saved(self.graph, self.saved))

    @cached_property
    def chunks(self) -> Chunks | None:
        graph, wanted = self.graph, self._wanted
        if None not in wanted or not _is_depth_free(graph):
            return None
        if (row_sum := as_row_sum(graph, wanted)) is None:
            return None
        factors = self._traced("factors", row_sum.factors) if row_sum.factors.results else None
        chunk = Derivative(
            self._traced("chunk", row_sum.chunk), self._target, wanted, Keeping.ALWAYS
        )
        types = (graph.product.a if x is None else graph.arguments[x].spec for x in wanted)
        # In f16, gradients vanish unless the loss's scale comes first.
        return Chunks(factors, chunk, None if any(x.dtype is f16 for x in types) else row_sum.loss)

    def gradients(self, given: frozenset[int]) -> Gradients:
        """For the results that have a cotangent."""
        return self._gradients.obtain(given, lambda: self._derive(given))

    def _derive(self, given: frozenset[int]) -> Gradients:
        backward = differentiate(self.graph, self._wanted, given, self._keeps)
        if not backward.graph.results:
            return Gradients(backward, None, multiplies=False)
        multiplies = bool(backward.graph.find(Accumulator)) or not _is_depth_free(self.graph)
        return Gradients(backward, self._traced("backward", backward.graph), multiplies)

    def _traced(self, suffix: str, graph: Graph) -> Traced:
        """With no argument that is optional, or that broadcasts only in some calls."""
        specs = (replace(x.spec, flexible=frozenset(), default=None) for x in graph.arguments)
        return replace(
            self._origin,
            graph=replace(graph, arguments=with_specs(graph.arguments, specs)),
            name=f"{self._origin.name}_{suffix}",
            options=replace(self._origin.options, target=self._target),
            result_paths=tuple(result.name for result in graph.results),
            # The user's tile may be too large for more tensors than it was chosen for.
            config_is_hint=True,
        )


def _outlasts_rounding(graph: Graph, results: frozenset[int]) -> bool:
    """Not if these results go by positions that the product decides, as `topk` and `max` do.

    From rounded sums the backward pass would find others than the forward pass has returned.
    """
    if kept_type(graph.product) is graph.product.accumulator:
        return True
    decided: set[Node] = set()
    for node in walk(node for node, store in graph.find(Store) if store.result in results):
        if isinstance(node.action, Accumulator) or not decided.isdisjoint(node.operands):
            decided.add(node)
    return not any(
        node.dtype.kind is Kind.INTEGER or getattr(node.action, "reducer", None) in (MAX, MIN)
        for node in decided
    )


def _is_depth_free(graph: Graph) -> bool:
    """Whether k may change on its own."""
    shapes = (graph.product.shape, *(argument.spec.shape for argument in graph.arguments))
    others = [dim.symbols for shape in shapes for dim in shape] + [x.symbols for x in graph.guards]
    return graph.product.k == Dim.of("k") and not any("k" in symbols for symbols in others)
