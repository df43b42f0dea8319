"""What an `Epilogue` and a `Kernel` have in common: they can be called, and evaluated in NumPy."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from evt.api.inputs import Inputs, Leaf, facts, layout_of
from evt.api.layouts import check_result
from evt.api.memo import Memo
from evt.api.stages import Program, Trace
from evt.api.write_back import write_back
from evt.frontend.arguments.call import Signature, flatten_out
from evt.frontend.arguments.tensors import Tensor
from evt.ir.binding import check_guards, extents
from evt.ir.errors import ArgumentError, FusionError, ShapeError
from evt.ir.evaluate import evaluate, rows_in_groups
from evt.ir.graph import Graph
from evt.ir.spec import Spec
from evt.runtime import driver
from evt.runtime.frameworks import device_of, runner
from evt.runtime.launch import Launch, Result
from evt.runtime.layout import Layout
from evt.runtime.zeros import Zeros
from evt.tuning.reuse import Equals
from evt.tuning.spills import replace_if_spilling, report_spill

if TYPE_CHECKING:
    from evt.torch.autograd import Autograd
    from evt.torch.fast_path import Shortcut, TorchCall

_MAX_SHORTCUTS = 32  # For one pair of shapes. They are tried in turn, the newest first.


class Match(NamedTuple):
    """A trace that fits a call, and the call's sizes."""

    trace: Trace
    graph: Graph  # The one to evaluate.
    sizes: Mapping[str, int]


class Fresh(NamedTuple):
    """Stands for an `out=` of PyTorch's tensors, some of which were allocated for this call.

    Those get the zeros of a result that the call itself allocates.
    """

    out: Any
    results: frozenset[int]


class Prepared(NamedTuple):
    trace: Trace
    launch: Launch
    out: Hashable  # The facts of the `out=` that it was prepared for.


class Launchable(ABC):
    _follows_autocast = False  # Not where the operands' types are already fixed.

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._prepared: Memo[Hashable, Prepared] = Memo(4096)
        self._shortcuts: Memo[Hashable, tuple[tuple[Shortcut, Trace], ...]] = Memo(4096)

    @abstractmethod
    def _inputs(self, a: Any, b: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Inputs: ...

    @abstractmethod
    def _matches(self, inputs: Inputs) -> Iterator[Match]:
        """The traces that fit, best first. Gives at least one, or raises."""

    @abstractmethod
    def _program(self, match: Match, inputs: Inputs, out: Sequence[Leaf], device: int) -> Program:
        """A program for these tensors' layouts."""

    @abstractmethod
    def _is_current(self, trace: Trace) -> bool:
        """Whether what was prepared from `trace` may run again."""

    def __call__(self, a: Any, b: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Run on the GPU, with `a @ b` for the function's first parameter.

        `out` mirrors what the function returns. A result that it does not give is allocated.
        """
        torch = sys.modules.get("torch")
        if torch is None:
            return self._run(self._inputs(a, b, args, kwargs), out)[0]
        if torch.compiler.is_dynamo_compiling():
            from evt.torch import op

            return op.call(self, None, a, b, *args, out=out, **kwargs)
        if not isinstance(a, torch.Tensor):
            return self._run_beside_torch(None, (a, b, args, kwargs, out))

        try:
            # The sizes tell most calls apart, so that few shortcuts are tried in vain.
            key = a.shape, b.shape if isinstance(b, torch.Tensor) else None
            shortcuts = self._shortcuts.get(key, ())
        except (RuntimeError, TypeError):  # A nested tensor has no shape, and a symbol no hash.
            key, shortcuts = None, ()
        for shortcut, _ in shortcuts:
            if (returned := shortcut(a, b, args, kwargs, out)) is not None:
                return returned
        return self._run_beside_torch(key, (a, b, args, kwargs, out))

    def reference(self, a: Any, b: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """What a call gives, as NumPy arrays computed on the CPU.

        `out` is only read, for the rows that a scatter or a grouped product leaves alone.
        """
        inputs = self._inputs(a, b, args, kwargs)
        _refuse_specs(inputs.named())
        trace, graph, sizes = next(self._matches(inputs))
        given = flatten_out(out, trace.results)
        _refuse_specs(zip(trace.results.paths, given, strict=True))
        for parameter, leaf in zip(trace.named_results, given, strict=True):
            if leaf is not None:
                check_result(parameter, leaf, sizes)
        offsets = _to_numpy(inputs.offsets)
        if offsets is not None and rows_in_groups(offsets) < sizes["m"] and graph is trace.graph:
            # What no kernel can compute has no unwritten rows either.
            with suppress(FusionError, ShapeError):
                graph, sizes = trace.placed, inputs.bind(trace.placed)
        values = list(map(_to_numpy, inputs.leaves))
        results = evaluate(graph, values, sizes, list(map(_to_numpy, given)))
        return trace.results.unflatten(list(map(np.asarray, results)))

    @cached_property
    def _autograd(self) -> "Autograd":
        from evt.torch.autograd import Autograd

        return Autograd(self)

    def _run_beside_torch(self, key: Hashable, call: "TorchCall") -> Any:
        """Take the general way as PyTorch's modes have it, and leave a shortcut under `key`."""
        from evt.torch import fast_path, modes

        a, b, args, kwargs, out = call
        if modes.is_traced():
            from evt.torch import op

            return op.call_as_op(self, *call)
        # As in PyTorch, a call with `out=` is left alone.
        if is_autocast := self._follows_autocast and out is None:
            cast_a, cast_b = modes.autocast(a), modes.autocast(b)
            if cast_a is not a or cast_b is not b:
                return self(cast_a, cast_b, *args, **kwargs)
        inputs = self._inputs(a, b, args, kwargs)
        if is_autocast:
            modes.check_autocast(inputs)

        returned, prepared = self._run(inputs, out)
        if key is not None and prepared is not None and self._is_current(prepared.trace):
            trace, launch, _ = prepared
            is_current = partial(self._is_current, trace)
            new = fast_path.make_shortcut(self._signature, call, inputs, launch, trace, is_current)
            if new is not None:
                kept = (x for x in self._shortcuts.get(key, ()) if self._is_current(x[1]))
                self._shortcuts.remember(key, ((new, trace), *kept)[:_MAX_SHORTCUTS])
        return returned

    def _run(
        self, inputs: Inputs, out: Any, match: Match | None = None
    ) -> tuple[Any, Prepared | None]:
        """What the call returns, and the launch, if that was all that it did.

        `match` is given if this call has already found it: the function must not run twice.
        """
        out, fresh = out if isinstance(out, Fresh) else (out, frozenset())
        leaves: Sequence[Any] = inputs.leaves
        if needs_gradient(leaves):
            return self._run_with_gradient(inputs, out), None

        key = inputs.structure, facts(leaves), out is None, fresh
        prepared = self._prepared.get(key)
        given: Sequence[Any] = ()
        if prepared is not None and (
            self._is_current(prepared.trace) if match is None else prepared.trace is match.trace
        ):
            given = flatten_out(out, prepared.trace.results)
        if prepared is None or facts(given) != prepared.out:
            matches = self._matches(inputs) if match is None else [match]
            prepared = self._prepare(inputs, out, fresh, matches, prepared)
            self._prepared.remember(key, prepared)
            given = flatten_out(out, prepared.trace.results)
        if needs_gradient(given):
            return self._run_with_gradient(inputs, out), None

        trace = prepared.trace
        if trace.watch.learned and leaves[0].framework == "torch":
            from evt.torch.autograd import launch_with_learned

            launch = partial(runner("torch"), prepared.launch, leaves, given)
            results = launch_with_learned(trace, launch, out)
        else:
            results = runner(leaves[0].framework)(prepared.launch, leaves, given)
        # With a match, the caller is autograd, which has to see the copy. JAX's `+=` makes none.
        if trace.updates and match is None and leaves[0].framework != "jax":
            arguments = [getattr(leaf, "owner", None) for leaf in inputs.arguments]
            if write_back(trace, arguments, given, results):
                return trace.results.unflatten(results), None
        is_complete = all(leaf is not None for leaf in given)
        return out if is_complete else trace.results.unflatten(results), prepared

    def _run_with_gradient(self, inputs: Inputs, out: Any) -> Any:
        """Every eager call that autograd has to record comes here."""
        _refuse_specs(inputs.named())
        _common_device(inputs.named())
        return self._autograd.call(inputs, out)

    def _prepare(
        self,
        inputs: Inputs,
        out: Any,
        fresh: frozenset[int],
        matches: Iterable[Match],
        last: Prepared | None,
    ) -> Prepared:
        """`last` is for inputs with the same facts."""
        _refuse_specs(inputs.named())
        device = _common_device(inputs.named())
        if out is not None and isinstance(inputs.a, Tensor) and inputs.a.framework == "jax":
            raise ArgumentError("JAX arrays cannot be written to; drop `out=` and use the result")
        misfit: ShapeError | None = None
        for match in matches:
            results = match.trace.results
            given = flatten_out(out, results)
            if last is not None and last.trace is match.trace and last.out == facts(given):
                return last
            named = list(zip(results.paths, given, strict=True))
            _refuse_specs(named)
            _common_device([("a", inputs.a), *named])
            program = self._program(match, inputs, given, device)
            try:
                check_guards(program.plan.graph.guards, match.sizes)
            except ShapeError as error:
                misfit = error
            else:
                program = self._settle(program, match, inputs, given, device)
                launch = _make_launch(program, match, inputs, given, device, fresh)
                return Prepared(match.trace, launch, facts(given))
        assert misfit is not None
        raise misfit

    def _settle(
        self, program: Program, match: Match, inputs: Inputs, out: Sequence[Leaf], device: int
    ) -> Program:
        """`program`, or another for the same graph that proves better once it is built."""
        if not match.trace.options.tune:
            equals = Equals(program.lowered, program.lowered.equals(match.sizes))
            return replace_if_spilling(equals.prefer_built(device), match.sizes, device)
        from evt.tuning.autotune import tuned

        leaves: Sequence[Any] = inputs.leaves
        make_launch = partial(_make_launch, match=match, inputs=inputs, out=out, device=device)
        program = tuned(program, match.sizes, leaves, device, make_launch)
        report_spill(program, program.spill_bytes(device))
        return program


def _make_launch(
    program: Program,
    match: Match,
    inputs: Inputs,
    out: Sequence[Leaf],
    device: int,
    fresh: frozenset[int] = frozenset(),
) -> Launch:
    results = []
    names, stored = match.trace.results.paths, program.plan.graph.results
    for index, (name, parameter, leaf) in enumerate(zip(names, stored, out, strict=True)):
        is_given = isinstance(leaf, Tensor)
        dense = Layout.dense(parameter.spec.dtype, extents(parameter.spec, match.sizes))
        layout = layout_of(leaf) if isinstance(leaf, Tensor) else dense
        zeros = program.lowered.zeros[index] if not is_given or index in fresh else Zeros.NONE
        if zeros is Zeros.TAIL and layout.steps != dense.steps:
            zeros = Zeros.ALL
        results.append(Result(name, layout, is_given, zeros))
    layouts = [layout_of(leaf) if isinstance(leaf, Tensor) else None for leaf in inputs.leaves]
    launcher = program.launcher(device)
    return Launch(launcher, program.lowered.aliasing, match.sizes, layouts, results, device)


def _refuse_specs(named: Iterable[tuple[str, Leaf]]) -> None:
    for name, leaf in named:
        if isinstance(leaf, Spec):
            raise ArgumentError(f"`{name}` is a spec, which has no data; only `.lower` takes specs")


def _common_device(named: Iterable[tuple[str, Leaf]]) -> int:
    """The device of `a`, which comes first, if all other tensors are there with it."""
    tensors = [(name, leaf) for name, leaf in named if isinstance(leaf, Tensor)]
    first = tensors[0][1]
    device = device_of(first)
    for name, tensor in tensors:
        own = device_of(tensor)
        if own is None:
            problem = driver.why_no_gpu() if device is None else None
            advice = f", and {problem}" if problem else "; move it to one"
            raise ArgumentError(
                f"`{name}` is not on a GPU, which is where a call runs{advice}. "
                f"{driver.WITHOUT_A_GPU}"
            )
        if own != device:
            raise ArgumentError(
                f"`{name}` is on cuda:{own}, but `a` is on cuda:{device}; move them to one device"
            )
        if tensor.framework != first.framework:
            raise ArgumentError(
                f"`{name}` is a {tensor.framework} array, but `a` is a {first.framework} one, and "
                "nothing orders the streams of the two; convert one with `from_dlpack`, which "
                "makes no copy"
            )
        if tensor.framework == "torch" and not tensor.address and 0 not in tensor.shape:
            raise ArgumentError(f"`{name}` has no memory: it is a fake tensor, or was freed")
        if tensor.address % tensor.dtype.size:
            raise ArgumentError(f"the address of `{name}` is not aligned even to one element")
    assert device is not None
    return device


def needs_gradient(leaves: Sequence[Leaf]) -> bool:
    tensors = [x.owner for x in leaves if isinstance(x, Tensor) and x.framework == "torch"]
    if not tensors:
        return False
    from evt.runtime.frameworks.torch import is_differentiated

    return any(map(is_differentiated, tensors))


def _to_numpy(leaf: Leaf) -> Any:
    return leaf.numpy() if isinstance(leaf, Tensor) else leaf
