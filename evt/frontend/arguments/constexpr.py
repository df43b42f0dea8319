"""The annotation that fixes a parameter or a field at trace time."""

import ast
import inspect
import sys
import typing
from collections.abc import Mapping
from functools import reduce
from typing import Annotated, ForwardRef, Literal, TypeAlias, TypeVar

_T = TypeVar("_T")
_MARK = "evt.Constexpr"
_UNKNOWN = object()

# To a type checker, `Constexpr[int]` is `int`.
Constexpr: TypeAlias = Annotated[_T, _MARK]


def is_constexpr(annotation: object, namespace: Mapping[str, object]) -> bool:
    """Whether the annotation mentions `Constexpr`. Text is looked up in `namespace`."""
    if isinstance(annotation, ForwardRef):
        annotation = annotation.__forward_arg__
    if annotation is _MARK:
        return True
    if isinstance(annotation, str):
        # Name by name, because the text as a whole may hold names that only type checkers know.
        try:
            return _mentions(ast.parse(annotation.strip(), mode="eval"), namespace)
        except (SyntaxError, ValueError):
            return False
    if typing.get_origin(annotation) is Literal:
        return False
    return any(is_constexpr(part, namespace) for part in typing.get_args(annotation))


def constexpr_fields(cls: type) -> frozenset[str]:
    is_fixed: dict[str, bool] = {}
    for base in reversed(cls.__mro__):
        namespace = getattr(sys.modules.get(base.__module__), "__dict__", {})
        for name, annotation in inspect.get_annotations(base).items():
            is_fixed[name] = is_constexpr(annotation, namespace)
    return frozenset(name for name in is_fixed if is_fixed[name])


def _mentions(node: ast.AST, namespace: Mapping[str, object]) -> bool:
    match node:
        case ast.Constant(str(text)):
            return is_constexpr(text, namespace)
        case ast.Name() | ast.Attribute():
            first, *rest = names = ast.unparse(node).split(".")
            found = reduce(
                lambda x, y: getattr(x, y, _UNKNOWN), rest, namespace.get(first, _UNKNOWN)
            )
            if found is _UNKNOWN:
                return names[-1] == "Constexpr"
            return not isinstance(found, str) and is_constexpr(found, {})
    return any(_mentions(child, namespace) for child in ast.iter_child_nodes(node))
