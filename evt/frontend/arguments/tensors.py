"""One description for the tensors of every framework."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pycute

from evt.ir.dtypes import Array, DType
from evt.ir.spec import Spec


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


Leaf = Tensor | Spec | bool | int | float


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """`order` lists the axes from outer to inner. The default is row-major."""
    inner_first = list(range(len(shape)) if order is None else order)[::-1]
    steps = pycute.prefix_product(tuple(shape[axis] or 1 for axis in inner_first))
    return tuple(steps[inner_first.index(axis)] for axis in range(len(shape)))
