"""Launches on PyTorch's tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from evt.frontend.arguments.tensors import Tensor
from evt.ir.dtypes import DTYPES
from evt.runtime.frameworks import Input, array_of, operands_of
from evt.runtime.launch import Launch, Result
from evt.runtime.zeros import Zeros

TORCH_DTYPES = {dtype: getattr(torch, dtype.numpy.name) for dtype in DTYPES}


def is_differentiated(tensor: Any) -> bool:
    is_recorded = tensor.requires_grad and torch.is_grad_enabled()
    return is_recorded or forward_ad.unpack_dual(tensor).tangent is not None


def run(launch: Launch, inputs: Sequence[Input], out: Sequence[Tensor | None]) -> list[Any]:
    like = array_of(inputs)
    pairs = zip(launch.results, out, strict=True)
    results = [given.owner if given else allocator(x, like.device)() for x, given in pairs]
    for result, tensor in zip(launch.results, results, strict=True):
        if result.is_given and result.zeros is Zeros.ALL:
            tensor.zero_()
    start(launch, operands_of(inputs) + [result.data_ptr() for result in results], like, results)
    return results


def allocator(result: Result, device: Any) -> Callable[[], Any]:
    dtype, shape, strides, _ = result.layout
    if result.zeros is Zeros.ALL:
        return partial(torch.zeros, shape, dtype=TORCH_DTYPES[dtype], device=device)
    # This takes two thirds of the time of `torch.empty`.
    return partial(torch.empty_strided, shape, strides, dtype=TORCH_DTYPES[dtype], device=device)


def make_check(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Tells in one step whether distinct tensors are like these in all but address and values.

    That covers class, type, device, shape, strides, `requires_grad` and the dispatch keys, which
    show lazy negation, inference mode, autocast and `torch.jit.trace`.
    """
    guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    return check


def start(launch: Launch, operands: Sequence[Any], like: Any, results: Sequence[Any]) -> None:
    # `torch.cuda.current_stream` would add several microseconds.
    stream = torch._C._cuda_getCurrentRawStream(launch.device)
    if size := launch.workspace_size:
        # The allocator is ordered by stream, so this can be let go once the launch is queued.
        workspace = torch.empty_strided((size,), (1,), dtype=torch.uint8, device=like.device)
        launch.start(operands, workspace.data_ptr(), stream)
    else:
        launch.start(operands, 0, stream)
    torch._C._increment_version(results)
