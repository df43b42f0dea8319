"""Finds the places outside a traced function from which it may have read."""

import os
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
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
    SimpleNamespace,
)
from typing import Any

import numpy as np

from evt.frontend.arguments.adapters import loaded_type
from evt.frontend.watch.reads import find_reads
from evt.frontend.watch.recorder import Origin, Recorder, origin
from evt.frontend.watch.staleness import NEVER, Probe
from evt.frontend.watch.trust import hides_state, is_native, is_pure_builtin

# Larger ones take longer to compare than the function takes to trace.
_MAX_ARRAY_BYTES = 1 << 20
# By framework: how often a tensor was written to. `evt.torch.internals` adds PyTorch's.
WRITE_COUNTERS: dict[str, Callable[[Any], int]] = {}
_MAX_TORCH_ELEMENTS = 1024

_ABSENT = object()
_ATOMS = frozenset({NoneType, bool, int, float, complex, str, bytes, object, CodeType})
# Code that names one of these may read any attribute.
_READS_ALL = frozenset(
    {
        *("getattr", "vars", "dir", "__dict__", "__getattribute__"),
        *("asdict", "astuple", "attrgetter", "methodcaller"),
    }
)
_READS_ALL_GLOBALS = frozenset({"globals", "eval"})
# Wrappers that the interpreter or the standard library opens without naming these in Python.
_WRAPPED: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    cached_property: ("func",),
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
}
_TORCH_MODULE_NAMESPACES = ("_parameters", "_buffers", "_modules")
_MODULE_GETATTR = "Module.__getattr__"  # It only looks a name up in these three.


class Search:
    """Follows, from each object, the attributes that any of the user's code has named."""

    def __init__(
        self, recorder: Recorder, roots: Iterable[object], unread: Collection[int] = ()
    ) -> None:
        """`unread` has the ids of tensors that the kernel reads anew at each launch."""
        self._unread = unread
        self.probes: list[Probe] = []
        self.doubts: list[Probe] = []  # For what was reached, but cannot be compared.
        self._recorder = recorder
        self._pending = list(roots)
        self._seen: dict[int, object] = {}
        self._seen_entries: dict[tuple[int, str, bool], object] = {}
        self._ran = {id(code): code for code, _ in recorder.user_code.values()}
        self._found_code = {id(inner) for code in self._ran.values() for inner in code.co_consts}
        self._names: set[str] = set()
        self._used: set[str] = set()
        self._reads_all = False
        for code in self._ran.values():
            reads = find_reads(code)
            # Its own name leads to a method that ran unnamed, such as `__call__` or `forward`.
            self._names |= {*reads.attributes, code.co_name}
            self._used |= reads.used
            self._reads_all |= _reads_all(code)
        library = (x for x in recorder.library_code.values() if x.co_qualname != _MODULE_GETATTR)
        self._library_names = {name for code in library for name in find_reads(code).attributes}
        self._torch_module = loaded_type("torch.nn.Module") or ()
        self._torch_tensor = loaded_type("torch.Tensor") or ()

        if id(os.environ) in recorder.library_methods:
            self._pending.append(os.environ)  # `os.getenv` reads it unnamed.
        for code, namespace in recorder.user_code.values():
            self._visit_globals(code, namespace)
        while self._pending:
            value = self._pending.pop()
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value)

    @property
    def has_found_all_code(self) -> bool:
        """False if some of the user's code was reached by a way that the search does not know."""
        return self._found_code.issuperset(self._ran)

    def _probe(self, read: Callable[[], Any], *, is_used: bool = True) -> None:
        value = read()
        self.probes.append((read, value))
        if not is_used and issubclass(type(value), (np.ndarray, self._torch_tensor)):
            self._probe(partial(_description, value))
        else:
            self._pending.append(value)

    def _probe_entry(self, namespace: Mapping[str, Any], name: str, *, is_used: bool) -> None:
        if (id(namespace), name, is_used) not in self._seen_entries:
            # It keeps the namespace alive, and with that its id.
            self._seen_entries[id(namespace), name, is_used] = namespace
            self._probe(partial(namespace.get, name, _ABSENT), is_used=is_used)

    def _visit_globals(self, code: CodeType, namespace: dict[str, Any]) -> None:
        reads = find_reads(code)
        names = reads.globals
        if reads_all := not names.isdisjoint(_READS_ALL_GLOBALS):
            names |= {name for name in namespace if not name.startswith("__")}
        for name in names:
            self._probe_entry(namespace, name, is_used=reads_all or name in self._used)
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
            name = vars(value).get("__name__")
            if name == "numpy.random":  # The recorder hears of no call into Cython.
                self.doubts.append(NEVER)
            elif origin(name) is not Origin.EVT:
                self._visit_attributes(value, [vars(value)])
        elif issubclass(cls, type):
            self._visit_attributes(value, _class_namespaces(value) + _class_namespaces(cls))
        elif origin(getattr(cls, "__module__", None)) is Origin.EVT:
            self._pending.append(getattr(value, "__dict__", {}).get("__wrapped__"))
        elif hides_state(cls) or (cls is BuiltinMethodType and not is_pure_builtin(value)):
            self.doubts.append(NEVER)
        else:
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
        # A library's decorator holds the user's function in a cell.
        is_decorator = id(code) in self._recorder.library_code
        if is_decorator or id(code) in self._ran:
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                if name in find_reads(code).cells:
                    is_used = is_decorator or name in self._used
                    self._probe(partial(_cell_contents, cell), is_used=is_used)
        self._visit_attributes(function, [vars(function)])

    def _visit_contents(self, value: Any) -> None:
        cls = type(value)
        for base in (tuple, frozenset):
            if issubclass(cls, base):
                self._pending += base.__iter__(value)
        for wrapper, names in _WRAPPED.items():
            if issubclass(cls, wrapper):
                self._pending += [getattr(value, name) for name in names]
        if cls in (list, set, dict, OrderedDict) and not value:  # As most tables of hooks are.
            self._probe(partial(len, value))
        elif issubclass(cls, list | set | deque | bytearray):
            self._probe(partial(tuple, value))
        elif issubclass(cls, dict | MappingProxyType):
            self._probe(partial(_items, value))
        elif issubclass(cls, np.ndarray):
            if value.nbytes > _MAX_ARRAY_BYTES:
                self.doubts.append(NEVER)
            else:
                self._probe(partial(_array_contents, value))
        elif id(value) in self._unread:
            self._probe(partial(_description, value))
        elif issubclass(cls, self._torch_tensor):
            self._visit_tensor(value)
        elif cls is ContextVar:
            self._probe(partial(value.get, _ABSENT))
        elif issubclass(cls, weakref.ref):
            self._probe(value)

    def _visit_tensor(self, tensor: Any) -> None:
        import torch

        if tensor.requires_grad:  # Whether what is computed from it does, depends on the mode.
            self._probe(torch.is_grad_enabled)
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
        is_plain = is_plain and tensor.layout is torch.strided and not tensor.is_quantized
        if is_plain and tensor.is_cpu and tensor.numel() <= _MAX_TORCH_ELEMENTS:
            self._probe(lambda: (repr(tensor.tolist()), *_description(tensor)))
        elif is_plain and tensor.is_cuda and (count := WRITE_COUNTERS.get("torch")):
            # The count of writes misses some, but a capture allows no look at the values.
            self.doubts.append((torch.cuda.is_current_stream_capturing, True))
            self._probe(lambda: (tensor.is_inference() or count(tensor), *_description(tensor)))
        else:
            self.doubts.append(NEVER)

    def _visit_instance(self, value: Any) -> None:
        cls = type(value)
        namespaces = _class_namespaces(cls)
        if namespaces:
            self.probes.append((partial(type, value), cls))
        if cls.__dictoffset__ or issubclass(cls, threading.local):
            own = vars(value)
            # The namespace itself may be replaced, or be another in another thread.
            self.probes.append((partial(vars, value), own))
            namespaces.append(own)
            self._pending.append(own.get("__wrapped__"))
            if issubclass(cls, self._torch_module):
                namespaces += [own[name] for name in _TORCH_MODULE_NAMESPACES if name in own]
            elif issubclass(cls, SimpleNamespace):  # Its `==` and `repr` read all of it.
                self.probes.append((partial(_items, own), _items(own)))
        self._visit_attributes(value, namespaces)

    def _visit_attributes(self, value: object, namespaces: list[Mapping[str, Any]]) -> None:
        """A name is watched in each of `namespaces`: for its value, or for staying absent."""
        names, used, reads_all = self._names, self._used, self._reads_all
        # A library's code counts like the user's, but only for the objects whose methods it is.
        for code, module in self._recorder.library_methods.get(id(value), (None, {}))[1].values():
            if code.co_qualname != _MODULE_GETATTR:
                names, used = names | self._library_names, used | self._library_names
                reads_all |= _reads_all(code)
                tables = map(module.get, find_reads(code).globals)  # Such as global hooks.
                self._pending += (x for x in tables if issubclass(type(x), dict | list | set))

        for namespace in namespaces:
            is_library = _is_of_library(namespace, value)
            present = names & namespace.keys()
            if type(namespace) is MappingProxyType:
                # After `__call__ = method`, it runs under another name.
                present |= {name for name, member in namespace.items() if self._has_run(member)}
            if reads_all and not is_library:
                present |= {name for name in namespace if not str(name).startswith("__")}
                self.probes.append((partial(tuple, namespace), tuple(namespace)))
            elif absent := frozenset(names - present):
                self.probes.append((partial(namespace.keys().isdisjoint, absent), True))
            for name in present:
                member, is_used = namespace[name], reads_all or name in used
                if is_library and _is_library_function(member):
                    # The recorder has heard whether it was called.
                    self.probes.append((partial(namespace.get, name), member))
                else:
                    self._probe_entry(namespace, name, is_used=is_used)
                if type(member) is MemberDescriptorType and not issubclass(type(value), type):
                    self._probe(partial(getattr, value, name, _ABSENT), is_used=is_used)

    def _has_run(self, member: object) -> bool:
        return type(member) is FunctionType and id(member.__code__) in self._ran


def _reads_all(code: CodeType) -> bool:
    reads = find_reads(code)
    return not _READS_ALL.isdisjoint(reads.attributes | reads.globals)


def _is_of_library(namespace: Mapping[str, Any], owner: object) -> bool:
    """Whether it is that of a library's module or class."""
    if type(namespace) is MappingProxyType:
        # A class that `exec` makes in a nameless namespace claims to be built in.
        module = namespace.get("__module__")
        return module != "builtins" and origin(module) is not Origin.USER
    is_module = issubclass(type(owner), ModuleType)
    return is_module and origin(namespace.get("__name__")) is not Origin.USER


def _is_library_function(member: object) -> bool:
    if type(member) is FunctionType:
        return origin(member.__globals__.get("__name__")) is not Origin.USER
    return type(member) is BuiltinMethodType or issubclass(type(member), type)


def _class_namespaces(cls: type) -> list[Mapping[str, Any]]:
    """Those that can change."""
    return [vars(base) for base in cls.__mro__ if not is_native(base)]


def _items(mapping: Any) -> tuple[object, ...]:
    values = dict.values(mapping) if issubclass(type(mapping), dict) else mapping.values()
    return *mapping, *values


def _cell_contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _array_contents(array: Any) -> tuple[object, ...]:
    if array.dtype.hasobject:
        return array.shape, *array.flat
    return array.shape, array.dtype.str, array.tobytes()


def _description(tensor: Any) -> tuple[object, ...]:
    device, requires_grad = getattr(tensor, "device", None), getattr(tensor, "requires_grad", None)
    return *tensor.shape, str(tensor.dtype), str(device), requires_grad
