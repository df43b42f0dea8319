"""Puts two weights' rows in the order in which an epilogue can pair their columns."""

import importlib
from typing import Any

from evt.ir.errors import ArgumentError, ShapeError


def interleave(even: Any, odd: Any, dim: int = 0) -> Any:
    """A new array with `even[0], odd[0], even[1], odd[1], ...` along `dim`, in their framework.

    Do it once, to a checkpoint's gate and up weights, and to their biases. `dim` is the axis of
    output features: 0 for `nn.Linear`, 1 for experts' (experts, n, k), -1 for a (k, n) matrix.
    """
    library = _library_of(even)
    if _library_of(odd) is not library:
        raise ArgumentError("interleave needs two arrays of the same framework")
    shape = tuple(even.shape)
    if tuple(odd.shape) != shape or odd.dtype != even.dtype:
        raise ShapeError(
            f"interleave needs equal types and shapes, not {even.dtype} {shape} "
            f"and {odd.dtype} {tuple(odd.shape)}"
        )
    if not -len(shape) <= dim < len(shape):
        raise ShapeError(f"an array of shape {shape} has no dim {dim}")
    axis = dim % len(shape)
    doubled = (*shape[:axis], 2 * shape[axis], *shape[axis + 1 :])
    return library.stack([even, odd], axis=axis + 1).reshape(doubled)


def _library_of(array: Any) -> Any:
    # These two have `stack`, but do not say so through the array API.
    packages = {cls.__module__.partition(".")[0] for cls in type(array).__mro__}
    for name in packages & {"torch", "cupy"}:
        return importlib.import_module(name)
    if not hasattr(array, "__array_namespace__"):
        raise ArgumentError(f"interleave needs arrays, not {type(array).__name__}")
    return array.__array_namespace__()
