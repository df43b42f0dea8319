"""What remains of a pytree when its leaves are taken out."""

import reprlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import optree

from evt.frontend.arguments.containers import METADATA
from evt.frontend.arguments.static import static_key
from evt.ir.errors import ArgumentError

T = TypeVar("T")


@dataclass(frozen=True)
class Constant:
    key: Hashable
    value: Any = field(compare=False)


@dataclass(frozen=True)
class Structure:
    """Two are equal if a function cannot tell them apart, even by the order of a dict's keys."""

    root: str
    treespec: optree.PyTreeSpec
    slots: tuple[Constant | None, ...]  # For each of optree's leaves. None is one of evt's.
    dict_keys: tuple[Hashable, ...]

    @cached_property
    def paths(self) -> tuple[str, ...]:
        """Of each leaf, as the user would write it."""
        return tuple(part.path for part in self._top.walk() if part.is_leaf)

    @cached_property
    def constants(self) -> dict[str, Any]:
        """By path, each argument or part of one that is fixed at trace time."""
        slots = zip(self.treespec.accessors(), self.slots, strict=True)
        return {
            x.codify(self.root): slot.value for x, slot in slots if slot and METADATA not in x.path
        }

    @property
    def skeleton(self) -> list[Any]:
        """All that the function can read of it: constants, containers' classes, and keys."""
        parts = list(self._top.walk())
        named = (x for part in parts for x in (part.treespec.type, *part.treespec.entries()))
        return [*named, *(slot.value for slot in self.slots if slot)]

    def unflatten(self, leaves: Sequence[object]) -> Any:
        if len(leaves) != len(self.slots):
            rest = iter(leaves)
            leaves = [slot.value if slot else next(rest) for slot in self.slots]
        return self.treespec.unflatten(leaves)

    def arrange(
        self, other: "Structure", leaves: Sequence[T], *, is_out: bool = False
    ) -> list[T | None]:
        """Put the leaves of `other` in this structure's order, or raise the first difference.

        Keys may come in any order, and None may stand for a leaf. With `is_out`, it may stand for
        anything, and a list for a tuple.
        """
        places = self._arrangements.get((other, is_out))
        if places is None:
            places = self._arrangements[other, is_out] = list(_match(self._top, other._top, is_out))
        return [None if place is None else leaves[place] for place in places]

    @cached_property
    def _arrangements(self) -> "dict[tuple[Structure, bool], list[int | None]]":
        return {}

    @property
    def _top(self) -> "_Part":
        return _Part(self.root, self.treespec, self.slots, 0)


class _Part(NamedTuple):
    """A subtree."""

    path: str
    treespec: optree.PyTreeSpec
    slots: tuple[Constant | None, ...]
    first_leaf: int

    @property
    def is_leaf(self) -> bool:
        return self.treespec.is_leaf() and not self.slots[0]

    @property
    def constant(self) -> Constant | None:
        return self.slots[0] if self.treespec.is_leaf() else None

    @property
    def children(self) -> "dict[Hashable, _Part]":
        level, subtrees = self.treespec.one_level(), self.treespec.children()
        starts = accumulate((x.num_leaves for x in subtrees), initial=0)
        found, first = {}, self.first_leaf
        for path, subtree, start in zip(
            level.accessors() if level else (), subtrees, starts, strict=False
        ):
            slots = self.slots[start : start + subtree.num_leaves]
            found[static_key(path[0].entry)] = _Part(path.codify(self.path), subtree, slots, first)
            first += slots.count(None)
        return found

    def walk(self) -> "Iterator[_Part]":
        pending = [self]
        while pending:
            yield (part := pending.pop())
            pending += reversed(part.children.values())

    def __str__(self) -> str:
        if self.is_leaf:
            return "a tensor or a number"
        if self.constant:
            shortener = reprlib.Repr()
            shortener.maxother = shortener.maxstring = 120
            return shortener.repr(self.constant.value)
        count = sum(entry is not METADATA for entry in self.treespec.entries())
        return f"a {getattr(self.treespec.type, '__name__', '')} of {count}"


def _match(expected: _Part, given: _Part, is_out: bool) -> Iterator[int | None]:
    """For each expected leaf, its place among the given ones."""
    classes = {expected.treespec.type, given.treespec.type}
    if expected.is_leaf and given.is_leaf:
        yield given.first_leaf
    elif given.constant and given.constant.value is None and (is_out or expected.is_leaf):
        yield from [None] * expected.slots.count(None)
    elif None not in classes and (len(classes) == 1 or (is_out and classes == {tuple, list})):
        unmatched = given.children
        for key, child in expected.children.items():
            if key not in unmatched:
                raise _mismatch(child.path, child, "nothing")
            yield from _match(child, unmatched.pop(key), is_out)
        for child in unmatched.values():
            raise _mismatch(child.path, "nothing", child)
    elif not expected.constant or expected.constant != given.constant:
        raise _mismatch(expected.path, expected, given)


def _mismatch(path: str, expected: object, given: object) -> ArgumentError:
    other = "another " if str(expected) == str(given) else ""
    return ArgumentError(f"{path or 'the call'}: expected {expected}, got {other}{given}")
