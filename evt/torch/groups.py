"""What a grouped product's backward pass does outside its kernel. In bf16 the host never waits."""

from collections.abc import Sequence
from typing import Any

import torch

from evt.call.executable import Executable
from evt.call.function import Function
from evt.call.trace import Example, Trace
from evt.compiler.options import Options
from evt.frontend.arguments.call import Signature
from evt.frontend.arguments.operands import grouped
from evt.ir.dims import as_shape
from evt.ir.dtypes import DType, i32
from evt.ir.spec import VECTOR_BYTES, Spec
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


def product_kernels(dtype: DType) -> list[Executable]:
    """For `input_gradient`: the plain grouped product, and the one that is added to a tensor."""

    def spec(*shape: str) -> Spec:
        return Spec.dense(dtype, as_shape(shape))

    def grouped_product(acc: Any, *total: Any) -> Any:
        return acc + total[0] if total else acc

    function = Function(Signature(grouped_product), Options(tf32=True))
    b = grouped(spec("l", "k", "n"), Spec.dense(i32, as_shape(("l",))))
    with internals.without_modes():
        both = (function.bind(spec("m", "k"), b, x, {}) for x in ((), (spec("m", "n"),)))
        return [Trace(function.signature, function.options, Example.of(x)).executable for x in both]


def _excess(matrix: Any) -> Any:
    return -matrix.shape[-1] % (VECTOR_BYTES // matrix.itemsize)


def _aligned(matrix: Any) -> Any:
    """Contiguous, with zeros after each row up to a length that TMA can move."""
    extra = _excess(matrix)
    return (torch.nn.functional.pad(matrix, (0, extra)) if extra else matrix).contiguous()
