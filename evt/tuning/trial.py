"""Runs and times rival launches of one call, on a stream and with results of their own."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from evt.frontend.arguments.tensors import Tensor
from evt.ir.dtypes import Array
from evt.runtime import driver
from evt.runtime.frameworks import Input, operands_of
from evt.runtime.launch import Launch
from evt.runtime.layout import Layout

_B = 1  # Its place among the operands.
_MAX_COPIES = 16
_MAX_CALLS = 128
_REPLAY_MICROSECONDS = 2000
_ROUNDS = 15


@cache
def describe_card(device: int) -> str:
    """The count tells the slices of a partitioned card apart."""
    count = driver.attribute(device, "MULTIPROCESSOR_COUNT")
    return f"{driver.device_name(device)} with {count} multiprocessors"


def find_obstacle(inputs: Sequence[Input], device: int) -> str | None:
    """Why nothing can be run on these inputs now."""
    tensors = [leaf for leaf in inputs if isinstance(leaf, Tensor)]
    if any(tensor.device is None for tensor in tensors):
        return "while JAX traces the call"
    if tensors[0].framework == "torch":
        import torch

        stream = torch.cuda.current_stream(device).cuda_stream
    elif tensors[0].framework == "cupy":
        import cupy

        stream = cupy.cuda.get_current_stream(device).ptr
    else:
        return None
    with driver.on_device(device):
        status = driver.call("cuStreamIsCapturing", stream)
    is_free = status == driver.constant("CUstreamCaptureStatus", "CU_STREAM_CAPTURE_STATUS_NONE")
    return None if is_free else "while a CUDA graph is captured"


@contextmanager
def open_trial(launches: Sequence[Launch], inputs: Sequence[Input]) -> Iterator["Trial"]:
    """The inputs are only read, after all work that was queued on their device."""
    for leaf in inputs:
        if isinstance(leaf, Tensor) and leaf.framework == "jax":
            leaf.owner.block_until_ready()  # Its work may not even be queued yet.
    with driver.on_device(launches[0].device), ExitStack() as cleanup:
        driver.call("cuCtxSynchronize")
        try:
            yield Trial(launches, inputs, cleanup)
        finally:
            driver.call("cuCtxSynchronize")  # Before the memory goes.


class Trial:
    def __init__(
        self, launches: Sequence[Launch], inputs: Sequence[Input], cleanup: ExitStack
    ) -> None:
        self._launches, self._cleanup = launches, cleanup
        flags = driver.constant("CUstream_flags", "CU_STREAM_NON_BLOCKING").value
        self._stream = int(self._create("cuStreamCreate", "cuStreamDestroy", flags))
        self._workspace = self._allocate(max(launch.workspace_size for launch in launches))
        layouts = [result.layout for result in launches[0].results]
        self._results = [(layout, self._allocate_like(layout)) for layout in layouts]
        self._operands = operands_of(inputs) + [address for _, address in self._results]

    def results(self, launch: Launch) -> list[Array]:
        """What it computes, on the host. Elements that it does not write are 0."""
        for layout, address in self._results:
            if not layout.is_empty:
                low, high = layout.span
                driver.call("cuMemsetD8Async", address + low, 0, high - low, self._stream)
        launch.start(self._operands, self._workspace, self._stream)
        driver.call("cuStreamSynchronize", self._stream)
        return [_download(layout, address) for layout, address in self._results]

    def microseconds(self) -> list[float]:
        """Each launch's median time. They must have run once, since a graph cannot load them."""
        weights = self._copies_of_b()
        (pass_time,) = self._replay([self._capture(self._launches[0], weights)])
        passes = min(round(_REPLAY_MICROSECONDS / max(pass_time, 1)), _MAX_CALLS // len(weights))
        weights *= max(passes, 1)
        graphs = [self._capture(launch, weights) for launch in self._launches]

        # A power-hungry kernel slows the next one, so the order changes from round to round.
        random = np.random.default_rng(0)
        order = [int(index) for _ in range(_ROUNDS) for index in random.permutation(len(graphs))]
        times: list[list[float]] = [[] for _ in graphs]
        for index, time in zip(order, self._replay([graphs[i] for i in order]), strict=True):
            times[index].append(time / len(weights))
        return list(map(statistics.median, times))

    def _copies_of_b(self) -> list[int]:
        """In a model, other layers push the weights out of the L2 cache. Here their copies do."""
        launch, original = self._launches[0], self._operands[_B]
        layout = launch.inputs[_B]
        assert layout is not None
        if layout.is_empty:
            return [original]
        low, high = layout.span
        l2 = driver.attribute(launch.device, "L2_CACHE_SIZE")
        count = min(2 * l2 // (high - low), _MAX_COPIES - 1)
        copies = [self._allocate_like(layout) for _ in range(count)]
        for copy in copies:
            driver.call("cuMemcpyDtoDAsync", copy + low, original + low, high - low, self._stream)
        return [original, *copies]

    def _capture(self, launch: Launch, weights: Sequence[int]) -> Any:
        """A graph with a launch for each address of `b`. It has no gaps for the host's work."""
        operands = self._operands.copy()
        mode = driver.constant("CUstreamCaptureMode", "CU_STREAM_CAPTURE_MODE_RELAXED")
        driver.call("cuStreamBeginCapture", self._stream, mode)
        try:
            for address in weights:
                operands[_B] = address
                launch.start(operands, self._workspace, self._stream)
        finally:
            graph = self._create("cuStreamEndCapture", "cuGraphDestroy", self._stream)
        return self._create("cuGraphInstantiate", "cuGraphExecDestroy", graph, 0)

    def _replay(self, graphs: Sequence[Any]) -> list[float]:
        """Each one's microseconds. An untimed replay goes first, so that the host stays ahead."""
        marks = [self._create("cuEventCreate", "cuEventDestroy", 0) for _ in range(len(graphs) + 1)]
        for graph, mark in zip((graphs[0], *graphs), marks, strict=True):
            driver.call("cuGraphLaunch", graph, self._stream)
            driver.call("cuEventRecord", mark, self._stream)
        driver.call("cuStreamSynchronize", self._stream)
        return [1000 * driver.call("cuEventElapsedTime", *pair) for pair in pairwise(marks)]

    def _allocate_like(self, layout: Layout) -> int:
        low, high = layout.span
        before = -(low // 256) * 256 + layout.misalignment
        return self._allocate(before + high) + before

    def _allocate(self, size: int) -> int:
        return int(self._create("cuMemAlloc", "cuMemFree", size)) if size else 0

    def _create(self, create: str, destroy: str, *arguments: object) -> Any:
        handle = driver.call(create, *arguments)
        self._cleanup.callback(driver.call, destroy, handle)
        return handle


def _download(layout: Layout, address: int) -> Array:
    dtype = layout.dtype
    if layout.is_empty:
        return np.empty(layout.shape, dtype.numpy)
    low, high = layout.span
    memory = np.empty(high - low, np.uint8)
    driver.call("cuMemcpyDtoH", memory.ctypes.data, address + low, memory.size)
    strides = [step * dtype.size for step in layout.steps]
    return np.ndarray(layout.shape, dtype.numpy, memory, -low, strides)
