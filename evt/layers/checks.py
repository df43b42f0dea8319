"""Refuses the arguments of an expert layer under their own names, and in a checkpoint's shapes."""

from typing import Any

import torch

from evt.frontend.arguments.operands import Block, PackedWeights, Scaled, leading_tensor
from evt.ir.errors import ArgumentError, ShapeError
from evt.ir.spec import VECTOR_BYTES
from evt.ir.variants import SCALE_BLOCK


def tensors_of(operand: Any) -> list[Any]:
    """The values, and then any scales."""
    return list(operand[:2]) if isinstance(operand, Scaled | PackedWeights) else [operand]


def check_layer(x: Any, w13: Any, w2: Any, ids: Any, weights: Any) -> None:
    given = {"x": x, "w13": w13, "w2": w2, "topk_ids": ids, "topk_weights": weights}
    for name, operand in given.items():
        rank = 3 if name[0] == "w" else max(getattr(leading_tensor(x), "ndim", 0), 1)
        may_be_quantised = name[0] == "w" or (name == "x" and isinstance(x, Scaled))
        for tensor in tensors_of(operand) if may_be_quantised else [operand]:
            if not isinstance(tensor, torch.Tensor):
                raise ArgumentError(f"`{name}` must be PyTorch's, not {type(tensor).__name__}")
            if tensor.ndim != rank:
                raise ShapeError(f"`{name}` has shape {list(tensor.shape)}, but needs {rank} axes")
        if isinstance(operand, Scaled):
            _check_scales(name, operand)
    _check_choices(list(leading_tensor(x).shape[:-1]), ids, weights)
    _check_types(x, w13, w2)
    _check_sizes(x, w13, w2)


def _check_scales(name: str, operand: Scaled) -> None:
    # Blocks of several tokens would not outlast the flattening of x's leading axes.
    allowed = [Block.ROW] if name == "x" else [Block.ROW, Block.SQUARE]
    if operand.block not in allowed:
        blocks = " or ".join(str(block.value) for block in allowed)
        raise ArgumentError(f"`{name}` takes blocks of {blocks}, not {operand.block.value}")
    shape = operand.values.shape
    block = (*[1] * len(shape), *operand.block.value)[-len(shape) :]
    wanted = [(size + step - 1) // step for size, step in zip(shape, block, strict=True)]
    if list(operand.scales.shape) != wanted:
        raise ShapeError(
            f"the scales of `{name}` are {list(operand.scales.shape)}, but must be {wanted}"
        )


def _check_choices(tokens: list[int], ids: Any, weights: Any) -> None:
    if ids.dtype not in (torch.int32, torch.int64) or not weights.is_floating_point():
        raise ArgumentError(
            f"`topk_ids` must be int32 or int64 and `topk_weights` floats, not {ids.dtype} and "
            f"{weights.dtype}; the ids come first"
        )
    if ids.shape != weights.shape or list(ids.shape[:-1]) != tokens or not ids.shape[-1]:
        raise ShapeError(
            f"`topk_ids` is {list(ids.shape)} and `topk_weights` {list(weights.shape)}, but both "
            f"must be {tokens} and then the experts of each token"
        )


def _check_types(x: Any, w13: Any, w2: Any) -> None:
    own = leading_tensor(x).dtype
    if own.itemsize > 2:
        raise ArgumentError(f"`x` is {own}; convert the layer to bf16 or f16, or use autocast")
    for name, weights in {"w13": w13, "w2": w2}.items():
        dtype = tensors_of(weights)[0].dtype
        if isinstance(x, Scaled) and (dtype.itemsize > 1 or isinstance(weights, PackedWeights)):
            raise ArgumentError(f"`x` is scaled, so `{name}` must be FP8 too; pass `x` in 16 bits")
        if own.itemsize == 2 <= dtype.itemsize and dtype != own:
            raise ArgumentError(f"`x` is {own} and `{name}` is {dtype}; convert one of them")


def _check_sizes(x: Any, w13: Any, w2: Any) -> None:
    up, down, hidden = _shape_as_shipped(w13), _shape_as_shipped(w2), leading_tensor(x).shape[-1]
    if up != [down[0], 2 * down[2], hidden] or down[1] != hidden:
        raise ShapeError(
            f"`w13` is {up} and `w2` {down}, but they must be [experts, 2 * inner, {hidden}] and "
            f"[experts, {hidden}, inner]"
        )
    aligned = [VECTOR_BYTES // tensors_of(each)[0].itemsize for each in (w13, w2)]
    factors = aligned[0], SCALE_BLOCK if isinstance(x, Scaled) else aligned[1]
    if hidden % factors[0] or down[2] % factors[1]:
        raise ShapeError(
            f"the hidden size must be a multiple of {factors[0]} and the inner size of "
            f"{factors[1]}, not {hidden} and {down[2]}; pad the weights with zeros"
        )


def _shape_as_shipped(weights: Any) -> list[int]:
    experts, rows, columns = tensors_of(weights)[0].shape
    is_packed = isinstance(weights, PackedWeights)
    return [experts, columns, 2 * rows] if is_packed else [experts, rows, columns]
