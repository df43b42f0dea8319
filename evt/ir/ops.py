"""The op table: one row for each pointwise operation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from evt.ir.dtypes import Array, DType, Kind, boolean, f32, i32, i64
from evt.ir.errors import TraceError
from evt.ir.gradients import GELU_CUBIC, GELU_LINEAR, GRADIENTS, Gradient


class Typing(Enum):
    """How an op's operands are promoted, and what it gives."""

    FLOAT = auto()  # f32 in and out.
    NUMBER = auto()  # The operands' common type, with booleans as integers.
    COMMON = auto()  # The operands' common type; booleans stay booleans.
    COMPARE = auto()  # The common type in, a boolean out.
    BITS = auto()  # As COMMON, but floats are refused.
    SELECT = auto()  # A boolean, and then as COMMON.


class Bound(NamedTuple):
    """A float result is off by at most `2**-bits` times its own size, or times its argument's."""

    bits: int
    of_argument: bool = False


# Beyond its bound, a result may be off by this much, since some functions flush tiny ones to zero.
UNDERFLOW = 1e-36


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    name: str
    arity: int
    typing: Typing
    # The meaning, on arrays that are already promoted. Floats arrive as float64.
    numpy: Callable[..., Any]
    # A C++ expression in `{0}`, `{1}`, ..., each of which is a name, a literal or parenthesised.
    cpp: str
    _: KW_ONLY
    # The same for integers, for booleans, and for floats under `fast_math`, where those differ.
    integer_cpp: str | None = None
    bool_cpp: str | None = None
    fast_cpp: str | None = None
    # The errors of `cpp` and `fast_cpp` on floats. With no bound, the result is correctly rounded.
    error: Bound | None = None
    fast_error: Bound | None = None
    # About how many instructions one element takes under `fast_math`.
    cost: int = 1
    gradient: Gradient | None = None
    # Whether it came from `evt.define_op`. Only its name and C++ together identify such an op.
    user_defined: bool = False

    def spelling(self, dtype: DType, fast_math: bool) -> str:
        """The C++ for operands promoted to `dtype`. Its type is exactly that of the result."""
        special = {
            Kind.BOOL: self.bool_cpp,
            Kind.INTEGER: self.integer_cpp,
            Kind.FLOAT: self.fast_cpp if fast_math else None,
        }
        return special[dtype.kind] or self.cpp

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


def _gelu(x: Array) -> Any:
    return x * (_erfc(-x / math.sqrt(2)) / 2)


def _gelu_tanh(x: Array) -> Any:
    return x * _sigmoid(2 * x * (GELU_LINEAR + GELU_CUBIC * x * x))


def _hardswish(x: Array) -> Any:
    return x * np.clip(x + 3, 0, 6) / 6


def _call(name: str, arity: int, typing: Typing, numpy: Callable[..., Any], **fields: Any) -> Op:
    """An op that is the function of its name in `evt/ops/math.hpp`."""
    call = f"{name}({', '.join(f'{{{index}}}' for index in range(arity))})"
    fast_cpp = f"evt::fast::{call}" if fields.get("fast_error") else None
    return Op(name, arity, typing, numpy, f"evt::{call}", fast_cpp=fast_cpp, **fields)


_FEW_ULPS = Bound(21)


def _float(
    name: str,
    numpy: Callable[..., Any],
    cost: int,
    *,
    error: Bound | None = _FEW_ULPS,
    fast: Bound | None = None,
) -> Op:
    """A function of one float."""
    return _call(name, 1, Typing.FLOAT, numpy, cost=cost, error=error, fast_error=fast)


def _of_x(bits: int) -> Bound:
    return Bound(bits, of_argument=True)


_ROWS = (
    Op(
        "add",
        2,
        Typing.COMMON,
        np.add,
        "{0} + {1}",
        integer_cpp="evt::add({0}, {1})",
        bool_cpp="{0} || {1}",
    ),
    Op(
        "mul",
        2,
        Typing.COMMON,
        np.multiply,
        "{0} * {1}",
        integer_cpp="evt::mul({0}, {1})",
        bool_cpp="{0} && {1}",
    ),
    Op("sub", 2, Typing.NUMBER, np.subtract, "{0} - {1}", integer_cpp="evt::sub({0}, {1})"),
    Op("neg", 1, Typing.NUMBER, np.negative, "-{0}", integer_cpp="evt::neg({0})"),
    Op("div", 2, Typing.FLOAT, np.divide, "{0} / {1}", cost=8),
    _call("floordiv", 2, Typing.NUMBER, np.floor_divide, cost=4, error=_FEW_ULPS),
    _call("mod", 2, Typing.NUMBER, np.mod, cost=4),
    _call("pow", 2, Typing.FLOAT, np.power, cost=60, error=_FEW_ULPS),
    # Half a unit in the last place. NumPy's float64 sum, rounded again, may break a tie wrongly.
    _call("fma", 3, Typing.FLOAT, lambda x, y, z: x * y + z, error=Bound(24)),
    _call("abs", 1, Typing.NUMBER, np.abs),
    _call("maximum", 2, Typing.COMMON, np.maximum),
    _call("minimum", 2, Typing.COMMON, np.minimum),
    _call("relu", 1, Typing.NUMBER, lambda x: np.maximum(x, 0)),
    _call("round", 1, Typing.NUMBER, np.round),
    _call("floor", 1, Typing.NUMBER, np.floor),
    Op("where", 3, Typing.SELECT, np.where, "{0} ? {1} : {2}"),
    Op("lt", 2, Typing.COMPARE, np.less, "{0} < {1}"),
    Op("le", 2, Typing.COMPARE, np.less_equal, "{0} <= {1}"),
    Op("gt", 2, Typing.COMPARE, np.greater, "{0} > {1}"),
    Op("ge", 2, Typing.COMPARE, np.greater_equal, "{0} >= {1}"),
    Op("eq", 2, Typing.COMPARE, np.equal, "{0} == {1}"),
    Op("ne", 2, Typing.COMPARE, np.not_equal, "{0} != {1}"),
    Op("and", 2, Typing.BITS, np.bitwise_and, "{0} & {1}", bool_cpp="{0} && {1}"),
    Op("or", 2, Typing.BITS, np.bitwise_or, "{0} | {1}", bool_cpp="{0} || {1}"),
    Op("xor", 2, Typing.BITS, np.bitwise_xor, "{0} ^ {1}", bool_cpp="{0} != {1}"),
    Op("invert", 1, Typing.BITS, np.invert, "~{0}", bool_cpp="!{0}"),
    _float("exp", np.exp, 2, fast=Bound(17)),
    _float("exp2", np.exp2, 1, fast=_FEW_ULPS),
    _float("log", np.log, 20),
    _float("log2", np.log2, 20),
    _float("log1p", np.log1p, 25),
    _float("sqrt", np.sqrt, 8, error=None),
    _float("rsqrt", lambda x: 1 / np.sqrt(x), 3),
    _float("sin", np.sin, 25),
    _float("cos", np.cos, 25),
    _float("erf", _erf, 15),
    _float("tanh", np.tanh, 1, fast=Bound(11)),
    _float("sigmoid", _sigmoid, 4, fast=Bound(17)),
    _float("silu", lambda x: x * _sigmoid(x), 3, fast=_of_x(11)),
    _float("gelu", _gelu, 9, error=_of_x(21), fast=_of_x(20)),
    _float("gelu_tanh", _gelu_tanh, 6, error=_of_x(21), fast=_of_x(11)),
    _float("hardswish", _hardswish, 2, fast=_of_x(22)),
    _float("softplus", lambda x: np.logaddexp(x, 0), 9, fast=Bound(16)),
)

OPS = {op.name: replace(op, gradient=GRADIENTS.get(op.name)) for op in _ROWS}

# The same value, through which no gradient flows.
DETACH = Op("detach", 1, Typing.FLOAT, np.positive, "{0}", cost=0, gradient=lambda *_: (None,))
# The same value, which is known to fit i32. A result that is just this gets that type.
STORE_AS_I32 = Op("store_as_i32", 1, Typing.COMMON, lambda x: x, "{0}", cost=0)

_BUILT_IN = {**OPS, DETACH.name: DETACH, STORE_AS_I32.name: STORE_AS_I32}
# The keys are the users' live ops, oldest first.
_user_ops: WeakKeyDictionary[Op, None] = WeakKeyDictionary()


def register_user_op(op: Op) -> None:
    """Let `find_op` find a user's op for as long as something else holds it."""
    _user_ops[op] = None


def find_op(name: str, cpp: str | None) -> Op | None:
    """The built-in op of this name, or with `cpp`, the newest live user's op that has both."""
    if cpp is None:
        return _BUILT_IN.get(name)
    live = (reference() for reference in reversed(_user_ops.keyrefs()))
    return next((op for op in live if op and (op.name, op.cpp) == (name, cpp)), None)
