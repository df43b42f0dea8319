"""The registry that turns other types into ones that evt knows."""

import sys
from collections.abc import Callable
from enum import Enum
from functools import reduce
from typing import Any, TypeVar, cast

import ml_dtypes
import numpy as np

from evt.frontend.arguments import frameworks
from evt.frontend.arguments.tensors import Leaf, Tensor
from evt.ir.errors import ArgumentError
from evt.ir.spec import Spec

Adapter = Callable[[Any], Any]
A = TypeVar("A", bound=Adapter)
V = TypeVar("V")

LEAF_TYPES = frozenset({Tensor, Spec, bool, int, float})
# How deep adapters and containers may nest. Well within Python's own limit on recursion.
MAX_DEPTH = 100


class TypeTable(dict[type, V]):
    """Asks `find` about each type once."""

    def __init__(self, find: Callable[[type], V]) -> None:
        self._find = find

    def __missing__(self, cls: type) -> V:
        found = self[cls] = self._find(cls)
        return found


def _keep(leaf: object) -> object:
    return leaf


# None stops the search through a type's bases.
_registry: dict[type, Adapter | None] = {
    Tensor: _keep,
    Spec: _keep,
    bool: bool,
    int: int,
    float: float,
    np.bool_: bool,
    np.integer: int,
    np.timedelta64: None,
    np.floating: float,
    ml_dtypes.bfloat16: float,
    ml_dtypes.float8_e4m3fn: float,
    ml_dtypes.float8_e5m2: float,
    np.ndarray: frameworks.from_numpy,
}

# These join the registry once the user has imported their framework.
_FRAMEWORK_ADAPTERS: dict[str, Adapter] = {
    "torch.Tensor": frameworks.from_torch,
    "jax.Array": frameworks.from_jax,
    "jax.core.Tracer": frameworks.from_jax_tracer,
    "cupy.ndarray": frameworks.from_cupy,
}


# Each of these gives one leaf.
BUILT_IN_ADAPTERS = frozenset(filter(None, (*_registry.values(), *_FRAMEWORK_ADAPTERS.values())))


def register_adapter(cls: type) -> Callable[[A], A]:
    """Decorate a function that turns a `cls` into tensors, numbers or containers of them.

    It applies to subclasses too, wherever they stand in the arguments, and runs on every call.
    The epilogue sees what the adapter returned.
    """
    _check_is_free(cls)

    def register(adapter: A) -> A:
        if not callable(adapter):
            raise ArgumentError(f"an adapter must be a function, not {adapter!r}")
        claim_type(cls, adapter)
        return adapter

    return register


def claim_type(cls: type, adapter: Adapter | None) -> None:
    """Settle how `cls` comes in: through `adapter`, or as itself."""
    _check_is_free(cls)
    _registry[cls] = adapter
    ADAPTERS.clear()


def _check_is_free(cls: object) -> None:
    if not isinstance(cls, type):
        raise ArgumentError(f"only a class can be registered, not {cls!r}")
    _register_frameworks()
    if cls in _registry:
        raise ArgumentError(
            f"{cls.__qualname__} is already registered; a type has one adapter or pytree node"
        )


def _find_adapter(cls: type) -> Adapter | None:
    """The adapter of the nearest base class that has one."""
    _register_frameworks()
    for base in cls.__mro__:
        # An IntEnum names a choice, and is no number.
        if base in _registry and not (base in LEAF_TYPES and issubclass(cls, Enum)):
            return _registry[base]
    return frameworks.from_dlpack if hasattr(cls, "__dlpack__") else None


ADAPTERS = TypeTable(_find_adapter)


def adapt(value: Any, path: str) -> Leaf:
    """The one tensor, spec or number that `value` stands for."""
    try:
        for _ in range(MAX_DEPTH):
            adapter = ADAPTERS[type(value)]
            if adapter is None:
                break
            value = adapter(value)
            if type(value) in LEAF_TYPES:
                return cast(Leaf, value)
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error.message}", error.location) from None
    advice = f"; for a spec, write evt.spec({value!r})" if isinstance(value, str) else ""
    raise ArgumentError(f"{path}: expected a tensor, got {type(value).__name__}{advice}")


def loaded_type(name: str) -> type | None:
    """The class with this public name, if its framework is imported."""
    module, *attributes = name.split(".")
    found: object = reduce(lambda x, y: getattr(x, y, None), attributes, sys.modules.get(module))
    return found if isinstance(found, type) else None


def _register_frameworks() -> None:
    for name, adapter in _FRAMEWORK_ADAPTERS.items():
        if cls := loaded_type(name):
            _registry[cls] = adapter
