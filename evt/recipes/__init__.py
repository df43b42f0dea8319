"""The epilogues that real systems use. Call them as they are, or copy one and change it."""

from evt.recipes.attention import qk_norm, qkv_rope, rope
from evt.recipes.dense import (
    gelu_backward,
    linear,
    linear_gelu,
    linear_gelu_aux,
    linear_relu,
    linear_relu_aux,
    relu_backward,
)
from evt.recipes.experts import router
from evt.recipes.gated import moe_swiglu, moe_swiglu_backward, swiglu, swiglu_backward
from evt.recipes.loss import cross_entropy
from evt.recipes.norm import layer_norm_linear, residual_moments, residual_rms, rms_backward
from evt.recipes.quantized import (
    block_fp8,
    scaled_mm,
    scaled_mm_fp8,
    scaled_mm_zero_point,
    swiglu_block_fp8,
)
from evt.recipes.serving import qkv_to_cache, sample

__all__ = [
    "block_fp8",
    "cross_entropy",
    "gelu_backward",
    "layer_norm_linear",
    "linear",
    "linear_gelu",
    "linear_gelu_aux",
    "linear_relu",
    "linear_relu_aux",
    "moe_swiglu",
    "moe_swiglu_backward",
    "qk_norm",
    "qkv_rope",
    "qkv_to_cache",
    "relu_backward",
    "residual_moments",
    "residual_rms",
    "rms_backward",
    "rope",
    "router",
    "sample",
    "scaled_mm",
    "scaled_mm_fp8",
    "scaled_mm_zero_point",
    "swiglu",
    "swiglu_backward",
    "swiglu_block_fp8",
]
