"""PyTorch's loss functions. None feeds a row's reduction back into the row, so all of them fuse."""

from collections.abc import Callable
from typing import Any

from evt.frontend.ops import functions as fn
from evt.frontend.ops import indexing, reductions, views
from evt.frontend.ops.composites import as_float, detach, only_defaults, size
from evt.frontend.ops.norms import peak_and_log_sum
from evt.frontend.trace.value import Value, ValueLike, as_number, as_value
from evt.ir.dtypes import Kind
from evt.ir.errors import ShapeError, TraceError

# PyTorch's binary cross-entropy keeps logarithms above the first, and p (1 - p) above the second.
_LEAST_LOGARITHM, _LEAST_VARIANCE = -100.0, 1e-12


def _reduced(losses: Value, reduction: str, weights: Value | None, **old: object) -> Value:
    """A mean divides by the sum of `weights`, or else by the count."""
    only_defaults("a loss", **{name: (given, None) for name, given in old.items()})
    if reduction not in ("none", "sum", "mean"):
        raise TraceError(f'reduction is "none", "sum" or "mean", not {reduction!r}')
    if reduction == "none":
        return losses
    if reduction == "sum":
        return reductions.sum_(losses)
    if weights is None:
        return reductions.mean(losses)
    return reductions.sum_(losses) / reductions.sum_(weights)


def _of_difference(loss: Callable[[Value], Value]) -> Callable[..., Value]:
    def function(
        x: Value, target: Value, *, reduction: str = "mean", weight: Any = None, **old: object
    ) -> Value:
        losses = loss(as_float(x) - target)
        if weight is None:
            return _reduced(losses, reduction, None, **old)
        return _reduced(losses * weight, reduction, as_value(weight), **old)

    return function


mse_loss = _of_difference(lambda difference: difference * difference)
l1_loss = _of_difference(abs)


def binary_cross_entropy(
    p: Value, target: Value, *, weight: Any, reduction: str, **old: object
) -> Value:
    p, target = as_float(p), as_float(target)
    fixed = detach(p)
    hit, miss = (fn.maximum(x, _LEAST_LOGARITHM) for x in (fn.log(fixed), fn.log1p(-fixed)))
    # What is added is zero, with PyTorch's gradient, which is finite where p is 0 or 1.
    slope = detach((p - target) / fn.maximum(p * (1 - p), _LEAST_VARIANCE))
    losses = (target - 1) * miss - target * hit + (p - fixed) * slope
    return _reduced(losses if weight is None else losses * weight, reduction, None, **old)


def binary_cross_entropy_with_logits(
    x: Value, target: Value, *, weight: Any, reduction: str, pos_weight: Any, **old: object
) -> Value:
    x, target = as_float(x), as_float(target)
    positive = target if pos_weight is None else target * pos_weight
    losses = positive * fn.softplus(-x) + (1 - target) * fn.softplus(x)
    return _reduced(losses if weight is None else losses * weight, reduction, None, **old)


def _at_target(x: Value, target: Value) -> Value:
    return indexing.gather(x, 1, views.unsqueeze(as_value(target), 1))


def _by_class(
    losses: Value,
    target: Value,
    spread: Value | None,
    weight: Any = None,
    ignore_index: ValueLike = -100,
    reduction: str = "mean",
    **old: object,
) -> Value:
    """`losses` are the targets' own, and `spread` is added with no target's weight."""
    target = as_value(target)
    weights = is_counted = target != ignore_index
    if weight is not None:
        weights = fn.where(is_counted, indexing.gather_rows(weight, target), 0.0)
        losses = losses * views.unsqueeze(weights, 1)
    losses = views.squeeze(losses if spread is None else losses + spread, 1)
    return _reduced(fn.where(is_counted, losses, 0.0), reduction, weights, **old)


def nll_loss(log_probabilities: Value, target: Value, **options: Any) -> Value:
    return _by_class(-_at_target(log_probabilities, target), target, None, **options)


def cross_entropy(
    logits: Value,
    target: Value,
    weight: Any = None,
    size_average: object = None,
    ignore_index: ValueLike = -100,
    reduce: object = None,
    reduction: str = "mean",
    label_smoothing: ValueLike = 0.0,
) -> Value:
    logits, target = as_value(logits), as_value(target)
    old: dict[str, Any] = {"size_average": size_average, "reduce": reduce}
    if (share := as_number(label_smoothing)) is not None and not 0 <= share <= 1:
        raise TraceError(f"label_smoothing must be between 0 and 1, not {share}")
    if target.dtype.kind is Kind.FLOAT:
        losses = _by_probabilities(logits, target, weight, label_smoothing)
        return _reduced(losses, reduction, None, **old)
    chosen = _at_target(logits, target)
    peak, log_sum = peak_and_log_sum(logits, 1)
    losses, spread = peak - chosen + log_sum, None
    if share != 0:
        # The sum of `weight * (peak - logits + log_sum)`, multiplied out.
        if weight is None:
            spread = peak - reductions.mean(logits, 1, True) + log_sum
        else:
            line = _along_classes(weight, logits)
            usual = reductions.mean(line)
            spread = usual * peak - reductions.mean(logits * line, 1, True) + usual * log_sum
        losses, spread = losses * (1 - as_value(label_smoothing)), spread * label_smoothing
    return _by_class(losses, target, spread, weight, ignore_index, reduction, **old)


def _by_probabilities(logits: Value, target: Value, weight: Any, smoothing: ValueLike) -> Value:
    """The sum of `shares * (peak - logits + log_sum)`, multiplied out."""
    if not views.unify_shapes(logits.node.shape, target.node.shape):
        raise ShapeError("a target of floats gives probabilities, so it needs the logits' shape")
    shares = as_float(target)
    if as_number(smoothing) != 0:
        shares = shares * (1 - as_value(smoothing)) + as_value(smoothing) / size(logits, 1)
    if weight is not None:
        shares = shares * _along_classes(weight, logits)
    peak, log_sum = peak_and_log_sum(logits, 1)
    total, expected = (reductions.sum_(x, 1, True) for x in (shares, shares * logits))
    return views.squeeze(total * peak - expected + total * log_sum, 1)


def _along_classes(weight: Any, logits: Value) -> Value:
    return views.reshape(as_value(weight), (size(logits, 1), *[1] * (logits.ndim - 2)))
