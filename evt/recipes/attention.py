"""The projections before attention: rotary embedding, QK-norm, and the store by head.

Neighbouring columns turn together. A row of `table` is for one position, and is as wide as a head.
With `table_order="interleaved"` it is `cos, sin, cos, sin, ...`, and with `"halves"` all cosines
and then all sines, as in vLLM. Row i of the product uses row i of the table, or else row
`positions[i]`. The first form goes through TMA, so where you can, give `a` as (batch, sequence, k).
"""

from typing import Any, Literal

import evt

TableOrder = Literal["interleaved", "halves"]


def pairs(even: Any, odd: Any) -> Any:
    return evt.stack([even, odd], -1).flatten(-2)


def split_heads(x: Any, table: Any) -> Any:
    # int() fixes the width at trace time, which lets tiles be boxes of the table.
    return x.unflatten(-1, (-1, int(table.shape[-1])))


def rotate(heads: Any, table: Any, positions: Any, table_order: TableOrder = "interleaved") -> Any:
    if table_order not in ("interleaved", "halves"):
        raise evt.Error(f'`table_order` is "interleaved" or "halves", not {table_order!r}')
    turns = (table if positions is None else table[positions]).unsqueeze(-2)
    if table_order == "halves":
        cos, sin = turns.unflatten(-1, (2, heads.shape[-1] // 2)).unbind(-2)
        x, y = heads[..., 0::2], heads[..., 1::2]
        return pairs(x * cos - y * sin, x * sin + y * cos)
    # Multiplying first reads the table as one tile. Slicing it would make two strided loads.
    straight = heads * turns
    crossed = pairs(heads[..., 1::2], heads[..., 0::2]) * turns
    return pairs(straight[..., 0::2] - straight[..., 1::2], crossed[..., 0::2] + crossed[..., 1::2])


@evt.epilogue
def rope(
    acc: Any,
    table: Any,
    positions: Any = None,
    row_scale: Any = None,
    table_order: TableOrder = "interleaved",
) -> Any:
    """Turn every head: `(x, y)` becomes `(x * cos - y * sin, x * sin + y * cos)`."""
    heads = split_heads(acc if row_scale is None else acc * row_scale, table)
    return rotate(heads, table, positions, table_order).flatten(-2)


@evt.epilogue
def qkv_rope(
    acc: Any,
    table: Any,
    rotated_heads: Any,
    positions: Any = None,
    row_scale: Any = None,
    bias: Any = None,
    table_order: TableOrder = "interleaved",
) -> Any:
    """Q, K and V as one (..., heads, sequence, width) tensor, to be split along its heads.

    The first `rotated_heads`, those of Q and K, are turned. V is left alone.
    """
    x = acc if row_scale is None else acc * row_scale
    heads = split_heads(x if bias is None else x + bias, table)
    is_rotated = evt.iota(heads, -2) < rotated_heads
    turned = rotate(heads, table, positions, table_order)
    return evt.where(is_rotated, turned, heads).transpose(-3, -2)


@evt.epilogue
def qk_norm(
    acc: Any,
    weight: Any,
    table: Any = None,
    positions: Any = None,
    row_scale: Any = None,
    eps: Any = 1e-6,
    head_width: evt.Constexpr[int] = 128,
    table_order: TableOrder = "interleaved",
) -> Any:
    """RMS norm of each head, times a `weight` of shape (n,). With a `table`, then RoPE."""
    split = (-1, head_width)
    heads = (acc if row_scale is None else acc * row_scale).unflatten(-1, split)
    mean_square = (heads * heads).sum(-1, keepdim=True) * (1 / head_width)
    normed = heads * evt.rsqrt(mean_square + eps) * weight.unflatten(-1, split)
    return (normed if table is None else rotate(normed, table, positions, table_order)).flatten(-2)
