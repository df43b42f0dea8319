"""One description for the tensors of every framework."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from evt.ir.dims import as_shape
from evt.ir.dtypes import Array, DType
from evt.ir.spec import VECTOR_BYTES, Spec


# Not frozen, since every call makes one for each argument, and a frozen one takes thrice as long.
@dataclass(slots=True, eq=False)
class Tensor:
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.
    address: int  # 0 for a framework's stand-in: a fake tensor, a meta tensor or a tracer.
    device: int | None  # The CUDA ordinal; None on the host.
    framework: str  # "torch", "jax", "cupy", "numpy" or "dlpack".
    owner: Any = field(repr=False)  # The array as it was given.
    to_host: Callable[[Any], Array] = field(default=np.asarray, repr=False)

    def numpy(self) -> Array:
        """The values on the host, as a view or a copy."""
        return self.to_host(self.owner)

    def spec(self) -> Spec:
        """The most that a kernel may assume of this tensor."""
        shape = tuple(map(int, self.shape))
        unit_axis = self._unit_axis()
        align = 1 if unit_axis is None else self._alignment(unit_axis)
        return Spec(self.dtype, as_shape(shape), unit_axis, align)

    def _unit_axis(self) -> int | None:
        shape = self.shape
        axes = range(len(shape) - 1, -1, -1)
        unit = [axis for axis in axes if self.strides[axis] == 1]
        if unit:
            # An axis of size 0 or 1 lends its stride to the next. Only the former can be inner.
            return min(unit, key=lambda axis: (shape[axis] != 0, shape[axis] == 1))
        # These strides are never used, so they may as well be those of a row-major tensor.
        if 0 in shape:
            return next(axis for axis in axes if shape[axis] != 1)
        return axes[0] if shape and shape[-1] == 1 else None

    def _alignment(self, unit_axis: int) -> int:
        multiples = [self.shape[unit_axis]]
        if 0 not in self.shape:
            axes = enumerate(zip(self.shape, self.strides, strict=True))
            multiples += [stride for axis, (size, stride) in axes if axis != unit_axis and size > 1]
            # A NumPy array only stands in for a tensor that will be allocated elsewhere.
            if self.framework != "numpy":
                multiples.append(self.address // self.dtype.size)
        return math.gcd(VECTOR_BYTES // self.dtype.size, *map(int, multiples))


Leaf = Tensor | Spec | bool | int | float


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """`order` lists the axes from outer to inner. The default is row-major."""
    strides = [0] * len(shape)
    stride = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride *= shape[axis] or 1
    return tuple(strides)


class Grouped(NamedTuple):
    """The second operand of a grouped product. Both parts are as the user gave them."""

    weights: Any
    offsets: Any


def grouped(weights: object, offsets: object) -> Grouped:
    """Stands where `b` stands, and multiplies each group of `a`'s rows by a matrix of its own.

    `weights` has shape (groups, k, n). `offsets` is an i32 vector on the device that tells where
    each group's rows end.
    """
    return Grouped(weights, offsets)
