"""Norms and moments, and what divides by them: softmax, RMS norm, layer norm."""

import math
from typing import Any

import numpy as np

from evt.frontend.ops import functions as fn
from evt.frontend.ops import reductions, views
from evt.frontend.ops.composites import as_float, detach, only_defaults, power
from evt.frontend.trace.size import as_axis, as_dim, as_sequence, as_size, either
from evt.frontend.trace.size_guards import describe
from evt.frontend.trace.value import Value, as_number, as_value, cast
from evt.ir.dtypes import as_dtype, f32
from evt.ir.errors import ShapeError, TraceError


def peak_and_log_sum(x: Value, axis: int) -> tuple[Value, Value]:
    """The log-sum-exp in two parts. Added up, a huge peak would swallow the other."""
    x = as_float(x)
    peak = detach(reductions.amax(x, axis, True))
    return peak, reductions.logsumexp(x - peak, axis, True)


def log_softmax(x: Value, dim: int, dtype: object = None, *, _stacklevel: int = 0) -> Value:
    x = x if dtype is None else cast(x, as_dtype(dtype))
    peak, log_sum = peak_and_log_sum(x, as_axis(dim, x.ndim))
    result = x - peak - log_sum
    return result if dtype is None else cast(result, x.dtype)


def softmax(x: Value, dim: int, dtype: object = None, *, _stacklevel: int = 0) -> Value:
    x = x if dtype is None else cast(x, as_dtype(dtype))
    result = fn.exp(log_softmax(x, dim))
    return result if dtype is None else cast(result, x.dtype)


def _root(x: Value, order: float = 2) -> Value:
    """As in PyTorch's norms, no gradient flows from a root of zero."""
    return fn.where(x == 0, 0.0, power(x, 1 / order))


def vector_norm(
    x: Value, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: object = None
) -> Value:
    x, order = as_float(x if dtype is None else cast(x, as_dtype(dtype))), as_number(ord)
    if order is None:
        raise TraceError(f"the order of a norm must be a fixed number, not {ord!r}")
    if math.isinf(order):
        norm = (reductions.amax if order > 0 else reductions.amin)(abs(x), dim, keepdim)
    elif order in (0, 1):
        norm = reductions.sum_(abs(x) if order else cast(x != 0, f32), dim, keepdim)
    else:
        norm = _root(
            reductions.sum_(power(x if order == 2 else abs(x), order), dim, keepdim), order
        )
    return norm if dtype is None else cast(norm, x.dtype)


def norm(
    x: Value, p: Any = "fro", dim: Any = None, keepdim: bool = False, out: Any = None, **typed: Any
) -> Value:
    only_defaults("norm", out=(out, None))
    is_default = p is None or (isinstance(p, str) and p == "fro")
    return vector_norm(x, 2 if is_default else p, dim, keepdim, **typed)


def linalg_norm(x: Value, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Value:
    """Over two axes, any order but Frobenius's means a matrix norm."""
    is_vector = as_value(x).ndim == 1 if dim is None else len(as_sequence(dim)) == 1
    if not is_vector:
        only_defaults("the norm of a matrix", ord=(either(ord, None, "fro"), "fro"))
    return norm(x, ord, dim, keepdim)


def normalize(x: Value, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12, out: Any = None) -> Value:
    return x / fn.maximum(norm(x, p, dim, True, out), eps)


def _variance(x: Value, dim: Any, keepdim: bool, correction: Any) -> Value:
    x = as_float(x)
    count = as_size(reductions.count_of(x, reductions.axes_of(x, dim)))
    freedom = fn.maximum(as_value(count) - correction, 0)
    return reductions.spread(x, dim, keepdim) / freedom


def numpy_var(x: Value, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Value:
    return _variance(x, axis, keepdims, ddof)


def var(
    x: Value, dim: Any = None, unbiased: Any = None, keepdim: bool = False, **named: Any
) -> Value:
    """PyTorch's, which divides by one less than the count, unless NumPy's keywords are used."""
    if named.keys() & {"axis", "ddof", "keepdims"}:
        if unbiased is not None or keepdim or not named.keys() <= {"axis", "ddof", "keepdims"}:
            raise TraceError("use NumPy's axis, ddof and keepdims, or PyTorch's keywords, not both")
        return numpy_var(x, either(dim, named.pop("axis", None)), **named)
    if named.keys() - {"correction"}:
        raise TraceError(f"evt cannot trace a variance with {', '.join(named)}")
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    return _variance(x, dim, keepdim, either(named.get("correction"), unbiased, 1))


def std(x: Value, *args: Any, **named: Any) -> Value:
    return _root(var(x, *args, **named))


def _last_axes(x: Value, normalized_shape: Any) -> range:
    shape, sizes = tuple(map(as_dim, as_sequence(normalized_shape))), x.builder.sizes
    if not shape or not views.unify_shapes(x.node.shape[-len(shape) :], shape):
        raise ShapeError(
            f"shape {describe(sizes, x.node.shape)} does not end in {describe(sizes, shape)}"
        )
    return range(-len(shape), 0)


def rms_norm(x: Value, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Value:
    x = as_value(x)
    axes = _last_axes(x, normalized_shape)
    eps = float(np.finfo(f32.numpy).eps) if eps is None else eps
    normal = x * fn.rsqrt(reductions.mean(x * x, axes, True) + eps)
    return normal if weight is None else normal * weight


def layer_norm(
    x: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Value:
    x = as_value(x)
    centred = x - reductions.mean(x, _last_axes(x, normalized_shape), True)
    normal = rms_norm(centred, normalized_shape, weight, eps)
    return normal if bias is None else normal + bias
