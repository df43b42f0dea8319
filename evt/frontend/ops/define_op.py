"""`evt.define_op`: a user's own row of the op table."""

import inspect
import re
import string
from collections.abc import Callable
from typing import Any

import numpy as np

from evt.frontend.trace.value import Value, ValueLike, apply_op
from evt.ir.dtypes import Array
from evt.ir.errors import ArgumentError
from evt.ir.ops import Gradient, Op, Typing, find_op, register_user_op

_TYPICAL_COST = 10
_OPENERS = {")": "(", "]": "[", "}": "{"}
_PLACEHOLDERS = "write operands as {0}, {1}, ..., and C++ braces as {{ and }}"


def define_op(
    name: str,
    *,
    numpy: Callable[..., Any],
    cpp: str,
    gradient: Callable[..., Any] | None = None,
) -> Callable[..., Value]:
    """Define a pointwise function of floats, for use inside epilogues.

        mish = evt.define_op(
            "mish",
            numpy=lambda x: x * np.tanh(np.logaddexp(x, 0)),
            cpp="{0} * tanhf(evt::softplus({0}))",
        )

    `cpp` is one C++ expression on the `float` operands `{0}`, `{1}`, ..., and `numpy` is the same
    function on float64 arrays. Kernels run the first, references the second.

    `gradient(f, g, y, *operands)` gives each operand's cotangent from the result `y` and its
    cotangent `g`, using Python's operators and the ops in `f`, such as `f.where` and `f.exp`.
    """
    if not isinstance(name, str) or not name.isidentifier():
        raise ArgumentError(f"define_op needs a name such as 'mish' first, not {name!r}")
    try:
        arity = _count_operands(cpp)
        _check_expression(cpp.format(*"x" * arity))
        _check_meaning(numpy, arity)
        rule = None if gradient is None else _as_rule(name, gradient, arity)
    except ArgumentError as error:
        raise ArgumentError(f"define_op({name!r}): {error.message}") from error.__cause__

    op = Op(
        f"user_{name}" if find_op(name, None) else name,  # A built-in's name means the built-in.
        arity,
        Typing.FLOAT,
        lambda *operands: np.asarray(numpy(*operands), np.float64),
        f"float({' '.join(cpp.split())})",
        cost=_TYPICAL_COST,
        gradient=rule,
        user_defined=True,
    )
    register_user_op(op)

    def apply(*operands: ValueLike) -> Value:
        return apply_op(op, *operands)

    apply.__name__ = apply.__qualname__ = name
    return apply


def _operands(count: int) -> str:
    return "1 operand" if count == 1 else f"{count} operands"


def _count_operands(cpp: object) -> int:
    if not isinstance(cpp, str):
        raise ArgumentError(f"cpp must be a string, not {type(cpp).__name__}")
    try:
        pieces = list(string.Formatter().parse(cpp))
    except ValueError:
        raise ArgumentError(f"cpp has a stray brace; {_PLACEHOLDERS}") from None
    used = set()
    for _, field, format_spec, conversion in pieces:
        if field is None:
            continue
        if not field.isdecimal() or format_spec or conversion:
            raise ArgumentError(f"cpp has braces that are not an operand; {_PLACEHOLDERS}")
        used.add(int(field))
    if not used:
        raise ArgumentError(f"cpp uses no operand; {_PLACEHOLDERS}")
    if skipped := set(range(len(used))) - used:
        raise ArgumentError(f"cpp uses {{{max(used)}}} but not {{{min(skipped)}}}")
    return len(used)


def _check_expression(code: str) -> None:
    """Catch what would spill out of the expression, into the code around it."""
    if re.search(r"^\s*return\b|//|/\*|#", code):
        raise ArgumentError("cpp must be one expression, without `return`, comments or directives")
    opened: list[str] = []
    for character in code:
        if character in _OPENERS.values():
            opened.append(character)
        elif character in _OPENERS and (not opened or opened.pop() != _OPENERS[character]):
            raise ArgumentError(f"cpp has an unmatched `{character}`")
        elif character == ";" and "{" not in opened:
            raise ArgumentError("cpp must be one expression, without `;`")
    if opened:
        raise ArgumentError(f"cpp has an unmatched `{opened[-1]}`")


def _check_meaning(numpy: Callable[..., Any], arity: int) -> None:
    # A ufunc would take a spare operand as its `out`.
    if isinstance(numpy, np.ufunc) and numpy.nin != arity:
        raise ArgumentError(f"cpp uses {_operands(arity)}, but {numpy.__name__} takes {numpy.nin}")
    samples: list[Array] = [np.array([0.25, 0.5]) for _ in range(arity)]
    try:
        with np.errstate(all="ignore"):
            shape = np.shape(numpy(*samples))
    except Exception as error:
        raise ArgumentError(
            f"numpy must be a function of arrays, with {_operands(arity)} as in cpp; "
            f"a trial call raised {error!r}"
        ) from error
    if shape != samples[0].shape:
        raise ArgumentError("numpy must return an array with one value for each element")


def _as_rule(name: str, gradient: Callable[..., Any], arity: int) -> Gradient:
    try:
        inspect.signature(gradient).bind(*range(3 + arity))
    except (TypeError, ValueError):
        raise ArgumentError(f"gradient must take f, g, y and then {_operands(arity)}") from None

    def rule(*arguments: Any) -> tuple[Any, ...]:
        given = gradient(*arguments)
        cotangents = tuple(given) if isinstance(given, tuple | list) else (given,)
        if len(cotangents) != arity:
            raise ArgumentError(
                f"the gradient of {name} must return one value for each of its {_operands(arity)}, "
                f"not {len(cotangents)}"
            )
        return cotangents

    return rule
