"""Reads a `Spec` from text such as `bf16[n, k].T`."""

import ast
import math
import operator
import re
from dataclasses import replace

from evt.ir.dims import ONE, Dim
from evt.ir.dtypes import as_dtype
from evt.ir.errors import ArgumentError, Error
from evt.ir.sizes import PRODUCT_SIZES
from evt.ir.spec import Spec

_GRAMMAR = re.compile(
    r"(?P<dtype>[\w.]+) ?\[(?P<axes>[^][]*)\](?P<transposed> ?\. ?T)?(?: ?or (?P<default>\S+))?",
    re.IGNORECASE,
)


def spec(text: str, align: int | None = None) -> Spec:
    """Describe a row-major tensor without data.

    `"bf16[m,k]"` is a matrix, `"bf16[n,k].T"` a transposed one, and `"f32[]"` a scalar in device
    memory. An axis `m|1` may have size 1 in a call, and `"bf16[n] or 0"` may be left out.
    `align` elements divide the address and the strides; the default is 16 bytes' worth.
    """
    try:
        parsed = _parse(text)
    except Error as error:
        raise ArgumentError(f"cannot read the spec {text!r}: {error.message}") from None
    if align is None:
        return parsed
    count = operator.index(align) if hasattr(align, "__index__") else 0
    if isinstance(align, bool) or count < 1 or count.bit_count() != 1:
        raise ArgumentError(f"align counts elements and must be a power of two, not {align!r}")
    return replace(parsed, align=min(count, parsed.align))


def _parse(text: object) -> Spec:
    match = _GRAMMAR.fullmatch(" ".join(text.split())) if isinstance(text, str) else None
    if match is None:
        raise ArgumentError(
            "write a type and its axes, as in 'bf16[m,k]', 'bf16[n,k].T' or 'f32[]'"
        )
    listed = match["axes"].strip()
    axes = [_parse_axis(axis) for axis in listed.removesuffix(",").split(",")] if listed else []
    parsed = replace(
        Spec.dense(as_dtype(match["dtype"]), tuple(size for size, _ in axes)),
        flexible=frozenset(axis for axis, (_, is_flexible) in enumerate(axes) if is_flexible),
        default=None if match["default"] is None else _parse_default(match["default"]),
    )
    return parsed.T if match["transposed"] else parsed


def _parse_axis(text: str) -> tuple[Dim, bool]:
    """The size, and whether 1 may take its place."""
    choices = {_parse_size(choice.strip()) for choice in text.split("|")}
    long, *others = choices - {ONE} or {ONE}
    if others:
        raise ArgumentError(f"an axis can only choose between a size and 1, not {text.strip()!r}")
    return long, len(choices) > 1


def _parse_size(text: str) -> Dim:
    if text.isidentifier():
        return _symbol(text)
    try:
        size = _evaluate(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError):
        size = None
    if size is None or not (size.symbols or (size.constant is not None and size.is_nonnegative)):
        raise ArgumentError(f"{text!r} is no size; an axis is written like m, 128 or n/2")
    return size


def _evaluate(node: ast.expr) -> Dim:
    match node:
        case ast.Name(name):
            return _symbol(name)
        case ast.Constant(int(size)):
            return Dim.of(size)
        case ast.BinOp(left, ast.Add(), right):
            return _evaluate(left) + _evaluate(right)
        case ast.BinOp(left, ast.Sub(), right):
            return _evaluate(left) - _evaluate(right)
        case ast.BinOp(left, ast.Mult(), right):
            return _evaluate(left) * _evaluate(right)
        case ast.BinOp(left, ast.Div() | ast.FloorDiv(), right):
            return _evaluate(left) / _evaluate(right)
    raise ValueError(node)


def _symbol(name: str) -> Dim:
    return Dim.of(name.lower() if name.lower() in PRODUCT_SIZES else name)


def _parse_default(text: str) -> float:
    try:
        default = float(text)
    except ValueError:
        default = math.nan
    if math.isnan(default):
        raise ArgumentError(f"'or' takes the number that an absent tensor reads as, not {text!r}")
    return default
