"""The router of a mixture of experts."""

from typing import Any

import evt


@evt.epilogue
def router(
    acc: Any,
    top: evt.Constexpr[int],
    bias: Any = None,
    selection_bias: Any = None,
    scale: Any = None,
    score: evt.Constexpr[str] = "softmax",
    renormalize: evt.Constexpr[bool] = True,
) -> Any:
    """Each token's `top` experts, best first: their weights as f32, and their numbers as i32.

    `bias` is added to the logits. `selection_bias` is added to the scores, only to choose by.
    """
    if score not in ("softmax", "sigmoid"):
        raise evt.Error(f"`score` is 'softmax' or 'sigmoid', not {score!r}")
    logits = acc if bias is None else acc + bias
    scores = logits.softmax(-1) if score == "softmax" else evt.sigmoid(logits)
    if selection_bias is None and score == "softmax" and renormalize:
        chosen, experts = logits.topk(top)  # The softmax's own sum would cancel.
        weights = evt.exp(chosen - logits.amax(-1, keepdim=True).detach())
    elif selection_bias is None:
        weights, experts = scores.topk(top)
    else:
        experts = (scores + selection_bias).topk(top).indices
        weights = scores.gather(-1, experts)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if scale is not None:
        weights = weights * scale
    return weights.float(), experts.int()
