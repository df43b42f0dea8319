"""Makes arrays in the framework of one that the caller gave, and on its device."""

from typing import Any

import numpy as np

from evt.frontend.arguments.tensors import Tensor
from evt.ir.dtypes import Array
from evt.ir.spec import Spec


def from_host(values: Array, like: Tensor) -> Any:
    """`values` are row-major integers, and the result may share their memory."""
    if like.framework == "torch":
        import torch

        return torch.from_numpy(values).to(like.owner.device)
    if like.framework == "jax":
        import jax

        return jax.device_put(values, like.owner.sharding)
    if like.framework == "cupy":
        import cupy

        with like.owner.device:
            return cupy.asarray(values)
    return np.asarray(values)


def meta_tensor(spec: Spec) -> Any:
    import torch

    shape = [size.evaluate({}) for size in spec.shape]
    return torch.empty(shape, dtype=getattr(torch, spec.dtype.numpy.name), device="meta")


def transposed(leaf: Tensor | Spec) -> Any:
    """The same order in memory, with the last two axes swapped. Only JAX makes a copy."""
    if isinstance(leaf, Spec):
        return leaf.T
    swapped = leaf.owner.swapaxes(-1, -2)
    if leaf.framework != "jax":
        return swapped
    import jax
    from jax.experimental.layout import Format, Layout

    steps = (*leaf.strides[:-2], *leaf.strides[:-3:-1])
    order = sorted(range(len(steps)), key=lambda axis: -steps[axis])
    return jax.device_put(swapped, Format(Layout(tuple(order)), swapped.sharding))
