"""Values that are fixed at trace time, and when two of them are the same."""

import dataclasses
from collections.abc import Hashable
from enum import Enum
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from evt.frontend.arguments.adapters import TypeTable, loaded_type
from evt.frontend.arguments.tensors import Tensor
from evt.ir.dtypes import DType
from evt.ir.errors import ArgumentError
from evt.ir.spec import Spec

_STATIC_TYPES = (NoneType, EllipsisType, str, bytes, Enum, DType, np.dtype)
_EXACT_TYPES = frozenset({NoneType, bool, int, str, bytes, type, DType})


class Fixed:
    """Marks a value as fixed at trace time, and keeps optree from looking into it."""

    __slots__ = ("may_copy", "value")

    def __init__(self, value: Any, *, may_copy: bool = False) -> None:
        self.value, self.may_copy = value, may_copy


class Identity:
    """Compares any object by identity, and keeps it alive so that its address is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        return object.__repr__(self.value)


def _is_static(cls: type) -> bool:
    """Whether its values are fixed without an annotation. Types and functions are callable."""
    is_callable = any("__call__" in vars(base) for base in cls.__mro__)
    return is_callable or issubclass(cls, _STATIC_TYPES) or cls is loaded_type("torch.dtype")


IS_STATIC = TypeTable(_is_static)


def static_key(value: Any, *, may_copy: bool = False) -> Hashable:
    """Equal only for values that trace alike, which 1, 1.0 and True, or 0.0 and -0.0, do not.

    With `may_copy`, lists and dicts count by their present contents. Otherwise they are refused.
    """
    cls: type = type(value)
    if cls in _EXACT_TYPES:
        return cls, value
    if isinstance(value, float):
        return cls, value.hex()
    if isinstance(value, complex):
        return cls, value.real.hex(), value.imag.hex()
    if isinstance(value, np.generic):
        return cls, value.dtype, value.tobytes()
    if cls in (Tensor, Spec) or hasattr(cls, "__dlpack__") or hasattr(cls, "__array_ufunc__"):
        raise ArgumentError("a tensor cannot be fixed at trace time; pass it without Constexpr")
    parts = _parts(value, may_copy)
    if parts is not None:
        return cls, *[static_key(part, may_copy=may_copy) for part in parts]
    try:
        hash(value)
    except TypeError:
        if callable(value):
            return cls, Identity(value)
        raise ArgumentError(
            f"a value that is fixed at trace time must be hashable, and a {cls.__name__} is not; "
            "use a tuple, a frozenset or a frozen dataclass"
        ) from None
    # A dataclass's own `==` takes 1 for 1.0, and may skip fields.
    if dataclasses.is_dataclass(cls) and cls.__eq__ is not object.__eq__:
        fields = (getattr(value, field.name, None) for field in dataclasses.fields(cls))
        return cls, *[static_key(field, may_copy=True) for field in fields]
    return cls, value


def _parts(value: Any, may_copy: bool) -> Any:
    if isinstance(value, tuple | frozenset) or (may_copy and isinstance(value, list | set)):
        return value
    if may_copy and isinstance(value, dict):
        return value.items()
    if isinstance(value, slice | range):
        return value.start, value.stop, value.step
    return None
