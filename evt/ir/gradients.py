"""The ops' derivatives, with PyTorch's conventions at ties and kinks.

A rule is called as `rule(f, g, y, *xs)`, where `y` is the op's result on `xs` and `g` the cotangent
of `y`. It gives one cotangent for each operand, or None where none flows. The values need Python's
arithmetic and comparisons; `f` has the table's other ops by name. Both also take plain numbers.
"""

import math
from collections.abc import Callable
from typing import Any

Gradient = Callable[..., tuple[Any, ...]]

GELU_LINEAR = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def _pow(f: Any, g: Any, y: Any, base: Any, power: Any) -> tuple[Any, ...]:
    by_base = f.where(power == 0, 0.0, g * (power * f.pow(base, power - 1)))
    by_power = y * f.log(base)
    return by_base, g * f.where(base == 0, f.where(power >= 0, 0.0, by_power), by_power)


def _maximum(f: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    share = f.where(a == b, g * 0.5, g)
    return f.where(a < b, 0.0, share), f.where(a > b, 0.0, share)


def _silu(f: Any, g: Any, y: Any, x: Any) -> tuple[Any, ...]:
    gate = f.sigmoid(x)
    return (g * gate * (1 + x * (1 - gate)),)


def _gelu(f: Any, g: Any, y: Any, x: Any) -> tuple[Any, ...]:
    density = f.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return (g * (0.5 + 0.5 * f.erf(x * math.sqrt(0.5)) + x * density),)


def _gelu_tanh(f: Any, g: Any, y: Any, x: Any) -> tuple[Any, ...]:
    square = x * x
    gate = f.sigmoid(x * (2 * GELU_LINEAR + 2 * GELU_CUBIC * square))
    slope = 2 * GELU_LINEAR + 6 * GELU_CUBIC * square
    return (g * gate * (1 + x * (1 - gate) * slope),)


def _hardswish(f: Any, g: Any, y: Any, x: Any) -> tuple[Any, ...]:
    return (f.where(x <= -3, 0.0, f.where(x < 3, g * (x * (1 / 3) + 0.5), g)),)


GRADIENTS: dict[str, Gradient] = {
    "add": lambda f, g, y, a, b: (g, g),
    "sub": lambda f, g, y, a, b: (g, -g),
    "mul": lambda f, g, y, a, b: (g * b, g * a),
    "div": lambda f, g, y, a, b: (g / b, -g * (y / b)),
    "floordiv": lambda f, g, y, a, b: (None, None),
    "mod": lambda f, g, y, a, b: (g, -g * f.floordiv(a, b)),
    "pow": _pow,
    "neg": lambda f, g, y, x: (-g,),
    "fma": lambda f, g, y, a, b, c: (g * b, g * a, g),
    "abs": lambda f, g, y, x: (f.where(x > 0, g, f.where(x < 0, -g, 0.0)),),
    "maximum": _maximum,
    "minimum": lambda f, g, y, a, b: _maximum(f, g, y, b, a),
    "relu": lambda f, g, y, x: (f.where(x <= 0, 0.0, g),),
    "where": lambda f, g, y, c, a, b: (None, f.where(c, g, 0.0), f.where(c, 0.0, g)),
    "round": lambda f, g, y, x: (None,),
    "floor": lambda f, g, y, x: (None,),
    "exp": lambda f, g, y, x: (g * y,),
    "exp2": lambda f, g, y, x: (g * y * math.log(2),),
    "log": lambda f, g, y, x: (g / x,),
    "log2": lambda f, g, y, x: (g / (x * math.log(2)),),
    "log1p": lambda f, g, y, x: (g / (x + 1),),
    "sqrt": lambda f, g, y, x: (g / (2 * y),),
    "rsqrt": lambda f, g, y, x: (-0.5 * g * (y * y * y),),
    "sin": lambda f, g, y, x: (g * f.cos(x),),
    "cos": lambda f, g, y, x: (-g * f.sin(x),),
    "erf": lambda f, g, y, x: (g * f.exp(-x * x) * (2 / math.sqrt(math.pi)),),
    "tanh": lambda f, g, y, x: (g * (1 - y * y),),
    "sigmoid": lambda f, g, y, x: (g * y * (1 - y),),
    "silu": _silu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "hardswish": _hardswish,
    "softplus": lambda f, g, y, x: (g * f.sigmoid(x),),
}
