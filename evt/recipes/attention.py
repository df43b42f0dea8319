"""The projections before attention: rotary embedding, QK-norm, and the store by head.

Neighbouring columns turn together. A row of `table` is `cos, sin, cos, sin, ...` for one
position, and is as wide as a head. Row i of the product uses row i of the table, or else row
`positions[i]`. The first form goes through TMA, so where you can, give `a` as (batch, sequence, k).
"""

from typing import Any

import evt


def pairs(even: Any, odd: Any) -> Any:
    return evt.stack([even, odd], -1).flatten(-2)


def split_heads(x: Any, table: Any) -> Any:
    # int() fixes the width at trace time, which lets tiles be boxes of the table.
    return x.unflatten(-1, (-1, int(table.shape[-1])))


def rotate(heads: Any, table: Any, positions: Any) -> Any:
    turns = (table if positions is None else table[positions]).unsqueeze(-2)
    # Multiplying first reads the table as one tile. Slicing it would make two strided loads.
    straight = heads * turns
    crossed = pairs(heads[..., 1::2], heads[..., 0::2]) * turns
    return pairs(straight[..., 0::2] - straight[..., 1::2], crossed[..., 0::2] + crossed[..., 1::2])


@evt.epilogue
def rope(acc: Any, table: Any, positions: Any = None, row_scale: Any = None) -> Any:
    """Turn every head: `(x, y)` becomes `(x * cos - y * sin, x * sin + y * cos)`."""
    heads = split_heads(acc if row_scale is None else acc * row_scale, table)
    return rotate(heads, table, positions).flatten(-2)


@evt.epilogue
def qkv_rope(
    acc: Any,
    table: Any,
    rotated_heads: Any,
    positions: Any = None,
    row_scale: Any = None,
    bias: Any = None,
) -> Any:
    """Q, K and V as one (..., heads, sequence, width) tensor, to be split along its heads.

    The first `rotated_heads`, those of Q and K, are turned. V is left alone.
    """
    x = acc if row_scale is None else acc * row_scale
    heads = split_heads(x if bias is None else x + bias, table)
    is_rotated = evt.iota(heads, -2) < rotated_heads
    return evt.where(is_rotated, rotate(heads, table, positions), heads).transpose(-3, -2)


@evt.epilogue
def qk_norm(
    acc: Any,
    weight: Any,
    table: Any = None,
    positions: Any = None,
    row_scale: Any = None,
    eps: Any = 1e-6,
    head_width: evt.Constexpr[int] = 128,
) -> Any:
    """RMS norm of each head, times a `weight` of shape (n,). With a `table`, then RoPE."""
    split = (-1, head_width)
    heads = (acc if row_scale is None else acc * row_scale).unflatten(-1, split)
    mean_square = (heads * heads).sum(-1, keepdim=True) * (1 / head_width)
    normed = heads * evt.rsqrt(mean_square + eps) * weight.unflatten(-1, split)
    return (normed if table is None else rotate(normed, table, positions)).flatten(-2)
