"""Reductions, under both PyTorch's and NumPy's names for their options."""

from collections.abc import Callable
from typing import Any, NamedTuple

from evt.frontend.size import as_axes, as_int, as_size, either
from evt.frontend.value import Value, apply_op, as_value, cast, new_value, operation
from evt.frontend.views import shape_of, with_shape
from evt.ir.dims import ONE, volume
from evt.ir.dtypes import Kind, as_dtype, f32
from evt.ir.errors import ShapeError
from evt.ir.nodes import Pointwise, Reduce
from evt.ir.ops import DETACH, OPS
from evt.ir.reducers import (
    AMAX,
    AMIN,
    ARGMAX,
    LOGSUMEXP,
    PROD,
    SHIFTED_LOGSUMEXP,
    SUM,
    Axes,
    Reducer,
)


class Extreme(NamedTuple):
    """What PyTorch's `max` and `min` give along a dim."""

    values: Value
    indices: Value


def _reduce(reducer: Reducer, x: Value, axes: Axes) -> Value:
    shape = tuple(ONE if axis in axes else size for axis, size in enumerate(x.node.shape))
    return new_value(Reduce(reducer, axes), [x], reducer.result_type(x.dtype), shape)


def _mean(x: Value, axes: Axes) -> Value:
    # A sum of integers could wrap where their mean would not.
    total = _reduce(SUM, x if x.dtype.kind is Kind.FLOAT else cast(x, f32), axes)
    return total / as_size(volume(x.node.shape[axis] for axis in axes))


def _logsumexp(x: Value, axes: Axes) -> Value:
    """That of `x - amax(x)` takes one pass over `x`, so the peak need not feed back."""
    if x.node.action == Pointwise(OPS["sub"]) and x.dtype.kind is Kind.FLOAT:
        source, shift = x.node.operands
        is_detached = shift.action == Pointwise(DETACH)
        peak = shift.operands[0] if is_detached else shift
        if peak.action == Reduce(AMAX, axes) and peak.operands == (source,):
            result = _reduce(SHIFTED_LOGSUMEXP, Value(source), axes)
            # What is added is zero, with the peak's gradient.
            return result if is_detached else result + (apply_op(DETACH, Value(peak)) - Value(peak))
    return _reduce(LOGSUMEXP, x, axes)


def _argmin(x: Value, axes: Axes) -> Value:
    # The smallest integer has no negative, but it has a complement.
    return _reduce(ARGMAX, -x if x.dtype.kind is Kind.FLOAT else ~x, axes)


def _reduction(name: str, rule: Callable[[Value, Axes], Value], doc: str) -> Callable[..., Value]:
    """A reduction as users call it, from a rule that keeps the reduced axes."""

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
        axes = tuple(range(x.ndim) if dims is None else sorted(as_axes(dims, x.ndim)))
        if dims is not None and not axes:
            raise ShapeError("an empty dim means no axis to NumPy and all to PyTorch; name them")
        if dtype is not None:
            x = cast(x, as_dtype(dtype))
        kept = rule(x, axes) if axes else rule(with_shape(x, (ONE,)), (0,))
        if dtype is not None and kept.dtype is not x.dtype:
            kept = cast(kept, x.dtype)
        if keeps_axes and axes:
            return kept
        shape = tuple(size for axis, size in enumerate(shape_of(x)) if axis not in axes)
        return with_shape(kept, shape)

    reduction.__name__ = reduction.__qualname__ = name
    reduction.__doc__ = doc
    return operation(reduction)


def _plain(reducer: Reducer, doc: str) -> Callable[..., Value]:
    return _reduction(reducer.name, lambda x, axes: _reduce(reducer, x, axes), doc)


sum_ = _plain(SUM, "The sum over `dim`.")
prod = _plain(PROD, "The product over `dim`.")
amax = _plain(AMAX, "The largest element along `dim`.")
amin = _plain(AMIN, "The smallest element along `dim`.")
logsumexp = _reduction("logsumexp", _logsumexp, "`log(sum(exp(x)))` over `dim`, without overflow.")
argmax = _plain(ARGMAX, "The first position of the largest element along `dim`, as i64.")
argmin = _reduction("argmin", _argmin, "The first position of the smallest element along `dim`.")
mean = _reduction("mean", _mean, "The mean over `dim`.")
any_ = _reduction("any", lambda x, axes: _reduce(AMAX, x != 0, axes) > 0, "Whether any is not 0.")
all_ = _reduction("all", lambda x, axes: _reduce(AMIN, x != 0, axes) > 0, "Whether none is 0.")
