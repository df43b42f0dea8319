"""Runs a launch on each framework's arrays: with its allocator, and in order on its stream."""

from collections.abc import Callable, Sequence
from typing import Any

from evt.frontend.arguments.tensors import Tensor
from evt.runtime.launch import Launch

# A tensor, a number, or None for a tensor that is left out.
Input = Tensor | bool | int | float | None
# Takes the inputs and what `out=` gave, and returns the array of each result.
Run = Callable[[Launch, Sequence[Input], Sequence[Tensor | None]], list[Any]]


def runner(framework: str) -> Run:
    """A framework is imported only here, once its arrays have appeared."""
    match framework:
        case "torch":
            from evt.runtime.frameworks.torch import run
        case "jax":
            from evt.runtime.frameworks.jax import run
        case "cupy":
            from evt.runtime.frameworks.cupy import run
        case _:
            from evt.runtime.frameworks.dlpack import run
    return run


def device_of(tensor: Tensor) -> int | None:
    """The device on which a kernel would find the tensor. None if that is no GPU."""
    if tensor.framework == "jax" and tensor.device is None:
        from evt.runtime.frameworks.jax import device_of_tracer

        return device_of_tracer(tensor.owner)
    return tensor.device


def operands_of(inputs: Sequence[Input]) -> list[Any]:
    return [x.address if isinstance(x, Tensor) else 0 if x is None else x for x in inputs]


def array_of(inputs: Sequence[Input]) -> Any:
    """The array `a`, which stands for the caller's framework and device."""
    assert isinstance(inputs[0], Tensor)
    return inputs[0].owner
