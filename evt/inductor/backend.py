"""The back end that `torch.compile` finds by the entry point, and its pass."""

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

import evt.torch  # It defines the op, which a graph from Inductor's cache calls too.
from evt.build.parallel import build_each
from evt.build.toolchain import find_nvcc
from evt.inductor import aten
from evt.inductor.heads import find_heads, replace_head
from evt.inductor.rewrite import fuse_products
from evt.inductor.search import Fusion
from evt.torch import internals

_warned: set[str] = set()


def compile_graph(
    module: Any,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """`mode` and `options` are Inductor's."""
    devices = {x.device for x in (*inputs, *module.parameters()) if isinstance(x, torch.Tensor)}
    if (obstacle := find_obstacle(devices)) is None:
        for head in find_heads(module.graph, is_on_card):
            replace_head(head)
        module.recompile()
        return internals.compile_with_inductor(module, inputs, mode, options, _fuse, _digest())
    if devices and obstacle not in _warned:
        _warned.add(obstacle)
        warnings.warn(f"evt leaves the model to Inductor, since {obstacle}", stacklevel=1)
    return internals.compile_with_inductor(module, inputs, mode, options)


# `torch.compiler.reset` calls this.
compile_graph.reset = internals.reset_cuda_graphs  # type: ignore[attr-defined]


def find_obstacle(devices: set[Any]) -> str | None:
    cards = [device for device in devices if device.type == "cuda"]
    if not cards:
        return "its tensors are not on a CUDA device"
    if other := next((x for x in cards if torch.cuda.get_device_capability(x) != (9, 0)), None):
        return f"it is for compute capability 9.0, and not {torch.cuda.get_device_name(other)}"
    return None if find_nvcc() else "it finds no nvcc; `evt doctor` says where it looked"


def _fuse(graph: Any) -> None:
    outcomes = fuse_products(graph, lambda product: is_on_card(aten.value_of(product)))
    found = (outcome.found for outcome in outcomes)
    if kernels := {x.compiled: None for x in found if isinstance(x, Fusion)}:
        build_each(lambda kernel: kernel.launcher(None), list(kernels), "compiling a graph")


def is_on_card(tensor: Any) -> bool:
    return bool(tensor.is_cuda)


@cache
def _digest() -> bytes:
    """Of all that decides what the pass does, for Inductor's cache."""
    files = sorted(Path(evt.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()
