"""Describes each framework's arrays as a `Tensor`.

A framework is imported only by code that already holds one of its arrays.
"""

from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from evt.frontend.arguments.tensors import Tensor, dense_strides
from evt.ir.dtypes import Array, DType, as_dtype
from evt.ir.errors import ArgumentError

# DLPack's device types, and its names for the legacy default stream and for none.
_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_CUDA_HOST, _DLPACK_CUDA_MANAGED = 1, 2, 3, 13
_DLPACK_DEFAULT_STREAM, _DLPACK_NO_STREAM = 1, -1


@cache
def _element_type(dtype: object) -> DType:
    try:
        return as_dtype(str(dtype))
    except ArgumentError as error:
        raise ArgumentError(f"{error.message}. Convert the tensor to one of these") from None


def _element_strides(array: Any) -> tuple[int, ...]:
    size = array.itemsize
    strides = tuple([stride // size for stride in array.strides])
    if sum(strides) * size != sum(array.strides):
        raise ArgumentError("the array's strides are not whole elements; pass a copy")
    return strides


def from_numpy(array: Array) -> Tensor:
    dtype = _element_type(array.dtype)
    if hasattr(array, "mask"):
        raise ArgumentError("a masked array's mask would be lost; pass its .filled(value)")
    strides = _element_strides(array)
    return Tensor(dtype, array.shape, strides, array.ctypes.data, None, "numpy", array)


def from_cupy(array: Any) -> Tensor:
    dtype, strides = _element_type(array.dtype), _element_strides(array)
    address, device = array.data.ptr, array.device.id
    return Tensor(dtype, array.shape, strides, address, device, "cupy", array, type(array).get)


def from_torch(tensor: Any, *, is_stand_in: bool = False) -> Tensor:
    if tensor.is_neg():
        raise ArgumentError("the tensor is negated lazily; pass its .resolve_neg()")
    try:
        shape, strides = tuple(tensor.shape), tensor.stride()
        is_plain = _keeps_own_memory(tensor.__class__)
        address = tensor.data_ptr() if is_plain else 0
        # The storage of a fake tensor is on no device.
        is_known = is_stand_in or is_plain or tensor.untyped_storage().device.type == "meta"
    except RuntimeError as error:
        raise ArgumentError(f"evt needs a dense tensor with memory of its own ({error})") from None
    if not is_known:
        raise ArgumentError(
            f"a {type(tensor).__name__} gives its memory a meaning of its own; pass the plain "
            "tensors inside it, or unwrap it with evt.register_adapter"
        )
    if tensor.is_cuda:
        device = tensor.get_device()
    else:
        device, address = None, 0 if tensor.is_meta else address
    if not address and is_plain and not tensor.is_meta and tensor.numel():
        raise ArgumentError("the tensor has no memory; pass its .clone()")
    dtype = _element_type(tensor.dtype)
    return Tensor(dtype, shape, strides, address, device, "torch", tensor, _torch_to_host)


@cache
def _keeps_own_memory(cls: Any) -> bool:
    import torch

    return cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _torch_to_host(tensor: Any) -> Array:
    import torch

    if tensor.is_meta or not _keeps_own_memory(tensor.__class__):
        raise ArgumentError("a fake or meta tensor has no values")
    dtype = _element_type(tensor.dtype)
    # PyTorch exports neither bf16 nor FP8 to NumPy, so the bits travel as integers.
    bits = tensor.detach().cpu().view(getattr(torch, f"int{8 * dtype.size}"))
    return np.asarray(bits.numpy().view(dtype.numpy))


def from_jax(array: Any) -> Tensor:
    dtype = _element_type(array.dtype)
    if array.is_deleted():
        raise ArgumentError("the array was deleted or donated")
    device, *others = array.devices()
    if others:
        raise ArgumentError("the array is spread over devices; call evt inside jax.shard_map")
    layout, sharding = array.format.layout, array.sharding
    strides = dense_strides(array.shape, None if layout is None else layout.major_to_minor)
    is_on_gpu = device.platform == "gpu" and sharding.memory_kind in ("device", None)
    ordinal = device.local_hardware_id if is_on_gpu else None
    return Tensor(dtype, array.shape, strides, array.unsafe_buffer_pointer(), ordinal, "jax", array)


def from_jax_tracer(tracer: Any) -> Tensor:
    """Its device is not chosen yet, and reads as None."""
    shape = tuple(tracer.shape)
    return Tensor(_element_type(tracer.dtype), shape, dense_strides(shape), 0, None, "jax", tracer)


def from_dlpack(array: Any) -> Tensor:
    """The producer orders its pending work before the legacy default stream."""
    from cuda.core.utils import StridedMemoryView

    kind, ordinal = array.__dlpack_device__()
    is_on_gpu = kind in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED)
    if not is_on_gpu and kind not in (_DLPACK_CPU, _DLPACK_CUDA_HOST):
        raise ArgumentError(f"DLPack device type {int(kind)} is neither CUDA nor the host")
    stream = _DLPACK_DEFAULT_STREAM if is_on_gpu else _DLPACK_NO_STREAM
    try:
        view = StridedMemoryView.from_dlpack(array, stream_ptr=stream)
        dtype = _element_type(view.dtype)
    except (BufferError, TypeError) as error:
        raise ArgumentError(
            f"cannot read the tensor through DLPack ({error}); pass one of PyTorch, JAX or CuPy"
        ) from None
    strides = view.strides or dense_strides(view.shape)

    def to_host(array: Any) -> Array:
        if is_on_gpu:
            return from_dlpack(_HostExport(array)).numpy()
        # By naming `view`, this function also keeps the export alive as long as the tensor.
        return _copy_host_memory(view.ptr, dtype, view.shape, strides)

    device = int(ordinal) if is_on_gpu else None
    return Tensor(dtype, view.shape, strides, view.ptr, device, "dlpack", array, to_host)


class _HostExport:
    """Asks a DLPack producer for a copy on the host."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options, dl_device=self.__dlpack_device__())


def _copy_host_memory(
    address: int, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Array:
    # `np.from_dlpack` would do, but it knows no bf16.
    if 0 in shape:
        return np.empty(shape, dtype.numpy)
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": np.dtype(f"u{dtype.size}").str,
        "shape": shape,
        "strides": tuple(stride * dtype.size for stride in strides),
    }
    return np.array(SimpleNamespace(__array_interface__=interface)).view(dtype.numpy)
