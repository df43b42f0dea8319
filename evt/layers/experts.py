"""A whole SwiGLU expert layer for PyTorch, forward and backward.

A *slot* is one of a token's choices, numbered `token * top + choice`. The products run over the
slots in the order of their experts, and each writes its own row of a buffer. So no two blocks add
to one element, and the bits are the same on every run.
"""

from typing import Any, NamedTuple

import torch

import evt
from evt.frontend.arguments.operands import PackedWeights, Scaled, leading_tensor
from evt.ir.errors import ArgumentError
from evt.layers.checks import check_layer, tensors_of
from evt.recipes.gated import gated_backward, swiglu
from evt.recipes.quantized import swiglu_block_fp8
from evt.torch.groups import products_by_group
from evt.torch.modes import autocast
from evt.torch.sorting import sort_slots

# TMA loads rows faster than warps gather them. For so many columns, that repays a copy.
_WORTH_A_COPY, _TILE_ROWS = 8192, 128
_LONG_K = 8192


def moe(x: Any, w13: Any, w2: Any, topk_ids: Any, topk_weights: Any) -> Any:
    """The weighted sum of each token's experts. An id below 0, or past the last, is skipped.

    `x` is (..., hidden), `w13` (experts, 2 * inner, hidden) with the gate's rows first, `w2`
    (experts, hidden, inner), and the other two are (..., top). Weights may be `evt.scaled` of such
    tensors, or `evt.packed`. If `x` is `evt.scaled` too, both products are in FP8.
    """
    x, w13, w2 = autocast(x), autocast(w13), autocast(w2)
    check_layer(x, w13, w2, topk_ids, topk_weights)
    shape, weights = leading_tensor(x).shape, topk_weights.flatten()
    ids = topk_ids.reshape(-1, topk_ids.shape[-1])
    if isinstance(x, Scaled):
        x = Scaled(_as_rows(x.values), _as_rows(x.scales), x.block)
    else:
        x = _as_rows(x)
    if not _needs_gradient(x, w13, w2, weights):
        return _forward(x, _as_b(w13), _as_b(w2), _route(ids, w13), weights)[0].view(shape)
    if not all(isinstance(each, torch.Tensor) and each.itemsize == 2 for each in (x, w13, w2)):
        raise ArgumentError(
            "a tensor requires grad, but quantised experts have no gradient; call evt.torch.moe "
            "under `torch.no_grad()`"
        )
    return _Layer.apply(x, w13, w2, ids, weights).view(shape)


class _Routing(NamedTuple):
    ids: Any  # (tokens, top)
    slots: Any  # In the order of their experts. The skipped ones come last.
    tokens: Any  # Of those slots.
    ends: Any  # Of each expert's slots among them.


def _route(ids: Any, w13: Any) -> _Routing:
    return _Routing(ids, *sort_slots(ids, tensors_of(w13)[0].shape[0]))


@evt.epilogue
def swiglu_and_input(acc: Any) -> Any:
    """Kept apart, each half is a tile that TMA can move."""
    gate, up = acc.chunk(2, -1)
    return evt.silu(gate) * up, (gate, up)


@evt.epilogue
def to_slots(acc: Any, slots: Any, weights: Any = None) -> Any:
    weighted = acc if weights is None else acc * weights[slots][:, None]
    return evt.scatter(weighted, slots, acc.shape[0])


# With a long k and many rows, smaller tiles were measured to take up to half as long again.
long_to_slots = to_slots.options(
    config={"tile": (128, 256, 64), "schedule": "cooperative", "cluster": (2, 1)}
)


@evt.epilogue
def sum_of_slots(acc: Any, by_slot: Any, ids: Any, experts: Any) -> Any:
    """For a product with k = 0. The row of a skipped slot was never written."""
    for choice in range(int(ids.shape[1])):
        expert = ids[:, choice, None]
        acc = acc + evt.where((expert >= 0) & (expert < experts), by_slot[:, choice], 0)
    return acc


# Its epilogue is long, so it has to run beside a main loop. A larger tile would spill.
@evt.epilogue(config={"tile": (128, 128, 64), "schedule": "pingpong", "cluster": (2, 1)})
def expert_backward(acc: Any, pre: Any, slots: Any, weights: Any) -> Any:
    """The gradients of `pre` and of the slots' weights, and what `w2` was multiplied with."""
    weight = weights[slots][:, None]
    d_gate, d_up, hidden = gated_backward(acc * weight, *pre)
    d_weights = evt.scatter((acc * hidden).sum(-1), slots, acc.shape[0])
    return evt.stack([d_gate, d_up], -2), hidden * weight, d_weights


def _forward(
    x: Any, up: Any, down: Any, routing: _Routing, weights: Any, keep_pre: bool = False
) -> tuple[Any, Any]:
    (experts, _, width), slots = tensors_of(up)[0].shape, routing.slots.shape[0]
    copies = width >= _WORTH_A_COPY and slots >= _TILE_ROWS * experts and not isinstance(x, Scaled)
    a = x.index_select(0, routing.tokens) if copies else evt.gathered(x, routing.tokens)
    b, pre = evt.grouped(up, routing.ends), None
    if isinstance(x, Scaled):
        values, scales = swiglu_block_fp8(a, b)
        hidden = evt.scaled(values, scales, (1, 128))
    elif keep_pre:
        hidden, pre = swiglu_and_input(a, b)
    else:
        # With `out=`, no kernel is launched to zero the rows of skipped slots.
        hidden = swiglu(a, b, halves=True, out=x.new_empty((slots, width // 2), dtype=_wide(x)))
    return _by_token(hidden, down, routing, weights), pre


def _by_token(a: Any, b: Any, routing: _Routing, weights: Any) -> Any:
    """Each row of `a` times its expert's `b`, summed over the slots of each token."""
    like, (tokens, top), width = leading_tensor(a), routing.ids.shape, tensors_of(b)[0].shape[-1]
    by_slot = like.new_empty((tokens * top, width), dtype=_wide(like))
    experts, is_plain = routing.ends.shape[0], isinstance(b, torch.Tensor) and b.itemsize == 2
    is_long = is_plain and like.shape[1] >= _LONG_K and tokens * top >= 4 * _TILE_ROWS * experts
    product = long_to_slots if is_long else to_slots
    product(a, evt.grouped(b, routing.ends), routing.slots, weights, out=by_slot)
    nothing = by_slot.new_empty((tokens, 0)), by_slot.new_empty((width, 0)).T
    return sum_of_slots(*nothing, by_slot.view(tokens, top, width), routing.ids, experts)


class _Layer(torch.autograd.Function):  # type: ignore[misc]
    """It keeps x and the activation's input. No product is repeated."""

    @staticmethod
    def forward(ctx: Any, x: Any, w13: Any, w2: Any, ids: Any, weights: Any) -> Any:
        routing = _route(ids.clone(), w13)  # The caller may use that memory again.
        y, pre = _forward(x, w13.mT, w2.mT, routing, weights, keep_pre=True)
        ctx.save_for_backward(x, w13, w2, weights, *pre, *routing)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, d_y: Any) -> tuple[Any, ...]:
        x, w13, w2, weights, gate, up, *rest = ctx.saved_tensors
        routing, d_y = _Routing(*rest), d_y.contiguous()
        _, slots, tokens, ends = routing
        needs_x, needs_w13, needs_w2, *_ = ctx.needs_input_grad
        a = d_y.index_select(0, tokens) if needs_w2 else evt.gathered(d_y, tokens)
        b = evt.grouped(w2, ends)
        d_pre, hidden, d_weights = expert_backward(a, b, (gate, up), slots, weights)
        d_pre = d_pre.flatten(1)
        del gate, up
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()  # Unless the graph is retained.
        d_w2 = products_by_group(a, hidden, ends) if needs_w2 else None
        del a, hidden
        d_w13 = products_by_group(d_pre, x.index_select(0, tokens), ends) if needs_w13 else None
        d_x = _by_token(d_pre, w13, routing, None) if needs_x else None
        return d_x, d_w13, d_w2, None, d_weights.to(weights.dtype)


def _wide(values: Any) -> Any:
    """The type of their product."""
    return torch.bfloat16 if values.itemsize == 1 else values.dtype


def _as_rows(tensor: Any) -> Any:
    return tensor.reshape(-1, tensor.shape[-1]).contiguous()


def _as_b(weights: Any) -> Any:
    """From a checkpoint's (experts, n, k). Packed weights are (experts, k, n) already."""
    if isinstance(weights, Scaled):
        return evt.scaled(weights.values.mT, weights.scales.mT, weights.block.value[::-1])
    return weights if isinstance(weights, PackedWeights) else weights.mT


def _needs_gradient(*operands: Any) -> bool:
    tensors = [tensor for operand in operands for tensor in tensors_of(operand)]
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
