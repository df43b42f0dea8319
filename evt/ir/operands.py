"""What a product's operands mean: the two plain matrices that they stand for, in NumPy."""

from collections.abc import Mapping

import numpy as np

from evt.ir.dtypes import Array, convert
from evt.ir.packing import unpack
from evt.ir.product import Product
from evt.ir.variants import block_shape


def plain_matrices(product: Product, operands: Mapping[str, Array]) -> tuple[Array, Array]:
    """In f64, which holds every sum of 8-bit products exactly, and multiplies fast."""
    a, *parts = (_decoded(product, x.name, operands) for x in product.matrices)
    if product.gathers:
        a = _taken(a, operands["a.rows"], 0)
    if "b.order" in operands:
        a = _taken(a, operands["b.order"], -1)
    return a, np.concatenate(parts, -1)


def _decoded(product: Product, name: str, operands: Mapping[str, Array]) -> Array:
    values = operands[name]
    if product.packed and name != "a":
        values = unpack(product.packed, values, operands[f"{name}.scales"])
    elif block := block_shape(product.variants, name):
        rows, columns = (
            np.arange(size) // step for size, step in zip(values.shape[-2:], block, strict=True)
        )
        values = values.astype(np.float64) * operands[f"{name}.scales"][..., rows[:, None], columns]
    # Tensor cores take a widened weight in a's type.
    return (convert(values, product.a.dtype) if product.decodes else values).astype(np.float64)


def _taken(matrix: Array, indices: Array, axis: int) -> Array:
    """An index that is out of range reads zeros."""
    count, widths = matrix.shape[axis], [(0, 0)] * matrix.ndim
    widths[axis] = (0, 1)
    is_inside = (indices >= 0) & (indices < count)
    return np.pad(matrix, widths).take(np.where(is_inside, indices, count), axis)
