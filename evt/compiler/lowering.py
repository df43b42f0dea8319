"""Traced, lowered, compiled: each is made from the one before, and remembers what it led to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from evt.backend.config import Config
from evt.backend.emit.render import Sources, render
from evt.backend.fit import fit_target
from evt.backend.plan.heuristics import Chooser
from evt.backend.plan.planner import make_plan
from evt.backend.plan.workload import workload_of
from evt.backend.sm90.runs import with_run_guards
from evt.backend.targets import SM90, target_for_capability
from evt.build.library import build, is_cached
from evt.build.nvcc_log import spill_bytes
from evt.build.toolchain import check_driver
from evt.compiler.memo import Memo
from evt.compiler.options import Options
from evt.ir import Form, Graph, Target
from evt.ir.errors import TargetError
from evt.ir.nodes import Node, Output
from evt.ir.outputs import cast_result, output
from evt.ir.resize import with_rows_merged
from evt.ir.spec import Parameter, Spec
from evt.passes.manager import PassManager
from evt.passes.pipeline import PASSES
from evt.runtime import driver
from evt.runtime.launcher import Launcher
from evt.runtime.overlap import find_aliasing
from evt.runtime.zeros import find_zeros


class Specs(NamedTuple):
    """A graph's specs, with the layouts of one use of it."""

    matrices: tuple[Spec, ...]
    arguments: tuple[Spec, ...]
    results: tuple[Spec, ...]

    @classmethod
    def of(cls, graph: Graph) -> "Specs":
        parameters = graph.product.matrices, graph.arguments, graph.results
        return cls(*(tuple(x.spec for x in each) for each in parameters))

    def applied(self, graph: Graph) -> Graph:
        """A result may also be of a narrower type."""

        def store(root: Node) -> Node:
            match root.action:
                case Output(result) if (dtype := self.results[result].dtype) is not root.dtype:
                    return output(result, cast_result(root.operands[0], dtype))
            return root

        return replace(
            graph,
            roots=tuple(map(store, graph.roots)),
            product=graph.product.with_matrices(self.matrices),
            arguments=with_specs(graph.arguments, self.arguments),
            results=with_specs(graph.results, self.results),
        )


@dataclass(frozen=True, eq=False)
class Traced:
    """A graph, wherever it came from, for any layouts and sizes."""

    graph: Graph  # In the tensor form or the element form.
    name: str
    options: Options
    result_paths: tuple[str, ...]  # What messages call the results: `out[0]`.
    python_source: str = ""  # For the banner.
    config_is_hint: bool = False  # If so, it is dropped where it does not fit.
    _lowered: "Memo[tuple[Specs, Target], Lowered]" = field(
        default_factory=partial(Memo, 64), init=False
    )
    _merged: "Memo[int, Traced]" = field(default_factory=partial(Memo, 64), init=False)

    @cached_property
    def element_form(self) -> Graph:
        return element_form(self.graph, self.options.target)

    @cached_property
    def passes(self) -> PassManager:
        return PassManager((*PASSES, *self.options.passes))

    def with_rows_merged(self, rows: int) -> "Traced":
        """For a batch of matrices with this many rows each, against one b."""
        return self._merged.obtain(
            rows, lambda: replace(self, graph=with_rows_merged(self.graph, rows))
        )

    def target(self, device: int | None) -> Target:
        if self.options.target or device is None:
            return self.options.target or SM90
        return target_for_capability(driver.compute_capability(device), self.graph.product.a.dtype)

    def lower(self, specs: Specs, target: Target) -> "Lowered":
        return self._lowered.obtain((specs, target), partial(Lowered, self, specs, target))


class Lowered:
    """A graph after every pass, for certain layouts and a target."""

    def __init__(self, traced: Traced, specs: Specs, target: Target) -> None:
        graph, options = specs.applied(traced.graph), traced.options
        self.traced, self.specs = traced, specs
        self.target, self.reason = fit_target(target, graph.product, tf32=options.tf32)
        self.graph = with_run_guards(traced.passes.run(graph, self.target, options.dump))
        self._compiled: Memo[Config, Compiled] = Memo(64)
        self.aliasing, self.zeros = find_aliasing(self.graph), find_zeros(self.graph)
        workload = workload_of(self.graph, self.target)
        try:
            self.chooser = Chooser(workload, options.config)
        except TargetError:
            if not traced.config_is_hint:
                raise
            self.chooser = Chooser(workload, Config())

    def last_element_form(self) -> Graph:
        """The graph as it was before it had phases."""
        graphs = [self.specs.applied(self.traced.graph)]
        self.traced.passes.run(graphs[0], self.target, lambda _, x: graphs.append(x), Form.PHASED)
        return next(x for x in reversed(graphs) if x.form is Form.ELEMENT)

    def best(self, sizes: Mapping[str, int] | None) -> "Compiled":
        return self.compile(self.chooser.rank(sizes)[0])

    def compile(self, config: Config) -> "Compiled":
        """`config` is complete."""
        return self._compiled.obtain(config, partial(Compiled, self, config))


class Compiled:
    """One `.cu` file. nvcc runs only once a launcher is asked for."""

    def __init__(self, lowered: Lowered, config: Config) -> None:
        traced, chooser = lowered.traced, lowered.chooser
        self.lowered, self.name = lowered, traced.name
        self.plan = make_plan(
            chooser.family.complete(chooser.workload, config),
            traced.name,
            fast_math=traced.options.fast_math,
            python_source=traced.python_source,
            reason=lowered.reason,
        )
        self._launchers: dict[str, Launcher] = {}
        self._spills: Memo[int | None, int] = Memo(64)
        self._were_cached: Memo[str, bool] = Memo(64)

    @cached_property
    def sources(self) -> Sources:
        return render(self.plan)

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
                f"`{self.name}` is for target {target.name}, which runs on compute "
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
        return self._spills.obtain(device, lambda: spill_bytes(self.launcher(device).library))


def element_form(graph: Graph, target: Target | None) -> Graph:
    """With only the built-in passes. It has every guard that a kernel will have."""
    return PassManager(PASSES).run(graph, target or SM90, until=Form.ELEMENT)


def with_specs(parameters: Sequence[Parameter], specs: Iterable[Spec]) -> tuple[Parameter, ...]:
    return tuple(replace(p, spec=spec) for p, spec in zip(parameters, specs, strict=True))
