"""Launches on PyTorch's tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from evt.call.executable import Executable
from evt.call.inputs import dtype_of
from evt.frontend.arguments.adapters import adapt
from evt.ir.dtypes import DTYPES
from evt.ir.spec import VECTOR_BYTES
from evt.runtime.launch import Launch, Result
from evt.runtime.zeros import Zeros
from evt.torch.internals import count_writes, current_stream

TORCH_DTYPES = {dtype: getattr(torch, dtype.numpy.name) for dtype in DTYPES}


def prepare(
    executable: Executable,
    values: Sequence[Any],
    out: Sequence[Any],
    fresh: frozenset[int] = frozenset(),
) -> Launch:
    """As `Executable.prepare`, but with a key that needs no adapter."""
    key = fresh, *map(_facts, values), *map(_facts, out)
    launch = executable.launches.get(key)
    if launch is None:
        names = (x.name for x in (*executable.graph.inputs, *executable.results))
        pairs = zip((*values, *out), names, strict=True)
        leaves = [None if value is None else adapt(value, name) for value, name in pairs]
        launch = executable.prepare(leaves[: len(values)], leaves[len(values) :], fresh)
        executable.launches.remember(key, launch)
    return launch


def _facts(x: Any) -> object:
    if not isinstance(x, torch.Tensor):
        return x if x is None else dtype_of(x)
    at = x.data_ptr()
    return (
        type(x),
        x.shape,
        x.stride(),
        x.dtype,
        x.get_device(),
        x.is_neg(),
        at % VECTOR_BYTES,
        not at,
    )


def run(launch: Launch, values: Sequence[Any], out: Sequence[Any]) -> list[Any]:
    """On tensors and numbers, with None for what is left out."""
    like, results = values[0], []
    for result, tensor in zip(launch.results, out, strict=True):
        if tensor is not None and result.zeros is Zeros.ALL:
            tensor.zero_()
        results.append(allocator(result, like.device)() if tensor is None else tensor)
    operands = [
        x.data_ptr() if isinstance(x, torch.Tensor) else 0 if x is None else x
        for x in (*values, *results)
    ]
    start(launch, operands, like, results)
    return results


def allocator(result: Result, device: Any) -> Callable[[], Any]:
    dtype, shape, strides, _ = result.layout
    if result.zeros is Zeros.ALL:
        return partial(torch.zeros, shape, dtype=TORCH_DTYPES[dtype], device=device)
    # This takes two thirds of the time of `torch.empty`.
    return partial(torch.empty_strided, shape, strides, dtype=TORCH_DTYPES[dtype], device=device)


def start(launch: Launch, operands: Sequence[Any], like: Any, results: Sequence[Any]) -> None:
    stream = current_stream(launch.device)
    if size := launch.workspace_size:
        # The allocator is ordered by stream, so this can be let go once the launch is queued.
        workspace = torch.empty_strided((size,), (1,), dtype=torch.uint8, device=like.device)
        launch.start(operands, workspace.data_ptr(), stream)
    else:
        launch.start(operands, 0, stream)
    count_writes(results)
