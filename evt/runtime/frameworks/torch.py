"""Launches on PyTorch's tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from evt.frontend.tensors import Tensor
from evt.ir.dtypes import DTYPES
from evt.runtime.frameworks import Input, array_of, operands_of
from evt.runtime.launch import Launch

TORCH_DTYPES = {dtype: getattr(torch, dtype.numpy.name) for dtype in DTYPES}


def is_differentiated(tensor: Any) -> bool:
    is_recorded = tensor.requires_grad and torch.is_grad_enabled()
    return is_recorded or forward_ad.unpack_dual(tensor).tangent is not None


def run(launch: Launch, inputs: Sequence[Input], out: Sequence[Tensor | None]) -> list[Any]:
    given = [None if tensor is None else tensor.owner for tensor in out]
    return allocate_and_start(launch, operands_of(inputs), given, array_of(inputs))


def allocate_and_start(
    launch: Launch, operands: Sequence[Any], out: Sequence[Any], like: Any
) -> list[Any]:
    """`operands` holds those of the inputs. A result that is None in `out` is allocated."""
    results, operands = [], list(operands)
    for (_, layout, _, needs_zeros), tensor in zip(launch.results, out, strict=True):
        if tensor is None:
            allocate = like.new_zeros if needs_zeros else like.new_empty
            tensor = allocate(layout.shape, dtype=TORCH_DTYPES[layout.dtype])
        results.append(tensor)
        operands.append(tensor.data_ptr())
    start(launch, operands, results)
    return results


def start(launch: Launch, operands: Sequence[Any], results: Sequence[Any]) -> None:
    # `torch.cuda.current_stream` would add several microseconds.
    stream = torch._C._cuda_getCurrentRawStream(launch.device)
    if launch.workspace_size:
        # The allocator is ordered by stream, so this can be let go once the launch is queued.
        workspace = results[0].new_empty(launch.workspace_size, dtype=torch.uint8)
        launch.start(operands, workspace.data_ptr(), stream)
    else:
        launch.start(operands, 0, stream)
    increment_version(results)
