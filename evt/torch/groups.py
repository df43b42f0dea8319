"""What a grouped product's backward pass does outside its kernel. In bf16 the host never waits."""

from collections.abc import Sequence
from typing import Any

import torch

from evt.call.executable import Executable
from evt.ir.spec import VECTOR_BYTES
from evt.torch import internals, op


def ends_of(offsets: Any, rows: Any) -> Any:
    """As evt's kernels read the offsets. PyTorch's would leave the tensors."""
    return offsets.clamp(0, rows).cummax(0).values.int()


def input_gradient(kernels: Sequence[Executable], pairs: Any, ends: Any) -> Any:
    """The sum of `d_acc @ b.T` over these parts, with zeros in the rows of no group."""
    totals: list[Any] = []
    for d_acc, b in pairs:
        # Only 16-bit types may lie along either axis.
        lies_well = b.itemsize == 2 and b.mT.is_contiguous() and not (_excess(b) or _excess(b.mT))
        turned = (b if lies_well else _aligned(b)).mT
        totals = op.launch(kernels[len(totals)], (_aligned(d_acc), turned, ends, *totals))
    return totals[0]


def products_by_group(left: Any, right: Any, ends: Any) -> Any:
    """`left[rows].T @ right[rows]` for the rows of each group, and zeros where it has none."""
    shape = len(ends), left.shape[1], right.shape[1]
    if 0 in (left.shape[0], *shape):
        return left.new_zeros(shape)
    product = internals.grouped_mm(_aligned(left).T, _aligned(right), ends)
    return product[:, : shape[1], : shape[2]]


def _excess(matrix: Any) -> Any:
    return -matrix.shape[-1] % (VECTOR_BYTES // matrix.itemsize)


def _aligned(matrix: Any) -> Any:
    """Contiguous, with zeros after each row up to a length that TMA can move."""
    extra = _excess(matrix)
    return (torch.nn.functional.pad(matrix, (0, extra)) if extra else matrix).contiguous()
