"""Reductions, under both PyTorch's and NumPy's names for their options."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

from evt.frontend.ops.entropy import find_entropy
from evt.frontend.ops.functions import where
from evt.frontend.ops.indexing import iota
from evt.frontend.ops.views import shape_of, with_shape
from evt.frontend.trace.integers import check_positions, fits_i32, stored_as_i32
from evt.frontend.trace.size import as_axes, as_int, as_size, either
from evt.frontend.trace.source_lines import find_location
from evt.frontend.trace.value import Value, apply_op, as_value, cast, new_value, operation
from evt.ir.dims import ONE, Dim, volume
from evt.ir.dtypes import Kind, as_dtype, boolean, f32, i8, i64, u8
from evt.ir.errors import ShapeError, TraceError
from evt.ir.nodes import Pointwise, Reduce
from evt.ir.ops import DETACH, OPS
from evt.ir.reducers import (
    AMAX,
    AMIN,
    ARGMAX,
    ENTROPY,
    LOGSUMEXP,
    MAX,
    MIN,
    PROD,
    SHIFTED_LOGSUMEXP,
    SPREAD,
    SUM,
    WITHOUT_POSITIONS,
    Axes,
    Reducer,
)

_LARGEST_TERM = {boolean: 1, i8: 128, u8: 255}

# Gives a reduction with the reduced axes kept.
Rule = Callable[[Value, Axes], Value]


class Extreme(NamedTuple):
    """What PyTorch's `max` and `min` give along a dim."""

    values: Value
    indices: Value

    def __mul__(self, other: object) -> NoReturn:
        """A tuple's own would repeat it, where the writer meant NumPy's `max`."""
        raise TraceError(
            "as in PyTorch, `.max(dim)` and `.min(dim)` give values and indices; "
            "write `.amax(dim)` or `.amin(dim)` for the values alone",
            find_location(),
        )

    def __rmul__(self, other: object) -> NoReturn:
        self.__mul__(other)

    def __add__(self, other: object) -> NoReturn:
        self.__mul__(other)


def axes_of(x: Value, dims: Any) -> Axes:
    axes = tuple(range(x.ndim) if dims is None else sorted(as_axes(dims, x.ndim)))
    if dims is not None and not axes:
        raise ShapeError("an empty dim means no axis to NumPy and all to PyTorch; name them")
    return axes


def _reduce(reducer: Reducer, x: Value, axes: Axes) -> Value:
    shape = tuple(ONE if axis in axes else size for axis, size in enumerate(x.node.shape))
    return new_value(Reduce(reducer, axes), [x], reducer.result_type(x.dtype), shape)


def count_of(x: Value, axes: Axes) -> Dim:
    return volume(x.node.shape[axis] for axis in axes)


def _total(reducer: Reducer, x: Value, axes: Axes) -> Value:
    """A sum or a product. That of integers is an i64, as in NumPy and PyTorch."""
    if x.dtype.kind is Kind.FLOAT:
        return _reduce(reducer, x, axes)
    if reducer is PROD:
        is_small = x.dtype is boolean
    else:
        # 8-bit terms would limit a whole matrix to 2**23 elements, which is too few to assume.
        may_fit = x.dtype is boolean or (x.dtype in _LARGEST_TERM and len(axes) == 1)
        is_small = may_fit and fits_i32(count_of(x, axes), _LARGEST_TERM[x.dtype])
    if is_small:
        return stored_as_i32(_reduce(reducer, x, axes), i64)
    return _reduce(reducer, cast(x, i64), axes)


def _sum(x: Value, axes: Axes) -> Value:
    """That of a softmax times its logarithm, or times its logits, takes one pass too."""
    if (found := find_entropy(x.node, axes)) is None:
        return _total(SUM, x, axes)
    logits = Value(found.logits)
    total = -_reduce(ENTROPY, logits, axes)
    if found.is_of_logits:
        total += _reduce(LOGSUMEXP, logits, axes)
    return where(apply_op(OPS["gt"], as_size(count_of(x, axes)), 0), total * found.sign, 0.0)


def _extreme(reducer: Reducer, x: Value, axes: Axes) -> Value:
    if x.dtype.kind is not Kind.FLOAT:
        reducer = WITHOUT_POSITIONS.get(reducer, reducer)
    found = _reduce(reducer, x, axes)
    return stored_as_i32(found > 0, boolean) if x.dtype is boolean else found


def _mean(x: Value, axes: Axes) -> Value:
    # A sum of integers could wrap where their mean would not.
    total = _reduce(SUM, x if x.dtype.kind is Kind.FLOAT else cast(x, f32), axes)
    return total / as_size(count_of(x, axes))


def _logsumexp(x: Value, axes: Axes) -> Value:
    """That of `x - amax(x)` takes one pass over `x`, so the peak need not feed back."""
    if x.node.action == Pointwise(OPS["sub"]) and x.dtype.kind is Kind.FLOAT:
        source, shift = x.node.operands
        is_detached = shift.action == Pointwise(DETACH)
        peak = shift.operands[0] if is_detached else shift
        if peak.action in (Reduce(AMAX, axes), Reduce(MAX, axes)) and peak.operands == (source,):
            result = _reduce(SHIFTED_LOGSUMEXP, Value(source), axes)
            # What is added is zero, with the peak's gradient.
            return result if is_detached else result + (apply_op(DETACH, Value(peak)) - Value(peak))
    return _reduce(LOGSUMEXP, x, axes)


def _argmax(x: Value, axes: Axes) -> Value:
    if len(axes) == 1 or fits_i32(count_of(x, axes)):
        check_positions(count_of(x, axes))
        return _reduce(ARGMAX, x, axes)
    # Too many elements for a tile's 32-bit positions: find the row, and the place in it.
    first, rest = axes[:1], axes[1:]
    peaks = _reduce(AMAX, x, rest)
    is_best = (peaks == _reduce(AMAX, peaks, first)) | (peaks != peaks)
    positions = cast(iota(peaks, axes[0]), i64) * as_size(count_of(x, rest)) + _argmax(x, rest)
    return _reduce(AMIN, where(is_best, positions, AMIN.identity_of(i64)), first)


def _argmin(x: Value, axes: Axes) -> Value:
    # The smallest integer has no negative, but it has a complement.
    return _argmax(-x if x.dtype.kind is Kind.FLOAT else ~x, axes)


def _reduction(name: str, rule: Rule, doc: str, typed: Rule | None = None) -> Callable[..., Value]:
    """A reduction as users call it. `typed` is its rule for a call that gives a `dtype`."""

    def reduction(
        x: Value,
        dim: Any = None,
        keepdim: bool | None = None,
        *,
        axis: Any = None,
        keepdims: bool | None = None,
        dtype: object = None,
    ) -> Value:
        x, dims = as_value(x), either(dim, axis)
        keeps_axes = as_int(either(keepdim, keepdims, False), "keepdim")
        axes = axes_of(x, dims)
        if dtype is not None:
            x = cast(x, as_dtype(dtype))
        chosen = rule if dtype is None else typed or rule
        kept = chosen(x, axes) if axes else chosen(with_shape(x, (ONE,)), (0,))
        if dtype is not None and kept.dtype is not x.dtype:
            kept = cast(kept, x.dtype)
        if keeps_axes and axes:
            return kept
        shape = tuple(size for axis, size in enumerate(shape_of(x)) if axis not in axes)
        return with_shape(kept, shape)

    reduction.__name__ = reduction.__qualname__ = name
    reduction.__doc__ = doc
    return operation(reduction)


def _plain(
    reducer: Reducer, rule: Callable[[Reducer, Value, Axes], Value], doc: str
) -> Callable[..., Value]:
    return _reduction(reducer.name, partial(rule, reducer), doc, partial(_reduce, reducer))


sum_ = _reduction("sum", _sum, "The sum over `dim`.", partial(_reduce, SUM))
prod = _plain(PROD, _total, "The product over `dim`.")
amax = _plain(AMAX, _extreme, "The largest element along `dim`.")
amin = _plain(AMIN, _extreme, "The smallest element along `dim`.")
max_ = _plain(MAX, _extreme, "The first of the largest elements along `dim`.")
min_ = _plain(MIN, _extreme, "The first of the smallest elements along `dim`.")
logsumexp = _reduction("logsumexp", _logsumexp, "`log(sum(exp(x)))` over `dim`, without overflow.")
argmax = _reduction(
    "argmax", _argmax, "The first position of the largest element along `dim`, as i64."
)
argmin = _reduction("argmin", _argmin, "The first position of the smallest element along `dim`.")
spread = _reduction("spread", partial(_reduce, SPREAD), "The squared distances from the mean.")
mean = _reduction("mean", _mean, "The mean over `dim`.")
any_ = _reduction("any", lambda x, axes: _reduce(AMAX, x != 0, axes) > 0, "Whether any is not 0.")
all_ = _reduction("all", lambda x, axes: _reduce(AMIN, x != 0, axes) > 0, "Whether none is 0.")
