"""Launches on PyTorch's tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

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
    return start(launch, operands_of(inputs), given, array_of(inputs))


def start(launch: Launch, operands: list[Any], out: Sequence[Any], like: Any) -> list[Any]:
    """`operands` holds those of the inputs. A result that is None in `out` is allocated."""
    results = []
    for (_, layout, _, needs_zeros), tensor in zip(launch.results, out, strict=True):
        if tensor is None:
            allocate = like.new_zeros if needs_zeros else like.new_empty
            tensor = allocate(layout.shape, dtype=TORCH_DTYPES[layout.dtype])
        results.append(tensor)
        operands.append(tensor.data_ptr())

    # The allocator is ordered by stream, so the workspace can be let go once the launch is queued.
    size = launch.workspace_size
    workspace = like.new_empty(size, dtype=torch.uint8) if size else None
    # `torch.cuda.current_stream` would take longer than all the rest of a call.
    stream = torch._C._cuda_getCurrentRawStream(launch.device)
    launch.start(operands, 0 if workspace is None else workspace.data_ptr(), stream)
    torch.autograd.graph.increment_version(results)
    return results
