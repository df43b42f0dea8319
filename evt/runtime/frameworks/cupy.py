"""Launches on CuPy's arrays."""

from collections.abc import Sequence
from typing import Any

import cupy

from evt.frontend.arguments.tensors import Tensor
from evt.runtime.frameworks import Input, operands_of
from evt.runtime.launch import Launch
from evt.runtime.zeros import Zeros


def run(launch: Launch, inputs: Sequence[Input], out: Sequence[Tensor | None]) -> list[Any]:
    with cupy.cuda.Device(launch.device):
        results: list[Any] = []
        for (_, layout, _, zeros), tensor in zip(launch.results, out, strict=True):
            allocate = cupy.zeros if zeros is Zeros.ALL else cupy.empty
            results.append(tensor.owner if tensor else allocate(layout.shape, layout.dtype.numpy))
        # The pool is ordered by stream, so the workspace can be let go once the launch is queued.
        workspace = cupy.cuda.alloc(launch.workspace_size)
        operands = operands_of(inputs) + [result.data.ptr for result in results]
        launch.start(operands, workspace.ptr, cupy.cuda.get_current_stream().ptr)
    return results
