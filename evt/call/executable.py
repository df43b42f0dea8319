"""A graph that can be launched on flat lists of arrays: key, look up, launch."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from evt.call import checks
from evt.call.inputs import Leaf, facts, layout_of, shapes_of
from evt.call.layouts import lower_for
from evt.compiler.lowering import Compiled, Traced
from evt.compiler.memo import Memo
from evt.frontend.arguments.tensors import Tensor
from evt.ir.binding import bind_sizes, extents
from evt.ir.errors import ArgumentError
from evt.ir.spec import Parameter
from evt.runtime.launch import Launch, Result
from evt.runtime.layout import Layout
from evt.runtime.zeros import Zeros
from evt.tuning.autotune import tuned
from evt.tuning.reuse import Equals
from evt.tuning.spills import replace_if_spilling, report_spill


class Executable:
    """It compiles the graph for each layout and size that it meets, unless a kernel is `pinned`."""

    def __init__(self, traced: Traced, pinned: Compiled | None = None) -> None:
        self.traced, self.pinned = traced, pinned
        self.graph = pinned.plan.graph if pinned else traced.graph
        self.launches: Memo[Hashable, Launch] = Memo(4096)
        # For `evt.torch.fast_path`, by the shapes of a and b.
        self.shortcuts: Memo[Hashable, tuple[Any, ...]] = Memo(4096)
        pairs = zip(traced.result_paths, self.graph.results, strict=True)
        self.results = tuple(Parameter(path, result.spec) for path, result in pairs)

    def prepare(
        self, inputs: Sequence[Leaf], out: Sequence[Leaf], fresh: frozenset[int] = frozenset()
    ) -> Launch:
        """`out` has None for each result that a launch is to allocate.

        The results in `fresh` are given, but get the zeros of allocated ones.
        """
        key = facts(inputs), facts(out), fresh
        return self.launches.obtain(key, partial(self._prepare, inputs, out, fresh))

    def sizes(self, inputs: Sequence[Leaf]) -> dict[str, int]:
        """Those of a call on these inputs, if they have the graph's types and shapes."""
        self.check_types(inputs)
        return bind_sizes(self.graph, shapes_of(inputs))

    def check_types(self, inputs: Sequence[Leaf]) -> None:
        for parameter, leaf in zip(self.graph.inputs, inputs, strict=True):
            checks.check_type(parameter, leaf)

    def check_out(self, out: Sequence[Leaf], sizes: Mapping[str, int]) -> None:
        for parameter, leaf in zip(self.results, out, strict=True):
            if leaf is not None:
                checks.refuse_specs([(parameter.name, leaf)])
                checks.check_result(parameter, leaf, sizes, may_narrow=not self.pinned)

    def _prepare(
        self, inputs: Sequence[Leaf], out: Sequence[Leaf], fresh: frozenset[int]
    ) -> Launch:
        names = (x.name for x in (*self.graph.inputs, *self.results))
        device = checks.common_device(zip(names, (*inputs, *out), strict=True))
        if any(isinstance(leaf, Tensor) and leaf.framework == "jax" for leaf in out):
            raise ArgumentError("JAX arrays cannot be written to; drop `out=` and use the result")
        sizes, traced = self.sizes(inputs), self.traced
        self.check_out(out, sizes)
        launch_of = partial(self._launch, inputs=inputs, out=out, device=device)
        if compiled := self.pinned:
            launch = launch_of(compiled, sizes=sizes, fresh=fresh)
            report_spill(compiled, compiled.spill_bytes(device))
            return launch

        lowered, own = lower_for(traced, inputs, out, sizes, device)
        make_launch = partial(launch_of, sizes=own)
        if traced.options.tune:
            leaves: Any = inputs
            compiled = tuned(lowered.best(own), own, leaves, device, make_launch)
            report_spill(compiled, compiled.spill_bytes(device))
        else:
            built = Equals(lowered, lowered.chooser.equals(own)).prefer_built(device)
            compiled = replace_if_spilling(built, own, device)
        return make_launch(compiled, fresh=fresh)

    def _launch(
        self,
        compiled: Compiled,
        inputs: Sequence[Leaf],
        out: Sequence[Leaf],
        sizes: Mapping[str, int],
        device: int,
        fresh: frozenset[int] = frozenset(),
    ) -> Launch:
        graph, lowered = compiled.plan.graph, compiled.lowered
        layouts = [layout_of(leaf) if isinstance(leaf, Tensor) else None for leaf in inputs]
        for parameter, given in zip(graph.inputs, layouts, strict=True):
            if given:
                checks.check_unit_axis(parameter, given)
        for matrix, given in zip(graph.product.operands, layouts, strict=False):
            if given:
                checks.check_leading_axes(matrix, given, graph.product.merged_axes(matrix))
        results = []
        for index, (path, leaf) in enumerate(zip(self.traced.result_paths, out, strict=True)):
            spec = graph.results[index].spec
            dense = Layout.dense(spec.dtype, extents(spec, sizes))
            layout = layout_of(leaf) if isinstance(leaf, Tensor) else dense
            checks.check_unit_axis(Parameter(path, spec), layout)
            zeros = lowered.zeros[index] if leaf is None or index in fresh else Zeros.NONE
            if zeros is Zeros.TAIL and layout.steps != dense.steps:
                zeros = Zeros.ALL
            results.append(Result(path, layout, leaf is not None, zeros))
        return Launch(compiled.launcher(device), lowered.aliasing, sizes, layouts, results, device)
