"""Every kind of node, every memory order, and graphs of awkward shapes."""

import evt
from tests.cases.case import EMPTY, RAGGED, SPLIT, Case, sizes

# What `tanh.approx` allows the fast activations, relative to their argument.
FAST = 2.0**-10
COOPERATIVE = {"tile": (128, 256, 64), "schedule": "cooperative", "cluster": (2, 1)}
PINGPONG = {"tile": (128, 128, 64), "schedule": "pingpong", "cluster": (1, 2)}
ALIGNED = sizes((8, 8, 8), (136, 504, 72), (1000, 264, 328), (2904, 3128, 64))


def linear_gelu(acc, bias):
    """A linear layer and its activation."""
    pre = acc + bias
    return evt.gelu(pre, approximate="tanh")


def every_node(acc, c, other, row, column, scale, per_batch, alpha, count):
    scaled = alpha * acc * scale + per_batch
    mixed = scaled + c * row + other - column + count
    return {
        "d": mixed,
        "scaled": scaled.to(evt.f32),
        "row_sums": mixed.sum(-1),
        "column_peaks": scaled.amax(-2),
        "totals": mixed.abs().sum((1, 2)),
    }


def reductions(acc, shift):
    x = acc + shift
    return (
        x.abs().sum(-1),
        # All negative, and all positive: padding of zeros would win.
        (-1 - x.abs()).amax(-1, keepdim=True),
        (1 + x.abs()).amin(1),
        (1 + x / 4096).prod(-1),
        (x * x).mean((0, 1)),
        x.amax(),
        (acc > 0).sum((0, 2)),
        x.amax(0),
    )


def finished_reductions(acc, labels, eps):
    masked = evt.where(evt.iota(acc, -1) % 3 == 1, float("-inf"), acc)
    lse = evt.logsumexp(masked, -1)
    target = acc.gather(-1, labels[:, None])[:, 0]
    inverse_rms = evt.rsqrt((acc * acc).mean(-1) + eps)
    return {
        "lse": lse,
        "loss": (lse - target).mean(),
        "share": inverse_rms / inverse_rms.sum(),
        "best": acc.argmax(-1),
        "best_row": acc.argmax(0),
    }


def tangled(acc, int, new, shape, M, bias_1, bias1, β):
    """Diamonds, shared values and odd names. */ ??/ \\"""
    x = acc + int
    for _ in range(3):
        x = evt.relu(x) * 0.5 + evt.minimum(x, 1e30) * 0.25
    exact = new * 3 + 16_777_217
    twice = x * β + bias_1 - bias1
    ignores_acc = evt.where(shape > 0, float("inf"), shape * -0.0)
    return twice, twice, x.to(evt.f16), exact - M, ignores_acc, bias1 * 2, x > 0


def exact_math(acc, bias):
    x = acc / 4 + bias
    smooth = evt.gelu(x) + evt.silu(x) + evt.tanh(x) + evt.softplus(x) + evt.sigmoid(x)
    return smooth + evt.sin(x) + evt.log1p(x * x) + evt.erf(x) + evt.sqrt(abs(x))


def steps_and_bits(acc, bias):
    x = (acc + bias).to(evt.bf16).to(evt.f32)
    power = (x.view(evt.i32) >> 23 << 23).view(evt.f32)
    steps = x.sign() + x.trunc() + x.ceil() + x.fmod(0.75) + (power / acc).nan_to_num(1, 2, 3)
    return steps + x.clamp(max=2).expm1() + x.elu() + x.prelu(bias)


def residual(acc, c, other):
    total = acc + c
    return total, total * other


def linear(acc, bias, skip):
    return acc + bias + skip


def extremes(acc):
    return acc, acc.amax(-1), acc.amin(0), acc.abs().sum()


_BATCHED = {"a": "f16[l,m,k]", "b": "f16[l,n,k].T"}
_EVERY_NODE = {
    "c": "f16[l,m,n]",
    "other": "f32[m,n]",
    "row": "f16[l,1,n]",
    "column": "f32[l,m,1]",
    "scale": "f32[]",
    "per_batch": "f16[l,1,1]",
    "alpha": 0.5,
    "count": 3,
}
_BATCHES = sizes(*RAGGED[:3], (1100, 1592, 64), l=3) + sizes(RAGGED[1], l=1)
_COLUMN_MAJOR = evt.spec("f16[n,m]").T

CASES = [
    Case("steps_and_bits", steps_and_bits, {"bias": "bf16[n]"}, targets=("sm90",)),
    Case(
        "linear_gelu",
        linear_gelu,
        {"bias": "bf16[n]"},
        sizes=RAGGED + EMPTY,
        targets=("sm80", "sm89", "sm90", "sm100"),
        configs={"sm90": COOPERATIVE},
        tolerance=FAST,
    ),
    Case(
        "every_node",
        every_node,
        _EVERY_NODE,
        **_BATCHED,
        sizes=_BATCHES + sizes(*EMPTY, l=2),
        configs={"sm90": PINGPONG},
    ),
    Case(
        "every_node_other_tiles",
        every_node,
        _EVERY_NODE,
        a="f16[m,k]",
        b="f16[l,n,k].T",
        sizes=_BATCHES,
        targets=("sm80", "sm90"),
        configs={
            "sm90": {"tile": (256, 128, 64), "schedule": "cooperative", "raster": "n", "panel": 3},
            "sm80": {"tile": (128, 128, 64), "warps": (2, 2, 2), "epilogue_stages": 2},
        },
    ),
    Case(
        "reductions",
        reductions,
        {"shift": "f32[n]"},
        **_BATCHED,
        sizes=_BATCHES + sizes(*EMPTY, l=2),
        configs={"sm90": COOPERATIVE, "sm80": {"tile": (64, 256, 32)}},
        tolerance=1e-4,
    ),
    Case(
        "finished_reductions",
        finished_reductions,
        {"labels": "i64[m]", "eps": 1e-6},
        data={"labels": lambda rng, shape, sizes: rng.integers(-2, sizes["n"] + 2, shape)},
        configs={"sm90": {"tile": (64, 128, 64), "cluster": (2, 2)}},
    ),
    Case(
        "stream_k",
        every_node,
        _EVERY_NODE,
        **_BATCHED,
        sizes=sizes((8, 8192, 8192), (129, 504, 960), (1000, 2040, 4096), *EMPTY, l=1)
        + sizes((488, 504, 960), l=3),
        targets=("sm80", "sm90"),
        configs={
            "sm80": {"tile": (128, 128, 32), "stages": 3, "stream_k": True},
            "sm90": {"tile": (128, 128, 64), "cluster": (1, 2), "stream_k": True},
        },
    ),
    Case(
        "stream_k_wide",
        linear,
        {"bias": "bf16[n]", "skip": "bf16[m,n]"},
        sizes=SPLIT + EMPTY,
        targets=("sm90",),
        configs={"sm90": COOPERATIVE | {"stream_k": True}},
    ),
    Case(
        "tangled",
        tangled,
        {
            "int": "bf16[n]",
            "new": "i32[m,n]",
            "shape": "bf16[m,n]",
            "M": "i8[m,1]",
            "bias_1": "f32[n]",
            "bias1": "f16[n]",
            "β": 0.75,
        },
        sizes=sizes((1, 16, 64), (129, 496, 72), (1000, 1008, 328)),
    ),
    Case(
        "exact_math",
        exact_math,
        {"bias": "f32[n]"},
        sizes=RAGGED[:3],
        options={"fast_math": False, "out_dtype": evt.f32},
        configs={"sm90": {"tile": (64, 32, 128), "cluster": (1, 4)}},
        targets=("sm80", "sm90"),
        tolerance=1e-6,
    ),
    Case(
        "order_nn",
        residual,
        {"c": "bf16[m,n]", "other": "bf16[m,n]"},
        b="bf16[k,n]",
        sizes=RAGGED + EMPTY,
        configs={"sm90": COOPERATIVE},
    ),
    Case(
        "order_tt",
        residual,
        {"c": _COLUMN_MAJOR, "other": "f32[n,m].T"},
        a="f16[k,m].T",
        b="f16[n,k].T",
        out=(_COLUMN_MAJOR, _COLUMN_MAJOR),
        sizes=ALIGNED + EMPTY,
        configs={"sm90": {"tile": (128, 192, 64), "cluster": (2, 1)}},
    ),
    Case(
        "order_tn",
        residual,
        {"c": "f32[m,n]", "other": "e4m3[m,n]"},
        a="bf16[k,m].T",
        b="bf16[k,n]",
        options={"out_dtype": evt.f32},
        sizes=sizes((8, 16, 1), (136, 496, 71), (1000, 1008, 328)),
    ),
    # The two widths with instructions of evt's own. Their stages keep what earlier tiles left past
    # m and n, which no reduction may see.
    Case(
        "width_160",
        extremes,
        a="f16[m,k]",
        b="f16[k,n]",
        sizes=RAGGED,
        targets=("sm90",),
        configs={"sm90": {"tile": (128, 160, 64), "cluster": (2, 1)}},
    ),
    Case(
        "width_224",
        extremes,
        a="bf16[k,m].T",
        sizes=ALIGNED + sizes((328, 2056, 4104)),
        targets=("sm90",),
        configs={"sm90": {"tile": (128, 224, 64), "cluster": (2, 1), "stream_k": True}},
    ),
    Case(
        "batch_of_rows",
        linear,
        {"bias": "bf16[n]", "skip": "bf16[l,m,n]"},
        a="bf16[l,m,k]",
        sizes=sizes((1, 504, 64), (3, 8, 64), (129, 504, 72), l=70),
        targets=("sm80", "sm90"),
    ),
]
