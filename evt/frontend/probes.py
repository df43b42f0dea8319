"""Finds the places outside a traced function from which it may have read."""

import gc
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import cached_property, partial, partialmethod
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any

import numpy as np

from evt.frontend.adapters import loaded_type
from evt.frontend.reads import find_reads
from evt.frontend.recorder import Origin, Recorder, origin

# Reads one place, and what it gave when tracing ended.
Probe = tuple[Callable[[], Any], Any]

# Of a larger array, each call would spend more on the comparison than on the kernel.
MAX_ARRAY_BYTES = 1 << 20
_MAX_TORCH_ELEMENTS = 64

_ABSENT = object()
_ATOMS = frozenset({NoneType, bool, int, float, complex, str, bytes, object, CodeType})
# Code that names one of these may ask whether an attribute exists, or read any that does.
_ASKS = frozenset({"hasattr", "AttributeError", "dir"})
_READS_ALL = frozenset({"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"})
_READS_ALL_GLOBALS = frozenset({"globals", "eval"})
# Wrappers that the interpreter or the standard library opens without naming these in Python.
_WRAPPED: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    cached_property: ("func",),
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
}
_TORCH_MODULE_NAMESPACES = ("_parameters", "_buffers", "_modules")


def find_probes(recorder: Recorder, roots: Iterable[object]) -> list[Probe]:
    return _Search(recorder).run(roots)


class _Search:
    """Follows, from each object, the attributes that any of the user's code has named."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._probes: list[Probe] = []
        self._pending: list[object] = []
        self._seen: dict[int, object] = {}
        self._seen_entries: set[tuple[int, str]] = set()
        self._ran = {id(code): code for code, _ in recorder.user_code.values()}
        self._found_code: set[int] = set()
        self._names: set[str] = set()
        spoken: set[str] = set()
        for code in self._ran.values():
            reads = find_reads(code)
            # Its own name leads to a method that ran unnamed, such as `__call__` or `forward`.
            self._names |= {*reads.attributes, code.co_name}
            spoken |= reads.attributes | reads.globals
        self._reads_all = not spoken.isdisjoint(_READS_ALL)
        self._asks = self._reads_all or not spoken.isdisjoint(_ASKS)
        self._torch_module = loaded_type("torch.nn.Module") or ()
        self._torch_tensor = loaded_type("torch.Tensor") or ()

    def run(self, roots: Iterable[object]) -> list[Probe]:
        self._pending += [*roots, *self._recorder.user_receivers.values()]
        if id(os.environ) in self._recorder.library_methods:
            self._pending.append(os.environ)  # `os.getenv` reads it unnamed.
        for code, namespace in self._recorder.user_code.values():
            self._visit_globals(code, namespace)
        self._drain()
        self._pending += self._hidden_functions()
        self._drain()
        return self._probes

    def _drain(self) -> None:
        while self._pending:
            value = self._pending.pop()
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value)

    def _hidden_functions(self) -> list[object]:
        """Those that ran by way of a library's own tables, as in `functools.singledispatch`."""
        inner = {id(constant) for code in self._ran.values() for constant in code.co_consts}
        known = inner | self._found_code
        hidden = [code for code in self._ran.values() if id(code) not in known]
        # Only a closure is worth a search of the whole heap.
        closures = [code for code in hidden if set(code.co_freevars) - {"__class__"}]
        holders = gc.get_referrers(*closures) if closures else []
        return [holder for holder in holders if type(holder) is FunctionType]

    def _probe(self, read: Callable[[], Any]) -> None:
        value = read()
        self._probes.append((read, value))
        self._pending.append(value)

    def _probe_entry(self, owner: object, namespace: Mapping[str, Any], name: str) -> None:
        if (id(owner), name) not in self._seen_entries:
            self._seen_entries.add((id(owner), name))
            self._probe(partial(namespace.get, name, _ABSENT))

    def _visit_globals(self, code: CodeType, namespace: dict[str, Any]) -> None:
        reads = find_reads(code)
        names = reads.globals
        if not names.isdisjoint(_READS_ALL_GLOBALS):
            names |= {name for name in namespace if not name.startswith("__")}
        for name in names:
            self._probe_entry(namespace, namespace, name)
        # Any package around the code may be what a relative import starts from.
        package = str(namespace.get("__package__") or "").split(".")
        starts = [package[:length] for length in range(len(package) + 1)]
        for module in reads.modules:
            spellings = [".".join(filter(None, [*start, module])) for start in starts]
            self._pending += map(sys.modules.get, [module.partition(".")[0], *spellings])

    def _visit(self, value: Any) -> None:
        cls = type(value)
        if issubclass(cls, FunctionType):
            self._visit_function(value)
        elif issubclass(cls, ModuleType):
            if origin(vars(value).get("__name__")) is not Origin.EVT:
                self._visit_attributes(value, [(vars(value), vars(value))])
        elif issubclass(cls, type):
            self._visit_attributes(value, _class_namespaces(value) + _class_namespaces(cls))
        elif origin(cls.__module__) is not Origin.EVT:
            self._visit_contents(value)
            self._visit_instance(value)

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        if id(code) in self._ran:
            self._found_code.add(id(code))
            self._probe(partial(getattr, function, "__code__"))
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self._probe(partial(getattr, function, name))
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            if id(code) in self._ran and name in find_reads(code).cells:
                self._probe(partial(_cell_contents, cell))
            elif id(code) in self._recorder.library_code:
                # A library's decorator holds the user's function in a cell.
                wrapped = _cell_contents(cell)
                self._pending += [wrapped] if callable(wrapped) else []
        self._visit_attributes(function, [(vars(function), vars(function))])

    def _visit_contents(self, value: Any) -> None:
        cls = type(value)
        for base in (tuple, frozenset):
            if issubclass(cls, base):
                self._pending += base.__iter__(value)
        for wrapper, names in _WRAPPED.items():
            if issubclass(cls, wrapper):
                self._pending += [getattr(value, name) for name in names]
        if issubclass(cls, list | set | deque | bytearray):
            self._probe(partial(tuple, value))
        elif issubclass(cls, dict | MappingProxyType):
            values = dict.values if issubclass(cls, dict) else cls.values
            self._probe(lambda: (*value, *values(value)))
        elif issubclass(cls, np.ndarray):
            self._probe(partial(_array_contents, value))
        elif issubclass(cls, self._torch_tensor):
            self._probe(partial(_torch_contents, value))
        elif cls is ContextVar:
            self._probe(partial(value.get, _ABSENT))
        elif cls is weakref.ref:
            self._probe(value)

    def _visit_instance(self, value: Any) -> None:
        cls = type(value)
        own = vars(value) if cls.__dictoffset__ or issubclass(cls, threading.local) else {}
        if not self._names.isdisjoint(own):
            # The namespace itself may be replaced, or be another in another thread.
            self._probes.append((partial(vars, value), own))
        namespaces = [own]
        if issubclass(cls, self._torch_module):
            namespaces += [own[name] for name in _TORCH_MODULE_NAMESPACES if name in own]
        self._pending.append(own.get("__wrapped__"))
        self._visit_attributes(value, [(x, x) for x in namespaces] + _class_namespaces(cls))

    def _visit_attributes(self, value: object, namespaces: list[tuple[Any, Any]]) -> None:
        """`namespaces` are in the order of look-up, each after the object that stands for it."""
        names = self._names | self._library_names(value)
        cls = value if isinstance(value, type) else type(value)
        is_library_state = isinstance(value, type | ModuleType) and not _is_users(value)
        if self._asks and not is_library_state:
            for owner, namespace in namespaces:
                if not isinstance(owner, type) or _is_users(owner):
                    self._probes.append((partial(tuple, namespace), tuple(namespace)))
                    if self._reads_all:
                        names |= {name for name in namespace if not str(name).startswith("__")}
        # A name matters where it is, and wherever it could come to be hidden.
        later: set[str] = set()
        for owner, namespace in reversed(namespaces):
            present = names & namespace.keys()
            if isinstance(owner, type):  # After `__call__ = method`, it runs under another name.
                present |= {name for name, member in namespace.items() if self._has_run(member)}
            later |= present
            for name in later:
                self._probe_entry(owner, namespace, name)
            for name in present:
                if type(namespace[name]) is MemberDescriptorType and cls is not value:
                    self._probe(partial(getattr, value, name, _ABSENT))

    def _has_run(self, member: object) -> bool:
        return type(member) is FunctionType and id(member.__code__) in self._ran

    def _library_names(self, value: object) -> set[str]:
        """What a library's methods read of their `self`, like `nn.LeakyReLU`'s of its slope."""
        _, methods = self._recorder.library_methods.get(id(value), (None, {}))
        return {
            name
            for code in methods.values()
            if code.co_qualname != "Module.__getattr__"  # It would bring in every parameter.
            for name in find_reads(code).attributes
        }


def _is_users(owner: Any) -> bool:
    if not isinstance(owner, type):
        return origin(owner.__name__) is Origin.USER
    # A class that `exec` makes in a nameless namespace claims to be built in.
    is_nameless = owner.__module__ == "builtins" and "__module__" in vars(owner)
    return is_nameless or origin(owner.__module__) is Origin.USER


def _class_namespaces(cls: type) -> list[tuple[Any, Any]]:
    """Those of a library's classes are taken not to change."""
    return [(base, vars(base)) for base in cls.__mro__ if _is_users(base)]


def _cell_contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _array_contents(array: Any) -> tuple[object, ...]:
    if array.dtype.hasobject:
        return array.shape, *array.flat
    return array.shape, array.dtype.str, array.tobytes() if array.nbytes <= MAX_ARRAY_BYTES else b""


def _torch_contents(tensor: Any) -> tuple[object, ...]:
    import torch

    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if is_plain and tensor.is_cpu and tensor.numel() <= _MAX_TORCH_ELEMENTS:
        return repr(tensor.tolist()), tensor.dtype
    # Reading values on a device would wait for it, so the count of writes has to do.
    return tuple(tensor.shape), tensor.dtype, None if tensor.is_inference() else tensor._version
