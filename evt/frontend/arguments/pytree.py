"""Splits nested arguments and results into leaves and a structure."""

from collections.abc import Hashable
from typing import Any

import optree

from evt.frontend.arguments.adapters import ADAPTERS, LEAF_TYPES, MAX_DEPTH
from evt.frontend.arguments.containers import CONTAINERS, MAPPINGS, NAMESPACE
from evt.frontend.arguments.static import IS_STATIC, Fixed, static_key
from evt.frontend.arguments.structure import Constant, Structure
from evt.ir.errors import ArgumentError

_TOO_DEEP = "this holds itself, adapts to itself, or nests too deep"


def flatten(tree: object, root: str, *, adapt: bool = True) -> tuple[list[Any], Structure]:
    """The leaves, whose paths start with `root`, and the rest.

    Without `adapt`, whatever is neither a container nor fixed is a leaf as it stands.
    """
    flattener = _Flattener(adapt)
    treespec = flattener.visit(tree, root, 0)
    structure = Structure(root, treespec, tuple(flattener.slots), tuple(flattener.dict_keys))
    return flattener.leaves, structure


class _Flattener:
    def __init__(self, adapt: bool) -> None:
        self._adapt = adapt
        self.leaves: list[Any] = []
        self.slots: list[Constant | None] = []
        self.dict_keys: list[Hashable] = []  # optree takes 1, 1.0 and True for one key.

    def visit(self, tree: object, root: str, depth: int) -> optree.PyTreeSpec:
        try:
            values, treespec = optree.tree_flatten(
                tree,  # type: ignore[arg-type]
                self._is_leaf,
                none_is_leaf=True,
                namespace=NAMESPACE,
            )
        except RecursionError:
            raise ArgumentError(f"{root or 'an argument'}: {_TOO_DEEP}") from None
        grafts: list[optree.PyTreeSpec | None] = [None] * len(values)
        for place, value in enumerate(values):
            try:
                adapted = self._take(value)
                if adapted and depth > MAX_DEPTH:
                    raise ArgumentError(_TOO_DEEP)
            except ArgumentError as error:
                path = treespec.accessors()[place].codify(root)
                raise ArgumentError(f"{path}: {error.message}", error.location) from None
            if adapted:
                path = treespec.accessors()[place].codify(root)
                grafts[place] = self.visit(adapted[0], path, depth + 1)
        if grafts.count(None) == len(grafts):
            return treespec
        pending = iter(grafts)
        return treespec.transform(None, lambda leaf: leaf if (x := next(pending)) is None else x)

    def _is_leaf(self, value: Any) -> bool:
        cls = type(value)
        if cls in MAPPINGS:
            self.dict_keys += [static_key(key) for key in value if type(key) is not str]
        return bool(self._adapt and ADAPTERS[cls]) or not CONTAINERS[cls]

    def _take(self, value: Any) -> tuple[object] | None:
        """Gives what an adapter returned, if that is still to be flattened."""
        cls = type(value)
        if self._adapt and (adapter := ADAPTERS[cls]):
            if type(value := adapter(value)) not in LEAF_TYPES:
                return (value,)
        elif cls is Fixed or IS_STATIC[cls]:
            fixed = value if cls is Fixed else Fixed(value)
            self.slots.append(
                Constant(static_key(fixed.value, may_copy=fixed.may_copy), fixed.value)
            )
            return None
        elif self._adapt:
            raise ArgumentError(
                f"this {cls.__name__} is no tensor, number or container that evt knows; annotate "
                "it evt.Constexpr, or use evt.register_adapter or evt.register_pytree_node"
            )
        self.slots.append(None)
        self.leaves.append(value)
        return None
