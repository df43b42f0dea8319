"""Takes nested values apart and puts them together, in Python plain enough for Dynamo to follow.

An *outline* lists the containers and constants, parents first. Unlike a pytree's structure it
interprets nothing: adapters and `Constexpr` apply later, to the objects that it rebuilds.
"""

import dataclasses
from collections.abc import Iterator
from enum import Enum
from types import MemberDescriptorType
from typing import Any

import torch

from evt.frontend.arguments.adapters import ADAPTERS
from evt.frontend.arguments.containers import CONTAINERS
from evt.ir.dtypes import DType, as_dtype


def take_apart(value: Any, outline: list[Any], leaves: list[Any]) -> None:
    children: list[Any] = []
    if isinstance(value, DType):
        outline += ["dtype", value.name]  # Dynamo would copy it, and types go by identity.
    elif isinstance(value, (Enum, torch.dtype, str)) or value is None:
        outline += ["constant", value]
    elif isinstance(value, (torch.Tensor, bool, int, float, torch.SymInt, torch.SymFloat)):
        outline.append("leaf")
        leaves.append(value)
    elif isinstance(value, (tuple, list)):
        outline += ["sequence", type(value), len(value)]
        children = list(value)
    elif isinstance(value, dict):
        outline += ["mapping", type(value), tuple(value)]
        children = list(value.values())
    elif dataclasses.is_dataclass(type(value)):
        names = tuple(field.name for field in dataclasses.fields(value))
        outline += ["record", type(value), names]
        children = [getattr(value, name) for name in names]
    elif not callable(value) and _is_known(type(value)):
        names = tuple(name for name in _slots(type(value)) if hasattr(value, name))
        names += tuple(vars(value)) if _has_dict(type(value)) else ()
        outline += ["record", type(value), names]
        children = [getattr(value, name) for name in names]
    else:
        outline += ["constant", value]
    for child in children:
        take_apart(child, outline, leaves)


def put_together(outline: Iterator[Any], leaves: Iterator[Any]) -> Any:
    kind = next(outline)
    if kind == "leaf":
        return next(leaves)
    if kind == "constant":
        return next(outline)
    if kind == "dtype":
        return as_dtype(next(outline))
    cls, keys = next(outline), next(outline)
    if kind == "sequence":
        children = [put_together(outline, leaves) for _ in range(keys)]
        return cls(*children) if hasattr(cls, "_fields") else cls(children)
    items = {key: put_together(outline, leaves) for key in keys}
    if kind == "mapping":
        mapping = cls()
        mapping.update(items)
        return mapping
    record = cls.__new__(cls)
    for name, child in items.items():
        object.__setattr__(record, name, child)
    return record


def _is_known(cls: type) -> bool:
    """Whether its instances may hold tensors. Those of other classes go by identity."""
    return bool((_has_dict(cls) or _slots(cls)) and (ADAPTERS[cls] or CONTAINERS[cls]))


def _has_dict(cls: type) -> bool:
    return cls.__dictoffset__ != 0


def _slots(cls: type) -> tuple[str, ...]:
    members = (
        item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    )
    return tuple(name for name, member in members if isinstance(member, MemberDescriptorType))


for _function in (_is_known, _has_dict, _slots):
    torch.compiler.assume_constant_result(_function)
