"""Operands that are more than a matrix: gathered rows, block scales, and narrow weights."""

import numpy as np

from evt.ir.dtypes import convert
from evt.ir.packing import pack_scales, read_layout
from tests.cases.case import Case, group_ends
from tests.cases.weights import FAST, biased, expert_gate, gate

_BIAS, _EXPERT_BIAS = {"bias": "f32[n]"}, {"bias": "f32[l,n]"}
_FP8 = {"a": "e4m3[m,k]", "b": "e4m3[n,k].T"}
_DEEPSEEK = {"a": (1, 128), "b": (128, 128)}
_SCALES = {"a_scales": "f32[m,kb]", "b_scales": "f32[nb,kb].T"}
# m, n and k. The fourth has more tiles than the card has multiprocessors.
_SIZES = ((1, 64, 128), (129, 448, 96), (1000, 576, 736), (2900, 3136, 160), (136, 192, 0))
_SPLIT = ((5, 448, 4128), (300, 2112, 3104))


def _sizes(rows, span=128, **common):
    """With the numbers of blocks, and `p` rows to gather from."""
    blocks = [{"m": m, "n": n, "k": k, "p": m // 2 + 2, **common} for m, n, k in rows]
    for x in blocks:
        x |= {"kb": -(-x["k"] // span), "mb": -(-x["m"] // 128), "nb": -(-x["n"] // 128)}
        x["hb"] = -(-x["n"] // 256)
    return tuple(blocks)


def _powers(rng, shape, sizes):
    """They keep the sums exact, and differ enough to show one that is out of place."""
    return 2.0 ** rng.integers(-2, 2, shape)


def _rows(rng, shape, sizes):
    return rng.integers(-1, sizes["p"] + 1, shape)


def _codes(rng, shape, sizes):
    return rng.integers(0, 256, (*shape[:-2], shape[-1], shape[-2]), np.uint8).swapaxes(-1, -2)


def _words(packed):
    def make(rng, shape, sizes):
        groups = (*shape[:-2], -(-sizes["k"] // packed.group), shape[-1])
        if packed.code.name == "E2M1":
            return pack_scales(packed.code, rng.integers(122, 126, groups).astype(np.uint8))
        zeros = rng.integers(0, 17, groups) if packed.code.groups_in_word == 1 else None
        scales = convert(rng.uniform(0.01, 0.04, groups), packed.dtype)
        return pack_scales(packed.code, scales, zeros)

    return make


def _case(name, function=biased, arguments=_BIAS, config=None, rows=_SIZES, span=128, **fields):
    data = dict.fromkeys(("a_scales", "b_scales", "b_scales'"), _powers)
    data |= {"a_rows": _rows, "offsets": group_ends} | fields.pop("data", {})
    fields = {
        "sizes": _sizes(rows, span, l=5),
        "tolerance": 1e-5 if function is biased else FAST,
    } | fields
    return Case(
        name, function, arguments, targets=("sm90",), configs={"sm90": config}, data=data, **fields
    )


def _scaled(name, *args, **fields):
    return _case(name, *args, **_FP8 | {"extras": _SCALES, "blocks": _DEEPSEEK} | fields)


def _packed(name, layout, *args, parts=1, grouped=False, extras=(), **fields):
    packed = read_layout(layout := f"evt packed 1: {layout}", is_reordered=False)
    batch, width = "l," * grouped, "n/2" if parts > 1 else "n"
    marks = ["'" * j for j in range(parts)]
    return _case(
        name,
        *args,
        span=packed.span,
        b=[f"u8[{batch}{width},k/2].T"] * parts,
        extras={f"b_scales{x}": f"i32[{batch}kb,{width}]" for x in marks} | dict(extras),
        data={f"b{x}": _codes for x in marks}
        | {f"b_scales{x}": _words(packed) for x in marks}
        | {"b_order": lambda rng, shape, sizes: rng.permutation(shape[0])},
        layout=layout,
        grouped=grouped,
        **{"a": f"{packed.dtype}[m,k]"} | fields,
    )


def _swapped(rows, columns, depth, **config):
    return {"tile": (rows, columns, depth), "swap_operands": True, **config}


_GATHERED = {"a": "bf16[p,k]", "extras": {"a_rows": "i32[m]"}}
_COOPERATIVE = {"schedule": "cooperative"}
CASES = [
    _case("gathered", **_GATHERED),
    _case("gathered_few", config=_swapped(24, 64, 128, stream_k=True), rows=_SPLIT, **_GATHERED),
    _case("gathered_shallow", config={"tile": (128, 128, 32), "cluster": (2, 2)}, **_GATHERED),
    _case(
        "gathered_experts",
        expert_gate,
        _EXPERT_BIAS,
        a="bf16[p,k]",
        b="bf16[l,n,k].T",
        grouped=True,
        offsets="i64[l]",
        extras={"a_rows": "i64[m]"},
    ),
    _case(
        "many_experts",
        config=_swapped(8, 64, 128),
        arguments={"bias": "f32[n]"},
        b="bf16[l,n,k].T",
        grouped=True,
        sizes=tuple(
            x for count in (32, 33, 160) for x in _sizes([(9, 72, 64), (700, 200, 64)], l=count)
        ),
    ),
    _scaled("scaled"),
    _scaled("scaled_odd_tile", config={"tile": (128, 96, 64), "cluster": (2, 1)}),
    _scaled("scaled_few", config=_swapped(16, 64, 256, stream_k=True), rows=_SPLIT),
    _scaled("scaled_swapped", config=_swapped(112, 128, 128, **_COOPERATIVE)),
    _scaled(
        "scaled_the_other_way",
        config={"tile": (128, 64, 128)},
        blocks={"a": (128, 128), "b": (128, 1)},
        extras={"a_scales": "f32[mb,kb]", "b_scales": "f32[kb,n]"},
    ),
    _scaled("scaled_b_alone", extras={"b_scales": _SCALES["b_scales"]}),
    _scaled("scaled_batch", a="e4m3[l,m,k]", extras=_SCALES | {"a_scales": "f32[l,m,kb]"}),
    _scaled("scaled_halves", gate),
    _scaled("scaled_in_slices", config={"tile": (128, 256, 128), **_COOPERATIVE}),
    _scaled(
        "scaled_two_weights",
        gate,
        b=["e4m3[n/2,k].T"] * 2,
        extras={"a_scales": "f32[m,kb]"} | dict.fromkeys(("b_scales", "b_scales'"), "f32[hb,kb].T"),
    ),
    _scaled(
        "scaled_experts",
        expert_gate,
        _EXPERT_BIAS,
        a="e4m3[p,k]",
        b="e4m3[l,n,k].T",
        grouped=True,
        extras={"a_scales": "f32[p,kb]", "b_scales": "f32[l,nb,kb].T", "a_rows": "i32[m]"},
    ),
    _packed("int4", "int4, 128, bf16"),
    _packed("int4_few", "int4, 32, f16", config=_swapped(8, 128, 256, stream_k=True), rows=_SPLIT),
    _packed("int4_zeros", "int4_with_zero, 64, f16", config=_swapped(64, 64, 128)),
    _packed(
        "int4_wide", "int4_with_zero, 128, bf16", config=_swapped(128, 256, 128, cluster=(2, 1))
    ),
    _packed("int4_reordered", "int4_with_zero, 32, f16", extras={"b_order": "i32[k]"}),
    _packed("int4_halves", "int4, 64, bf16", gate),
    _packed("int4_two_weights", "int4, 128, bf16", gate, parts=2),
    _packed("mxfp4_f16", "e2m1, 32, bf16", a="f16[m,k]"),
    _packed(
        "mxfp4_experts",
        "e2m1, 32, bf16",
        expert_gate,
        _EXPERT_BIAS,
        grouped=True,
        a="bf16[p,k]",
        extras={"a_rows": "i32[m]"},
    ),
    _case("i8_weights", b="i8[n,k].T"),
    _case("fp8_weights", a="f16[m,k]", b="e5m2[n,k].T", config=_swapped(16, 128, 256)),
    _case(
        "scaled_fp8_weights",
        gate,
        b="e4m3[n,k].T",
        blocks=_DEEPSEEK,
        extras={"b_scales": _SCALES["b_scales"]},
    ),
]
