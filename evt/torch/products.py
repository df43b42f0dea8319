"""The products of a backward pass, which give the gradients of a and b from that of `a @ b`."""

import math
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch

from evt.call.executable import Executable
from evt.ir.product import Product
from evt.torch import groups, small_kernels


class Like(NamedTuple):
    """What the backward pass has to know of a tensor, without keeping it alive."""

    shape: Sequence[Any]
    dtype: torch.dtype
    device: torch.device
    is_transposed: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Like":
        is_transposed = tensor.ndim > 1 and bool(tensor.stride(-1) != 1)
        return cls(tensor.shape, tensor.dtype, tensor.device, is_transposed)

    def zeros(self) -> torch.Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)

    def turned(self, tensor: Any) -> Any:
        """Between the order of its axes and that of its memory."""
        return tensor.mT if self.is_transposed else tensor


class Products:
    def __init__(self, product: Product) -> None:
        self._product, self._is_grouped, self._gathers = product, product.grouped, product.gathers
        self._names = [x.name for x in product.operands]

    @cached_property
    def _grouped_kernels(self) -> list[Executable]:
        return small_kernels.grouped_products(self._product.a.dtype)

    def gradients(
        self,
        operands: Sequence[Any],
        d_acc: Any,
        likes: Sequence[Like | None],
        totals: Sequence[Any] | None,
    ) -> list[Any]:
        """For each of the product's operands that has a `Like`. b's are added to any `totals`."""
        named = dict(zip(self._names, operands, strict=True))
        a, *parts = operands[: len(self._product.matrices)]
        ends = groups.ends_of(named["offsets"], d_acc.shape[0]) if self._is_grouped else None
        rows = _places_of_rows(named["a.rows"], a.shape[0]) if self._gathers else None
        if rows is not None and any(likes[1:]):
            a = torch.nn.functional.pad(a, (0, 0, 0, 1)).index_select(0, rows)
        by_part = d_acc.split([x.shape[-1] for x in parts], -1) if len(parts) > 1 else [d_acc]

        def of_a(like: Like) -> Any:
            pairs = zip(by_part, parts, strict=True)
            if self._is_grouped:
                d_a = groups.input_gradient(self._grouped_kernels, pairs, ends)
            else:
                own = like if rows is None else like._replace(shape=(rows.shape[0], like.shape[1]))
                d_a = reduce(torch.add, [_product(x, part.mT, own) for x, part in pairs])
            return d_a if rows is None else _scattered(d_a, rows, like)

        def of_part(place: int, like: Like) -> Any:
            if self._is_grouped:
                return _grouped_product(a, by_part[place], like, ends)
            return _product(a.mT, by_part[place], like, totals and totals[1 + place])

        of_b = (like and of_part(place, like) for place, like in enumerate(likes[1:]))
        return [likes[0] and of_a(likes[0]), *of_b]


def has_shape(tensor: Any, shape: Sequence[Any]) -> bool:
    """Asking takes a fraction of the time of a view that changes nothing."""
    # Tuples compare their items before their lengths, which would guard on unrelated symbols.
    return bool(tensor.ndim == len(shape) and tensor.shape == shape)


def shaped(tensor: Any, shape: Sequence[Any]) -> Any:
    return tensor if has_shape(tensor, shape) else tensor.reshape(shape)


def _places_of_rows(rows: Any, count: Any) -> Any:
    """Those that are out of range go to one more row."""
    return rows.long().where((rows >= 0) & (rows < count), count)


def _scattered(values: Any, rows: Any, like: Like) -> Any:
    """The sum for each row, in f32 and with the same bits on every run."""
    total = values.new_zeros((like.shape[0] + 1, like.shape[1]), dtype=torch.float32)
    return total.index_put_((rows,), values.float(), accumulate=True)[:-1].to(like.dtype)


def _grouped_product(a: Any, d_acc: Any, like: Like, ends: Any) -> Any:
    """b's gradient, in the memory order of `like`."""
    if like.is_transposed:
        return groups.products_by_group(d_acc, a, ends).mT
    return groups.products_by_group(a, d_acc, ends)


def _product(left: Any, right: Any, like: Like, total: Any = None) -> Any:
    """`left @ right` in the shape and memory order of `like`, which spares autograd a copy.

    It is added to `total` in place, if that matrix is given.
    """
    if like.is_transposed:
        left, right = right.mT, left.mT
    left = left.flatten(0, -3) if left.ndim > 3 else left
    right = right.flatten(0, -3) if right.ndim > 3 else right
    if left.ndim == right.ndim == 3 and math.prod(like.shape[:-2]) == 1:
        # The sum over the batch, as part of one deeper product.
        left, right = left.movedim(0, 1).flatten(1), right.flatten(0, 1)
    product = left @ right if total is None else like.turned(total).addmm_(left, right)
    return shaped(like.turned(product), like.shape)
