"""A Python function, made callable as the epilogue of a matrix product."""

import functools
import pkgutil
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import MethodType
from typing import Any, cast, overload

from evt.api.front import Front
from evt.api.kernel import Kernel
from evt.api.options import as_given, updated
from evt.call.function import Function
from evt.call.layouts import choose_specs
from evt.call.prebuild import prebuild
from evt.call.trace import Example, Trace
from evt.compiler.memo import Memo
from evt.compiler.options import Options
from evt.frontend.arguments.call import Signature, flatten_out
from evt.ir.binding import check_guards
from evt.ir.errors import ArgumentError
from evt.ir.spec import Spec

_METHODS = "_evt_methods"


class Epilogue(Front):
    """What `evt.epilogue` gives. It traces, lowers and builds as its calls require."""

    def __init__(self, function: Any, options: Options) -> None:
        is_wrapped = isinstance(function, classmethod | staticmethod)
        signature = Signature(function.__func__ if is_wrapped else function)
        super().__init__(Function(signature, options))
        self._given = function
        self._variants: Memo[Options, Epilogue] = Memo(64)
        self._methods = _BoundMethods()
        functools.update_wrapper(self, signature.function, updated=())

    def options(self, **options: Any) -> "Epilogue":
        """The same function with some options changed. `evt.epilogue` lists them."""
        changed = updated(self._function.options, options)
        return self._variants.obtain(changed, lambda: Epilogue(self._given, changed))

    def lower(self, a: Any, b: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> Kernel:
        """Generate the kernel for specs, or for arrays like these. This needs no GPU and no nvcc.

        `out` gives the layouts of results that are not row-major and dense.
        """
        function, inputs = self._function, self._function.bind(a, b, args, kwargs)
        trace = Trace(function.signature, function.options, Example.of(inputs))
        executable, traced = trace.executable, trace.executable.traced
        inputs = trace.complete(inputs)
        executable.check_types(inputs.leaves)
        has_specs = any(isinstance(leaf, Spec) for leaf in inputs.leaves)
        sizes = None if has_specs else executable.sizes(inputs.leaves)

        specs = choose_specs(traced, inputs.leaves, flatten_out(out, trace.results), sizes)
        lowered = traced.lower(specs, traced.target(inputs.device))
        if sizes is not None:
            check_guards(lowered.graph.guards, sizes)
        return Kernel(function, trace, lowered.best(sizes), inputs, sizes)

    def prebuild(
        self, a: Any, b: Any, /, *args: Any, m: int | Iterable[int], out: Any = None, **kwargs: Any
    ) -> list[Kernel]:
        """Build the kernels that calls like this one choose when `a` has any of `m` rows.

        It takes arrays, or specs with a number for every size but m. It needs nvcc, but no GPU.
        An argument of the function's own that is called `m` goes by position.
        """
        inputs = self._function.bind(a, b, args, kwargs)
        built = prebuild(self._function, inputs, out, m)
        return [
            Kernel(self._function, trace, compiled, inputs) for compiled, trace in built.items()
        ]

    def __get__(self, instance: object, owner: type | None = None) -> "Epilogue":
        torch = sys.modules.get("torch")
        if instance is not None and torch is not None and torch.compiler.is_dynamo_compiling():
            from evt.torch import tracers

            return cast("Epilogue", functools.partial(tracers.call, self, instance))
        bind = getattr(self._given, "__get__", None)
        method = None if bind is None else bind(instance, owner)
        if not isinstance(method, MethodType) or method is self._given:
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
        return Epilogue, (self._given, self._function.options)

    def __repr__(self) -> str:
        return f"<evt.Epilogue {vars(self).get('__qualname__', self._given)}>"


class _BoundMethods:
    """Gives the same `Epilogue` for the same method of the same object. A copy starts empty."""

    def __init__(self) -> None:
        self._bound: Memo[tuple[int, int], tuple[Epilogue, Epilogue]] = Memo(256)

    def __call__(self, unbound: Epilogue, method: MethodType) -> Epilogue:
        # An entry holds both objects, so neither's id can be reused.
        key = id(unbound), id(method.__self__)
        options = unbound._function.options
        return self._bound.obtain(key, lambda: (Epilogue(method, options), unbound))[0]


@overload
def epilogue(function: Callable[..., Any], /, **options: Any) -> Epilogue: ...
@overload
def epilogue(**options: Any) -> Callable[[Callable[..., Any]], Epilogue]: ...
def epilogue(function: Any = None, /, **options: Any) -> Any:
    """Make `function(acc, ...)` callable as `function(a, b, ...)`, where `acc` is `a @ b`.

    Use it as `@evt.epilogue` or `@evt.epilogue(**options)`. The options are:

    target: "sm80", "sm89", "sm90" or "sm100". Default: the tensors' device, or else "sm90".
    name: of the generated files and C symbols. Default: the function's.
    out_dtype: of float results that have no cast, except reductions. Default: that of `a`, or
        bf16 if that has 8 bits.
    config: an `evt.Config` or a dict, to pin the tile, cluster or schedule.
    fast_math: whether activations use fast approximations. Default: True.
    tf32: whether f32 operands may be multiplied as TF32. Default: False.
    tune: whether a size class's first call times several configurations. Default: False.
    recompute: whether a backward pass always multiplies again, to save memory. Default: False.
    passes: `evt.Pass` objects to run beside the built-in ones.
    dump: called after each pass with its name and the graph.
    """
    if isinstance(function, Epilogue):
        return function.options(**options)
    if isinstance(function, str):
        raise ArgumentError(f"options go by keyword, as in evt.epilogue(target={function!r})")
    checked = updated(Options(), options)
    if function is None:
        return functools.partial(epilogue, **as_given(checked))
    return Epilogue(function, checked)
