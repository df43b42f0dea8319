"""What a trace may rely on. A function that uses anything else is traced again on every call."""

import re
import threading
import types
import typing
import weakref
from collections import deque
from contextvars import ContextVar
from functools import cache, partial
from operator import itemgetter
from typing import Any

import numpy as np

from evt.frontend.arguments.adapters import loaded_type
from evt.frontend.ops import dispatch

# What these give depends only on their arguments.
_PURE_PACKAGES = frozenset(
    {
        *("abc", "builtins", "collections", "contextlib", "contextvars", "copy", "dataclasses"),
        *("enum", "frozen_importlib", "functools", "importlib", "itertools", "operator", "re"),
        *("string", "types", "typing", "warnings", "weakref"),
        *("cmath", "fractions", "math", "ml_dtypes", "numbers", "numpy"),
    }
)
_BUT_NOT = re.compile(
    r"builtins\.(open|input)$|numpy\.(random\.|fromfile|lib\._?npyio|.*memmap|.*geterr)"
)
# The same, or they read only objects that are watched.
_ALSO_PURE = re.compile(
    r"os\.(getenv|_Environ\.)|torch\.(nn\.modules|nn\.parameter|_tensor|utils\._contextlib)\."
    r"|torch\.autograd\.grad_mode\.|torch\.(_C\.)?(Size|Tensor|TensorBase|Parameter)\.\w*[^_]$"
    r"|torch\.(\w+\.)?(tensor|as_tensor|is_tensor|ones|zeros|full|arange|promote_types)$"
)

# Classes written in C whose instances never change, or show `probes` all that can change.
_OPEN_TYPES = (
    *(int, float, complex, str, bytes, range, slice, tuple, frozenset, np.generic, np.dtype),
    *(list, set, deque, bytearray, dict, types.MappingProxyType, np.ndarray),
    *(types.SimpleNamespace, threading.local, ContextVar, weakref.ref, re.Pattern),
    *(types.MethodType, types.BuiltinMethodType, staticmethod, classmethod, property, partial),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.EllipsisType, types.GenericAlias, types.UnionType),
    *(np.ufunc, type(np.sum), itemgetter, type(vars(typing.NamedTuple("_", [("x", int)]))["x"])),
)
_OPEN_TORCH_TYPES = ("torch.Tensor", "torch.dtype", "torch.device", "torch.finfo", "torch.iinfo")


@cache
def is_pure(module: str | None, qualname: str) -> bool:
    """Whether a function that is not the user's own Python code can be relied on."""
    package, name = str(module).partition(".")[0].lstrip("_"), f"{module}.{qualname}"
    if package in _PURE_PACKAGES:
        return not _BUT_NOT.match(name)
    operation = qualname.rpartition(".")[2].removeprefix("special_").removesuffix("_")
    return bool(_ALSO_PURE.match(name)) or (package == "torch" and operation in dispatch.METHODS)


def is_pure_builtin(function: Any) -> bool:
    """The same for a function or a method that is written in C."""
    owner = function.__self__
    if function.__module__ is not None or owner is None:
        return is_pure(function.__module__, function.__name__)
    classes = owner.__mro__ if isinstance(owner, type) else ()
    for cls in (*classes, *type(owner).__mro__):
        if function.__name__ in vars(cls):
            return is_pure(cls.__module__, f"{cls.__name__}.{function.__name__}")
    return False


def hides_state(cls: type) -> bool:
    """Whether its instances keep something in C that no probe reads, as an iterator does."""
    known = (*_OPEN_TYPES, *filter(None, map(loaded_type, _OPEN_TORCH_TYPES)))
    bases = (base for base in cls.__mro__ if base not in (object, typing.Generic))
    return any(map(is_native, bases)) and not issubclass(cls, known)


def is_native(cls: type) -> bool:
    """Whether it is written in C."""
    kinds = types.WrapperDescriptorType, types.MethodDescriptorType
    return any(type(x) in kinds and x.__objclass__ is cls for x in vars(cls).values())
