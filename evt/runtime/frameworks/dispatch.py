"""Finds the module of an array's framework."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

from evt.frontend.arguments.tensors import Tensor
from evt.runtime.launch import Launch

# Takes the inputs and what `out=` gave, and returns the array of each result.
Run = Callable[[Launch, Sequence[Any], Sequence[Any]], list[Any]]


def runner(framework: str | None) -> Run:
    """A framework is imported only here, once its arrays have appeared."""
    module = framework if framework in ("jax", "cupy") else "dlpack"
    run: Run = importlib.import_module(f"evt.runtime.frameworks.{module}").run
    return run


def device_of(tensor: Tensor) -> int | None:
    """The device on which a kernel would find the tensor. None if that is no GPU."""
    if tensor.framework == "jax" and tensor.device is None:
        from evt.runtime.frameworks.jax import device_of_tracer

        return device_of_tracer(tensor.owner)
    return tensor.device
