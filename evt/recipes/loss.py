"""A language model's head and its loss, with no logits in memory."""

from typing import Any, Literal

import evt


@evt.epilogue
def cross_entropy(
    acc: Any,
    labels: Any,
    row_scale: Any = None,
    ignore_index: Any = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Any:
    """PyTorch's loss of the logits `acc`, and each row's log-sum-exp for the backward pass.

    A label out of range selects no logit, so unless it is ignored its loss is the log-sum-exp.
    """
    if reduction not in ("mean", "sum", "none"):
        raise evt.Error(f'`reduction` is "mean", "sum" or "none", not {reduction!r}')
    logits = acc.float() if row_scale is None else acc * row_scale
    # The log-sum-exp in two parts, since a huge peak would swallow the rest.
    peak = logits.amax(-1, keepdim=True).detach()
    rest = evt.logsumexp(logits - peak, -1, keepdim=True)
    chosen = logits.gather(-1, labels[..., None])
    counts = labels != ignore_index
    loss = evt.where(counts, (peak - chosen + rest)[..., 0], 0.0)
    log_sum = evt.where(peak.isinf(), peak, peak + rest)[..., 0]
    if reduction == "none":
        return loss, log_sum
    return loss.sum() if reduction == "sum" else loss.sum() / counts.sum(), log_sum
