"""The scales of `_scaled_mm`, and of `_scaled_mm_v2`, which `F.scaled_mm` calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from evt.frontend.arguments.operands import scaled
from evt.inductor import aten
from evt.ir.dims import Dim
from evt.ir.dtypes import f32
from evt.ir.spec import Spec
from evt.ir.variants import SCALE_BLOCK

_TENSOR, _ROWS, _LINE_BLOCKS, _SQUARE_BLOCKS = 0, 1, 4, 5  # Of `F.ScalingType`.


class BlockScales(NamedTuple):
    node: Any
    lines: int  # The rows of a, or columns of b, in a block.
    has_k_first: bool
    # If its own axis along k is padded, another tensor of scales whose last axis is not.
    unpadded: Any = None


def scales_of(product: Any) -> list[Any]:
    """Those of a, and then those of b."""
    named = aten.arguments_of(product)
    given = [named[key] for key in ("scale_a", "scale_b") if key in named]
    return [node for x in given for node in (x if isinstance(x, list) else [x])]


def has_outer_scales(product: Any) -> bool:
    """Whether they are for whole tensors, or for rows and columns, and so multiply the sums."""
    scales, named = scales_of(product), aten.arguments_of(product)
    if not _is_plain(scales, named):
        return False
    if "recipe_a" in named:
        return {*named["recipe_a"], *named["recipe_b"]} <= {_TENSOR, _ROWS}
    m, n = _shape(product)
    pairs = zip(map(_shape, scales), ((m, 1), (1, n)), strict=True)
    return all(shape == along or set(shape) <= {1} for shape, along in pairs)


def block_scales(product: Any) -> tuple[BlockScales, BlockScales] | None:
    """Of a and of b. PyTorch has checked their shapes."""
    scales, named = scales_of(product), aten.arguments_of(product)
    if not _is_plain(scales, named) or has_outer_scales(product):
        return None
    a, b = scales
    if "recipe_a" not in named:
        m, n = _shape(product)
        return (
            BlockScales(a, 1 if _shape(a)[0] == m else SCALE_BLOCK, has_k_first=False),
            BlockScales(b, 1 if _shape(b)[1] == n else SCALE_BLOCK, has_k_first=True),
        )

    def of(node: Any, recipe: int, other: Any) -> BlockScales:
        if recipe == _LINE_BLOCKS:
            return BlockScales(node, 1, has_k_first=False)
        return BlockScales(node, SCALE_BLOCK, has_k_first=True, unpadded=other)

    (first,), (second,) = named["recipe_a"], named["recipe_b"]
    if {first, second} - {_SQUARE_BLOCKS} != {_LINE_BLOCKS}:
        return None
    return of(a, first, b), of(b, second, a)


def with_scales(matrices: Sequence[Spec], lines: Sequence[int]) -> Sequence[object]:
    """a and the parts of b, each with the spec of scales that may lie in any order."""

    def one(place: int, values: Spec, count: int) -> object:
        step = -1 if place else 1
        own = values.shape[::step][0] if count == 1 else Dim.of(f"blocks{place}")
        scales = Spec(f32, (own, Dim.of("blocks"))[::step], unit_axis=None, align=1)
        return scaled(values, scales, (count, SCALE_BLOCK)[::step])

    return list(map(one, range(len(lines)), matrices, lines)) or matrices


def _is_plain(scales: list[Any], named: dict[str, Any]) -> bool:
    """One f32 tensor for each operand, in no special order, and `a @ b` as it is written."""
    swizzles = (*named.get("swizzle_a", ()), *named.get("swizzle_b", ()))
    dtypes = [aten.value_of(node).dtype for node in scales]
    return dtypes == [torch.float32] * 2 and not any(swizzles) and not named.get("contraction_dim")


def _shape(node: Any) -> tuple[int, ...]:
    return tuple(map(aten.example, aten.value_of(node).shape))
