"""Splits nested arguments and results into leaves and a structure."""

from collections.abc import Hashable
from typing import Any

from evt.frontend.arguments.adapters import ADAPTERS, LEAF_TYPES, MAX_DEPTH
from evt.frontend.arguments.containers import CONTAINERS, Container
from evt.frontend.arguments.static import IS_STATIC, static_key
from evt.frontend.arguments.structure import Branch, Fixed, Structure, Tree
from evt.ir.errors import ArgumentError

_NONE = Fixed(None, static_key(None))


def flatten(
    tree: object, root: str, *, adapt: bool = True, container: Container | None = None
) -> tuple[list[Any], Structure]:
    """The leaves, whose paths start with `root`, and the rest.

    Without `adapt`, whatever is neither a container nor fixed is a leaf as it stands.
    `container` takes the place of the one that the type of `tree` has.
    """
    flattener = _Flattener(adapt)
    try:
        top = flattener.visit(tree) if container is None else flattener.enter(tree, container)
    except ArgumentError as error:
        path = root
        for parent, key in reversed(flattener.trail):
            path = parent.path(path, key)
        raise ArgumentError(f"{path}: {error.message}", error.location) from None
    return flattener.leaves, Structure(root, top, tuple(flattener.key))


class _Flattener:
    __slots__ = ("_adapt", "_open", "key", "leaves", "trail")

    def __init__(self, adapt: bool) -> None:
        self._adapt = adapt
        self._open: list[int] = []  # The ids of the values that are being taken apart.
        self.leaves: list[Any] = []
        self.key: list[Hashable] = []  # One item for each subtree, parents first.
        self.trail: list[tuple[Container, Any]] = []  # Filled on the way out of an error.

    def visit(self, value: object) -> Tree:
        cls = type(value)
        if self._adapt and (adapter := ADAPTERS[cls]):
            adapted = adapter(value)
            if type(adapted) in LEAF_TYPES:
                return self._leaf(adapted)
            self._descend(value)
            tree = self.visit(adapted)
            self._open.pop()
            return tree
        if value is not None and (container := CONTAINERS[cls]):
            return self.enter(value, container)
        if IS_STATIC[cls]:
            return self._fix(value)
        if self._adapt:
            raise ArgumentError(
                f"this {cls.__name__} is no tensor, number or container that evt knows; annotate "
                "it evt.Constexpr, or use evt.register_adapter or evt.register_pytree_node"
            )
        return self._leaf(value)

    def enter(self, value: object, container: Container) -> Branch:
        self._descend(value)
        children, keys, extra = container.open(value)
        metadata = _NONE if extra is None else Fixed(extra, static_key(extra, may_copy=True))
        names = keys if type(keys) is range else tuple([_name_key(key) for key in keys])
        self.key.append((None, container.cls, names, metadata.key))
        trees = []
        for key, child in zip(keys, children, strict=True):
            try:
                trees.append(self._fix(child) if key in container.fixed else self.visit(child))
            except ArgumentError:
                self.trail.append((container, key))
                raise
        self._open.pop()
        return Branch(container, keys, metadata, trees)

    def _descend(self, value: object) -> None:
        if id(value) in self._open:
            raise ArgumentError(f"this {type(value).__name__} holds itself, or adapts to itself")
        if len(self._open) > MAX_DEPTH:
            raise ArgumentError(f"containers and adapters nest more than {MAX_DEPTH} deep")
        self._open.append(id(value))

    def _leaf(self, leaf: object) -> int:
        self.key.append(None)
        self.leaves.append(leaf)
        return len(self.leaves) - 1

    def _fix(self, value: object) -> Fixed:
        fixed = _NONE if value is None else Fixed(value, static_key(value))
        self.key.append(fixed.key)
        return fixed


def _name_key(key: object) -> Hashable:
    return key if type(key) is str else static_key(key)
