"""Slices along one axis, with Python's rules for their bounds, and splits into several."""

from itertools import accumulate
from typing import Any

from evt.frontend.ops.views import new_view, shape_of, with_shape
from evt.frontend.trace.size import as_axis, as_dim, as_int, either
from evt.frontend.trace.size_guards import assume_at_least, describe, fix
from evt.frontend.trace.value import Value
from evt.ir.dims import ONE, ZERO, Dim
from evt.ir.errors import ShapeError, TraceError
from evt.ir.nodes import Slice
from evt.ir.sizes import Sizes


def window(x: Value, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
    """A slice that is known to be in bounds."""
    shape = shape_of(x)
    if start == ZERO and step == 1 and x.builder.sizes.resolve(length) == shape[axis]:
        return Value(x.node, view_of=x)
    action = Slice(axis, ZERO if length == ZERO else start, step)
    return new_view(x, action, (*shape[:axis], length, *shape[axis + 1 :]))


def slice_axis(x: Value, axis: int, bounds: slice) -> Value:
    sizes, size = x.builder.sizes, shape_of(x)[axis]
    step = 1 if bounds.step is None else as_int(bounds.step, "a step")
    if step < 1:
        raise TraceError(f"a slice's step must be positive, not {step}; reverse the tensor outside")
    start = ZERO if bounds.start is None else _from_start(sizes, as_dim(bounds.start), size)
    stop = size if bounds.stop is None else _from_start(sizes, as_dim(bounds.stop), size)
    if not assume_at_least(sizes, size, stop):
        stop = size
    length = _ceil_divide(sizes, stop - start, step)
    return window(x, axis, start, length if assume_at_least(sizes, length, ZERO) else ZERO, step)


def _is_negative(sizes: Sizes, position: Dim) -> bool:
    if position != ZERO and (-position).is_nonnegative:
        return assume_at_least(sizes, -position, ONE)
    return not assume_at_least(sizes, position, ZERO)


def _from_start(sizes: Sizes, position: Dim, size: Dim) -> Dim:
    if not _is_negative(sizes, position):
        return position
    return size + position if assume_at_least(sizes, size, -position) else ZERO


def _ceil_divide(sizes: Sizes, span: Dim, step: int) -> Dim:
    """`span / step` rounded up, with a guard that `step` divides the part that is not constant."""
    if step == 1:
        return span
    span = sizes.resolve(span)
    varying = Dim(term for term in span.terms if term[0])
    rest = (span - varying).constant
    quotient = None if rest is None else sizes.divide(varying, Dim.of(step))
    if rest is None or quotient is None:
        return Dim.of(-(-fix(sizes, span, "an uneven slice") // step))
    return quotient - (-rest // step)


def select(x: Value, dim: int, index: Any) -> Value:
    """One position along an axis, which is dropped."""
    sizes, shape, axis = x.builder.sizes, shape_of(x), as_axis(dim, x.ndim)
    position = as_dim(index)
    if _is_negative(sizes, position):
        position, needed = position + shape[axis], -position
    else:
        needed = position + 1
    if not assume_at_least(sizes, shape[axis], needed):
        raise ShapeError(
            f"index {index} is out of range for axis {axis} of {describe(sizes, shape)}"
        )
    return with_shape(window(x, axis, position, ONE), (*shape[:axis], *shape[axis + 1 :]))


def narrow(x: Value, dim: int, start: Any, length: Any) -> Value:
    sizes, axis = x.builder.sizes, as_axis(dim, x.ndim)
    size, first, count = shape_of(x)[axis], as_dim(start), as_dim(length)
    first += size if _is_negative(sizes, first) else ZERO
    if not all(assume_at_least(sizes, each, ZERO) for each in (first, count, size - first - count)):
        raise ShapeError(
            f"{length} elements from {start} on do not lie in axis {axis} of "
            f"{describe(sizes, x.node.shape)}"
        )
    return window(x, axis, first, count)


def unbind(x: Value, dim: int | None = None, *, axis: int | None = None) -> tuple[Value, ...]:
    axis = as_axis(either(dim, axis, 0), x.ndim)
    count = fix(x.builder.sizes, x.node.shape[axis], "unbind")
    return tuple(select(x, axis, index) for index in range(count))


def split(x: Value, split_size: Any, dim: int = 0) -> tuple[Value, ...]:
    """Pieces of the given lengths, or all of one length but for a shorter last one."""
    sizes, axis = x.builder.sizes, as_axis(dim, x.ndim)
    size = shape_of(x)[axis]
    if isinstance(split_size, tuple | list):
        lengths = [as_dim(length) for length in split_size]
    else:
        lengths = _equal_lengths(sizes, size, as_dim(split_size))
    is_valid = all(assume_at_least(sizes, length, ZERO) for length in lengths)
    if not is_valid or not sizes.unify(size, sum(lengths, ZERO)):
        raise ShapeError(
            f"lengths {describe(sizes, tuple(lengths))} do not add up to axis {axis} of "
            f"{describe(sizes, x.node.shape)}"
        )
    return _pieces(x, axis, lengths)


def chunk(x: Value, chunks: int, dim: int = 0) -> tuple[Value, ...]:
    sizes, axis, count = x.builder.sizes, as_axis(dim, x.ndim), as_int(chunks, "a count")
    if count < 1:
        raise ShapeError(f"the number of pieces must be positive, not {count}")
    size = shape_of(x)[axis]
    length = sizes.divide(size, Dim.of(count))
    if length is not None:
        return _pieces(x, axis, [length] * count)
    return split(x, -(-fix(sizes, size, "an uneven chunk") // count), axis)


def _equal_lengths(sizes: Sizes, size: Dim, length: Dim) -> list[Dim]:
    if len(length.terms) == 1 and ((size / length).constant or 0) > 0:
        return [length] * fix(sizes, size / length, "split")
    total, each = fix(sizes, size, "split"), fix(sizes, length, "split")
    if each < 1:
        raise ShapeError(f"the length of the pieces must be positive, not {each}")
    return [Dim.of(min(each, total - start)) for start in range(0, total or 1, each)]


def _pieces(x: Value, axis: int, lengths: list[Dim]) -> tuple[Value, ...]:
    starts = accumulate(lengths, initial=ZERO)
    return tuple(window(x, axis, *piece) for piece in zip(starts, lengths, strict=False))
