"""The few largest elements of a short axis: one round of reductions for each."""

from collections.abc import Iterator
from typing import NamedTuple

from evt.frontend.ops.composites import view
from evt.frontend.ops.functions import where
from evt.frontend.ops.indexing import MOST_TAKEN, iota, side_by_side, take_by_sum
from evt.frontend.ops.reductions import amax, amin
from evt.frontend.trace.integers import LARGEST_I32
from evt.frontend.trace.size import as_axis, as_int
from evt.frontend.trace.size_guards import fix
from evt.frontend.trace.value import Value, apply_op, as_value, cast
from evt.ir.dtypes import Kind, f32, i32, i64
from evt.ir.errors import ShapeError
from evt.ir.ops import STAND_IN
from evt.ir.reducers import AMAX


class TopK(NamedTuple):
    values: Value
    indices: Value


def topk(x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """Always sorted. Of equal elements the first comes first, and NaN is the largest."""
    x, count = as_value(x), as_int(k, "k")
    axis = as_axis(dim, x.ndim)
    length = fix(x.builder.sizes, x.node.shape[axis], "topk")
    if not 1 <= count <= min(length, MOST_TAKEN):
        raise ShapeError(
            f"topk takes 1 to {min(length, MOST_TAKEN)} of these {length} elements, not {count}; "
            "for more, return the values, and select outside the epilogue"
        )
    keys, is_largest = cast(x, AMAX.operand_type(x.dtype)), as_int(largest, "largest")
    parts, winners = [], []
    for peak, winner in _rounds(keys if is_largest else _reversed(keys), count, axis):
        part = take_by_sum(x, winner, axis)
        # The peak is that element too, but at a tie its gradient would go to several.
        is_known = is_largest and x.dtype.kind is Kind.FLOAT
        parts.append(apply_op(STAND_IN, peak, part) if is_known else part)
        winners.append(winner)
    values, indices = side_by_side(parts, x, axis), side_by_side(winners, x, axis)
    return TopK(values if values.dtype is x.dtype else cast(values, x.dtype), cast(indices, i64))


def _rounds(keys: Value, count: int, axis: int) -> Iterator[tuple[Value, Value]]:
    """The largest key that is left, and where it is. A thread needs one copy of the row."""
    positions, lowest = iota(keys, axis), AMAX.identity_of(keys.dtype)
    taken = as_value(0)  # A bit for each of the first positions.
    for turn in range(count):
        peak = amax(keys, axis, True)
        winner = amin(where((keys == peak) | (keys != keys), positions, LARGEST_I32), axis, True)
        if turn:
            # Once only the lowest value is left, that gives 0, even if 0 has already won.
            winner = where(winner == 0, _first_clear_bit(taken), winner)
        yield peak, winner
        taken = taken | (1 << winner)
        keys = where(positions == winner, lowest, keys)


def _first_clear_bit(bits: Value) -> Value:
    exponent: Value = view(cast(~bits & (bits + 1), f32), i32) >> 23
    return exponent - 127


def _reversed(keys: Value) -> Value:
    """In the opposite order. No float can stand for a NaN there, so floats become integers."""
    if keys.dtype.kind is not Kind.FLOAT:
        return ~keys
    size = view(abs(keys), i32)
    return where(keys != keys, -LARGEST_I32, where(keys < 0, size, -size))
