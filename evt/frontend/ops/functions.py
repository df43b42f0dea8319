"""The pointwise functions that `evt` exports."""

from collections.abc import Callable

from evt.frontend.trace.value import Value, ValueLike, apply_op, as_number, as_value, operation
from evt.ir import OPS
from evt.ir.errors import TraceError

# From here on, softplus(x) and x are the same f32.
_SOFTPLUS_THRESHOLD = 20


def _unary(name: str, doc: str) -> Callable[[ValueLike], Value]:
    def function(x: ValueLike) -> Value:
        return apply_op(OPS[name], x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return operation(function)


abs = _unary("abs", "The absolute value.")
cos = _unary("cos", "The cosine of an angle in radians.")
erf = _unary("erf", "The error function.")
exp = _unary("exp", "`e ** x`.")
exp2 = _unary("exp2", "`2 ** x`.")
floor = _unary("floor", "The largest whole number that is not above `x`.")
hardswish = _unary("hardswish", "`x * clamp(x + 3, 0, 6) / 6`.")
log = _unary("log", "The natural logarithm.")
log1p = _unary("log1p", "`log(1 + x)`, accurate for small `x`.")
log2 = _unary("log2", "The logarithm to base 2.")
relu = _unary("relu", "`maximum(x, 0)`. NaN passes through.")
round = _unary("round", "The nearest whole number, with ties to even.")
rsqrt = _unary("rsqrt", "`1 / sqrt(x)`.")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.")
silu = _unary("silu", "`x * sigmoid(x)`.")
sin = _unary("sin", "The sine of an angle in radians.")
sqrt = _unary("sqrt", "The square root.")
tanh = _unary("tanh", "The hyperbolic tangent.")


@operation
def where(condition: ValueLike, x: ValueLike, y: ValueLike) -> Value:
    """`x` where `condition` holds, and `y` elsewhere."""
    return apply_op(OPS["where"], condition, x, y)


@operation
def maximum(x: ValueLike, y: ValueLike) -> Value:
    """The larger of each pair of elements. NaN passes through."""
    return apply_op(OPS["maximum"], x, y)


@operation
def minimum(x: ValueLike, y: ValueLike) -> Value:
    """The smaller of each pair of elements. NaN passes through."""
    return apply_op(OPS["minimum"], x, y)


@operation
def clamp(x: ValueLike, min: "ValueLike | None" = None, max: "ValueLike | None" = None) -> Value:
    """`x`, raised to at least `min` and then lowered to at most `max`."""
    if min is None and max is None:
        raise TraceError("clamp needs a `min`, a `max` or both")
    raised = as_value(x) if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


@operation
def leaky_relu(x: ValueLike, negative_slope: ValueLike = 0.01) -> Value:
    """`x` where it is positive, and `x * negative_slope` elsewhere."""
    x = as_value(x)
    return where(x > 0, x, x * negative_slope)


@operation
def gelu(x: ValueLike, approximate: str = "none") -> Value:
    """GELU by the error function, or with `approximate="tanh"` by its tanh approximation."""
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise TraceError(f'gelu\'s `approximate` is "none" or "tanh", not {approximate!r}')
    return apply_op(OPS["gelu_tanh" if approximate == "tanh" else "gelu"], x)


@operation
def softplus(
    x: ValueLike, beta: ValueLike = 1, threshold: ValueLike = _SOFTPLUS_THRESHOLD
) -> Value:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` is above `threshold`."""
    x = as_value(x)
    if as_number(beta) != 1:
        # At any threshold, since the product may overflow where `x` does not.
        scaled = x * beta
        return where(scaled > threshold, x, apply_op(OPS["softplus"], scaled) / beta)
    smooth = apply_op(OPS["softplus"], x)
    is_redundant = (as_number(threshold) or 0) >= _SOFTPLUS_THRESHOLD
    return smooth if is_redundant else where(x > threshold, x, smooth)
