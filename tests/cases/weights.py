"""Operands as models have them: gates and heads in halves, weights in parts, many leading axes."""

import numpy as np

import evt
from tests.cases.case import Case, group_ends, sizes

FAST = 2e-3
SM90 = ("sm90",)


def rotate_half(x):
    half = x.shape[-1] // 2
    return np.concatenate([-x[..., half:], x[..., :half]], -1)


def turned(heads, cos, sin):
    """The leading part of each head, as wide as the tables."""
    width = int(cos.shape[-1])
    part = heads[..., :width]
    part = part * cos[..., None, :] + rotate_half(part) * sin[..., None, :]
    return part if width == heads.shape[-1] else np.concatenate([part, heads[..., width:]], -1)


def gate(acc, bias):
    pre = acc + bias
    first, second = pre.chunk(2, -1)
    return evt.silu(first) * second, pre


def expert_gate(acc, bias):
    return gate(acc, bias[evt.group(acc)])


def gate_statistics(acc):
    first, second = acc.chunk(2, -1)
    return (first * second).sum(-1), acc.sum(0), acc.argmax(-1)


def rope_in(width):
    return lambda acc, cos, sin: turned(acc.unflatten(-1, (-1, width)), cos, sin)


def normed_qkv(acc, cos, sin, weight):
    q, k, v = (x.unflatten(-1, (-1, 128)) for x in acc.split([512, 256, 256], -1))
    q, k = (x * evt.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * weight for x in (q, k))
    return turned(q, cos, sin), turned(k, cos, sin), v


def biased(acc, bias):
    return acc + bias


def by_position(acc, residual, table):
    return acc * table + residual, acc.amax(-1)


def _tables(width):
    return dict.fromkeys(("cos", "sin"), f"bf16[m,{width}]")


_ROWS = ((1, 64), (129, 72), (1000, 328), (2900, 64), (136, 0))
_HALVES = sizes((1, 16, 64), (129, 496, 72), (1000, 1024, 328), (2900, 3120, 64), (136, 272, 0))
_BIAS = {"bias": "f32[n]"}


def _widths(*counts):
    return sizes(*((m, counts[j % len(counts)], k) for j, (m, k) in enumerate(_ROWS)))


def _on_sm90(name, function, arguments=None, config=None, **fields):
    fields = {"sizes": _HALVES, "tolerance": FAST} | fields
    return Case(name, function, arguments or {}, targets=SM90, configs={"sm90": config}, **fields)


CASES = [
    _on_sm90("halves", gate, _BIAS),
    _on_sm90("halves_along_n", gate, _BIAS, b="bf16[k,n]"),
    _on_sm90(
        "halves_fp8", gate, _BIAS, a="e4m3[m,k]", b="e4m3[n,k].T", sizes=sizes((129, 496, 80))
    ),
    _on_sm90(
        "halves_split_along_k",
        gate,
        _BIAS,
        {"tile": (128, 256, 64), "schedule": "cooperative", "cluster": (2, 1), "stream_k": True},
        sizes=sizes((5, 496, 4112), (1200, 2032, 3088)),
    ),
    _on_sm90("halves_reduced", gate_statistics),
    _on_sm90(
        "halves_of_two_weights", gate, _BIAS, b=["bf16[n/2,k].T"] * 2, sizes=_widths(64, 2944)
    ),
    _on_sm90("halves_of_ragged_weights", gate, _BIAS, b=["bf16[k,248]"] * 2, sizes=_widths(496)),
    _on_sm90(
        "halves_of_experts",
        expert_gate,
        {"bias": "f32[l,n]"},
        b=["bf16[l,n/2,k].T"] * 2,
        grouped=True,
        sizes=sizes((1, 64, 64), (1000, 576, 328), l=5),
        data={"offsets": group_ends},
    ),
    _on_sm90("rotate_half", rope_in(128), _tables(128), sizes=_widths(128, 3200)),
    _on_sm90("rotate_half_of_half", rope_in(128), _tables(64), sizes=_widths(128, 3200)),
    _on_sm90("rotate_half_of_most", rope_in(128), _tables(96), sizes=_widths(128, 3200)),
    _on_sm90("rotate_half_in_short_runs", rope_in(80), _tables(32), sizes=_widths(80, 2000)),
    _on_sm90(
        "qkv_of_three_weights",
        normed_qkv,
        _tables(128) | {"weight": "bf16[128]"},
        b=["bf16[512,k].T", "bf16[256,k].T", "bf16[256,k].T"],
        sizes=_widths(1024),
    ),
    _on_sm90(
        "parts", biased, _BIAS, b=["bf16[96,k].T", "bf16[n-96,k].T"], sizes=_widths(104, 3128)
    ),
    _on_sm90(
        "parts_swapped",
        biased,
        _BIAS,
        {"tile": (48, 64, 128), "swap_operands": True},
        b=["bf16[24,k].T", "bf16[80,k].T", "bf16[400,k].T"],
        sizes=_widths(504),
    ),
    Case(
        "two_leading_axes",
        by_position,
        {"residual": "bf16[x,y,m,n]", "table": "f32[y,1,n]"},
        a="bf16[x,y,m,k]",
        sizes=(*sizes((1, 8, 64), x=1, y=3), *sizes((129, 504, 72), x=3, y=2)),
    ),
    Case(
        "leading_axes_of_both",
        lambda acc: acc.transpose(1, 2) * 0.5,
        a="bf16[x,y,m,k]",
        b="bf16[x,y,n,k].T",
        sizes=(*sizes((1, 8, 64), x=3, y=1), *sizes((129, 504, 72), x=3, y=2)),
    ),
]
