"""The stages from a function to a loaded kernel. Each remembers what it has led to."""

import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from evt.api.inputs import Inputs, Leaf, dtype_of, spec_of
from evt.api.memo import Memo
from evt.api.options import Options
from evt.backend.config import Config
from evt.backend.emit.render import Sources, render
from evt.backend.plan import heuristics
from evt.backend.plan.planner import Plan, make_plan
from evt.backend.targets import SM90, fit_target
from evt.build.library import build, is_cached
from evt.build.nvcc_log import resource_usage
from evt.build.toolchain import check_driver
from evt.frontend.arguments.call import Call, Signature, flatten_results
from evt.frontend.arguments.structure import Structure
from evt.frontend.arguments.tensors import Tensor
from evt.frontend.trace.results import stored_as
from evt.frontend.trace.symbols import Operand
from evt.frontend.trace.tracer import trace
from evt.frontend.trace.updates import Update, find_updates
from evt.frontend.trace.value import Value
from evt.frontend.watch.staleness import watching
from evt.ir.errors import TargetError
from evt.ir.graph import Graph
from evt.ir.nodes import Output, Scatter
from evt.ir.product import Grouped
from evt.ir.spec import Parameter, Spec
from evt.ir.target import Target
from evt.passes.fold_views import fold_views
from evt.passes.manager import Pass, PassManager
from evt.passes.pipeline import default_passes
from evt.passes.propagate import propagate
from evt.runtime import driver
from evt.runtime.launcher import Launcher
from evt.runtime.overlap import Aliasing, find_aliasing
from evt.runtime.zeros import Zeros, find_zeros


class Specs(NamedTuple):
    """A graph's specs, with the layouts of one use of it."""

    a: Spec
    b: Spec
    arguments: tuple[Spec, ...]
    results: tuple[Spec, ...]


class Trace:
    """What a function does with inputs of one structure, and of certain types and ranks."""

    updates: tuple[Update, ...] = ()

    def __init__(self, signature: Signature, options: Options, inputs: Inputs) -> None:
        self.options = options
        self.name = options.name or _name_of(signature.function)
        self.arguments: Structure = inputs.structure
        self.results: Structure
        self._function = signature.function
        self._lowered: Memo[tuple[Specs, Target], Lowered] = Memo(64)

        def body(acc: Value, values: Sequence[Value]) -> list[tuple[str, object]]:
            with watching() as self.watch:
                returned = Call(signature, [], self.arguments).invoke(acc, values)
            leaves, self.results = flatten_results(returned)
            self.updates = tuple(find_updates(values, leaves))
            return list(zip(self.results.paths, leaves, strict=True))

        self.graph = trace(
            body,
            _operand("a", inputs.a),
            _operand("b", inputs.b),
            list(map(_operand, self.arguments.paths, inputs.arguments)),
            variants=() if inputs.offsets is None else (Grouped(),),
            out_dtype=options.out_dtype,
        )

    @cached_property
    def python_source(self) -> str:
        try:
            return textwrap.dedent(inspect.getsource(_innermost(self._function)))
        except (OSError, TypeError):  # Typed into a REPL, or not a Python function.
            return ""

    @cached_property
    def named_results(self) -> tuple[Parameter, ...]:
        """By their places in `out=`. The graph has them by their names in C."""
        pairs = zip(self.graph.results, self.results.paths, strict=True)
        return tuple(replace(result, name=path) for result, path in pairs)

    @cached_property
    def scattered(self) -> frozenset[int]:
        """The results that are scatters, whose other rows are zero where evt allocates them."""
        return frozenset(
            output.result
            for node, output in self.graph.find(Output)
            if isinstance(node.operands[0].action, Scatter)
        )

    @cached_property
    def placed(self) -> Graph:
        """The graph of a grouped product in the element form, with nothing else done to it."""
        return fold_views(propagate(self.graph, SM90), SM90)

    def lower(self, specs: Specs, target: Target) -> "Lowered":
        return self._lowered.obtain((specs, target), lambda: self._run_passes(specs, target))

    def _passes(self) -> Sequence[Pass]:
        return *default_passes(), *self.options.passes

    def _run_passes(self, specs: Specs, target: Target) -> "Lowered":
        graph = replace(
            self.graph,
            roots=stored_as(self.graph.roots, [spec.dtype for spec in specs.results]),
            product=replace(self.graph.product, a=specs.a, b=specs.b),
            arguments=with_specs(self.graph.arguments, specs.arguments),
            results=with_specs(self.graph.results, specs.results),
        )
        target, reason = fit_target(target, graph.product, tf32=self.options.tf32)
        manager = PassManager(self._passes())
        return Lowered(self, manager.run(graph, target, self.options.dump), target, reason)


class Lowered:
    """A trace after every pass, for certain layouts and a target."""

    def __init__(self, trace: Trace, graph: Graph, target: Target, reason: str) -> None:
        self.trace = trace
        self.graph = graph
        self.target = target
        self._reason = reason
        self._programs: Memo[Config, Program] = Memo(64)

    @cached_property
    def aliasing(self) -> Aliasing:
        return find_aliasing(self.graph)

    @cached_property
    def zeros(self) -> tuple[Zeros, ...]:
        return find_zeros(self.graph, self.trace.scattered)

    def program(self, sizes: Mapping[str, int] | None) -> "Program":
        """The program that suits these sizes best. It runs at any others too."""
        config = heuristics.rank(self.graph, self.target, self.trace.options.config, sizes)[0]
        return self.program_with(config)

    def rank(self, sizes: Mapping[str, int]) -> list[Config]:
        return heuristics.rank(self.graph, self.target, self.trace.options.config, sizes)

    def equals(self, sizes: Mapping[str, int]) -> tuple[Config, ...]:
        """The best configuration, and those that can take its place without anyone noticing."""
        return heuristics.equals(self.graph, self.target, self.trace.options.config, sizes)

    def program_with(self, config: Config) -> "Program":
        """`config` is complete."""
        return self._programs.obtain(config, lambda: Program(self, self._plan(config)))

    def _plan(self, config: Config) -> Plan:
        return make_plan(
            self.graph,
            self.target,
            config,
            name=self.trace.name,
            fast_math=self.trace.options.fast_math,
            python_source=self.trace.python_source,
            reason=self._reason,
        )


@dataclass(frozen=True, eq=False)
class Program:
    """One `.cu` file."""

    lowered: Lowered
    plan: Plan

    @cached_property
    def sources(self) -> Sources:
        return render(self.plan)

    @cached_property
    def _launchers(self) -> dict[str, Launcher]:
        return {}

    @cached_property
    def _spills(self) -> Memo[int | None, int]:
        return Memo(64)

    @cached_property
    def _were_cached(self) -> Memo[str, bool]:
        return Memo(64)

    def architecture(self, device: int | None) -> str:
        """nvcc's name for what to build. With no device, that of the target's first card."""
        target = self.plan.target
        if device is None:
            return target.architectures[0][1]
        capability = driver.compute_capability(device)
        architectures = dict(target.architectures)
        if capability not in architectures:
            listed = ", ".join(f"{known / 10:.1f}" for known in architectures)
            raise TargetError(
                f"`{self.lowered.trace.name}` is for target {target.name}, which runs on compute "
                f"capability {listed}, but device {device} has {capability / 10:.1f}; leave the "
                "option `target` out and pass tensors on that device, and evt picks one that fits"
            )
        return architectures[capability]

    def launcher(self, device: int | None) -> Launcher:
        architecture = self.architecture(device)
        if architecture not in self._launchers:
            if device is not None:
                check_driver(driver.cuda_release())
            library = build(self.sources, architecture)
            self._launchers[architecture] = Launcher(library, self.plan.interface)
        return self._launchers[architecture]

    def is_built(self, device: int | None) -> bool:
        """By this process, or in the cache when this process first looked."""
        architecture = self.architecture(device)
        look = partial(is_cached, self.sources, architecture)
        return architecture in self._launchers or self._were_cached.obtain(architecture, look)

    def spill_bytes(self, device: int | None) -> int:
        """Builds it, to see."""
        library = self.launcher(device).library
        return self._spills.obtain(device, lambda: resource_usage(library).spill_bytes)


def _operand(name: str, leaf: Leaf) -> Operand:
    if isinstance(leaf, Tensor):
        return Operand(Parameter(name, spec_of(leaf)), is_example=True)
    if isinstance(leaf, Spec):
        return Operand(Parameter(name, leaf), is_example=False)
    number = Spec(dtype_of(leaf), (), unit_axis=None, align=1)
    return Operand(Parameter(name, number, by_value=True), is_example=False)


def with_specs(parameters: Sequence[Parameter], specs: Iterable[Spec]) -> tuple[Parameter, ...]:
    return tuple(replace(p, spec=spec) for p, spec in zip(parameters, specs, strict=True))


def _innermost(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, partial):
        function = function.func
    return function


def _name_of(function: Callable[..., Any]) -> str:
    function = _innermost(function)
    return getattr(function, "__name__", type(function).__name__)
