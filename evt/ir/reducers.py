"""The table of reductions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from evt.ir.dtypes import Array, DType, Kind, boolean, f32, i32, i64

Axes = tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Reducer:
    name: str
    # The meaning, for promoted values (floats as float64), with the reduced axes kept.
    numpy: Callable[[Array, Axes], Any]
    # The class template in `evt/ops/reducers.hpp`.
    cpp: str
    # The value that changes nothing: a number, or -inf and inf for the type's own extremes.
    identity: float
    # Where it has such a value in name only, or needs to know where each element lies: its meaning
    # given those positions. The element form has them as a second operand.
    with_positions: Callable[[Array, Array, Axes], Any] | None = None

    def operand_type(self, dtype: DType) -> DType:
        if self in (LOGSUMEXP, SHIFTED_LOGSUMEXP, ENTROPY, SPREAD):
            return f32
        return i32 if dtype is boolean else dtype.wide

    def result_type(self, dtype: DType) -> DType:
        return i64 if self is ARGMAX else self.operand_type(dtype)

    def identity_of(self, dtype: DType) -> float | int:
        if dtype.kind is Kind.FLOAT:
            return self.identity
        limits = np.iinfo(dtype.numpy)
        return int(min(max(self.identity, limits.min), limits.max))

    def __repr__(self) -> str:
        return self.name


def _extreme(function: Callable[..., Any], identity: float) -> Callable[[Array, Axes], Any]:
    def reduce(values: Array, axes: Axes) -> Any:
        initial = identity
        if values.dtype.kind != "f":
            initial = getattr(np.iinfo(values.dtype), "max" if identity > 0 else "min")
        return function(values, axes, keepdims=True, initial=initial)

    return reduce


def _logsumexp(values: Array, axes: Axes) -> Any:
    peak = np.max(values, axes, keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(peak), peak, 0)
    return shift + np.log(np.sum(np.exp(values - shift), axes, keepdims=True))


def _shifted_logsumexp(values: Array, axes: Axes) -> Any:
    return _logsumexp(values - AMAX.numpy(values, axes), axes)


# The position of an element that takes no part in a reduction.
NOWHERE = 2**31 - 1


def _argmax_at(values: Array, positions: Array, axes: Axes) -> Any:
    """The lowest position among the largest values. NaN is the largest; nothing at all gives 0."""
    peak = AMAX.numpy(values, axes)
    at_peak = np.where((values == peak) | (values != values), positions, NOWHERE)
    return np.min(at_peak, axes, keepdims=True, initial=NOWHERE) % NOWHERE


def _argmax(values: Array, axes: Axes) -> Any:
    shape = [size if axis in axes else 1 for axis, size in enumerate(values.shape)]
    return _argmax_at(values, np.arange(np.prod(shape, dtype=int)).reshape(shape), axes)


def _entropy(values: Array, axes: Axes) -> Any:
    logs = values - AMAX.numpy(values, axes) - _shifted_logsumexp(values, axes)
    total = np.sum(np.where(logs == -np.inf, 0, np.exp(logs) * logs), axes, keepdims=True)
    return np.where(AMAX.numpy(values, axes) == -np.inf, np.nan, -total)


def _spread_at(values: Array, positions: Array | int, axes: Axes) -> Any:
    counts = np.broadcast_to(positions != NOWHERE, values.shape)
    total = partial(np.sum, axis=axes, keepdims=True, where=counts)
    return total((values - total(values) / total(counts)) ** 2)


SUM = Reducer("sum", lambda x, axes: np.sum(x, axes, keepdims=True), "evt::Sum", 0)
PROD = Reducer("prod", lambda x, axes: np.prod(x, axes, keepdims=True), "evt::Prod", 1)
AMAX = Reducer("amax", _extreme(np.max, -np.inf), "evt::Amax", -np.inf)
AMIN = Reducer("amin", _extreme(np.min, np.inf), "evt::Amin", np.inf)
LOGSUMEXP = Reducer("logsumexp", _logsumexp, "evt::LogSumExp", -np.inf)
# Of `x - amax(x)`, where the largest element counts as a constant. The sum of the two is the
# log-sum-exp, but in that sum a huge element leaves no digits for this part.
SHIFTED_LOGSUMEXP = Reducer("log_sum", _shifted_logsumexp, "evt::ShiftedLogSumExp", -np.inf)
ARGMAX = Reducer("argmax", _argmax, "evt::Argmax", -np.inf, _argmax_at)
# That of the softmax of the elements.
ENTROPY = Reducer("entropy", _entropy, "evt::Entropy", -np.inf)
# The sum of the squared distances from the mean.
SPREAD = Reducer("spread", lambda x, axes: _spread_at(x, 0, axes), "evt::Spread", 0, _spread_at)
# The values of `amax` and `amin`, but of equal elements the first gets all of the gradient.
MAX = replace(AMAX, name="max", with_positions=lambda x, _, axes: AMAX.numpy(x, axes))
MIN = replace(AMIN, name="min", with_positions=lambda x, _, axes: AMIN.numpy(x, axes))
WITHOUT_POSITIONS = {MAX: AMAX, MIN: AMIN}

_ALL = SUM, PROD, AMAX, AMIN, MAX, MIN, LOGSUMEXP, SHIFTED_LOGSUMEXP, ARGMAX, ENTROPY, SPREAD
REDUCERS = {reducer.name: reducer for reducer in _ALL}
