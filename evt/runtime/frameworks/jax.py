"""Launches on JAX's arrays, as an XLA custom call: the same one eagerly and under `jax.jit`."""

import ctypes
from collections.abc import Sequence
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np

from evt.backend.resources import library_dir
from evt.build.library import Library
from evt.frontend.arguments.tensors import Tensor
from evt.ir.errors import ArgumentError
from evt.runtime.frameworks import Input
from evt.runtime.launch import Launch
from evt.runtime.layout import Layout
from evt.runtime.zeros import Zeros

_HANDLER = "xla_handler.cc"
_WORKSPACE_ALIGNMENT = 256  # As in the handler.


def run(launch: Launch, inputs: Sequence[Input], out: Sequence[Tensor | None]) -> list[Any]:
    ports = [port for port, leaf in enumerate(inputs) if isinstance(leaf, Tensor)]
    arrays = [leaf.owner for leaf in inputs if isinstance(leaf, Tensor)]
    orders = [_major_to_minor(layout) for layout in launch.inputs if layout]
    types = [_type_of(result.layout) for result in launch.results]

    aliases = {}
    for index, result in enumerate(launch.results):
        if result.zeros is not Zeros.NONE:  # XLA's handler only launches, and clears no tail.
            aliases[len(arrays)] = index
            arrays.append(jax.numpy.zeros(types[index].shape, types[index].dtype))
            orders.append(_major_to_minor(result.layout))

    workspace = jax.ShapeDtypeStruct((launch.workspace_size + _WORKSPACE_ALIGNMENT,), np.uint8)
    call = jax.ffi.ffi_call(
        _registered_target(),
        (*types, workspace),
        input_layouts=orders,
        input_output_aliases=aliases,
        vmap_method="sequential",
    )
    numbers = [0 if leaf is None or isinstance(leaf, Tensor) else leaf for leaf in inputs]
    offsets = [launch.offsets[port] for port in ports] + launch.offsets[len(inputs) :]
    launch_on = partial(
        call,
        library=str(launch.launcher.library),
        name=launch.launcher.interface.name,
        arguments=np.frombuffer(launch.pack(numbers + [0] * len(types)), np.uint8),
        offsets=np.array(offsets, np.int64),
    )
    guarded = jax.custom_jvp(lambda *arrays: launch_on(*arrays))
    guarded.defjvp(_refuse_derivative)
    *results, _ = guarded(*arrays)
    return list(results)


def _refuse_derivative(primals: object, tangents: object) -> NoReturn:
    raise ArgumentError(
        "evt has gradients only for PyTorch; pass the arrays through `jax.lax.stop_gradient`, or "
        "wrap the call in a `jax.custom_vjp` of your own"
    )


def device_of_tracer(array: Any) -> int | None:
    """XLA places a traced program only later, so the first GPU stands for all of them."""
    device = jax.local_devices()[0]
    is_on_gpu = isinstance(array, jax.core.Tracer) and device.platform == "gpu"
    return int(device.local_hardware_id) if is_on_gpu else None


def _major_to_minor(layout: Layout) -> list[int]:
    return sorted(range(len(layout.shape)), key=lambda axis: -layout.strides[axis])


def _type_of(layout: Layout) -> Any:
    dtype = layout.dtype.numpy
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ArgumentError(
            f"a result is {layout.dtype}, which JAX has only with `jax_enable_x64`; turn that on, "
            "or return `.to(evt.i32)` of it"
        )
    return jax.ShapeDtypeStruct(layout.shape, dtype)


def build_handler(source: str) -> Path:
    return Library(
        "xla_handler",
        {_HANDLER: source},
        ["-cudart=none", "-w", _HANDLER, "-ldl"],
        include_dirs={Path(jax.ffi.include_dir()): f"jaxlib {version('jaxlib')}"},
        message="building the XLA handler",
    ).build()


@cache
def _registered_target() -> str:
    source = (library_dir() / "evt" / _HANDLER).read_text(encoding="utf-8")
    handler = ctypes.CDLL(str(build_handler(source))).evt_launch
    jax.ffi.register_ffi_target("evt_launch", jax.ffi.pycapsule(handler), platform="CUDA")
    return "evt_launch"
