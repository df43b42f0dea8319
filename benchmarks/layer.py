"""A layer the size of Llama-3-8B's, without attention: four fused GEMMs against torch.compile."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import evt
from benchmarks.workloads import HEAD, SEQUENCE, random, rotate_by_head
from evt import recipes

TOKENS, HIDDEN, INNER, QUERY_HEADS, KEY_HEADS = 8192, 4096, 14336, 32, 8
ROTATED_HEADS = QUERY_HEADS + KEY_HEADS


class Layer(NamedTuple):
    """Norm weights are taken as already multiplied into the next matrix, for both contenders."""

    h: Any
    inverse_rms: Any  # What the layer before left.
    attended: Any  # Stands for attention's output.
    table: Any
    qkv: Any
    output: Any
    gate_up: Any
    down: Any


def make_layer() -> Layer:
    def weight(n: int, k: int) -> torch.Tensor:
        return random(n, k, scale=k**-0.5).T

    rows = (TOKENS // SEQUENCE, SEQUENCE)
    return Layer(
        random(*rows, HIDDEN),
        torch.ones(*rows, 1),
        random(*rows, HIDDEN),
        random(SEQUENCE, HEAD),
        weight((QUERY_HEADS + 2 * KEY_HEADS) * HEAD, HIDDEN),
        weight(HIDDEN, HIDDEN),
        weight(2 * INNER, HIDDEN),
        weight(HIDDEN, INNER),
    )


def fused(x: Layer) -> Any:
    qkv = recipes.qkv_rope(x.h, x.qkv, x.table, ROTATED_HEADS, row_scale=x.inverse_rms)
    h, inverse_rms = recipes.residual_rms(x.attended, x.output, x.h)
    hidden = recipes.swiglu(h, x.gate_up, row_scale=inverse_rms)
    return qkv, *recipes.residual_rms(hidden, x.down, h)


def kernels(x: Layer) -> list[evt.Kernel]:
    return [
        recipes.qkv_rope.lower(x.h, x.qkv, x.table, ROTATED_HEADS, row_scale=x.inverse_rms),
        recipes.residual_rms.lower(x.attended, x.output, x.h),
        recipes.swiglu.lower(x.h, x.gate_up, row_scale=x.inverse_rms),
        recipes.residual_rms.lower(x.h.new_empty(*x.h.shape[:-1], INNER), x.down, x.h),
    ]


def unfused(x: Layer) -> Any:
    qkv = rotate_by_head(F.rms_norm(x.h, (HIDDEN,)) @ x.qkv, x.table, ROTATED_HEADS)
    h = x.attended @ x.output + x.h
    gate, up = (F.rms_norm(h, (HIDDEN,)) @ x.gate_up).chunk(2, -1)
    return qkv, (F.silu(gate) * up) @ x.down + h
