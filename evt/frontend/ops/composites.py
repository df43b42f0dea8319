"""NumPy's and PyTorch's functions that are a few of evt's operations, or differ in options."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from evt.frontend.ops import functions as fn
from evt.frontend.ops import indexing, reductions, slicing, views
from evt.frontend.trace.size import as_axis, as_dim, as_int, as_sequence, as_size, either
from evt.frontend.trace.size_guards import describe
from evt.frontend.trace.value import Value, ValueLike, apply_op, as_number, as_value, call, cast
from evt.ir.dtypes import DType, Kind, as_dtype, boolean, f32, i32
from evt.ir.errors import ShapeError, TraceError
from evt.ir.graph import walk
from evt.ir.nodes import Accumulator, Cast
from evt.ir.ops import DETACH, OPS

# Up to this exponent, a power of a float is a few multiplications.
_SMALL_EXPONENT = 8


def only_defaults(function: str, **options: tuple[object, object]) -> None:
    """Refuse options, each given with its default, that evt has no meaning for."""
    for name, (given, default) in options.items():
        if given is not default and not (isinstance(given, str | int | float) and given == default):
            raise TraceError(f"evt traces {function} only with {name}={default!r}")


def power(base: ValueLike, exponent: ValueLike) -> Value:
    x, number = as_value(base), as_number(exponent)
    if number is None:
        return fn.exp2(exponent) if as_number(base) == 2 else apply_op(OPS["pow"], x, exponent)
    if abs(number) == 0.5:
        return fn.sqrt(x) if number > 0 else fn.rsqrt(x)
    is_exact = x.dtype.kind is not Kind.FLOAT and isinstance(number, int) and number >= 0
    if not is_exact and number not in range(-_SMALL_EXPONENT, _SMALL_EXPONENT + 1):
        return apply_op(OPS["pow"], x, number)
    one = 1 if is_exact else 1.0
    if number == 0:
        return views.expand(as_value(one), x.shape) if x.ndim else as_value(one)
    if number == 1 or (not is_exact and x.dtype.kind is not Kind.FLOAT):
        x = x * one
    result = x
    for bit in f"{abs(int(number)):b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return result if number > 0 else 1 / result


def add(x: ValueLike, other: ValueLike, *, alpha: ValueLike = 1) -> Value:
    return as_value(x) + (other if as_number(alpha) == 1 else as_value(other) * alpha)


def subtract(x: ValueLike, other: ValueLike, *, alpha: ValueLike = 1) -> Value:
    return as_value(x) - (other if as_number(alpha) == 1 else as_value(other) * alpha)


def divide(x: ValueLike, other: ValueLike, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return apply_op(OPS["floordiv"], x, other)
    only_defaults("div", rounding_mode=(rounding_mode, None))
    return apply_op(OPS["div"], x, other)


def addcmul(x: Value, tensor1: Value, tensor2: Value, *, value: ValueLike = 1) -> Value:
    first, second = as_value(tensor1), as_value(tensor2)
    if as_number(value) != 1:
        # In PyTorch's order, on which it depends whether the product overflows.
        first = (as_float(first) if second.dtype.kind is Kind.FLOAT else first) * value
    return x + first * second


def as_float(x: ValueLike) -> Value:
    x = as_value(x)
    return x if x.dtype.kind is Kind.FLOAT else cast(x, f32)


def lerp(x: ValueLike, end: ValueLike, weight: ValueLike) -> Value:
    """From the nearer end, so that each end is met exactly however large the other is."""
    weight = as_float(weight)
    is_near = abs(weight) < 0.5
    return fn.where(is_near, x, end) + fn.where(is_near, weight, weight - 1) * (as_value(end) - x)


def round_(x: Value, decimals: int = 0) -> Value:
    only_defaults("round", decimals=(decimals, 0))
    return fn.round(x)


def clip(
    x: Value, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Value:
    return fn.clamp(x, either(a_min, min), either(a_max, max))


def truth(x: ValueLike) -> Value:
    x = as_value(x)
    return x if x.dtype is boolean else x != 0


def torch_to(x: Value, *where: Any, device: Any = None, dtype: Any = None, **options: Any) -> Value:
    """PyTorch's `to`, which also takes a device. A kernel's values are all on its card."""
    if where and re.match(r"(cuda|cpu|meta)\b", str(where[0])):
        device, where = where[0], where[1:]
    if device is not None and not str(device).startswith("cuda"):
        raise TraceError(f"a kernel cannot move a value to {device}; return it, and move that")
    options.pop("non_blocking", None)
    types = (*where, dtype) if dtype is not None else where or (as_value(x).dtype,)
    return call("to", to, (x, *types), options)


def to(x: Value, dtype: object, *, copy: bool = False) -> Value:
    x = as_value(x)
    converted = cast(x, as_dtype(dtype.dtype if isinstance(dtype, Value) else dtype))
    # With nothing to convert, PyTorch gives the same tensor.
    is_alias = converted.dtype is x.dtype and not as_int(False if copy is None else copy, "copy")
    return Value(converted.node, view_of=x) if is_alias else converted


def view(x: Value, *sizes: Any, shape: Any = None, dtype: Any = None) -> Value:
    """With a type in the place of sizes, PyTorch and NumPy reinterpret the bits."""
    types = [y for y in sizes if isinstance(y, DType | type | str) or hasattr(y, "itemsize")]
    if dtype is None and not types:
        return views.reshape(x, *sizes, shape=shape)
    target = as_dtype(types[0] if dtype is None else dtype)
    if target is x.dtype:
        return detach(x)
    if {x.dtype, target} != {f32, i32}:
        raise TraceError(
            f"evt reinterprets bits only between f32 and i32, not {x.dtype} as {target}; "
            "`.to(dtype)` converts the numbers, as `.int()` must after a mask such as 0xFFFF0000, "
            "and an argument or a result can be viewed outside"
        )
    bits = apply_op(OPS["to_bits" if target is i32 else "from_bits"], x)
    return Value(cast(bits, target).node, view_of=x)


def nan_to_num(x: Value, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Value:
    x = as_value(x)
    if x.dtype.kind is not Kind.FLOAT:
        return +x
    # Math on the product is f32 here, but has the results' type in eager code, and when stored.
    actions = [(type(node.action), node.dtype) for node in walk([x.node])]
    is_plain = x.dtype is f32 and (Accumulator, f32) in actions and (Cast, f32) not in actions
    stored = x.builder.out_dtype
    largest = (stored if is_plain and stored.kind is Kind.FLOAT else x.dtype).largest
    above, below = either(posinf, None, largest), either(neginf, None, -largest)
    bounded = fn.where(x == math.inf, above, fn.where(x == -math.inf, below, x))
    return fn.where(x != x, either(nan, None, 0.0), bounded)


def numpy_nan_to_num(x: Value, copy: bool = True, *numbers: Any, **named: Any) -> Value:
    only_defaults("nan_to_num", copy=(copy, True))
    return nan_to_num(x, *numbers, **named)


def prelu(x: Value, weight: Value) -> Value:
    """`weight` has one slope, or one for each position along axis 1."""
    x, weight = as_value(x), as_value(weight)
    if weight.ndim > 1:
        raise ShapeError(f"prelu's weight is a number or a vector, but has {weight.ndim} axes")
    if weight.ndim:
        channels = weight.shape if x.ndim > 1 else (1,) * x.ndim
        weight = views.reshape(weight, (*channels, *[1] * (x.ndim - 2)))
    return fn.leaky_relu(x, weight)


def glu(x: Value, dim: int = -1) -> Value:
    value, gate = numpy_split(x, 2, dim)
    return value * fn.sigmoid(gate)


def detach(x: Value) -> Value:
    """The same value, through which no gradient flows."""
    if x.dtype.kind is not Kind.FLOAT:
        return Value(x.node, view_of=x)
    stopped = apply_op(DETACH, x)
    keeps_type = x.dtype is not f32 or isinstance(x.node.action, Cast)
    return Value((cast(stopped, x.dtype) if keeps_type else stopped).node, view_of=x)


def full_like(x: Value, fill_value: ValueLike, dtype: object = None) -> Value:
    if dtype is not None:
        return +views.expand(cast(as_value(fill_value), as_dtype(dtype)), x.shape)
    # As math on `x`, a result made of it gets the type that `x` would get.
    return fn.where(True, cast(as_value(fill_value), x.dtype), x)


def new_zeros(x: Value, *sizes: Any, size: Any = None, dtype: object = None) -> Value:
    zero = cast(as_value(0), x.dtype if dtype is None else as_dtype(dtype))
    return +views.expand(zero, *sizes, shape=size)


def masked_fill(x: ValueLike, mask: ValueLike, value: ValueLike) -> Value:
    x, fill = as_value(x), as_value(value)
    return fn.where(mask, cast(fill, x.dtype.wide) if fill.dtype.kind > x.dtype.kind else fill, x)


class Extents(tuple[Any, ...]):
    """A value's shape. As with `torch.Size`, its slices and sums are shapes too."""

    def numel(self) -> Any:
        return math.prod(self)

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return Extents(found) if isinstance(key, slice) else found

    def __add__(self, other: Any) -> "Extents":
        return Extents(super().__add__(other))


def size(x: Value, dim: int | None = None) -> Any:
    shape = x.final_node.shape
    return Extents(map(as_size, shape)) if dim is None else as_size(shape[as_axis(dim, len(shape))])


def like(view: Callable[[Value, Any], Value], x: ValueLike, other: Any) -> Value:
    """A view of `x` with the shape of `other`."""
    if not hasattr(other, "shape"):
        raise TraceError(f"the shape is taken from a tensor, not from {other!r}")
    return view(as_value(x), other.shape)


def numel(x: Value) -> Any:
    return size(x).numel()


def extreme(name: str, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    """PyTorch's `max` or `min`: of everything, of two tensors, or along a dim with positions."""
    pairwise, whole, values, positions = {
        "max": (fn.maximum, reductions.amax, reductions.max_, reductions.argmax),
        "min": (fn.minimum, reductions.amin, reductions.min_, reductions.argmin),
    }[name]
    if dim is None:
        return whole(x, None, keepdim)
    if (isinstance(dim, Value) and not dim.is_number) or hasattr(dim, "__dlpack__"):
        return pairwise(x, dim)
    return reductions.Extreme(values(x, dim, keepdim), positions(x, dim, keepdim))


def extreme_method(name: str, x: Value, *args: Any, **options: Any) -> Any:
    """`.max` or `.min`, as in PyTorch unless the call has NumPy's keywords."""
    if options.keys() & {"axis", "keepdims"}:
        return (reductions.amax if name == "max" else reductions.amin)(x, *args, **options)
    if options.keys() - {"dim", "keepdim"}:
        raise TraceError(f"`.{name}` takes only dim and keepdim, or axis and keepdims")
    return extreme(name, x, *args, **options)


def triangle(is_lower: bool, x: Value, diagonal: Any = None, *, k: Any = None) -> Value:
    x, offset = as_value(x), either(diagonal, k, 0)
    rise = indexing.iota(x, -1) - indexing.iota(x, -2)
    return masked_fill(x, rise > offset if is_lower else rise < offset, 0)


def embedding(indices: Value, weight: Value, *, max_norm: object, **training: Any) -> Value:
    """`F.embedding`, which passes every option. The others matter only to gradients."""
    only_defaults("embedding", max_norm=(max_norm, None))
    return indexing.gather_rows(weight, indices)


def dropout(x: Value, p: float = 0.5, training: bool = True) -> Value:
    if as_int(training, "training") and as_number(p) != 0:
        raise TraceError(
            "evt cannot draw from PyTorch's generator; pass a seed, and write "
            "`evt.where(evt.random(x, seed) < p, 0, x / (1 - p))`, or pass the dropout mask"
        )
    return x


def torch_pad(x: Value, pad: Any, mode: str = "constant", value: Any = None) -> Value:
    only_defaults("pad", mode=(mode, "constant"))
    return views.pad(x, pad, 0 if value is None else value)


def numpy_pad(x: Value, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Value:
    only_defaults("pad", mode=(mode, "constant"))
    rows = as_sequence(pad_width.tolist() if isinstance(pad_width, np.ndarray) else pad_width)
    is_nested = any(isinstance(row, tuple | list) for row in rows)
    pairs = list(map(as_sequence, rows)) if is_nested else [rows]
    if len(pairs) not in (1, x.ndim) or any(len(pair) not in (1, 2) for pair in pairs):
        raise ShapeError(f"pad_width must hold one (before, after) pair, or {x.ndim}")
    pairs *= x.ndim // len(pairs)
    amounts = [amount for pair in reversed(pairs) for amount in (pair[0], pair[-1])]
    return views.pad(x, amounts, constant_values)


def numpy_split(x: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    x = as_value(x)
    axis = as_axis(axis, x.ndim)
    if isinstance(indices_or_sections, tuple | list):
        cuts = [None, *indices_or_sections, None]
        return [slicing.slice_axis(x, axis, slice(*cuts[i : i + 2])) for i in range(len(cuts) - 1)]
    count = as_dim(indices_or_sections)
    if x.builder.sizes.divide(x.node.shape[axis], count) is None:
        raise ShapeError(
            f"axis {axis} of {describe(x.builder.sizes, x.node.shape)} has no {count} equal parts"
        )
    return list(slicing.chunk(x, indices_or_sections, axis))
