"""Every type of operand and of result, and every alignment."""

import evt
from tests.cases.case import EMPTY, SPLIT, Case, sizes
from tests.cases.nodes import linear, residual

_EIGHT_BIT = sizes((1, 16, 16), (129, 496, 144), (1000, 1008, 528), (2900, 3120, 128))


def zero_points(acc, zero, column_sums, scale_a, scale_b, bias):
    exact = acc - zero * column_sums
    return exact, scale_a * (scale_b * exact) + bias


def unchanged(acc):
    return acc


def fp8_output(acc, scale_a, scale_b, scale_d, keep):
    y = evt.where(keep, acc * scale_a * scale_b, 0.0)
    return (y * scale_d).to(evt.e4m3), y.abs().amax(), (acc * 4).to(evt.i8), acc > 0


def scaled(acc, scale):
    return acc * scale, (acc * 64).to(evt.e5m2), acc.to(evt.u8), acc.to(evt.i64)


def _sometimes_single(rng, shape, sizes):
    return rng.standard_normal((1,) if sizes["m"] == 129 else shape)


def _sometimes_absent(rng, shape, sizes):
    return None if sizes["m"] == 1000 else rng.standard_normal(shape)


def _large(rng, shape, sizes):
    return rng.integers(100, 128, shape)


def _unaligned(text, align):
    return evt.spec(text, align=align)


CASES = [
    Case(
        "zero_points",
        zero_points,
        {
            "zero": "i32[m,1]",
            "column_sums": "i32[n]",
            "scale_a": "f32[m|1,1]",
            "scale_b": "f32[n|1]",
            "bias": "bf16[n] or 0",
        },
        a="i8[m,k]",
        b="i8[n,k].T",
        # At this depth the sums are far past the 2^24 that a float holds exactly.
        sizes=_EIGHT_BIT + sizes((130, 272, 16384), (136, 272, 0)),
        data={
            "a": _large,
            "b": lambda rng, shape, sizes: _large(rng, shape[::-1], sizes).T,
            "scale_a": _sometimes_single,
            "scale_b": _sometimes_single,
            "bias": _sometimes_absent,
        },
    ),
    Case(
        "stream_k_integers",
        unchanged,
        a="i8[m,k]",
        b="i8[n,k].T",
        sizes=sizes((130, 272, 16384), SPLIT[1] | {"k": 6160}),
        targets=("sm90",),
        options={"out_dtype": evt.i32},
        configs={"sm90": {"tile": (128, 256, 128), "stream_k": True}},
    ),
    Case(
        "stream_k_promoted",
        linear,
        {"bias": "f32[n]", "skip": "bf16[m,n]"},
        a="e4m3[m,k]",
        b="e4m3[n,k].T",
        sizes=sizes((130, 272, 16384), SPLIT[1] | {"k": 6160}),
        targets=("sm90",),
        configs={"sm90": {"tile": (256, 128, 128), "cluster": (1, 2), "stream_k": True}},
    ),
    Case(
        "fp8_output",
        fp8_output,
        {"scale_a": "f32[m,1]", "scale_b": "f32[n]", "scale_d": "f32[]", "keep": "bool[m,n]"},
        a="e4m3[m,k]",
        b="e4m3[n,k].T",
        sizes=_EIGHT_BIT,
        targets=("sm89", "sm90", "sm100"),
    ),
    Case(
        "fp8_fast",
        scaled,
        {"scale": "f32[n]"},
        a="e5m2[m,k]",
        b="e4m3[n,k].T",
        sizes=_EIGHT_BIT,
        targets=("sm89", "sm90"),
        configs={"sm89": {"fast_accum": True}, "sm90": {"fast_accum": True}},
    ),
    Case(
        "fp8_unaligned",
        linear,
        {"bias": _unaligned("f32[n]", 1), "skip": _unaligned("bf16[m,n]", 4)},
        a=_unaligned("e4m3[m,k]", 8),
        b=_unaligned("e4m3[n,k]", 1).T,
        out=_unaligned("bf16[m,n]", 4),
        sizes=sizes((5, 100, 72), (300, 260, 200)),
        targets=("sm90",),
    ),
    Case(
        "tf32",
        residual,
        {"c": "f32[m,n]", "other": "f32[m,n]"},
        a="f32[m,k]",
        b="f32[n,k].T",
        sizes=sizes((1, 4, 4), (129, 500, 68), (1000, 1004, 328)),
        options={"tf32": True},
    ),
    Case(
        "tf32_transposed",
        linear,
        {"bias": "f32[n]", "skip": "f32[m,n]"},
        a="f32[k,m].T",
        b="f32[k,n]",
        sizes=sizes((4, 4, 3), (132, 500, 68)),
        options={"tf32": True},
        targets=("sm90",),
    ),
    Case(
        "odd_columns",
        linear,
        {"bias": _unaligned("bf16[n]", 1), "skip": _unaligned("bf16[m,n]", 1)},
        out=_unaligned("bf16[m,n]", 1),
        sizes=sizes((1, 1, 8), (129, 503, 72), (70, 50257, 64)),
    ),
    Case(
        "short_depth",
        linear,
        {"bias": _unaligned("f16[n]", 2), "skip": _unaligned("f16[m,n]", 2)},
        a=_unaligned("f16[m,k]", 4),
        b=_unaligned("f16[k,n]", 2),
        out=_unaligned("f16[m,n]", 2),
        sizes=sizes((1, 2, 4), (129, 502, 100), *EMPTY),
    ),
    Case(
        "odd_everything",
        linear,
        {"bias": _unaligned("bf16[n]", 1), "skip": _unaligned("bf16[m,n]", 1)},
        a=_unaligned("bf16[m,k]", 1),
        b=_unaligned("bf16[n,k]", 1).T,
        out=_unaligned("bf16[m,n]", 1),
        sizes=sizes((1, 1, 1), (129, 503, 101)),
        targets=("sm80", "sm90"),
    ),
]
