"""The kernels that training needs beside an epilogue's own, derived from its trace."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from evt.api.inputs import Inputs, Leaf
from evt.api.launchable import Launchable, Match
from evt.api.layouts import choose_specs
from evt.api.memo import Memo
from evt.api.stages import Program, Specs, Trace, with_specs
from evt.autodiff.differentiate import Backward, differentiable_results, differentiate, with_saved
from evt.backend.config import Config
from evt.frontend.arguments.call import Signature, flatten_results
from evt.frontend.watch.staleness import Watch
from evt.ir.dims import Dim
from evt.ir.errors import Error, TargetError
from evt.ir.graph import Graph
from evt.ir.nodes import Accumulator
from evt.ir.target import Target
from evt.passes.manager import Pass, PassManager
from evt.passes.pipeline import default_passes
from evt.passes.simplify import simplify


class Derived(Launchable):
    """Runs a graph in the element form. Its arguments are positional, and its results a list."""

    def __init__(self, origin: Trace, name: str, graph: Graph, target: Target) -> None:
        super().__init__(Signature(lambda acc, *arguments: None))
        self.graph = graph
        self._target = target
        # The user's tile may be too large for more tensors than it was chosen for.
        self.trace, self._unpinned = (
            _DerivedTrace(origin, name, graph, config)
            for config in (origin.options.config, Config())
        )

    def check(self) -> None:
        """Raise what would stop the graph from becoming a kernel."""
        graph = self.graph
        specs = (tuple(x.spec for x in each) for each in (graph.arguments, graph.results))
        self._lower(Specs(graph.product.a, graph.product.b, *specs), None)

    def _inputs(self, a: Any, b: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Inputs:
        call = self._signature.bind(args, kwargs)
        return Inputs.of(a, b, call.leaves, call.structure)

    def _matches(self, inputs: Inputs) -> Iterator[Match]:
        yield Match(self.trace, self.graph, inputs.bind(self.graph))

    def _program(self, match: Match, inputs: Inputs, out: Sequence[Leaf], device: int) -> Program:
        return self._lower(choose_specs(match.trace, inputs, out, match.sizes), match.sizes)

    def _is_current(self, trace: Trace) -> bool:
        return True

    def _lower(self, specs: Specs, sizes: Mapping[str, int] | None) -> Program:
        try:
            return self.trace.lower(specs, self._target).program(sizes)
        except TargetError:
            return self._unpinned.lower(specs, self._target).program(sizes)


class Gradients(NamedTuple):
    backward: Backward
    kernel: Derived | None
    # Whether the kernel takes the real a and b. Otherwise any with k = 0 will do.
    multiplies: bool


class Derivative:
    """How to differentiate a trace by some of its arguments. None stands for the product."""

    def __init__(self, trace: Trace, target: Target, wanted: frozenset[int | None]) -> None:
        self.trace = trace
        self._target, self._wanted = target, wanted
        self._gradients: Memo[frozenset[int], Gradients] = Memo(64)

        folded = PassManager(_split_passes(trace)[0]).run(trace.graph, target)
        self.graph = simplify(folded, target)
        self.results = differentiable_results(self.graph, wanted)
        # Fewer cotangents never need more saved than all of them do.
        self.complete = self.gradients(self.results)
        self.saved = self.complete.backward.saved
        if self.complete.kernel is not None:
            try:
                self.complete.kernel.check()
            except Error as error:
                error.message = (
                    f"the backward pass of `{trace.name}` has no kernel: {error.message}"
                )
                raise

    @cached_property
    def forward(self) -> Derived:
        """Gives the trace's results, and then the saved reductions."""
        graph = _in_full(with_saved(self.graph, self.saved))
        return Derived(self.trace, f"{self.trace.name}_forward", graph, self._target)

    def gradients(self, given: frozenset[int]) -> Gradients:
        """For the results that have a cotangent."""
        return self._gradients.obtain(given, lambda: self._derive(given))

    def _derive(self, given: frozenset[int]) -> Gradients:
        backward = differentiate(self.graph, self._wanted, given)
        graph = _in_full(backward.graph)
        if not graph.results:
            return Gradients(backward, None, multiplies=False)
        multiplies = bool(graph.find(Accumulator)) or not _is_depth_free(self.graph)
        kernel = Derived(self.trace, f"{self.trace.name}_backward", graph, self._target)
        return Gradients(backward, kernel, multiplies)


class _DerivedTrace(Trace):
    """Stands for a trace whose graph is given, with its views already folded."""

    def __init__(self, origin: Trace, name: str, graph: Graph, config: Config) -> None:
        self.options = replace(origin.options, config=config)
        self.name = name
        self.graph = graph
        self.results = flatten_results([0] * len(graph.results))[1]
        self.watch = Watch()
        self.python_source = origin.python_source
        self.named_results = graph.results
        is_forward = graph.results[: len(origin.graph.results)] == origin.graph.results
        self.scattered = origin.scattered if is_forward else frozenset()
        self._lowered = Memo(64)

    def _passes(self) -> Sequence[Pass]:
        return _split_passes(self)[1]


def _split_passes(trace: Trace) -> tuple[list[Pass], list[Pass]]:
    """In their order: those that end in the element form, and the rest."""
    ordered = PassManager((*default_passes(), *trace.options.passes)).passes
    passes = [replace(step, after=(), before=()) for step in ordered]
    end = [step.name for step in passes].index("fold_views") + 1
    return passes[:end], passes[end:]


def _in_full(graph: Graph) -> Graph:
    """With no argument that is optional, or that broadcasts only in some calls."""
    specs = (replace(x.spec, flexible=frozenset(), default=None) for x in graph.arguments)
    return replace(graph, arguments=with_specs(graph.arguments, specs))


def _is_depth_free(graph: Graph) -> bool:
    """Whether k may change on its own."""
    shapes = (graph.product.shape, *(argument.spec.shape for argument in graph.arguments))
    others = [dim.symbols for shape in shapes for dim in shape] + [x.symbols for x in graph.guards]
    return graph.product.k == Dim.of("k") and not any("k" in symbols for symbols in others)
