"""What remains of a pytree when its leaves are taken out."""

import reprlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from evt.frontend.arguments.containers import Container
from evt.frontend.arguments.static import static_key
from evt.ir.errors import ArgumentError

T = TypeVar("T")


@dataclass(slots=True)
class Fixed:
    value: Any
    key: Hashable


@dataclass(slots=True)
class Branch:
    container: Container
    keys: Sequence[Any]
    metadata: Fixed
    children: list["Tree"]


Tree = Branch | Fixed | int  # An integer is a leaf's position.


class Structure:
    """Two are equal if a function cannot tell them apart, even by the order of a dict's keys."""

    def __init__(self, root: str, tree: Tree, key: tuple[Hashable, ...]) -> None:
        self.root = root
        self.tree = tree
        self._key = key
        self._hash = hash(key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Structure({', '.join(self.paths)})"

    @cached_property
    def paths(self) -> tuple[str, ...]:
        """Of each leaf, as the user would write it."""
        return tuple(path for path, tree in _walk(self.tree, self.root) if isinstance(tree, int))

    @property
    def fixed_paths(self) -> list[str]:
        """Of each argument, or part of one, that is fixed at trace time."""
        return [path for path, tree in _walk(self.tree, self.root) if isinstance(tree, Fixed)]

    @property
    def constants(self) -> list[Any]:
        """Every value that is fixed at trace time."""
        constants = []
        for _, tree in _walk(self.tree, self.root):
            if isinstance(tree, Branch):
                constants += [tree.container.cls, tree.metadata.value, *tree.keys]
            elif isinstance(tree, Fixed):
                constants.append(tree.value)
        return constants

    def unflatten(self, leaves: Sequence[object]) -> Any:
        return _build(self.tree, leaves)

    def arrange(
        self, other: "Structure", leaves: Sequence[T], *, is_out: bool = False
    ) -> list[T | None]:
        """Put the leaves of `other` in this structure's order, or raise the first difference.

        Keys may come in any order, and None may stand for a leaf. With `is_out`, it may stand for
        anything, and a list for a tuple.
        """
        positions = self._arrangements.get((other, is_out))
        if positions is None:
            matcher = _Matcher(is_out=is_out)
            matcher.match(self.tree, other.tree, self.root)
            positions = self._arrangements[other, is_out] = matcher.positions
        return [None if position is None else leaves[position] for position in positions]

    @cached_property
    def _arrangements(self) -> "dict[tuple[Structure, bool], list[int | None]]":
        return {}


def _walk(tree: Tree, path: str) -> Iterator[tuple[str, Tree]]:
    yield path, tree
    if isinstance(tree, Branch):
        for key, child in zip(tree.keys, tree.children, strict=True):
            yield from _walk(child, tree.container.path(path, key))


def _build(tree: Tree, leaves: Sequence[object]) -> Any:
    if isinstance(tree, int):
        return leaves[tree]
    if isinstance(tree, Fixed):
        return tree.value
    children = [_build(child, leaves) for child in tree.children]
    return tree.container.close(children, tree.keys, tree.metadata.value)


class _Matcher:
    """Finds, for each expected leaf, its position among the given ones."""

    def __init__(self, *, is_out: bool) -> None:
        self._is_out = is_out
        self.positions: list[int | None] = []

    def match(self, expected: Tree, given: Tree, path: str) -> None:
        match expected, given:
            case int(), int(position):
                self.positions.append(position)
            case int(), Fixed(None):
                self.positions.append(None)
            case _, Fixed(None) if self._is_out:
                self.positions += [None for _, x in _walk(expected, path) if isinstance(x, int)]
            case Fixed(key=left), Fixed(key=right) if left == right:
                pass
            case Branch() as left, Branch() as right if self._is_same_kind(left, right):
                self._match_children(left, right, path)
            case _:
                raise _mismatch(path, _describe(expected), _describe(given))

    def _is_same_kind(self, expected: Branch, given: Branch) -> bool:
        classes = {expected.container.cls, given.container.cls}
        return len(classes) == 1 or (self._is_out and classes == {tuple, list})

    def _match_children(self, expected: Branch, given: Branch, path: str) -> None:
        if expected.metadata.key != given.metadata.key:
            raise _mismatch(path, _describe(expected), _describe(given))
        unmatched = dict(zip(map(static_key, given.keys), given.children, strict=True))
        for key, child in zip(expected.keys, expected.children, strict=True):
            child_path = expected.container.path(path, key)
            if static_key(key) not in unmatched:
                raise _mismatch(child_path, _describe(child), "nothing")
            self.match(child, unmatched.pop(static_key(key)), child_path)
        for key, child in zip(given.keys, given.children, strict=True):
            if static_key(key) in unmatched:
                raise _mismatch(given.container.path(path, key), "nothing", _describe(child))


def _mismatch(path: str, expected: str, given: str) -> ArgumentError:
    other = "another " if expected == given else ""
    return ArgumentError(f"{path or 'the call'}: expected {expected}, got {other}{given}")


def _describe(tree: Tree) -> str:
    if isinstance(tree, int):
        return "a tensor or a number"
    if isinstance(tree, Fixed):
        shortener = reprlib.Repr()
        shortener.maxother = shortener.maxstring = 120
        return shortener.repr(tree.value)
    metadata = "" if tree.metadata.value is None else f" with {_describe(tree.metadata)}"
    return f"a {tree.container.cls.__name__} of {len(tree.children)}{metadata}"
