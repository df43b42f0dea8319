"""Products of 8-bit operands, and 8-bit results."""

from collections.abc import Callable
from typing import Any

import evt
from evt.recipes.dense import times
from evt.recipes.gated import gated

E4M3_MAX = 448.0


def per_row(x: Any, acc: Any) -> Any:
    """A factor of `a`. As a vector it has a value for each row, though NumPy would read columns."""
    is_vector = getattr(x, "ndim", 0) == 1
    return x[:, None] if is_vector and _runs_along(x.shape[0], acc, -2, -1) else x


def per_column(x: Any, acc: Any) -> Any:
    """A factor of `b`. As (n, 1), beside weights stored as (n, k), it has one for each column."""
    is_upright = getattr(x, "ndim", 0) > 1 and _equals(x.shape[-1], 1)
    return x.mT if is_upright and _runs_along(x.shape[-2], acc, -1, -2) else x


def _runs_along(length: Any, acc: Any, own: int, other: int) -> bool:
    """Whether it goes with its operand's own axis. One that fits only the other just broadcasts."""
    if _equals(length, 1):
        return False
    return _equals(length, acc.shape[own]) or not _equals(length, acc.shape[other])


def _equals(left: Any, right: Any) -> bool:
    try:
        return bool(left == right)
    except evt.Error:  # Specs name them differently, and only a launch could tell.
        return False


@evt.epilogue
def scaled_mm(acc: Any, scale_a: Any, scale_b: Any, bias: Any = None) -> Any:
    """Dequantise, with one scale for each row and column, or for each tensor.

    Lowered for "f32[m|1,1]", "f32[n|1]" and "bf16[n] or 0", one kernel takes all eight forms.
    """
    y = per_row(scale_a, acc) * (per_column(scale_b, acc) * acc)
    return y if bias is None else y + bias


@evt.epilogue
def scaled_mm_zero_point(
    acc: Any, scale_a: Any, scale_b: Any, column_sums: Any, zero_point: Any = None, bias: Any = None
) -> Any:
    """Dequantise where `a` has a zero point, for each row or for the tensor. i32 keeps it exact.

    `column_sums` is `b.sum(0)`. With no `zero_point`, it is taken as multiplied by one already.
    """
    sums = per_column(column_sums, acc)
    exact = acc - (sums if zero_point is None else per_row(zero_point, acc) * sums)
    y = per_row(scale_a, acc) * (per_column(scale_b, acc) * exact)
    return y if bias is None else y + bias


@evt.epilogue
def scaled_mm_fp8(
    acc: Any,
    scale_a: Any,
    scale_b: Any,
    scale_d: Any,
    bias: Any = None,
    c: Any = None,
    scale_c: Any = 1.0,
    scale_aux: Any = None,
    activation: Callable[[Any], Any] | None = None,
) -> Any:
    """An FP8 result, and its largest magnitude before scaling, from which the next scale comes.

    With `scale_aux`, the same two follow for the activation's input.
    """
    pre = per_row(scale_a, acc) * per_column(scale_b, acc) * acc
    if c is not None:
        pre = pre + times(scale_c, c)
    if bias is not None:
        pre = pre + bias
    y = pre if activation is None else activation(pre)
    results = (scale_d * y).to(evt.e4m3), y.abs().amax()
    if scale_aux is None:
        return results
    return *results, (scale_aux * pre).to(evt.e4m3), pre.abs().amax()


@evt.epilogue
def block_fp8(acc: Any, bias: Any = None) -> Any:
    """An FP8 result, and one f32 scale for each 128 columns of a row, as DeepGEMM reads them."""
    return in_blocks(acc if bias is None else acc + bias)


@evt.epilogue
def swiglu_block_fp8(acc: Any, halves: evt.Constexpr[bool] = True) -> Any:
    """SwiGLU as `block_fp8` stores it, which `evt.scaled` gives to the down projection."""
    return in_blocks(gated(acc, clamped=False, halves=halves))


def in_blocks(x: Any) -> Any:
    blocks = x.unflatten(-1, (-1, 128))
    peak = evt.maximum(blocks.abs().amax(-1, keepdim=True), 1e-4)
    scale = peak * (1 / E4M3_MAX)
    return (blocks * (1 / scale)).to(evt.e4m3).flatten(-2), scale.squeeze(-1)
