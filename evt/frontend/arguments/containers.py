"""Teaches optree the containers that it does not know: dataclasses, and users' own classes."""

import dataclasses
import threading
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from enum import Enum
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import optree

from evt.frontend.arguments.adapters import TypeTable, claim_type
from evt.frontend.arguments.constexpr import constexpr_fields
from evt.frontend.arguments.static import Fixed
from evt.ir.errors import ArgumentError

NAMESPACE = "evt.containers"
MAPPINGS = dict, OrderedDict, defaultdict
METADATA = ...  # The name of the last child of a registered class.

# A function can see the order of a dict's keys, so optree must not sort them.
_settings = ExitStack()
_settings.enter_context(optree.dict_insertion_ordered(True, namespace=NAMESPACE))
_registering = threading.Lock()


class Container(NamedTuple):
    """One of a class whose functions are None is optree's own."""

    # Gives the children and their names. Those that are fixed at trace time are `Fixed`.
    open: Callable[[Any], tuple[Sequence[Any], tuple[Any, ...]]] | None = None
    close: Callable[[Any, Any], Any] | None = None  # Takes the names, and then the children.
    is_record: bool = False  # Whether the children are its attributes.


def register_pytree_node(
    cls: type,
    flatten: Callable[[Any], tuple[Any, ...]],
    unflatten: Callable[[Any, Iterable[Any]], Any],
) -> None:
    """Let instances of `cls` nest in arguments and results.

    `flatten(x)` returns `(children, metadata)`, and optionally the children's names as a third
    item. `unflatten(metadata, children)` rebuilds `x`. The metadata is fixed at trace time.
    """
    if not (callable(flatten) and callable(unflatten)):
        raise ArgumentError("register_pytree_node takes a class, then two functions")
    if cls in (tuple, list, deque, *MAPPINGS):
        raise ArgumentError(f"{cls.__name__} is a pytree node already")
    claim_type(cls, None)
    CONTAINERS[cls] = _teach(cls, _registered(cls, flatten, unflatten))


class _Entry(optree.PyTreeEntry):
    def codify(self, node: str = "") -> str:
        if isinstance(self.entry, str):
            return f"{node}.{self.entry}".removeprefix(".")
        return node if self.entry is METADATA else f"{node}[{self.entry!r}]"


def _teach(cls: Any, container: Container) -> Container:
    open: Any = container.open
    close: Any = container.close

    def flatten(value: object) -> tuple[Any, Any, Any]:
        children, names = open(value)
        return children, names, names

    with _registering, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of a named tuple, which optree knows too.
        with suppress(ValueError):
            optree.unregister_pytree_node(cls, namespace=NAMESPACE)
        optree.register_pytree_node(
            cls, flatten, close, path_entry_type=_Entry, namespace=NAMESPACE
        )
    return container


def _find_container(cls: Any) -> Container | None:
    # These may be written as dataclasses, but each of their values is one thing.
    if issubclass(cls, Enum) or cls.__module__.startswith("evt.ir."):
        return None
    entry = optree.register_pytree_node.get(cls)
    if entry is None:
        if not (dataclasses.is_dataclass(cls) or issubclass(cls, SimpleNamespace)):
            return None
        return _teach(cls, _record(cls))
    if entry.kind == optree.PyTreeKind.CUSTOM:
        return _teach(cls, _registered(cls, entry.flatten_func, entry.unflatten_func))
    # optree would call a subclass's own constructor.
    if optree.is_namedtuple_class(cls) and (cls.__base__ is not tuple or constexpr_fields(cls)):
        return _teach(cls, _named_tuple(cls))
    return None if entry.kind == optree.PyTreeKind.NONE else Container()


CONTAINERS = TypeTable(_find_container)


def fix(values: Iterable[Any], names: Iterable[str], fixed: frozenset[str]) -> list[Any]:
    return [Fixed(x) if name in fixed else x for x, name in zip(values, names, strict=True)]


def _named_tuple(cls: Any) -> Container:
    names, fixed = cls._fields, constexpr_fields(cls)
    return Container(lambda x: (fix(x, names, fixed), names), lambda _, items: cls._make(items))


def _registered(cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> Container:
    def open(value: object) -> tuple[Sequence[Any], tuple[Any, ...]]:
        match flatten(value):
            case (children, metadata, *named) if hasattr(children, "__iter__") and not named[1:]:
                children = tuple(children)
                names = tuple(range(len(children)) if named in ([], [None]) else named[0])
                if len(children) == len(set(names)) == len(names):
                    return (*children, Fixed(metadata, may_copy=True)), (*names, METADATA)
        raise ArgumentError(
            f"the flatten function of {cls.__name__} must return (children, metadata), or "
            "(children, metadata, names) with a different name for each child"
        )

    return Container(open, lambda _, children: unflatten(children[-1], tuple(children[:-1])))


def _record(cls: Any) -> Container:
    """The children are the fields, and any other attribute that the instance has been given."""
    fields = [x.name for x in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    members = (member for base in cls.__mro__ for member in vars(base).items())
    derived = {name for name, member in members if isinstance(member, cached_property)}
    known, fixed = derived.union(fields), constexpr_fields(cls)

    def open(record: object) -> tuple[Sequence[Any], tuple[Any, ...]]:
        found = {name: getattr(record, name) for name in fields if hasattr(record, name)}
        found |= {
            name: x for name, x in getattr(record, "__dict__", {}).items() if name not in known
        }
        return fix(found.values(), found, fixed), tuple(found)

    def close(names: Sequence[str], children: Iterable[Any]) -> Any:
        # `__post_init__` has already run on these values, and must not change them again.
        record = cls.__new__(cls)
        for name, child in zip(names, children, strict=True):
            object.__setattr__(record, name, child)
        return record

    return Container(open, close, is_record=True)
