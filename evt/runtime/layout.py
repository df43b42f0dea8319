"""Where a tensor's elements lie, relative to its address."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, Self

from evt.frontend.arguments.tensors import dense_strides
from evt.ir.binding import Extents
from evt.ir.dims import ONE
from evt.ir.dtypes import DType
from evt.ir.spec import VECTOR_BYTES, Spec


class Layout(NamedTuple):
    dtype: DType
    shape: Extents
    strides: Extents  # In elements.
    misalignment: int = 0  # The address, modulo `VECTOR_BYTES`.

    @classmethod
    def dense(cls, dtype: DType, shape: Extents) -> Self:
        """As a framework allocates it."""
        return cls(dtype, shape, dense_strides(shape))

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def steps(self) -> Extents:
        """The strides, with 0 for those that never move from one element to another."""
        if self.is_empty:
            return (0,) * len(self.shape)
        return tuple(0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def span(self) -> tuple[int, int]:
        """The first byte, and the one past the last."""
        reaches = [(n - 1) * step for n, step in zip(self.shape, self.steps, strict=True)]
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return low * self.dtype.size, (high + 1) * self.dtype.size

    def is_contiguous_along(self, axis: int) -> bool:
        return self.strides[axis] == 1 or self.shape[axis] == 1 or self.is_empty

    def is_even_along(self, axes: Iterable[int]) -> bool:
        """Whether one stride leads through all of these axes, in row-major order."""
        long_axes = [axis for axis in axes if self.shape[axis] != 1]
        return self.is_empty or all(
            self.strides[outer] == self.strides[inner] * self.shape[inner]
            for outer, inner in pairwise(long_axes)
        )

    def describe(self, spec: Spec) -> Spec:
        """`spec` with this layout's unit axis and alignment.

        Sizes of 0 and 1 are read the way that larger ones would be, so they need no new kernel.
        """
        long_axes = [axis for axis, extent in enumerate(spec.shape) if extent != ONE]
        candidates = filter(self.is_contiguous_along, long_axes)
        unit_axis = max(candidates, key=self._likelihood_as_unit_axis, default=None)
        if unit_axis is None or _is_vector_of_rows(spec, unit_axis):
            return replace(spec, unit_axis=unit_axis, align=1)
        others = (step for axis, step in enumerate(self.steps) if axis != unit_axis)
        vector, address = VECTOR_BYTES // self.dtype.size, self.misalignment // self.dtype.size
        align = math.gcd(vector, address, self.shape[unit_axis], *others)
        return replace(spec, unit_axis=unit_axis, align=align)

    def _likelihood_as_unit_axis(self, axis: int) -> tuple[bool, bool, bool, int]:
        """An inner axis of size 0 or 1 lends its stride of 1 to the next."""
        size, is_unit = self.shape[axis], self.strides[axis] == 1
        return is_unit, size != 1, is_unit and size == 0, axis


def _is_vector_of_rows(spec: Spec, unit_axis: int) -> bool:
    """Such a vector is read one element at a time, and its length changes from call to call."""
    others = (extent for axis, extent in enumerate(spec.shape) if axis != unit_axis)
    return spec.shape[unit_axis].symbol in ("l", "m") and all(
        extent == ONE or extent.symbol == "l" for extent in others
    )
