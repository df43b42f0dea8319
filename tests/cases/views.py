"""Views, pairs and groups of columns, indexed access, and grouped products."""

import numpy as np

import evt
from tests.cases.case import Case, group_ends, sizes
from tests.cases.nodes import COOPERATIVE, FAST, PINGPONG

_PAIRS = sizes((1, 16, 64), (129, 496, 72), (1000, 1008, 328), (2900, 3120, 64))
_GROUPS = sizes((1, 256, 64), (129, 768, 72), (2900, 3328, 64))


def swiglu(acc):
    gate, up = acc[..., 0::2], acc[..., 1::2]
    return evt.silu(gate) * up


def swiglu_and_pre(acc, bias):
    pre = acc + bias
    return swiglu(pre), pre


def swiglu_backward(acc, pre):
    gate, up = pre[..., 0::2], pre[..., 1::2]
    sigma = evt.sigmoid(gate)
    d_gate = acc * up * sigma * (1 + gate * (1 - sigma))
    return evt.stack([d_gate, acc * gate * sigma], -1).flatten(-2)


def joined(acc, other):
    turned = np.concatenate([other[:, 24:], -other[:, :24]], axis=1)
    return np.concatenate([acc[:, :16] * 2, (acc + turned)[:, 16:], acc[:, :8]], axis=1)


def shifted_loss(acc, labels, weight):
    logits, targets = acc[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return logits.cross_entropy(targets, weight * weight, label_smoothing=0.1)


def rotate(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return evt.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def rope_by_head(acc, cos, sin):
    heads = acc.unflatten(0, (-1, 256)).unflatten(-1, (-1, 128))
    return rotate(heads, cos[:, None], sin[:, None]).permute(0, 2, 1, 3)


def flat_reshape(acc, per_head):
    heads = acc.reshape(-1, 6, 3, 16) * per_head
    return heads.permute(0, 2, 1, 3), swiglu(heads)


def qkv_to_cache(acc, cos, sin, positions, slots):
    q, k, v = acc[:, :256], acc[:, 256:384], acc[:, 384:]
    turned = rotate(k.unflatten(-1, (-1, 64)), cos[positions][:, None], sin[positions][:, None])
    return q, evt.scatter(turned, slots, 3000), v


def shifted(acc, previous, transposed, window):
    causal = evt.iota(acc, 1) <= evt.iota(acc, 0)
    before = evt.pad(previous, (0, 0, 3, 0), 1.5)[:-3]
    left = evt.pad(previous, (8, 0))[:, :-8] + evt.pad(previous, (0, 1))[:, 1:]
    x = (
        evt.where(causal, acc, -1.0)
        + before
        + left
        + transposed.T
        + window[:, 5::3][:, : acc.shape[1]]
    )
    return x, evt.pad(x, (1, 7), -2.0)[::2], x[:, 3:].sum(-1)


def edges(acc, table, columns, weight):
    looked_up = acc + table[columns]
    key = looked_up[:, 32:96].unflatten(-1, (-1, 32))
    normed = key * evt.rsqrt((key * key).mean(-1, keepdim=True) + 1e-6) * weight
    return evt.pad(looked_up, (32, 8)), normed


def block_fp8(acc):
    blocks = acc.unflatten(-1, (-1, 128))
    scale = evt.maximum(blocks.abs().amax(-1, keepdim=True), 1e-4) / 448
    return (blocks * (1 / scale)).to(evt.e4m3).flatten(-2), scale.squeeze(-1)


def swiglu_block_fp8(acc):
    return block_fp8(evt.relu(acc[..., 0::2]) * acc[..., 1::2])


def head_norm(acc, weight):
    heads = acc.unflatten(-1, (-1, 64))
    normed = heads * evt.rsqrt((heads * heads).mean(-1, keepdim=True) + 1e-6) * weight
    fours = acc.unflatten(-1, (-1, 4))
    return normed.flatten(-2), fours.sum(-1), acc[:, 0::2].sum(-1), heads.argmax(-1)


def widest_groups(acc):
    return acc.unflatten(-1, (-1, 256)).softmax(-1).flatten(-2)


def short_rows(acc, mask):
    """The mask has infinities and NaN, and the product has ties."""
    values, indices = (acc + mask).topk(4)
    without_largest = evt.where(evt.iota(acc, -1) == acc.argmax(-1, keepdim=True), 0, acc)
    return values.float(), indices, (acc - 64).topk(2, largest=False).indices, without_largest


def _mask(rng, shape, sizes):
    rows = rng.choice([0, 0.02, 1], (shape[0], 1))
    return np.where(
        rng.random(shape) < rows, rng.choice([-64, np.nan], shape, p=[0.98, 0.02]), -np.inf
    )


def experts(acc, bias, weight):
    pre = acc + bias[evt.group(acc)]
    return swiglu(pre) * weight, pre, (pre * pre).sum(-1)


def by_group(acc, bias, weight):
    """Over each group's rows: of a tile, of pairs, of a finisher's values, and then over groups."""
    group, zeros = evt.group(acc), (bias * 0).float()
    pre = acc + bias[group]
    sums = zeros.index_add(0, group, pre * weight)
    peaks = bias[:, 0::2].index_reduce(0, group, acc[:, 0::2] - acc[:, 1::2], "amax")
    totals = zeros[:, 0].index_add(0, group, (acc * acc).sum(-1))
    counts = zeros[:, 0].int().index_add(0, group, weight[:, 0] > 0)
    return pre, sums, peaks, totals, counts, sums.sum(0)


def _uneven_ends(rng, shape, sizes):
    """At every other size, the last rows are in no group."""
    return group_ends(rng, shape, {"m": sizes["m"] - sizes["m"] % 2 * (sizes["m"] // 5)})


def _by_group(name, config, **fields):
    rows = (1, 16, 64), (129, 496, 72), (1000, 272, 64), (2903, 1040, 64), (0, 16, 64), (77, 32, 0)
    fields = (
        _EXPERTS
        | {
            "sizes": sizes(*rows, l=5) + sizes((701, 272, 64), l=64),
            "data": {"offsets": _uneven_ends},
            "scatters": (0,),
            "tolerance": 1e-5,
        }
        | fields
    )
    return Case(name, by_group, **fields, configs={"sm90": config})


def _indices(limit):
    return lambda rng, shape, sizes: rng.permutation(limit + 40)[: shape[0]] - 20


_EXPERTS = {
    "arguments": {"bias": "bf16[l,n]", "weight": "f32[m,1]"},
    "b": "bf16[l,n,k].T",
    "grouped": True,
    "sizes": sizes(*_PAIRS, l=5) + sizes((700, 272, 64), l=64),
    "data": {"offsets": group_ends},
    "targets": ("sm90",),
    "tolerance": FAST,
}

CASES = [
    Case("swiglu", swiglu, sizes=_PAIRS, configs={"sm90": COOPERATIVE}, tolerance=FAST),
    Case(
        "swiglu_and_pre",
        swiglu_and_pre,
        {"bias": "bf16[n]"},
        sizes=_PAIRS,
        configs={"sm90": PINGPONG},
        tolerance=FAST,
    ),
    Case(
        "swiglu_backward",
        swiglu_backward,
        {"pre": "bf16[m,wide]"},
        sizes=tuple(row | {"wide": 2 * row["n"]} for row in _PAIRS[:3]),
    ),
    Case(
        "rope_by_head",
        rope_by_head,
        {"cos": "f32[256,64]", "sin": "bf16[256,64]"},
        sizes=sizes((256, 128, 64), (768, 384, 72), (2816, 3200, 64)),
    ),
    Case(
        "flat_reshape",
        flat_reshape,
        {"per_head": "f32[3,1]"},
        sizes=sizes((6, 48, 64), (138, 48, 72), (150, 96, 64)),
        tolerance=FAST,
    ),
    Case(
        "qkv_to_cache",
        qkv_to_cache,
        {"cos": "f32[p,32]", "sin": "f32[p,32]", "positions": "i64[m]", "slots": "i32[m]"},
        sizes=sizes((1, 392, 64), (129, 504, 72), (2900, 1000, 64), p=2900),
        scatters=(1,),
        data={"positions": _indices(2900), "slots": _indices(3000)},
    ),
    Case(
        "shifted",
        shifted,
        {"previous": "bf16[m,n]", "transposed": "bf16[n,m]", "window": "f32[m,1805]"},
        sizes=sizes((8, 8, 64), (136, 504, 72), (1000, 600, 64)),
    ),
    Case(
        "edges",
        edges,
        {"table": "f32[p]", "columns": "i32[n]", "weight": "bf16[32]"},
        sizes=sizes((1, 104, 64), (300, 504, 72), p=600),
        data={"columns": _indices(600)},
    ),
    Case("block_fp8", block_fp8, sizes=_GROUPS, out=(None, evt.spec("f32[m,blocks]", align=1))),
    Case(
        "swiglu_block_fp8",
        swiglu_block_fp8,
        sizes=_GROUPS,
        out=(None, evt.spec("f32[m,blocks]", align=1)),
        targets=("sm90",),
    ),
    Case("joined", joined, {"other": "bf16[m,n]"}, sizes=sizes((1, 32, 64), (300, 504, 72))),
    Case(
        "shifted_loss",
        shifted_loss,
        {"labels": "i64[l,m]", "weight": "f32[n]"},
        a="bf16[l,m,k]",
        sizes=sizes((2, 64, 64), (136, 504, 72), l=3),
        data={"labels": lambda rng, shape, sizes: rng.integers(sizes["n"], size=shape)},
    ),
    Case("head_norm", head_norm, {"weight": "bf16[64]"}, sizes=_GROUPS),
    Case(
        "widest_groups",
        widest_groups,
        sizes=_GROUPS,
        targets=("sm90",),
        configs={"sm90": {"tile": (64, 256, 64), "schedule": "pingpong", "cluster": (2, 1)}},
        tolerance=FAST,
    ),
    Case(
        "short_rows",
        short_rows,
        {"mask": "f32[m,60]"},
        data={"mask": _mask},
        b="bf16[60,k].T",
        sizes=sizes((1, 60, 64), (129, 60, 72), (9000, 60, 328)),
    ),
    Case("experts", experts, **_EXPERTS, configs={"sm90": COOPERATIVE | {"cluster": (1, 2)}}),
    Case("experts_pingpong", experts, **_EXPERTS, configs={"sm90": PINGPONG | {"cluster": (2, 1)}}),
    _by_group("by_group", {"tile": (128, 128, 64), "schedule": "cooperative", "cluster": (2, 1)}),
    _by_group("by_group_swapped", {"tile": (24, 64, 64), "swap_operands": True}, offsets="i64[l]"),
    # Here a group's first tile may start above its first row.
    _by_group(
        "by_group_along_m",
        {"tile": (128, 64, 64), "schedule": "pingpong"},
        a="bf16[k,m].T",
        sizes=sizes((8, 16, 64), (136, 496, 72), (2904, 1040, 64), l=9),
    ),
]
