"""A Python function, made callable as the epilogue of a matrix product."""

import functools
import pkgutil
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from types import MethodType
from typing import Any, cast, overload

from evt.api.inputs import Inputs, Leaf, dtype_of, shape_of
from evt.api.kernel import Kernel
from evt.api.launchable import Launchable, Match
from evt.api.layouts import choose_specs
from evt.api.memo import Memo
from evt.api.options import Options
from evt.api.stages import Program, Trace
from evt.backend.targets import get_target, target_for_capability
from evt.frontend.arguments.call import Signature, flatten_out
from evt.frontend.arguments.tensors import Tensor
from evt.ir.binding import check_guards
from evt.ir.errors import ArgumentError, ShapeError
from evt.ir.graph import Graph
from evt.ir.spec import Spec
from evt.ir.target import Target
from evt.runtime import driver

_DEFAULT_TARGET = "sm90"
# Traces of one structure differ by a size that the function fixed, or by what else it read.
_MAX_TRACES = 32
_METHODS = "_evt_methods"


class Epilogue(Launchable):
    """What `evt.epilogue` gives. It traces, lowers and builds as its calls require."""

    _follows_autocast = True

    def __init__(self, function: Any, options: Options) -> None:
        is_wrapped = isinstance(function, classmethod | staticmethod)
        super().__init__(Signature(function.__func__ if is_wrapped else function))
        self._function = function
        self._options = options
        self._traces: Memo[Hashable, tuple[Trace, ...]] = Memo(256)
        self._variants: Memo[Options, Epilogue] = Memo(64)
        self._methods = _BoundMethods()
        functools.update_wrapper(self, self._signature.function, updated=())

    def options(self, **options: Any) -> "Epilogue":
        """The same function with some options changed. `evt.epilogue` lists them."""
        changed = self._options.updated(options)
        return self._variants.obtain(changed, lambda: Epilogue(self._function, changed))

    def lower(self, a: Any, b: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> Kernel:
        """Generate the kernel for specs, or for arrays like these. This needs no GPU and no nvcc.

        `out` gives the layouts of results that are not row-major and dense.
        """
        inputs = self._inputs(a, b, args, kwargs)
        trace = self._trace(inputs)
        has_specs = any(isinstance(leaf, Spec) for leaf in inputs.leaves)
        sizes = None if has_specs else inputs.bind(trace.graph)
        device = _first_device(inputs)

        specs = choose_specs(trace, inputs, flatten_out(out, trace.results), sizes)
        lowered = trace.lower(specs, self._target(inputs, device))
        if sizes is not None:
            check_guards(lowered.graph.guards, sizes)
        return Kernel(lowered.program(sizes), self._signature, device, inputs.arguments)

    def prebuild(
        self, a: Any, b: Any, /, *args: Any, m: int | Iterable[int], out: Any = None, **kwargs: Any
    ) -> list[Kernel]:
        """Build the kernels that calls like this one choose when `a` has any of `m` rows.

        It takes arrays, or specs with a number for every size but m. It needs nvcc, but no GPU.
        An argument of the function's own that is called `m` goes by position.
        """
        from evt.tuning.prebuild import prebuild

        inputs = self._inputs(a, b, args, kwargs)
        device = _first_device(inputs)
        programs = prebuild(self._matches, inputs, out, m, self._target(inputs, device), device)
        return [Kernel(program, self._signature, device, inputs.arguments) for program in programs]

    def __get__(self, instance: object, owner: type | None = None) -> "Epilogue":
        torch = sys.modules.get("torch")
        if instance is not None and torch is not None and torch.compiler.is_dynamo_compiling():
            from evt.torch import op

            return cast("Epilogue", functools.partial(op.call, self, instance))
        bind = getattr(self._function, "__get__", None)
        method = None if bind is None else bind(instance, owner)
        if not isinstance(method, MethodType) or method is self._function:
            return self
        # Kept on the instance where possible, so that they keep it alive no longer than it lives.
        attributes = getattr(method.__self__, "__dict__", None)
        methods = self._methods
        if type(attributes) is dict:
            methods = attributes.get(_METHODS) or attributes.setdefault(_METHODS, _BoundMethods())
        return methods(self, method)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name where that finds it, as for the function whose name it has taken."""
        with suppress(AttributeError, ImportError, ValueError):
            name: str = vars(self).get("__qualname__", "")
            if pkgutil.resolve_name(f"{self.__module__}:{name}") is self:
                return name
        return Epilogue, (self._function, self._options)

    def __repr__(self) -> str:
        return f"<evt.Epilogue {vars(self).get('__qualname__', self._function)}>"

    def _inputs(self, a: Any, b: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Inputs:
        call = self._signature.bind(args, kwargs)
        inputs = Inputs.of(a, b, call.leaves, call.structure)
        # Tensor cores read 8-bit operands in no other order.
        return inputs.with_k_major_b_if_free() if inputs.b.dtype.size == 1 else inputs

    def _matches(self, inputs: Inputs) -> Iterator[Match]:
        kinds = ((type(leaf), dtype_of(leaf), len(shape_of(leaf))) for leaf in inputs.leaves)
        key = inputs.structure, *kinds
        traces = self._traces.get(key, ())
        for trace in filter(self._is_current, traces):
            try:
                sizes = inputs.bind(trace.graph)
            except ShapeError:
                continue
            yield Match(trace, trace.graph, sizes)
        new = self._trace(inputs)
        # An old trace that proves to be still right keeps all that was made from it.
        trace = next((old for old in traces if _is_same(old, new)), new)
        trace.watch = new.watch
        others = (old for old in traces if old is not trace)
        self._traces.remember(key, (trace, *others)[:_MAX_TRACES])
        yield Match(trace, trace.graph, inputs.bind(trace.graph))

    def _program(self, match: Match, inputs: Inputs, out: Sequence[Leaf], device: int) -> Program:
        specs = choose_specs(match.trace, inputs, out, match.sizes)
        return match.trace.lower(specs, self._target(inputs, device)).program(match.sizes)

    def _is_current(self, trace: Trace) -> bool:
        return not trace.watch.is_stale()

    def _trace(self, inputs: Inputs) -> Trace:
        return Trace(self._signature, self._options, inputs)

    def _target(self, inputs: Inputs, device: int | None) -> Target:
        if self._options.target is not None:
            return self._options.target
        if device is None:
            return get_target(_DEFAULT_TARGET)
        return target_for_capability(driver.compute_capability(device), inputs.a.dtype)


def _is_same(first: Trace, second: Trace) -> bool:
    is_alike = first.watch.switches_grad_mode == second.watch.switches_grad_mode
    return is_alike and first.results == second.results and _key(first.graph) == _key(second.graph)


def _key(graph: Graph) -> object:
    """Graphs and nodes compare by identity, and this by what they say."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    nodes = [
        (x.action, [places[y] for y in x.operands], x.dtype, x.shape, x.name, x.location)
        for x in graph.nodes
    ]
    rest = [getattr(graph, field.name) for field in fields(graph) if field.name != "roots"]
    return nodes, [places[root] for root in graph.roots], rest


def _first_device(inputs: Inputs) -> int | None:
    devices = (leaf.device for leaf in inputs.leaves if isinstance(leaf, Tensor))
    return next((device for device in devices if device is not None), None)


class _BoundMethods:
    """Gives the same `Epilogue` for the same method of the same object. A copy starts empty."""

    def __init__(self) -> None:
        self._bound: Memo[tuple[int, int], tuple[Epilogue, Epilogue]] = Memo(256)

    def __call__(self, unbound: Epilogue, method: MethodType) -> Epilogue:
        # An entry holds both objects, so neither's id can be reused.
        key = id(unbound), id(method.__self__)
        return self._bound.obtain(key, lambda: (Epilogue(method, unbound._options), unbound))[0]


@overload
def epilogue(function: Callable[..., Any], /, **options: Any) -> Epilogue: ...
@overload
def epilogue(**options: Any) -> Callable[[Callable[..., Any]], Epilogue]: ...
def epilogue(function: Any = None, /, **options: Any) -> Any:
    """Make `function(acc, ...)` callable as `function(a, b, ...)`, where `acc` is `a @ b`.

    Use it as `@evt.epilogue` or `@evt.epilogue(**options)`. The options are:

    target: "sm80", "sm89", "sm90" or "sm100". Default: the tensors' device, or else "sm90".
    name: of the generated files and C symbols. Default: the function's.
    out_dtype: of float tiles that have no cast. Default: that of `a`, or bf16 if that has 8 bits.
    config: an `evt.Config` or a dict, to pin the tile, cluster or schedule.
    fast_math: whether activations use fast approximations. Default: True.
    tf32: whether f32 operands may be multiplied as TF32. Default: False.
    tune: whether a size class's first call times several configurations. Default: False.
    passes: `evt.Pass` objects to run beside the built-in ones.
    dump: called after each pass with its name and the graph.
    """
    if isinstance(function, Epilogue):
        return function.options(**options)
    if isinstance(function, str):
        raise ArgumentError(f"options go by keyword, as in evt.epilogue(target={function!r})")
    checked = Options().updated(options)
    if function is None:
        return functools.partial(epilogue, **vars(checked))
    return Epilogue(function, checked)
