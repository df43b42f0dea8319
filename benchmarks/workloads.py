"""What is timed: each epilogue, its inputs, and the ways in which people compute it today."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any

import torch
import torch.nn.functional as F

import evt
from evt import recipes

Shape = tuple[int, int, int]  # m, n, k

LARGE = ((4096, 4096, 4096), (16384, 3072, 768), (8192, 14336, 4096))
DECODE = (64, 4096, 4096)
# Layers of Llama-3-8B, Llama-2-13B, Qwen2-7B and GPT-2.
MODELS = (
    (1, 6144, 4096),
    (8, 28672, 4096),
    (32, 3584, 18944),
    (192, 4096, 14336),
    (768, 13824, 5120),
    (1536, 4608, 3584),
    (6000, 5120, 13824),
    (32768, 768, 3072),
)
SEQUENCE, HEAD, EXPERTS = 2048, 128, 8


def drawn_shapes(
    seed: int | str, count: int, least: Shape = (1, 256, 128), most: Shape = (65536, 32768, 16384)
) -> tuple[Shape, ...]:
    """Each size is even in its logarithm, and n and k are multiples of 64, as models' widths are.

    Those of `WORKLOADS` judge the cost model, so whoever fits it to them has to draw others.
    """
    draw = Random(seed)

    def size(low: int, high: int, unit: int) -> int:
        return round(low * (high / low) ** draw.random() / unit) * unit

    shapes: list[Shape] = []
    while len(shapes) < count:
        m, n, k = map(size, least, most, (1, 64, 64))
        if m * n * k <= 1 << 39:
            shapes.append((m, n, k))
    return tuple(sorted(shapes))


def random(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1) -> torch.Tensor:
    return (torch.randn(shape) * scale).to(dtype)


def operands(m: int, n: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    return random(m, k), random(n, k, scale=k**-0.5).T


def cublas(x: torch.Tensor, w: torch.Tensor, *_: object) -> torch.Tensor:
    return x @ w


@dataclass(frozen=True)
class Workload:
    title: str
    epilogue: evt.Epilogue
    inputs: Callable[[int, int, int], tuple[Any, ...]]
    # The same in plain PyTorch, which torch.compile is given.
    unfused: Callable[..., Any] | None
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    shapes: tuple[Shape, ...] = (*LARGE, DECODE)
    baseline: Callable[..., Any] = cublas
    # From the inputs to the epilogue's own arguments, where they differ.
    arguments: Callable[..., tuple[Any, ...]] = lambda *inputs: inputs
    out: Callable[..., Any] = lambda *inputs: None


@evt.epilogue
def erf_gelu_aux(acc: Any, bias: Any) -> Any:
    pre = acc + bias
    return evt.gelu(pre), pre


@evt.epilogue
def logsumexp(acc: Any) -> Any:
    return evt.logsumexp(acc, -1)


def with_bias(m: int, n: int, k: int) -> tuple[Any, ...]:
    return *operands(m, n, k), random(n)


def fp8_inputs(m: int, n: int, k: int) -> tuple[Any, ...]:
    fp8, f32 = torch.float8_e4m3fn, torch.float32
    scales = random(m, 1, dtype=f32).abs(), random(1, n, dtype=f32).abs()
    return random(m, k, dtype=fp8), random(n, k, dtype=fp8).T, *scales


def expert_inputs(m: int, n: int, k: int) -> tuple[Any, ...]:
    shares = torch.arange(4, 4 + EXPERTS).cumsum(0)  # Uneven, and no multiples of a tile.
    offsets = (shares * m // shares[-1]).to(torch.int32)
    return random(m, k), random(EXPERTS, n, k, scale=k**-0.5).mT, offsets


def gate(y: torch.Tensor) -> torch.Tensor:
    return F.silu(y[..., 0::2]) * y[..., 1::2]


def unfused_gelu_aux(x: Any, w: Any, bias: Any) -> Any:
    pre = x @ w + bias
    return F.gelu(pre), pre


def unfused_residual_rms(x: Any, w: Any, residual: Any) -> Any:
    h = x @ w + residual
    return h, torch.rsqrt(h.float().square().mean(-1, keepdim=True) + 1e-6)


def unfused_block_fp8(x: Any, w: Any) -> Any:
    blocks = (x @ w).float().unflatten(-1, (-1, 128))
    scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    return (blocks / scale).to(torch.float8_e4m3fn).flatten(-2), scale.squeeze(-1)


def rotate_by_head(qkv: Any, table: Any, rotated_heads: int) -> Any:
    heads = qkv.unflatten(-1, (-1, HEAD))
    even, odd = heads[..., 0::2], heads[..., 1::2]
    cos, sin = table[:, None, 0::2], table[:, None, 1::2]
    turned = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)
    is_rotated = torch.arange(heads.shape[-2], device=qkv.device)[:, None] < rotated_heads
    return torch.where(is_rotated, turned, heads).transpose(1, 2).contiguous()


def scaled_mm(*, fast: bool, per_tensor: bool = False) -> Callable[..., Any]:
    def call(x: Any, w: Any, scale_a: Any, scale_b: Any) -> Any:
        scales = (scale_a[0, 0], scale_b[0, 0]) if per_tensor else (scale_a, scale_b)
        return torch._scaled_mm(x, w, *scales, out_dtype=torch.bfloat16, use_fast_accum=fast)

    return call


def cublaslt_gelu(x: Any, w: Any, bias: Any) -> Any:
    return torch._addmm_activation(bias, x, w, use_gelu=True)


def grouped_mm(x: Any, w: Any, offsets: Any) -> Any:
    return torch._grouped_mm(x, w, offsets)


def served(
    name: str, n: int, k: int, epilogue: evt.Epilogue, inputs: Any, **fields: Any
) -> Workload:
    """A layer of a real model, for decoding and for a prompt."""
    return Workload(name, epilogue, inputs, None, shapes=((64, n, k), (8192, n, k)), **fields)


def in_parts(w: Any, *widths: int) -> Any:
    return evt.concatenated(w.split(widths, -1))


swiglu_of_halves = evt.epilogue(partial(recipes.swiglu.__wrapped__, halves=True))


@evt.epilogue
def capped_head(acc: Any) -> Any:
    return 30 * evt.tanh(acc / 30)


def cache_inputs(m: int, n: int, k: int) -> tuple[Any, ...]:
    caches, norms = random(2, 2 * m, 8, HEAD), random(2, HEAD)
    slots, positions = torch.randperm(2 * m)[:m], torch.arange(m) % SEQUENCE
    return *operands(m, n, k), caches, slots, random(SEQUENCE, HEAD), positions, norms


def cached(title: str, *, has_norms: bool, is_batch: bool = False) -> Workload:
    """Llama-3-8B and Qwen3-8B both have 32 heads for Q, and 8 each for K and V."""

    def arguments(x: Any, w: Any, caches: Any, slots: Any, *rest: Any) -> tuple[Any, ...]:
        (table, positions, norms), parts = rest, in_parts(w, 32 * HEAD, 8 * HEAD, 8 * HEAD)
        x, slots, positions = (y[:, None] if is_batch else y for y in (x, slots, positions))
        return x, parts, caches[0], slots, table, positions, None, *(norms if has_norms else ())

    fields = {"arguments": arguments, "out": lambda x, w, caches, *_: (None, *caches)}
    return served(title, 48 * HEAD, 4096, recipes.qkv_to_cache, cache_inputs, **fields)


INTERLEAVED = {"evt, interleaved": recipes.swiglu}
# cuBLAS is several times as slow where the rows of its result are not aligned.
ALIGNED = {"cuBLAS, n rounded down": lambda x, w: x @ w[:, : w.shape[1] // 8 * 8]}
compiled_gate = torch.compile(gate, dynamic=False)

WORKLOADS = {
    "linear_gelu": Workload(
        "bias + tanh GELU",
        recipes.linear_gelu,
        with_bias,
        lambda x, w, bias: F.gelu(x @ w + bias, approximate="tanh"),
        {"cuBLASLt": cublaslt_gelu},
        shapes=(*LARGE, DECODE, *MODELS),
    ),
    "drawn": Workload(
        "bias + tanh GELU, drawn shapes",
        recipes.linear_gelu,
        with_bias,
        None,
        {"cuBLASLt": cublaslt_gelu},
        shapes=drawn_shapes(seed=3012, count=100),
    ),
    "linear_gelu_aux": Workload(
        "bias + erf GELU, input stored too", erf_gelu_aux, with_bias, unfused_gelu_aux
    ),
    "swiglu": Workload("SwiGLU", recipes.swiglu, operands, lambda x, w: gate(x @ w)),
    "residual_rms": Workload(
        "residual + sum of squares",
        recipes.residual_rms,
        lambda m, n, k: (*operands(m, n, k), random(m, n)),
        unfused_residual_rms,
    ),
    "logsumexp": Workload(
        "log-sum-exp", logsumexp, operands, lambda x, w: (x @ w).float().logsumexp(-1)
    ),
    "block_fp8": Workload(
        "1×128 block FP8", recipes.block_fp8, operands, unfused_block_fp8, shapes=LARGE[:1]
    ),
    "qkv_rope": Workload(
        "QKV + RoPE + store by head",
        recipes.qkv_rope,
        lambda m, n, k: (
            random(m // SEQUENCE, SEQUENCE, k),
            random(n, k, scale=k**-0.5).T,
            random(SEQUENCE, HEAD),
            40,
        ),
        lambda x, w, table, rotated_heads: rotate_by_head(x @ w, table, rotated_heads),
        shapes=((8192, 6144, 4096),),
    ),
    "scaled_mm": Workload(
        "FP8, row × column scales",
        recipes.scaled_mm,
        fp8_inputs,
        None,
        {"torch._scaled_mm": scaled_mm(fast=False)},
        baseline=scaled_mm(fast=False, per_tensor=True),
    ),
    "scaled_mm_fast": Workload(
        "the same, fast accumulation",
        recipes.scaled_mm.options(config={"fast_accum": True}),
        fp8_inputs,
        None,
        {"torch._scaled_mm": scaled_mm(fast=True)},
        shapes=LARGE,
        baseline=scaled_mm(fast=True, per_tensor=True),
    ),
    "moe_swiglu": Workload(
        "8 experts + SwiGLU",
        recipes.moe_swiglu,
        expert_inputs,
        None,
        {"torch._grouped_mm": lambda *inputs: compiled_gate(grouped_mm(*inputs))},
        shapes=((16384, 4096, 2048),),
        baseline=grouped_mm,
        arguments=lambda x, w, offsets: (x, evt.grouped(w, offsets)),
    ),
    "swiglu_pairs": served("SwiGLU, interleaved", 28672, 4096, recipes.swiglu, operands),
    "swiglu_halves": served(
        "SwiGLU on [gate; up]", 28672, 4096, swiglu_of_halves, operands, peers=INTERLEAVED
    ),
    "swiglu_parts": served(
        "SwiGLU on two weights",
        28672,
        4096,
        swiglu_of_halves,
        operands,
        arguments=lambda x, w: (x, in_parts(w, 14336, 14336)),
        peers=INTERLEAVED,
    ),
    "llama_qkv": cached("QKV + RoPE + paged cache", has_norms=False),
    "qwen_qkv": cached("the same with norms", has_norms=True),
    "qwen_qkv_batch": cached("the same on (m, 1, k)", has_norms=True, is_batch=True),
    "capped_head": served("soft-capped head", 50257, 768, capped_head, operands, peers=ALIGNED),
    "sample": served(
        "sampling", 128256, 4096, recipes.sample, operands, arguments=lambda x, w: (x, w, 7, 0.8)
    ),
}
