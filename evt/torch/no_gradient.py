"""Marks results whose gradient evt cannot give, so that only asking for it is an error."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch

from evt.call.trace import Trace
from evt.ir.errors import Error, TraceError


def learned_error(trace: Trace) -> TraceError | None:
    """What to raise if autograd now expects a gradient for one of the trace's constants."""
    lines = [line for tensor, line in trace.learned if tensor.requires_grad]
    if not (lines and torch.is_grad_enabled()):
        return None
    return TraceError(
        f"this scalar on the host requires grad, but was not passed to `{trace.name}`, so it is a "
        "constant and gets no gradient; move it to the GPU, or use its `.detach()`",
        lines[0],
    )


def refuse_gradient(results: Sequence[Any], sources: Sequence[Any], error: Error) -> None:
    """Have a backward pass raise `error` on its way from `results` to any of `sources`."""
    dead_end = _DeadEnd.apply(error, *sources)
    for result in results:
        if result.is_floating_point():
            _Join.apply(result, dead_end)


class _DeadEnd(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, error: Error, *sources: Any) -> Any:
        ctx.error = error
        return torch.empty(0, dtype=torch.float32, device="cpu")

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> Any:
        raise copy(ctx.error)


class _Join(torch.autograd.Function):  # type: ignore[misc]
    """Leaves the result, and the gradient that it already has, as they are."""

    @staticmethod
    def forward(ctx: Any, result: Any, dead_end: Any) -> Any:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> Any:
        return cotangent, None
