"""The settings of the calling thread that change what a call on PyTorch's tensors means."""

from typing import Any

import torch

from evt.call.inputs import Inputs
from evt.frontend.arguments.operands import Concatenated, Gathered, Grouped
from evt.frontend.arguments.tensors import Tensor
from evt.frontend.trace.source_lines import find_location
from evt.ir.errors import ArgumentError
from evt.torch import internals

_AUTOCAST_TYPES = torch.float32, torch.float16, torch.bfloat16


def is_traced() -> bool:
    """Whether a call has to be one of PyTorch's ops, since a launch would go unnoticed."""
    if torch.jit.is_tracing():
        raise ArgumentError(
            "`torch.jit.trace` cannot record an evt call; use `torch.compile`", find_location()
        )
    return internals.is_traced()


def autocast(operand: Any) -> Any:
    """`a` or `b`, as `a @ b` would take it. Dynamo follows this too."""
    if isinstance(operand, Grouped | Gathered):
        inner = autocast(operand[0])
        return operand if inner is operand[0] else type(operand)(inner, operand[1])
    if isinstance(operand, Concatenated):
        parts = tuple(autocast(part) for part in operand.parts)
        is_same = all(x is y for x, y in zip(parts, operand.parts, strict=True))
        return operand if is_same else Concatenated(parts)
    dtype = _autocast_type(operand)
    return operand if dtype is None else operand.to(dtype)


def check_autocast(inputs: Inputs) -> None:
    """An operand that comes through an adapter was out of `autocast`'s reach."""
    for name, leaf in {"a": inputs.operands["a"], **inputs.weights}.items():
        if isinstance(leaf, Tensor) and (dtype := _autocast_type(leaf.owner)):
            raise ArgumentError(
                f"autocast would turn `{name}` into {dtype}, but it comes through an adapter; "
                "convert it in the adapter, or make the call with autocast turned off",
                find_location(),
            )


def _autocast_type(operand: Any) -> Any:
    """None if it stays as it is."""
    if not isinstance(operand, torch.Tensor) or operand.dtype not in _AUTOCAST_TYPES:
        return None
    device = operand.device.type
    if device not in ("cuda", "cpu") or not torch.is_autocast_enabled(device):
        return None
    dtype = torch.get_autocast_dtype(device)
    return None if dtype == operand.dtype else dtype
