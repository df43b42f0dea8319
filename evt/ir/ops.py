"""The op table. A row is all that evt knows of a pointwise operation, but for its C++ function."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from evt.ir.dtypes import Array, DType, Kind, boolean, f32, i32, i64
from evt.ir.errors import TraceError

# Called as `rule(f, g, y, *xs)`, where `y` is the op's result on `xs` and `g` the cotangent of `y`.
# It gives one cotangent for each operand, or None where none flows, with PyTorch's choices at ties
# and kinks. The values have Python's operators, and `f` has the table's other ops by name.
Gradient = Callable[..., tuple[Any, ...]]


class Typing(Enum):
    """How an op's operands are promoted, and what it gives."""

    FLOAT = auto()  # f32 in and out.
    NUMBER = auto()  # The operands' common type, with booleans as integers.
    COMMON = auto()  # The operands' common type; booleans stay booleans.
    COMPARE = auto()  # The common type in, a boolean out.
    BITS = auto()  # As COMMON, but floats are refused.
    INTEGER = auto()  # As NUMBER, but floats are refused.
    SELECT = auto()  # A boolean, and then as COMMON.
    TO_BITS = auto()  # An f32 in, exactly as it is, and an i32 out.
    FROM_BITS = auto()  # The reverse.


_FIXED_RESULTS = {Typing.COMPARE: boolean, Typing.TO_BITS: i32, Typing.FROM_BITS: f32}


class Bound(NamedTuple):
    """A float result is off by at most `2**-bits` times the size of "y", of "x", or of "1"."""

    bits: int
    of: str = "y"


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
    gradient: Gradient | None = None
    _: KW_ONLY
    # The functions and methods of NumPy and PyTorch that are just this op, between spaces.
    traces: str = ""
    # The same for integers, for booleans, and for floats under `fast_math`, where those differ.
    integer_cpp: str | None = None
    bool_cpp: str | None = None
    fast_cpp: str | None = None
    # The errors of `cpp` and `fast_cpp` on floats. With no bound, the result is correctly rounded.
    error: Bound | None = None
    fast_error: Bound | None = None
    # About how many instructions one element takes under `fast_math`.
    cost: int = 1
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
        match self.typing:
            case Typing.FLOAT | Typing.TO_BITS:
                return (f32,) * self.arity
            case Typing.FROM_BITS:
                return (i32,)
            case Typing.SELECT:
                return (boolean, *[common_type(dtypes[1:])] * (self.arity - 1))
        common = common_type(dtypes)
        if self.typing in (Typing.BITS, Typing.INTEGER) and common is f32:
            raise TraceError(f"{self.name} takes booleans or integers, not floats")
        counts = self.typing in (Typing.NUMBER, Typing.INTEGER) and common is boolean
        return (i32 if counts else common,) * self.arity

    def result_type(self, dtypes: Sequence[DType]) -> DType:
        return _FIXED_RESULTS.get(self.typing) or self.operand_types(dtypes)[-1]

    def __repr__(self) -> str:
        return self.name


def common_type(dtypes: Sequence[DType]) -> DType:
    kind = max(dtype.kind for dtype in dtypes)
    if kind is Kind.INTEGER:
        return i64 if i64 in dtypes else i32
    return f32 if kind is Kind.FLOAT else boolean


def _operator(
    name: str,
    typing: Typing,
    numpy: np.ufunc,
    symbol: str,
    gradient: Gradient | None = None,
    **fields: Any,
) -> Op:
    """An op that is an operator in C++."""
    cpp = f"{{0}} {symbol} {{1}}" if numpy.nin == 2 else f"{symbol}{{0}}"
    if typing in (Typing.COMMON, Typing.NUMBER):  # Signed overflow must wrap.
        fields["integer_cpp"] = _call(name, numpy.nin)
    return Op(name, numpy.nin, typing, numpy, cpp, gradient, **fields)


def _function(
    name: str,
    arity: int,
    typing: Typing,
    numpy: Callable[..., Any],
    gradient: Gradient | None = None,
    **fields: Any,
) -> Op:
    """An op that is the function of its name in `evt/ops/math.hpp`, and by default in PyTorch."""
    fast_cpp = _call(f"fast::{name}", arity) if fields.get("fast_error") else None
    fields = {"traces": name, "fast_cpp": fast_cpp} | fields
    return Op(name, arity, typing, numpy, _call(name, arity), gradient, **fields)


def _float(
    name: str, numpy: Callable[..., Any], cost: int, chain: Callable[..., Any], **fields: Any
) -> Op:
    """A function of one float. `chain` is its gradient, and gives the one cotangent."""
    fields = {"cost": cost, "error": _FEW_ULPS} | fields
    return _function(name, 1, Typing.FLOAT, numpy, lambda *x: (chain(*x),), **fields)


def _call(name: str, arity: int) -> str:
    return f"evt::{name}({', '.join(f'{{{index}}}' for index in range(arity))})"


def _of_x(bits: int) -> Bound:
    return Bound(bits, "x")


_FEW_ULPS = Bound(21)
_GELU_LINEAR = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_erfc = np.vectorize(math.erfc, otypes=[np.float64])
_erf = np.vectorize(math.erf, otypes=[np.float64])


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _normal_cdf(x: Array) -> Any:
    return _erfc(-x / math.sqrt(2)) / 2


def _scramble(x: Array) -> Any:
    """The last step of MurmurHash3 on 32 bits, and of SplitMix64 on 64."""
    steps = {
        4: ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)),
        8: ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)),
    }
    bits = x.view(f"u{x.itemsize}")
    for shift, factor in steps[x.itemsize]:
        bits = (bits ^ bits >> bits.dtype.type(shift)) * bits.dtype.type(factor)
    return bits.view(x.dtype)


def _flat(f: Any, g: Any, y: Any, *xs: Any) -> tuple[None, ...]:
    return (None,) * len(xs)


def _through_pow(f: Any, g: Any, y: Any, base: Any, power: Any) -> tuple[Any, ...]:
    by_base = f.where(power == 0, 0.0, g * (power * f.pow(base, power - 1)))
    by_power = y * f.log(base)
    return by_base, g * f.where(base == 0, f.where(power >= 0, 0.0, by_power), by_power)


def _through_maximum(f: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    share = f.where(a == b, g * 0.5, g)
    return f.where(a < b, 0.0, share), f.where(a > b, 0.0, share)


def _through_silu(f: Any, g: Any, y: Any, x: Any) -> Any:
    gate = f.sigmoid(x)
    return g * gate * (1 + x * (1 - gate))


def _normal_density(f: Any, x: Any) -> Any:
    return f.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


def _through_gelu(f: Any, g: Any, y: Any, x: Any) -> Any:
    return g * (f.normal_cdf(x) + x * _normal_density(f, x))


def _through_gelu_tanh(f: Any, g: Any, y: Any, x: Any) -> Any:
    square = x * x
    gate = f.sigmoid(x * (2 * _GELU_LINEAR + 2 * _GELU_CUBIC * square))
    slope = 2 * _GELU_LINEAR + 6 * _GELU_CUBIC * square
    return g * gate * (1 + x * (1 - gate) * slope)


_FLOAT, _NUMBER, _COMMON = Typing.FLOAT, Typing.NUMBER, Typing.COMMON
# fmt: off
_ROWS = (
    _operator("add", _COMMON, np.add, "+", lambda f, g, y, a, b: (g, g), bool_cpp="{0} || {1}"),
    _operator("sub", _NUMBER, np.subtract, "-", lambda f, g, y, a, b: (g, -g)),
    _operator("mul", _COMMON, np.multiply, "*", lambda f, g, y, a, b: (g * b, g * a),
              bool_cpp="{0} && {1}", traces="mul multiply"),
    _operator("div", _FLOAT, np.divide, "/", lambda f, g, y, a, b: (g / b, -g * (y / b)), cost=8),
    _operator("neg", _NUMBER, np.negative, "-", lambda f, g, y, x: (-g,), traces="neg negative"),
    _operator("lt", Typing.COMPARE, np.less, "<", traces="lt less"),
    _operator("le", Typing.COMPARE, np.less_equal, "<=", traces="le less_equal"),
    _operator("gt", Typing.COMPARE, np.greater, ">", traces="gt greater"),
    _operator("ge", Typing.COMPARE, np.greater_equal, ">=", traces="ge greater_equal"),
    _operator("eq", Typing.COMPARE, np.equal, "==", traces="eq __eq__"),
    _operator("ne", Typing.COMPARE, np.not_equal, "!=", traces="ne not_equal"),
    _operator("and", Typing.BITS, np.bitwise_and, "&", bool_cpp="{0} && {1}",
              traces="bitwise_and __and__"),
    _operator("or", Typing.BITS, np.bitwise_or, "|", bool_cpp="{0} || {1}",
              traces="bitwise_or __or__"),
    _operator("xor", Typing.BITS, np.bitwise_xor, "^", bool_cpp="{0} != {1}",
              traces="bitwise_xor __xor__"),
    _operator("invert", Typing.BITS, np.invert, "~", bool_cpp="!{0}", traces="bitwise_not invert"),
    Op("where", 3, Typing.SELECT, np.where, "{0} ? {1} : {2}",
       lambda f, g, y, c, a, b: (None, f.where(c, g, 0.0), f.where(c, 0.0, g))),

    _function("left_shift", 2, Typing.INTEGER, np.left_shift,
              traces="left_shift bitwise_left_shift __lshift__"),
    _function("right_shift", 2, Typing.INTEGER, np.right_shift,
              traces="right_shift bitwise_right_shift __rshift__"),
    _function("scramble", 1, Typing.INTEGER, _scramble, cost=8, traces=""),
    _function("to_bits", 1, Typing.TO_BITS, lambda x: x.view(np.int32), cost=0, traces=""),
    _function("from_bits", 1, Typing.FROM_BITS, lambda x: x.view(np.float32), cost=0, traces=""),
    _function("floordiv", 2, _NUMBER, np.floor_divide, _flat, cost=4, error=_FEW_ULPS,
              traces="floor_divide __floordiv__"),
    _function("mod", 2, _NUMBER, np.mod, lambda f, g, y, a, b: (g, -g * f.floordiv(a, b)), cost=4,
              traces="remainder"),
    _function("fmod", 2, _NUMBER, np.fmod, lambda f, g, y, a, b: (g, -g * f.trunc(a / b)), cost=4),
    _function("pow", 2, _FLOAT, np.power, _through_pow, cost=60, error=_FEW_ULPS, traces=""),
    # Half a unit in the last place. NumPy's float64 sum, rounded again, may break a tie wrongly.
    _function("fma", 3, _FLOAT, lambda a, b, c: a * b + c,
              lambda f, g, y, a, b, c: (g * b, g * a, g), error=Bound(24), traces=""),
    _function("abs", 1, _NUMBER, np.abs,
              lambda f, g, y, x: (f.where(x > 0, g, f.where(x < 0, -g, 0.0)),),
              traces="abs absolute"),
    _function("sign", 1, _COMMON, lambda x: (x > 0) * 1 - (x < 0), _flat, cost=2, bool_cpp="{0}",
              traces="sign sgn"),
    _function("maximum", 2, _COMMON, np.maximum, _through_maximum),
    _function("minimum", 2, _COMMON, np.minimum,
              lambda f, g, y, a, b: _through_maximum(f, g, y, b, a)),
    _function("relu", 1, _NUMBER, lambda x: np.maximum(x, 0),
              lambda f, g, y, x: (f.where(x <= 0, 0.0, g),)),
    _function("round", 1, _NUMBER, np.round, _flat, traces="rint"),
    _function("floor", 1, _NUMBER, np.floor, _flat),
    _function("ceil", 1, _NUMBER, np.ceil, _flat),
    _function("trunc", 1, _NUMBER, np.trunc, _flat, traces="trunc fix"),

    _float("exp", np.exp, 2, lambda f, g, y, x: g * y, fast_error=Bound(17)),
    _float("exp2", np.exp2, 1, lambda f, g, y, x: g * y * math.log(2), fast_error=_FEW_ULPS),
    _float("expm1", np.expm1, 20, lambda f, g, y, x: g * f.exp(x)),
    _float("log", np.log, 20, lambda f, g, y, x: g / x),
    _float("log2", np.log2, 20, lambda f, g, y, x: g / (x * math.log(2))),
    _float("log1p", np.log1p, 25, lambda f, g, y, x: g / (x + 1)),
    _float("sqrt", np.sqrt, 8, lambda f, g, y, x: g / (2 * y), error=None),
    _float("rsqrt", lambda x: 1 / np.sqrt(x), 3, lambda f, g, y, x: -0.5 * g * (y * y * y)),
    _float("sin", np.sin, 25, lambda f, g, y, x: g * f.cos(x)),
    _float("cos", np.cos, 25, lambda f, g, y, x: -g * f.sin(x)),
    _float("erf", _erf, 15, lambda f, g, y, x: g * f.exp(-x * x) * (2 / math.sqrt(math.pi))),
    _float("tanh", np.tanh, 1, lambda f, g, y, x: g * (1 - y * y), fast_error=Bound(11)),
    _float("sigmoid", _sigmoid, 4, lambda f, g, y, x: g * y * (1 - y), fast_error=Bound(17),
           traces="sigmoid expit"),
    _float("silu", lambda x: x * _sigmoid(x), 3, _through_silu, fast_error=_of_x(11)),
    _float("normal_cdf", _normal_cdf, 8, lambda f, g, y, x: g * _normal_density(f, x),
           error=Bound(22, "1"), fast_error=Bound(20, "1"), traces=""),
    _float("gelu", lambda x: x * _normal_cdf(x), 9, _through_gelu,
           error=_of_x(21), fast_error=_of_x(20), traces=""),
    _float("gelu_tanh", lambda x: x * _sigmoid(2 * x * (_GELU_LINEAR + _GELU_CUBIC * x * x)), 6,
           _through_gelu_tanh, error=_of_x(21), fast_error=_of_x(11), traces=""),
    _float("hardswish", lambda x: x * np.clip(x + 3, 0, 6) / 6, 2,
           lambda f, g, y, x: f.where(x <= -3, 0.0, f.where(x < 3, g * (x * (1 / 3) + 0.5), g)),
           fast_error=_of_x(22)),
    _float("softplus", lambda x: np.logaddexp(x, 0), 9, lambda f, g, y, x: g * f.sigmoid(x),
           fast_error=Bound(16), traces=""),
)
# fmt: on

OPS = {op.name: op for op in _ROWS}

# The same value, through which no gradient flows.
DETACH = Op("detach", 1, _FLOAT, np.positive, "{0}", _flat, cost=0)
# The first of two equal values, with the gradient of the second, which need not be computed.
STAND_IN = Op("stand_in", 2, _FLOAT, lambda x, y: x, "{0}", lambda f, g, *_: (None, g), cost=0)
# The same value, which is known to fit i32. A result that is just this gets that type.
STORE_AS_I32 = Op("store_as_i32", 1, _COMMON, lambda x: x, "{0}", cost=0)

_BUILT_IN = OPS | {op.name: op for op in (DETACH, STAND_IN, STORE_AS_I32)}
# By name and C++. A process that loads a saved program defines an op, and holds it no further.
_user_ops: dict[tuple[str, str], Op] = {}


def register_user_op(op: Op) -> None:
    _user_ops[op.name, op.cpp] = op


def find_op(name: str, cpp: str | None) -> Op | None:
    """The built-in op of this name, or with `cpp`, the newest user's op that has both."""
    return _BUILT_IN.get(name) if cpp is None else _user_ops.get((name, cpp))
