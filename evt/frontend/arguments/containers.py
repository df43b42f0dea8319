"""How to take one level of a pytree apart, and put it together again."""

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from evt.frontend.arguments.adapters import TypeTable, claim_type
from evt.frontend.arguments.constexpr import constexpr_fields
from evt.frontend.ops.reductions import Extreme
from evt.ir.errors import ArgumentError

_NAMESPACE = "evt"

# The children, the keys that name them, and whatever else it takes to rebuild the container.
Opened = tuple[Collection[Any], Sequence[Any], Any]


def _item_path(path: str, key: object) -> str:
    return f"{path}[{key!r}]"


def _attribute_path(path: str, key: object) -> str:
    return f"{path}.{key}" if isinstance(key, str) else _item_path(path, key)


@dataclass(frozen=True, eq=False)
class Container:
    cls: type
    open: Callable[[Any], Opened]
    close: Callable[[list[Any], Sequence[Any], Any], Any]  # Takes what `open` gives.
    path: Callable[[str, Any], str] = _attribute_path  # From the container's path and a key.
    fixed: frozenset[str] = frozenset()  # The keys that are annotated `Constexpr`.


def register_pytree_node(
    cls: type,
    flatten: Callable[[Any], tuple[Any, ...]],
    unflatten: Callable[[Any, Iterable[Any]], Any],
) -> None:
    """Let instances of `cls` nest in arguments and results.

    `flatten(x)` returns `(children, metadata)`, and optionally the children's names as a third
    item. `unflatten(metadata, children)` rebuilds `x`. The metadata is fixed at trace time.
    """
    import optree

    if not (callable(flatten) and callable(unflatten)):
        raise ArgumentError("register_pytree_node takes a class, then two functions")
    if cls in (tuple, list, dict, OrderedDict, defaultdict):
        raise ArgumentError(f"{cls.__name__} is a pytree node already")
    claim_type(cls, None)
    optree.register_pytree_node(cls, flatten, unflatten, namespace=_NAMESPACE)
    CONTAINERS.clear()


def _find_container(cls: type) -> Container | None:
    import optree

    # These may be written as dataclasses, but each of their values is one thing.
    is_own = cls.__module__.startswith(("evt.ir.", "evt.frontend.")) and cls is not Extreme
    if issubclass(cls, Enum) or is_own:
        return None
    if cls in (dict, OrderedDict, defaultdict):
        return _mapping(cls)
    entry = optree.register_pytree_node.get(cls, namespace=_NAMESPACE)
    if entry is not None and entry.kind != optree.PyTreeKind.NONE:
        if entry.kind in (optree.PyTreeKind.NAMEDTUPLE, optree.PyTreeKind.STRUCTSEQUENCE):
            return _named_tuple(cls)
        return _registered(cls, entry.flatten_func, entry.unflatten_func)
    if dataclasses.is_dataclass(cls):
        return _record(cls, [field.name for field in dataclasses.fields(cls)])
    return _record(cls, []) if issubclass(cls, SimpleNamespace) else None


CONTAINERS = TypeTable(_find_container)


def _mapping(cls: type) -> Container:
    """Keeps the keys' order, which the function can see. optree would sort them."""

    def open(mapping: dict[Any, Any]) -> Opened:
        return mapping.values(), tuple(mapping), getattr(mapping, "default_factory", None)

    def close(children: list[Any], keys: Sequence[Any], factory: Any) -> Any:
        items = zip(keys, children, strict=True)
        return defaultdict(factory, items) if cls is defaultdict else cls(items)

    return Container(cls, open, close, _item_path)


def _named_tuple(cls: Any) -> Container:
    import optree

    is_native = optree.is_structseq_class(cls)
    names = optree.structseq_fields(cls) if is_native else optree.namedtuple_fields(cls)
    make = cls if is_native else cls._make
    return Container(
        cls,
        lambda value: (value, names, None),
        lambda children, _keys, _metadata: make(children),
        fixed=constexpr_fields(cls),
    )


def _registered(cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> Container:
    def open(value: object) -> Opened:
        match flatten(value):
            case (children, metadata) | (children, metadata, None) if hasattr(children, "__iter__"):
                children = tuple(children)
                return children, range(len(children)), metadata
            case (children, metadata, names) if hasattr(children, "__iter__"):
                children, names = tuple(children), tuple(names)
                if len(children) == len(set(names)) == len(names):
                    return children, names, metadata
        raise ArgumentError(
            f"the flatten function of {cls.__name__} must return (children, metadata), or "
            "(children, metadata, names) with a different name for each child"
        )

    return Container(cls, open, lambda children, _, metadata: unflatten(metadata, tuple(children)))


def _record(cls: Any, fields: list[str]) -> Container:
    """The children are the fields, and any other attribute that the instance has been given."""
    members = (member for base in cls.__mro__ for member in vars(base).items())
    derived = {name for name, member in members if isinstance(member, cached_property)}
    known, declared = derived.union(fields), tuple(fields)
    read_all = attrgetter(*fields) if len(fields) > 1 else None  # One name would give no tuple.

    def open(record: object) -> Opened:
        stored = getattr(record, "__dict__", {})
        if read_all and tuple(stored) == declared:  # As `__init__` leaves it.
            return read_all(record), declared, None
        attributes = {name: getattr(record, name) for name in fields if hasattr(record, name)}
        if not known.issuperset(stored):
            attributes |= {name: stored[name] for name in stored if name not in known}
        return attributes.values(), tuple(attributes), None

    def close(children: list[Any], names: Sequence[str], _metadata: None) -> Any:
        # `__post_init__` has already run on these values, and must not change them again.
        record = cls.__new__(cls)
        for name, child in zip(names, children, strict=True):
            object.__setattr__(record, name, child)
        return record

    return Container(cls, open, close, fixed=constexpr_fields(cls))
