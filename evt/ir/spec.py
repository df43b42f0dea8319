"""Tensors without data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from evt.ir.dims import ONE, Dim, Shape, format_shape
from evt.ir.dtypes import DType
from evt.ir.errors import ShapeError

# The widest access to memory, and what TMA asks of addresses and strides.
VECTOR_BYTES = 16


@dataclass(frozen=True, repr=False)
class Spec:
    """What a kernel may assume of a tensor."""

    dtype: DType
    shape: Shape
    # The axis whose stride is 1. All other strides are run-time values.
    unit_axis: int | None
    # This many elements divide the address, the other strides, and the size of the unit axis.
    align: int
    # Axes that may also have size 1 in a call, and then broadcast.
    flexible: frozenset[int] = frozenset()
    # If not None, a call may leave the tensor out, and it reads as this number.
    default: float | None = None

    @classmethod
    def dense(cls, dtype: DType, shape: Shape) -> "Spec":
        """Row-major, and aligned to 16 bytes."""
        long_axes = [axis for axis, extent in enumerate(shape) if extent != ONE]
        return cls(dtype, shape, max(long_axes, default=None), VECTOR_BYTES // dtype.size)

    @property
    def T(self) -> "Spec":
        """The same memory, with the last two axes swapped."""
        last = len(self.shape) - 1
        if last < 1:
            raise ShapeError(f"{self} has no two axes to swap")
        swap = {last: last - 1, last - 1: last}
        return replace(
            self,
            shape=(*self.shape[:-2], self.shape[-1], self.shape[-2]),
            unit_axis=None if self.unit_axis is None else swap.get(self.unit_axis, self.unit_axis),
            flexible=frozenset(swap.get(axis, axis) for axis in self.flexible),
        )

    def substitute(self, sizes: Mapping[str, Dim]) -> "Spec":
        shape = tuple(size.substitute(sizes) for size in self.shape)
        has_unit_axis = self.unit_axis is not None and shape[self.unit_axis] != ONE
        return replace(self, shape=shape, unit_axis=self.unit_axis if has_unit_axis else None)

    @property
    def alignment(self) -> int:
        """In elements: `align`, less what a fixed size of the unit axis rules out."""
        if self.unit_axis is None or self.flexible:
            return 1
        extent = self.shape[self.unit_axis].constant or 0
        return math.gcd(self.align, extent, VECTOR_BYTES // self.dtype.size)

    @property
    def is_vector_aligned(self) -> bool:
        return self.alignment * self.dtype.size == VECTOR_BYTES

    def __repr__(self) -> str:
        axes = [f"{d}|1" if axis in self.flexible else d for axis, d in enumerate(self.shape)]
        transposed = len(axes) > 1 and self.unit_axis == len(axes) - 2 and self.shape[-1] != ONE
        if transposed:
            axes[-2:] = axes[:-3:-1]
        default = "" if self.default is None else f" or {self.default!r}".removesuffix(".0")
        return f"{self.dtype}{format_shape(axes)}{'.T' if transposed else ''}{default}"


@dataclass(frozen=True)
class Parameter:
    """An argument or a result. `name` is its path as the user would write it: `quant.scale`."""

    name: str
    spec: Spec
    by_value: bool = False  # A number on the host, not a tensor.
