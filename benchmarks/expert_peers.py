"""An expert layer as PyTorch, SonicMoE, DeepGEMM and vLLM compute it, the router included."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F


class Layer(NamedTuple):
    x: Any
    gate: Any
    w13: Any
    w2: Any
    bias: Any  # Of the router. It skews the routing.
    top: int


# Does all that can be done ahead, and gives the call that is timed.
Peer = Callable[[Layer], Callable[[], Any]]


def logits(layer: Layer) -> Any:
    return (layer.x @ layer.gate.T).float() + layer.bias


def route(layer: Layer) -> tuple[Any, Any]:
    weights, ids = logits(layer).softmax(-1).topk(layer.top)
    return weights / weights.sum(-1, keepdim=True), ids


def weighted_sum(y: Any, places: Any, weights: Any) -> Any:
    return (y[places] * weights[..., None]).sum(1).to(y.dtype)


def with_grouped_mm(layer: Layer) -> Any:
    (weights, ids), x = route(layer), layer.x
    in_order, slots = ids.flatten().sort()
    numbers = torch.arange(len(layer.w2), device=x.device)
    ends = torch.searchsorted(in_order, numbers, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[slots // layer.top], layer.w13.mT, ends).chunk(2, -1)
    y = torch._grouped_mm(F.silu(gate) * up, layer.w2.mT, ends)
    places = torch.empty_like(slots).scatter(0, slots, torch.arange(len(slots), device=x.device))
    return weighted_sum(y, places.view_as(ids), weights)


def sonic_moe(layer: Layer) -> Callable[[], Any]:
    from sonicmoe import moe_TC_softmax_topk_layer

    # It wants the rows of the two halves to alternate, and the experts as the last axis.
    w13 = torch.stack(layer.w13.chunk(2, 1), 2).flatten(1, 2).permute(1, 2, 0)
    arguments = layer.x, layer.gate, w13, None, layer.w2.permute(1, 2, 0), None, layer.top
    biased = partial(F.linear, bias=layer.bias.to(layer.x.dtype))

    def call() -> Any:
        # Its router takes no bias, and its entry for given routes would skip its own top-k.
        with mock.patch.object(F, "linear", biased):
            # The stream's number is ignored: it launches on the current one.
            return moe_TC_softmax_topk_layer(*arguments, 0, is_inference_mode_enabled=True)[0]

    return call


def padded_rows(layer: Layer, block: int) -> tuple[Any, Any, Any, Any]:
    """Starts each expert's rows at a multiple of `block`, and leaves the padding unwritten.

    Gives those rows, each expert's end, and each token's rows and their weights.
    """
    (weights, ids), x, experts = route(layer), layer.x, len(layer.w2)
    owners = ids.flatten().int()
    in_order, slots = owners.sort()
    counts = (owners == torch.arange(experts, device=x.device)[:, None]).sum(1)
    gaps = -counts % block
    shifts = gaps.cumsum(0) - gaps
    places = torch.arange(len(slots), device=x.device) + shifts[in_order]
    places = torch.empty_like(slots).scatter(0, slots, places).view_as(ids)
    # The host does not know the counts, so there is room for the worst routing.
    most = len(slots) + min(experts, len(slots)) * (block - 1)
    rows = x.new_empty(most // block * block, x.shape[1])
    rows[places] = x[:, None]
    return rows, (counts.cumsum(0) + shifts).int(), places, weights


def padded_swiglu(h: Any, places: Any) -> Any:
    """Skips the padding, which is most of the rows when tokens are few."""
    gate, up = h[places].chunk(2, -1)
    rows = h.new_empty(len(h), gate.shape[-1])
    rows[places] = F.silu(gate) * up
    return rows


def deep_gemm(layer: Layer) -> Callable[[], Any]:
    import deep_gemm as library

    # This is also the height of its tiles. The default, 128, is wasted on experts with few rows.
    block = 64 if len(layer.x) * layer.top < 64 * len(layer.w2) else 128
    spread, swiglu, combine = (
        torch.compile(x, dynamic=False, fullgraph=True)
        for x in (padded_rows, padded_swiglu, weighted_sum)
    )

    def product(a: Any, w: Any, ends: Any) -> Any:
        d = a.new_empty(len(a), w.shape[1])
        # Given each row's expert instead of the ends, it would also multiply the unused room.
        library.m_grouped_bf16_gemm_nt_contiguous(a, w, d, ends, use_psum_layout=True)
        return d

    def call() -> Any:
        library.set_mk_alignment_for_contiguous_layout(block)
        rows, ends, places, weights = spread(layer, block)
        inner = swiglu(product(rows, layer.w13, ends), places)
        return combine(product(inner, layer.w2, ends), places, weights)

    return call


def vllm(layer: Layer) -> Callable[[], Any]:
    from vllm.model_executor.layers.fused_moe import fused_experts

    def call() -> Any:
        weights, ids = route(layer)
        return fused_experts(layer.x, layer.w13, layer.w2, weights, ids.int())

    return call


PEERS: dict[str, Peer] = {"SonicMoE": sonic_moe, "DeepGEMM": deep_gemm, "vLLM": vllm}
