"""The op table: one row for each pointwise operation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from evt.ir.dtypes import Array, DType, Kind, boolean, f32, i32, i64
from evt.ir.errors import TraceError


class Typing(Enum):
    """How an op's operands are promoted, and what it gives."""

    FLOAT = auto()  # f32 in and out.
    NUMBER = auto()  # The operands' common type, with booleans as integers.
    COMMON = auto()  # The operands' common type; booleans stay booleans.
    COMPARE = auto()  # The common type in, a boolean out.
    BITS = auto()  # As COMMON, but floats are refused.
    SELECT = auto()  # A boolean, and then as COMMON.


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    name: str
    arity: int
    typing: Typing
    # The meaning, on arrays that are already promoted. Floats arrive as float64.
    numpy: Callable[..., Any]
    # A C++ expression in `{0}`, `{1}`, ..., each of which is a name, a literal or parenthesised.
    cpp: str
    # The same under `fast_math`, where that differs.
    fast_cpp: str | None = None
    # About how many instructions one element takes under `fast_math`.
    cost: int = 1

    def operand_types(self, dtypes: Sequence[DType]) -> tuple[DType, ...]:
        """The types to which the operands are converted before the op is applied."""
        if self.typing is Typing.FLOAT:
            return (f32,) * self.arity
        if self.typing is Typing.SELECT:
            return (boolean, *[common_type(dtypes[1:])] * (self.arity - 1))
        common = common_type(dtypes)
        if self.typing is Typing.BITS and common is f32:
            raise TraceError(f"{self.name} takes booleans or integers, not floats")
        return (i32 if self.typing is Typing.NUMBER and common is boolean else common,) * self.arity

    def result_type(self, dtypes: Sequence[DType]) -> DType:
        return boolean if self.typing is Typing.COMPARE else self.operand_types(dtypes)[-1]

    def __repr__(self) -> str:
        return self.name


def common_type(dtypes: Sequence[DType]) -> DType:
    kind = max(dtype.kind for dtype in dtypes)
    if kind is Kind.INTEGER:
        return i64 if i64 in dtypes else i32
    return f32 if kind is Kind.FLOAT else boolean


_erfc = np.vectorize(math.erfc, otypes=[np.float64])
_erf = np.vectorize(math.erf, otypes=[np.float64])


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _gelu_tanh(x: Array) -> Any:
    return x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def _float(name: str, numpy: Callable[..., Any], cost: int, *, fast: bool = False) -> Op:
    """A function of one float, spelled as in `evt/math.hpp`."""
    fast_cpp = f"evt::fast::{name}({{0}})" if fast else None
    return Op(name, 1, Typing.FLOAT, numpy, f"evt::{name}({{0}})", fast_cpp, cost)


OPS = {
    op.name: op
    for op in (
        Op("add", 2, Typing.COMMON, np.add, "{0} + {1}"),
        Op("sub", 2, Typing.NUMBER, np.subtract, "{0} - {1}"),
        Op("mul", 2, Typing.COMMON, np.multiply, "{0} * {1}"),
        Op("div", 2, Typing.FLOAT, np.divide, "{0} / {1}", cost=8),
        Op("floordiv", 2, Typing.NUMBER, np.floor_divide, "evt::floordiv({0}, {1})", cost=4),
        Op("mod", 2, Typing.NUMBER, np.mod, "evt::mod({0}, {1})", cost=4),
        Op("pow", 2, Typing.FLOAT, np.power, "evt::pow({0}, {1})", cost=60),
        Op("neg", 1, Typing.NUMBER, np.negative, "-{0}"),
        Op("fma", 3, Typing.FLOAT, lambda x, y, z: x * y + z, "evt::fma({0}, {1}, {2})"),
        Op("abs", 1, Typing.NUMBER, np.abs, "evt::abs({0})"),
        Op("maximum", 2, Typing.COMMON, np.maximum, "evt::maximum({0}, {1})"),
        Op("minimum", 2, Typing.COMMON, np.minimum, "evt::minimum({0}, {1})"),
        Op("relu", 1, Typing.NUMBER, lambda x: np.maximum(x, 0), "evt::relu({0})"),
        Op("where", 3, Typing.SELECT, np.where, "{0} ? {1} : {2}"),
        Op("lt", 2, Typing.COMPARE, np.less, "{0} < {1}"),
        Op("le", 2, Typing.COMPARE, np.less_equal, "{0} <= {1}"),
        Op("gt", 2, Typing.COMPARE, np.greater, "{0} > {1}"),
        Op("ge", 2, Typing.COMPARE, np.greater_equal, "{0} >= {1}"),
        Op("eq", 2, Typing.COMPARE, np.equal, "{0} == {1}"),
        Op("ne", 2, Typing.COMPARE, np.not_equal, "{0} != {1}"),
        Op("and", 2, Typing.BITS, np.bitwise_and, "{0} & {1}"),
        Op("or", 2, Typing.BITS, np.bitwise_or, "{0} | {1}"),
        Op("xor", 2, Typing.BITS, np.bitwise_xor, "{0} ^ {1}"),
        Op("invert", 1, Typing.BITS, np.invert, "evt::invert({0})"),
        Op("round", 1, Typing.NUMBER, np.round, "evt::round({0})"),
        Op("floor", 1, Typing.NUMBER, np.floor, "evt::floor({0})"),
        _float("exp", np.exp, 3, fast=True),
        _float("exp2", np.exp2, 2, fast=True),
        _float("log", np.log, 20),
        _float("log2", np.log2, 20),
        _float("log1p", np.log1p, 25),
        _float("sqrt", np.sqrt, 8),
        _float("rsqrt", lambda x: 1 / np.sqrt(x), 3),
        _float("sin", np.sin, 25),
        _float("cos", np.cos, 25),
        _float("erf", _erf, 15),
        _float("tanh", np.tanh, 2, fast=True),
        _float("sigmoid", _sigmoid, 4, fast=True),
        _float("silu", lambda x: x * _sigmoid(x), 4, fast=True),
        _float("gelu", lambda x: x * _erfc(-x / math.sqrt(2)) / 2, 12, fast=True),
        _float("gelu_tanh", _gelu_tanh, 7, fast=True),
        _float("hardswish", lambda x: x * np.clip(x + 3, 0, 6) / 6, 3),
        _float("softplus", lambda x: np.logaddexp(x, 0), 12, fast=True),
    )
}
