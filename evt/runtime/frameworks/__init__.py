"""Runs a launch on each framework's arrays: with its allocator, and in order on its stream.

PyTorch's has much more to it, and is in `evt.torch`.
"""

from collections.abc import Sequence
from typing import Any

from evt.frontend.arguments.tensors import Tensor

# A tensor, a number, or None for a tensor that is left out.
Input = Tensor | bool | int | float | None


def operands_of(inputs: Sequence[Input]) -> list[Any]:
    return [x.address if isinstance(x, Tensor) else 0 if x is None else x for x in inputs]


def array_of(inputs: Sequence[Input]) -> Any:
    """The array `a`, which stands for the caller's framework and device."""
    assert isinstance(inputs[0], Tensor)
    return inputs[0].owner
