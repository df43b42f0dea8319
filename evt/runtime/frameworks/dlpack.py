"""Launches on the arrays of any other library, through DLPack.

The protocol orders the producer's work before ours, which runs on the legacy default stream. It
has no way to order ours before the producer's next, so a call waits until its kernel is done.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from evt.frontend.arguments.adapters import adapt
from evt.frontend.arguments.tensors import Tensor
from evt.ir.errors import ArgumentError
from evt.runtime import driver
from evt.runtime.frameworks import Input, array_of, operands_of
from evt.runtime.launch import Launch, Result
from evt.runtime.layout import Layout
from evt.runtime.zeros import Zeros

_LEGACY_STREAM = 1  # In CUDA and in DLPack alike.


def run(launch: Launch, inputs: Sequence[Input], out: Sequence[Tensor | None]) -> list[Any]:
    like = array_of(inputs)
    pairs = zip(launch.results, out, strict=True)
    results = [tensor or _allocate(result, like) for result, tensor in pairs]
    with driver.on_device(launch.device), ExitStack() as cleanup:
        workspace = 0
        if launch.workspace_size:
            workspace = driver.call("cuMemAlloc", launch.workspace_size)
            cleanup.callback(driver.call, "cuMemFree", workspace)
        launch.start(operands_of((*inputs, *results)), int(workspace), _LEGACY_STREAM)
        driver.call("cuStreamSynchronize", _LEGACY_STREAM)
    return [tensor.owner for tensor in results]


def _allocate(result: Result, like: Any) -> Tensor:
    layout = result.layout
    namespace = like.__array_namespace__() if hasattr(like, "__array_namespace__") else None
    dtype = getattr(namespace, layout.dtype.numpy.name, None)
    if namespace is not None and dtype is not None:
        allocate = namespace.zeros if result.zeros is Zeros.ALL else namespace.empty
        tensor = adapt(allocate(layout.shape, dtype=dtype, device=like.device), "out")
        assert isinstance(tensor, Tensor)
        if Layout(tensor.dtype, tensor.shape, tensor.strides).steps == layout.steps:
            return tensor
    raise ArgumentError(
        f"evt cannot make a row-major {type(like).__name__} of {layout.dtype} through the array "
        "API; allocate the results yourself and pass them as `out=`"
    )
