"""Each recipe, beside the plain PyTorch that it replaces."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F

import evt
from evt import recipes
from evt.api.kernel import plan_of
from tests.cases.case import Case, group_ends, leaves, sizes
from tests.cases.nodes import FAST
from tests.cases.tensors import to_numpy, to_torch

# Where the fused and the unfused form both come down to one rounding, their errors differ only by
# which way near ties fall. Over a million elements, that is far less than this share.
HAIR = 1e-3
# What `ex2.approx` allows `exp` and `sigmoid`, with room for the arithmetic around them.
EXPONENTIAL = 2.0**-15

_SIZES = sizes((1, 256, 64), (129, 768, 80), (1000, 1024, 336), l=5, p=300)
_SEQUENCES = sizes((1, 768, 64), (129, 768, 80), (330, 1152, 336), l=3)


def _normal(rng, shape, sizes):
    return rng.standard_normal(shape, np.float32)


def _weights(rng, shape, sizes):
    return _normal(rng, shape, sizes) * 2 / np.sqrt(sizes["k"])


def _between(low, high):
    return lambda rng, shape, sizes: rng.uniform(low, high, shape)


def _table(rng, shape, sizes):
    angles = rng.uniform(0, 2 * np.pi, (shape[0], shape[1] // 2))
    return evt.interleave(np.cos(angles), np.sin(angles), -1)


def _labels(rng, shape, sizes):
    labels = rng.integers(0, sizes["n"], shape)
    labels[..., 3::7] = -100
    return labels


_DATA = {
    "a": _normal,
    "b": _weights,
    "offsets": group_ends,
    "table": _table,
    "positions": lambda rng, shape, sizes: rng.integers(0, sizes["p"], shape),
    "labels": _labels,
    "row_scale": _between(0.5, 2),
    "inverse_rms": _between(0.5, 2),
    "expert_scale": _between(0.5, 2),
    "router_weight": _between(0, 1),
}


@dataclass(eq=False)
class Recipe(Case):
    # Takes `acc`, the arguments and the working `dtype` as attributes, and gives the results.
    plain: object = None
    constants: dict = field(default_factory=dict)  # Arguments that are no specs.
    sizes: tuple = _SIZES
    targets: tuple = ("sm90",)
    data: dict = field(default_factory=lambda: _DATA)
    hair: float = 0.0

    def call(self, function, values, **keywords):
        return super().call(function, values, **self.constants, **keywords)

    def in_pytorch(self, inputs, dtype):
        """With every 16-bit tensor in `dtype`, the product among them unless it is quantised."""
        tensors = {name: to_torch(x) for name, x in inputs.items()}
        a, b, expert = tensors.pop("a"), tensors.pop("b"), None
        if self.grouped:
            counts = tensors.pop("offsets").diff(prepend=torch.zeros(1, dtype=torch.int32))
            expert = torch.repeat_interleave(counts)
            acc = torch.cat([*map(torch.mm, a.float().split(counts.tolist()), b.float())])
        elif a.dtype is torch.int8:
            acc = (a.double() @ b.double()).int()
        else:
            acc = a.float() @ b.float()
        for name, x in tensors.items():
            if getattr(x, "dtype", None) is torch.bfloat16:
                tensors[name] = x.to(dtype)
        acc = acc.to(dtype) if a.itemsize == 2 else acc
        given = SimpleNamespace(acc=acc, dtype=dtype, expert=expert, **tensors, **self.constants)
        return leaves(self.plain(given))

    def result_types(self):
        results = plan_of(self.kernel(self.targets[0])).graph.results
        return [result.spec.dtype for result in results]

    def expected(self, inputs):
        """PyTorch's results in float32, rounded to the recipe's types."""
        exact = self.in_pytorch(inputs, torch.float32)
        rounded = tuple(map(to_numpy, exact, self.result_types()))
        return rounded if len(rounded) > 1 else rounded[0]

    def errors(self, run):
        """For each result, the norm of `run`'s error over all sizes, and that of unfused bf16."""
        squares, types = 0, self.result_types()
        for row in self.sizes:
            inputs = self.inputs(row)
            unfused = map(to_numpy, self.in_pytorch(inputs, torch.bfloat16), types)
            exact = [x.float().numpy() for x in self.in_pytorch(inputs, torch.float32)]
            exact = self._meanings(exact)
            squares += np.array(
                [
                    [np.sum((x - y) ** 2) for x, y in zip(self._meanings(form), exact, strict=True)]
                    for form in (leaves(run(row, inputs)), unfused)
                ]
            )
        return np.sqrt(squares).T

    def assert_as_accurate_as_unfused(self, run):
        for index, (fused, unfused) in enumerate(self.errors(run)):
            print(f"{self.name}[{index}]: error {fused:.4g}, unfused {unfused:.4g}")
            assert fused <= unfused * (1 + self.hair), f"result {index}"

    def _meanings(self, results):
        values = [np.asarray(x).astype(np.float64) for x in results]
        if self.function is recipes.block_fp8:  # Its elements mean nothing without their scales.
            values[0] = values[0] * values[1].repeat(128, -1)
        return values


def _gradient(function, x, d_result):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x, d_result)[0]


def _gelu(x):
    return F.gelu(x, approximate="tanh")


def _swiglu(pre):
    return F.silu(pre[..., 0::2]) * pre[..., 1::2]


def _clamped_swiglu(pre):
    gate, up = pre[..., 0::2].clamp(max=7), pre[..., 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def _scaled(t):
    """The product, normalised as an unfused layer would store it."""
    return (t.acc * t.row_scale).to(t.dtype)


def _rope(x, table):
    turns = torch.view_as_complex(table.float().unflatten(-1, (-1, 2)))[..., None, :]
    heads = torch.view_as_complex(x.float().unflatten(-1, (-1, turns.shape[-1], 2)))
    return torch.view_as_real(heads * turns).flatten(-3).to(x.dtype)


def _turn_as_vllm(heads, turns, halves):
    width = turns.shape[-1]
    cos, sin = turns[:, None].to(heads.dtype).chunk(2, -1)
    part = heads[..., :width]
    x, y = part.chunk(2, -1) if halves else (part[..., 0::2], part[..., 1::2])
    both = x * cos - y * sin, y * cos + x * sin
    turned = torch.cat(both, -1) if halves else torch.stack(both, -1).flatten(-2)
    return torch.cat([turned, heads[..., width:]], -1)


def _qkv_to_cache(t):
    count, kv_heads, width = t.cache.shape
    heads = (t.acc + t.bias).unflatten(-1, (-1, width))
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if hasattr(t, "q_norm"):
        q, k = F.rms_norm(q, (width,), t.q_norm, 1e-6), F.rms_norm(k, (width,), t.k_norm, 1e-6)
    q, k = (_turn_as_vllm(x, t.table[t.positions], t.halves) for x in (q, k))
    caches, is_kept = torch.zeros(2, count, kv_heads, width, dtype=q.dtype), t.slots >= 0
    caches[:, t.slots[is_kept]] = torch.stack([k, v])[:, is_kept]
    return q, *caches


def _slots(rng, shape, sizes):
    slots = rng.permutation(sizes["slots"])[: shape[0]]
    slots[2::5] = -1
    return slots


def _cached(name, table_width, halves, **norms):
    tensors = {"cache": "bf16[slots,2,128]", "slots": "i64[m]", "positions": "i64[m]"}
    return _recipe(
        recipes.qkv_to_cache,
        _qkv_to_cache,
        tensors | {"table": f"bf16[p,{table_width}]", "bias": "bf16[n]"} | norms,
        name,
        constants={"halves": halves},
        b="bf16[1024,k].T",
        sizes=sizes((1, 1024, 64), (129, 1024, 80), (1000, 1024, 336), p=300, slots=1100),
        scatters=(1, 2),
        data=_DATA | {"slots": _slots},
    )


def _residual_moments(t):
    h = t.acc + t.bias + t.residual
    variance, mean = torch.var_mean(h.float(), -1, correction=0, keepdim=True)
    return h, mean, torch.rsqrt(variance + 1e-5)


def _relu_backward(t):
    d_pre = t.acc * t.mask
    return d_pre, d_pre.sum(0)


def _gelu_backward(t):
    d_pre = _gradient(_gelu, t.pre, t.acc)
    return d_pre, d_pre.sum(0)


def _scaled_mm(t):
    y = (t.acc * t.scale_b * t.scale_a).to(t.dtype)
    return y if t.bias is None else y + t.bias


def _zero_point(t):
    t.acc = t.acc - getattr(t, "zero_point", 1) * t.column_sums
    return _scaled_mm(t)


def _scaled_mm_fp8(t):
    pre = (t.scale_a * t.scale_b * t.acc).to(t.dtype) + t.scale_c * t.c + t.bias
    y = pre.relu()
    return t.scale_d * y, y.abs().max(), t.scale_aux * pre, pre.abs().max()


def _in_blocks(x):
    blocks = x.float().unflatten(-1, (-1, 128))
    scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    return (blocks / scale).flatten(-2), scale[..., 0]


def _residual_rms(t):
    h = t.acc + t.residual
    inverse_rms = torch.rsqrt(h.float().square().mean(-1, keepdim=True) + t.eps)
    return (h, inverse_rms, h * t.weight) if hasattr(t, "weight") else (h, inverse_rms)


def _rms_backward(t):
    normed = (t.h * t.inverse_rms).to(t.dtype)
    d_h = (t.acc * t.weight - normed * t.dot / t.h.shape[-1]) * t.inverse_rms
    return d_h.to(t.dtype) + t.d_residual, (t.acc * normed).sum(0)


def _swiglu_backward(t):
    d_pre = _gradient(_swiglu, t.pre, t.acc)
    return d_pre, _swiglu(t.pre), (t.pre * d_pre).sum(-1, keepdim=True)


def _moe_swiglu(t):
    return _swiglu((_scaled(t) * t.expert_scale[t.expert]).to(t.dtype) + t.bias[t.expert])


def _moe_swiglu_backward(t):
    d_pre = _gradient(_swiglu, t.pre, (t.acc * t.router_weight).to(t.dtype))
    return d_pre, (t.acc * _swiglu(t.pre)).sum(-1, keepdim=True)


def _qkv_rope(t):
    x, width = _scaled(t) + t.bias, t.table.shape[-1]
    split = t.rotated_heads * width
    turned = torch.cat([_rope(x[..., :split], t.table), x[..., split:]], -1)
    return turned.unflatten(-1, (-1, width)).transpose(1, 2)


def _qk_norm(t):
    width = getattr(t, "head_width", 128)
    normed = F.rms_norm(t.acc.unflatten(-1, (-1, width)), (width,), eps=1e-6).flatten(-2) * t.weight
    return _rope(normed, t.table) if hasattr(t, "table") else normed


def _cross_entropy(t):
    logits, reduction = _scaled(t).float(), getattr(t, "reduction", "mean")
    loss = F.cross_entropy(logits.movedim(-1, 1), t.labels, reduction=reduction)
    return loss, logits.logsumexp(-1)


def _route(t):
    logits = t.acc + getattr(t, "bias", 0)
    scores = logits.sigmoid() if hasattr(t, "score") else logits.softmax(-1)
    ranked = (scores + getattr(t, "selection_bias", 0)).argsort(descending=True, stable=True)
    experts = ranked[:, : t.top]
    weights = scores.gather(-1, experts)
    if getattr(t, "renormalize", True):
        weights = weights / weights.sum(-1, keepdim=True)
    return weights * getattr(t, "scale", 1), experts.int()


def _router(name, experts, constants, arguments=None, **fields):
    """Its operands are quarters, so logits are tied or well apart, and no rounding decides."""
    return _recipe(
        recipes.router,
        _route,
        arguments or {},
        name,
        b=f"bf16[{experts},k].T",
        sizes=sizes((1, experts, 64), (129, experts, 80), (9000, experts, 64)),
        constants=constants,
        tolerance=EXPONENTIAL,
        **{"data": {}} | fields,
    )


def _recipe(function, plain, arguments, name=None, **fields):
    return Recipe(name or function.__name__, function, arguments, plain=plain, **fields)


_BIAS, _TILE, _PER_ROW = {"bias": "bf16[n]"}, "bf16[m,n]", "f32[m,1]"
_EXPERTS = {"b": "bf16[l,n,k].T", "grouped": True}
# These keep the default operands, quarters, which even FP8 tensor cores add up exactly.
_FP8 = {"a": "e4m3[m,k]", "b": "e4m3[n,k].T", "hair": HAIR}
_INT8 = {"a": "i8[m,k]", "b": "i8[n,k].T", "hair": HAIR}
_ANY_SCALES = {"scale_a": "f32[m|1,1]", "scale_b": "f32[n|1]"}
_ANY_FORM = {
    "scale_a": lambda rng, shape, sizes: rng.uniform(0.5, 2, (1,) if shape[0] == 129 else shape),
    "scale_b": lambda rng, shape, sizes: rng.uniform(0.5, 2, (1,) if shape[0] == 256 else shape),
    "bias": lambda rng, shape, sizes: None if sizes["m"] == 129 else _normal(rng, shape, sizes),
}
_FP8_SCALES = dict.fromkeys(("scale_a", "scale_b", "scale_d", "scale_c", "scale_aux"), "f32[]")
_LOSS = {"labels": "i64[m]", "row_scale": _PER_ROW}

# One kernel for each recipe.
CASES = [
    _recipe(
        recipes.linear,
        lambda t: t.alpha * t.acc + t.beta * t.c + t.bias,
        _BIAS | {"c": _TILE, "alpha": 0.7, "beta": -1.3},
    ),
    _recipe(recipes.linear_relu, lambda t: (t.acc + t.bias).relu(), _BIAS),
    _recipe(
        recipes.linear_relu_aux,
        lambda t: ((t.acc + t.bias).relu(), t.acc + t.bias > 0),
        _BIAS,
        data={},  # An exact product, so that the order of its sum decides no sign.
        hair=HAIR,
    ),
    _recipe(recipes.linear_gelu, lambda t: _gelu(t.acc + t.bias), _BIAS, tolerance=FAST),
    _recipe(
        recipes.linear_gelu_aux,
        lambda t: (_gelu(t.acc + t.bias), t.acc + t.bias),
        _BIAS,
        tolerance=FAST,
    ),
    _recipe(recipes.relu_backward, _relu_backward, {"mask": "bool[m,n]"}, hair=HAIR),
    _recipe(recipes.gelu_backward, _gelu_backward, {"pre": _TILE}, tolerance=EXPONENTIAL),
    _recipe(
        recipes.scaled_mm,
        _scaled_mm,
        _ANY_SCALES | {"bias": "bf16[n] or 0"},
        data=_ANY_FORM,
        **_FP8,
    ),
    _recipe(
        recipes.scaled_mm_zero_point,
        _zero_point,
        _ANY_SCALES | {"column_sums": "i32[n]", "zero_point": "i32[m|1,1]", "bias": "bf16[n] or 0"},
        data=_ANY_FORM,
        **_INT8,
    ),
    _recipe(
        recipes.scaled_mm_fp8,
        _scaled_mm_fp8,
        _FP8_SCALES | _BIAS | {"c": _TILE},
        constants={"activation": evt.relu},
        data=dict.fromkeys(_FP8_SCALES, _between(0.5, 2)),
        **_FP8,
    ),
    _recipe(
        recipes.block_fp8,
        lambda t: _in_blocks(t.acc + t.bias),
        _BIAS,
        out=(None, evt.spec("f32[blocks,m]", align=1).T),
        hair=HAIR,
    ),
    _recipe(
        recipes.swiglu_block_fp8,
        lambda t: _in_blocks(F.silu(t.acc.chunk(2, -1)[0]) * t.acc.chunk(2, -1)[1]),
        {},
        tolerance=FAST,
        hair=HAIR,
    ),
    _recipe(
        recipes.residual_rms, _residual_rms, {"residual": _TILE, "weight": "bf16[n]", "eps": 1e-5}
    ),
    _recipe(
        recipes.rms_backward,
        _rms_backward,
        {
            "h": _TILE,
            "inverse_rms": _PER_ROW,
            "weight": "bf16[n]",
            "dot": _PER_ROW,
            "d_residual": _TILE,
        },
        data=_DATA | {"dot": _between(-500, 500)},
    ),
    _recipe(
        recipes.swiglu,
        lambda t: (_swiglu(_scaled(t)), _scaled(t)),
        {"row_scale": _PER_ROW},
        constants={"keep_pre": True},
        tolerance=FAST,
    ),
    _recipe(
        recipes.swiglu_backward, _swiglu_backward, {"pre": "bf16[m,2*n]"}, tolerance=EXPONENTIAL
    ),
    _recipe(
        recipes.moe_swiglu,
        _moe_swiglu,
        {"bias": "bf16[l,n]", "row_scale": _PER_ROW, "expert_scale": "f32[l,1]"},
        tolerance=FAST,
        **_EXPERTS,
    ),
    _recipe(
        recipes.moe_swiglu_backward,
        _moe_swiglu_backward,
        {"pre": "bf16[m,2*n]", "router_weight": _PER_ROW},
        tolerance=EXPONENTIAL,
        **_EXPERTS,
    ),
    _recipe(
        recipes.rope,
        lambda t: _rope(t.acc, t.table[t.positions]),
        {"table": "f32[p,64]", "positions": "i64[m]"},
    ),
    _recipe(
        recipes.qkv_rope,
        _qkv_rope,
        {"table": "bf16[m,128]", "rotated_heads": 5, "row_scale": "f32[l,m,1]"} | _BIAS,
        a="bf16[l,m,k]",
        sizes=_SEQUENCES,
    ),
    _recipe(recipes.qk_norm, _qk_norm, {"weight": "bf16[n]", "table": "f32[m,128]"}),
    _recipe(recipes.cross_entropy, _cross_entropy, _LOSS),
    _cached("qkv_to_cache", 128, True, q_norm="bf16[128]", k_norm="bf16[128]"),
    _recipe(recipes.residual_moments, _residual_moments, {"residual": "bf16[m,n]"} | _BIAS),
    _recipe(
        recipes.layer_norm_linear,
        lambda t: ((t.acc - t.mean * t.column_sums) * t.inverse_std).to(t.dtype) + t.bias,
        {"mean": _PER_ROW, "inverse_std": _PER_ROW, "column_sums": "f32[n]"} | _BIAS,
    ),
    # Quarters, so that no rounding decides between two logits. The draws have a test of their own.
    _recipe(recipes.sample, lambda t: t.acc.argmax(-1), {"seed": 7, "temperature": 0.0}, data={}),
    _router("router", 160, {"top": 6}),
]

# The options that those leave out.
VARIANTS = [
    _router("router_of_60", 60, {"top": 4, "renormalize": False}, targets=("sm80", "sm90")),
    _router(
        "biased_router",
        64,
        {"top": 6, "score": "sigmoid"},
        {"bias": "bf16[64]", "selection_bias": "f32[64]", "scale": 2.5},
        data={"selection_bias": _between(0, 0.1)},
    ),
    _cached("cached_pairs", 128, False),
    _cached("cached_leading_halves", 64, True),
    _cached("cached_leading_pairs", 32, False),
    _recipe(
        recipes.swiglu,
        lambda t: F.silu(t.acc.chunk(2, -1)[0]) * t.acc.chunk(2, -1)[1],
        {},
        "swiglu_of_halves",
        constants={"halves": True},
        tolerance=FAST,
    ),
    _recipe(recipes.linear, lambda t: t.acc, {}, "bare", hair=HAIR),
    _recipe(recipes.linear, lambda t: t.acc * t.alpha, {"alpha": _PER_ROW}, "deferred_norm"),
    _recipe(
        recipes.scaled_mm_zero_point,
        _zero_point,
        _ANY_SCALES | {"column_sums": "i32[n]"} | _BIAS,
        "premultiplied_zero_point",
        **_INT8,
    ),
    _recipe(
        recipes.residual_rms,
        _residual_rms,
        {"residual": "bf16[l,m,n]", "eps": 0.5},
        "batched_residual_rms",
        a="bf16[l,m,k]",
        sizes=_SEQUENCES,
    ),
    _recipe(
        recipes.swiglu,
        lambda t: _clamped_swiglu(_scaled(t) + t.bias),
        {"row_scale": _PER_ROW} | _BIAS,
        "clamped_swiglu",
        constants={"clamped": True},
    ),
    _recipe(
        recipes.moe_swiglu,
        lambda t: (_clamped_swiglu(_scaled(t)), _scaled(t)),
        {"row_scale": _PER_ROW},
        "clamped_experts",
        constants={"clamped": True, "keep_pre": True},
        **_EXPERTS,
    ),
    _recipe(
        recipes.rope,
        lambda t: _rope(_scaled(t), t.table),
        {"table": "f32[m,128]", "row_scale": _PER_ROW},
        "rope_by_row",
    ),
    _recipe(
        recipes.qk_norm, _qk_norm, {"weight": "bf16[n]"}, "head_norm", constants={"head_width": 64}
    ),
    _recipe(
        recipes.cross_entropy, _cross_entropy, _LOSS, "summed_loss", constants={"reduction": "sum"}
    ),
    _recipe(
        recipes.cross_entropy,
        _cross_entropy,
        {"labels": "i64[l,m]", "row_scale": "f32[l,m,1]"},
        "batched_losses",
        constants={"reduction": "none"},
        a="bf16[l,m,k]",
        sizes=_SEQUENCES,
    ),
]

BY_NAME = {case.name: case for case in CASES}
