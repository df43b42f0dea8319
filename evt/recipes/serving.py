"""What a server runs around its attention kernel, and at the end of the model."""

import math
from typing import Any

import numpy as np

import evt
from evt.recipes.attention import pairs

# The card's own instruction. Between 0.5 and 2 it is off by up to 2**-22, however small the result.
rough_log2 = evt.define_op("rough_log2", numpy=np.log2, cpp="evt::fast::log2({0})")


def gumbel(uniform: Any) -> Any:
    """`-log(-log(uniform))` to within 1e-5, in far fewer instructions."""
    # Numbers near 1 are the ones that win, so there a series keeps the logarithm's digits.
    t = 1 - uniform
    series = t * (1 + t * (1 / 2 + t * (1 / 3 + t * (1 / 4))))
    wait = evt.where(t < 1 / 16, series, -math.log(2) * rough_log2(uniform))
    return -math.log(2) * rough_log2(wait)


def turn(heads: Any, turns: Any, halves: bool) -> Any:
    """The leading part of each head, as wide as `turns`: all its cosines, and then its sines."""
    width = int(turns.shape[-1])
    part, (cos, sin) = heads[..., :width], turns.unsqueeze(-2).chunk(2, -1)
    x, y = part.chunk(2, -1) if halves else (part[..., 0::2], part[..., 1::2])
    x, y = x * cos - y * sin, x * sin + y * cos
    parts = [x, y] if halves else [pairs(x, y)]
    return np.concatenate([*parts, heads[..., width:]], -1)


@evt.epilogue
def qkv_to_cache(
    acc: Any,
    cache: Any,
    slots: Any,
    table: Any,
    positions: Any,
    bias: Any = None,
    q_norm: Any = None,
    k_norm: Any = None,
    row_scale: Any = None,
    eps: Any = 1e-6,
    halves: evt.Constexpr[bool] = True,
) -> Any:
    """Q by head, and the caches of K and V with each token's heads in its slot. -1 is no slot.

    `cache` gives only their shape, (slots, heads, width): pass the caches themselves in `out=`.
    """
    if (q_norm is None) != (k_norm is None):
        raise evt.Error("give both `q_norm` and `k_norm`, or neither")
    kv_heads, width = map(int, cache.shape[1:])
    q_heads = int(acc.shape[-1]) // width - 2 * kv_heads
    x = acc if row_scale is None else acc * row_scale
    heads = normed = (x if bias is None else x + bias).unflatten(-1, (-1, width))
    # Q and K take the same steps, so that each tile has the code only once.
    if q_norm is not None:
        weight = evt.where(evt.iota(heads, -2) < q_heads, q_norm, k_norm)
        normed = heads * evt.rsqrt((heads * heads).mean(-1, keepdim=True) + eps) * weight
    # V joins them again, so that a thread need not keep the plain sums beside the turned ones.
    is_turned = evt.iota(heads, -2) < q_heads + kv_heads
    joined = evt.where(is_turned, turn(normed, table[positions], halves), heads)
    q, k, v = joined.split([q_heads, kv_heads, kv_heads], -2)
    return q, *(evt.scatter(each.to(cache.dtype), slots, cache.shape[0]) for each in (k, v))


@evt.epilogue
def sample(
    acc: Any, seed: Any, temperature: Any = 1.0, row_scale: Any = None, soft_cap: Any = None
) -> Any:
    """One token for each row, drawn from `softmax(logits / temperature)`. No logits are stored.

    The largest logit wins once each has Gumbel noise added, so a temperature of 0 is greedy.
    """
    logits = acc if row_scale is None else acc * row_scale
    if soft_cap is not None:
        logits = soft_cap * evt.tanh(logits / soft_cap)
    return (logits + temperature * gumbel(evt.random(logits, seed))).argmax(-1)
