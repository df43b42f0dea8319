"""SwiGLU, for one matrix or for experts.

With `halves`, the first half of the columns is the gate, as checkpoints have it. That needs SM90.
Otherwise even columns are the gate: `evt.interleave(gate_weight, up_weight)` gives that order.
"""

from typing import Any

import evt


def gate_and_up(pre: Any, halves: bool = False) -> Any:
    return pre.chunk(2, -1) if halves else (pre[..., 0::2], pre[..., 1::2])


def gated(pre: Any, clamped: bool, halves: bool = False) -> Any:
    gate, up = gate_and_up(pre, halves)
    if not clamped:
        return evt.silu(gate) * up
    gate = evt.minimum(gate, 7.0)
    return gate * evt.sigmoid(1.702 * gate) * (evt.clamp(up, -7.0, 7.0) + 1)


def gated_backward(d_hidden: Any, gate: Any, up: Any) -> Any:
    """The gradients of the gate and of its operand, and the forward pass's result."""
    sigma = evt.sigmoid(gate)
    silu = gate * sigma
    return d_hidden * up * (sigma + silu * (1 - sigma)), d_hidden * silu, silu * up


@evt.epilogue
def swiglu(
    acc: Any,
    row_scale: Any = None,
    bias: Any = None,
    keep_pre: evt.Constexpr[bool] = False,
    clamped: evt.Constexpr[bool] = False,
    halves: evt.Constexpr[bool] = False,
) -> Any:
    """`silu(gate) * up`, half as wide as the product. `clamped` gives gpt-oss's form.

    With `keep_pre`, also the full-width input, which `swiglu_backward` reads.
    """
    pre = acc if row_scale is None else acc * row_scale
    if bias is not None:
        pre = pre + bias
    hidden = gated(pre, clamped, halves)
    return (hidden, pre) if keep_pre else hidden


@evt.epilogue
def swiglu_backward(acc: Any, pre: Any) -> Any:
    """The gradient of `pre`, where `acc` is that of SwiGLU's result, and two by-products.

    They are that result, for the next matrix's gradient, and the `dot` of `rms_backward`.
    """
    d_gate, d_up, hidden = gated_backward(acc, *gate_and_up(pre))
    dot = (pre[..., 0::2] * d_gate + pre[..., 1::2] * d_up).sum(-1, keepdim=True)
    return evt.stack([d_gate, d_up], -1).flatten(-2), hidden, dot


@evt.epilogue
def moe_swiglu(
    acc: Any,
    bias: Any = None,
    row_scale: Any = None,
    expert_scale: Any = None,
    keep_pre: evt.Constexpr[bool] = False,
    clamped: evt.Constexpr[bool] = False,
    halves: evt.Constexpr[bool] = False,
) -> Any:
    """`swiglu` where `b` is `evt.grouped(weights, offsets)`.

    `bias` is (experts, n). `expert_scale` dequantises, and is (experts, n) or (experts, 1).
    """
    expert = evt.group(acc)
    pre = acc if row_scale is None else acc * row_scale
    if expert_scale is not None:
        pre = pre * expert_scale[expert]
    if bias is not None:
        pre = pre + bias[expert]
    hidden = gated(pre, clamped, halves)
    return (hidden, pre) if keep_pre else hidden


@evt.epilogue
def moe_swiglu_backward(acc: Any, pre: Any, router_weight: Any) -> Any:
    """The gradients of `pre` and `router_weight`, where `acc` is that of the weighted result."""
    d_gate, d_up, hidden = gated_backward(acc * router_weight, *gate_and_up(pre))
    return evt.stack([d_gate, d_up], -1).flatten(-2), (acc * hidden).sum(-1, keepdim=True)
