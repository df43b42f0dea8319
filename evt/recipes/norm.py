"""Norms, each split between the product before it and the product after it.

A row's scale passes through a product: `(h * r * w) @ b` is `((h * w) @ b) * r`. So the first
kernel finds `r`, and the next recipe applies it as its `row_scale`.
"""

from typing import Any

import evt


@evt.epilogue
def residual_rms(acc: Any, residual: Any, weight: Any = None, eps: Any = 1e-6) -> Any:
    """The new residual `h`, and `1 / rms(h)` as f32 (m, 1). With `weight`, also `h * weight`.

    For inference, multiply the next layer's matrix by `weight` once, and leave it out here.
    """
    h = acc + residual
    inverse_rms = evt.rsqrt((h * h).mean(-1, keepdim=True) + eps)
    return (h, inverse_rms) if weight is None else (h, inverse_rms, h * weight)


@evt.epilogue
def rms_backward(
    acc: Any, h: Any, inverse_rms: Any, weight: Any, dot: Any, d_residual: Any = None
) -> Any:
    """The gradients of `h` and `weight`, where `acc` is that of `h * inverse_rms * weight`.

    `dot` is each row's sum of that value times its gradient. The sum is the same after the next
    product, which is where `swiglu_backward` finds it.
    """
    normed = h * inverse_rms
    d_h = (acc * weight - normed * (dot * (1 / acc.shape[-1]))) * inverse_rms
    d_weight = (acc * normed).sum(tuple(range(acc.ndim - 1)))
    return d_h if d_residual is None else d_h + d_residual, d_weight


@evt.epilogue
def residual_moments(acc: Any, residual: Any, bias: Any = None, eps: Any = 1e-5) -> Any:
    """The new residual `h`, and for a layer norm its rows' means and `1 / std`, as f32 (m, 1)."""
    h = acc + residual if bias is None else acc + bias + residual
    return h, h.mean(-1, keepdim=True), evt.rsqrt(h.var(-1, correction=0, keepdim=True) + eps)


@evt.epilogue
def layer_norm_linear(
    acc: Any, mean: Any, inverse_std: Any, column_sums: Any, bias: Any, activation: Any = None
) -> Any:
    """A linear layer on the layer norm of `a`, where `acc` is the product of `a` itself.

    With the norm's weight multiplied into `b`, `column_sums` is `b.float().sum(0)`. `bias` holds
    the product of the norm's bias too.
    """
    y = (acc - mean * column_sums) * inverse_std + bias
    return y if activation is None else activation(y)
