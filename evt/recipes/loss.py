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
    logits = acc if row_scale is None else acc * row_scale
    log_sum = evt.logsumexp(logits, -1)
    chosen = logits.gather(-1, labels[..., None])[..., 0]
    counts = labels != ignore_index
    loss = evt.where(counts, log_sum - chosen, 0.0)
    if reduction == "none":
        return loss, log_sum
    return loss.sum() if reduction == "sum" else loss.sum() / counts.sum(), log_sum
