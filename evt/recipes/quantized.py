"""Products of 8-bit operands, and 8-bit results."""

from collections.abc import Callable
from typing import Any

import evt

E4M3_MAX = 448.0


@evt.epilogue
def scaled_mm(acc: Any, scale_a: Any, scale_b: Any, bias: Any = None) -> Any:
    """Dequantise, with one scale for each row and column, or for each tensor.

    Lowered for "f32[m|1,1]", "f32[n|1]" and "bf16[n] or 0", one kernel takes all eight forms.
    """
    y = scale_a * (scale_b * acc)
    return y if bias is None else y + bias


@evt.epilogue
def scaled_mm_zero_point(
    acc: Any, scale_a: Any, scale_b: Any, column_sums: Any, zero_point: Any = None, bias: Any = None
) -> Any:
    """Dequantise where `a` has a zero point, for each row or for the tensor. i32 keeps it exact.

    `column_sums` is `b.sum(0)`. With no `zero_point`, it is taken as multiplied by one already.
    """
    exact = acc - (column_sums if zero_point is None else zero_point * column_sums)
    y = scale_a * (scale_b * exact)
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
    pre = scale_a * scale_b * acc
    if c is not None:
        pre = pre + scale_c * c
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
    blocks = (acc if bias is None else acc + bias).unflatten(-1, (-1, 128))
    peak = evt.maximum(blocks.abs().amax(-1, keepdim=True), 1e-4)
    scale = peak * (1 / E4M3_MAX)
    return (blocks * (1 / scale)).to(evt.e4m3).flatten(-2), scale.squeeze(-1)
