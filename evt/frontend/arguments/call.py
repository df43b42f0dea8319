"""Matches a call's arguments to the function's parameters, and its `out` to the results."""

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from inspect import Parameter
from types import MethodType, SimpleNamespace
from typing import Any

from evt.frontend.arguments.adapters import (
    ADAPTERS,
    BUILT_IN_ADAPTERS,
    LEAF_TYPES,
    adapt,
    loaded_type,
)
from evt.frontend.arguments.constexpr import is_constexpr
from evt.frontend.arguments.containers import fix
from evt.frontend.arguments.pytree import flatten
from evt.frontend.arguments.static import IS_STATIC
from evt.frontend.arguments.structure import Structure
from evt.frontend.arguments.tensors import Leaf
from evt.ir.errors import ArgumentError, Location

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_ANY_ARGUMENTS = inspect.signature(lambda acc, /, *args, **kwargs: None)


class Signature:
    """The parameters of an epilogue that follow `acc`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise ArgumentError(f"an epilogue is a function, not {type(function).__name__}")
        self.function = function
        self._definition = _definition(function)
        self._read_parameters()

    @property
    def defaults(self) -> tuple[object, ...]:
        """The objects that hold them now, to be compared by identity."""
        by_keyword = getattr(self._definition, "__kwdefaults__", None) or {}
        return getattr(self._definition, "__defaults__", None), *by_keyword, *by_keyword.values()

    def has_defaults(self, then: Sequence[object]) -> bool:
        now = self.defaults
        return len(now) == len(then) and all(map(operator.is_, now, then))

    def left_out(self, count: int, keywords: Iterable[str]) -> dict[str, object]:
        """The defaults that may hold tensors, of a call with `count` positional arguments."""
        given = [*self._positional[:count], *keywords]
        return {name: value for name, value in self._holders.items() if name not in given}

    def paths(self, count: int, keywords: Iterable[str]) -> list[str]:
        """Of the arguments of a call with `count` positional ones, in the call's order."""
        rest = (f"{self._star}[{index}]" for index in range(count - len(self._positional)))
        return [*self._positional[:count], *rest, *keywords]

    def bind(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[list[Leaf], Structure]:
        if len(args) == self._plain_count and not kwargs:
            adapters = [ADAPTERS[type(x)] for x in args]
            if BUILT_IN_ADAPTERS.issuperset(adapters):
                return list(map(adapt, args, self._positional)), self._plain_structure
        named = self._name_arguments(args, kwargs)
        fixed = self._fixed
        if self._double_star in fixed:
            fixed |= named.keys() - self._defaults.keys() - {self._star}
        values = fix(named.values(), named, fixed)
        return flatten(SimpleNamespace(**dict(zip(named, values, strict=True))), "")

    def call(self, acc: object, structure: Structure, values: Sequence[object]) -> partial[Any]:
        """The call of the function with `values` in the leaves' places, ready to be made."""
        kwargs = vars(structure.unflatten(values))
        args = [kwargs.pop(name) for name in self._positional]
        args += kwargs.pop(self._star) if self._star else ()
        return partial(self.function, acc, *args, **kwargs)

    def _read_parameters(self) -> None:
        signature = _signature(self.function)
        parameters = list(signature.parameters.values())
        if not parameters or parameters[0].kind not in (*_POSITIONAL, Parameter.VAR_POSITIONAL):
            raise self._error("needs a first positional parameter, for the product a @ b")
        if parameters[0].kind in _POSITIONAL:
            del parameters[0]
        if any(parameter.name == "out" for parameter in parameters):
            raise self._error("has a parameter named 'out', which evt keeps for results; rename it")
        namespace = getattr(self._definition, "__globals__", {})
        self._rest = signature.replace(parameters=parameters)
        self._positional = tuple(p.name for p in parameters if p.kind in _POSITIONAL)
        self._keywords = {p.name for p in parameters if p.kind not in _VARIADIC} - {
            p.name for p in parameters if p.kind is Parameter.POSITIONAL_ONLY
        }
        self._defaults = {p.name: p.default for p in parameters if p.kind not in _VARIADIC}
        self._defaults_source = self.defaults
        self._holders = {
            name: value
            for name, value in self._defaults.items()
            if name in self._keywords and not (IS_STATIC[type(value)] or type(value) in LEAF_TYPES)
        }
        self._fixed = frozenset(p.name for p in parameters if is_constexpr(p.annotation, namespace))
        self._star, self._double_star = (
            next((p.name for p in parameters if p.kind is kind), None) for kind in _VARIADIC
        )
        is_plain = len(self._positional) == len(parameters) and not self._fixed
        self._plain_count = len(parameters) if is_plain else None
        if is_plain:
            leaves = SimpleNamespace(**dict.fromkeys(self._positional, 0))
            _, self._plain_structure = flatten(leaves, "")

    def _name_arguments(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> dict[str, object]:
        """In the parameters' order. `inspect.Signature.bind` would take several microseconds."""
        if not self.has_defaults(self._defaults_source):
            self._read_parameters()
        arguments = self._defaults.copy()
        arguments.update(zip(self._positional, args, strict=False))
        if self._star is not None:
            arguments[self._star] = tuple(args[len(self._positional) :])
        elif len(args) > len(self._positional):
            raise self._error(f"takes {self._rest} after a and b, but got {len(args)} arguments")
        for name, value in kwargs.items():
            if name in self._positional[: len(args)]:
                raise self._error(f"got two values for {name!r}")
            if name not in self._keywords and (self._double_star is None or name in arguments):
                raise self._error(f"takes {self._rest} after a and b, but no keyword {name!r}")
            arguments[name] = value
        for name, value in arguments.items():
            if value is Parameter.empty:
                raise self._error(f"is missing its argument {name!r}")
        return arguments

    def _error(self, problem: str) -> ArgumentError:
        name = getattr(self._definition, "__name__", type(self._definition).__name__)
        code = getattr(self._definition, "__code__", None)
        location = None if code is None else Location(code.co_filename, code.co_firstlineno)
        return ArgumentError(f"{name} {problem}", location)


def flatten_results(returned: object) -> tuple[list[Any], Structure]:
    return flatten(returned, "out", adapt=False)


def flatten_out(out: object, structure: Structure) -> list[Leaf | None]:
    """The tensor that `out` gives for each result, or None where it leaves one to evt."""
    if out is None:
        return [None] * len(structure.paths)
    if ADAPTERS[type(out)] and structure.treespec.is_leaf():
        return [adapt(out, structure.root)]
    leaves, given = flatten(out, structure.root)
    return structure.arrange(given, leaves, is_out=True)


def _callee(function: Any) -> Any:
    """A PyTorch module's parameters are those of its `forward`."""
    module = loaded_type("torch.nn.Module")
    return function.forward if module and issubclass(type(function), module) else function


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    if not inspect.isfunction(_definition(function)):
        return _ANY_ARGUMENTS
    try:
        own = inspect.signature(_callee(function), follow_wrapped=False)
        # A decorator's wrapper that lists its parameters may differ from what it wraps.
        forwards = any(parameter.kind in _VARIADIC for parameter in own.parameters.values())
        return inspect.signature(_callee(function)) if forwards else own
    except ValueError as error:
        raise ArgumentError(f"cannot call {function!r}: {error}") from None


def _definition(function: Any) -> Any:
    """The Python function behind partials, methods, decorators and callable objects, if any."""
    while True:
        function = inspect.unwrap(_callee(function))
        if isinstance(function, partial):
            function = function.func
        elif isinstance(function, MethodType):
            function = function.__func__
        elif inspect.isfunction(call := type(function).__call__):
            function = call
        else:
            return function
