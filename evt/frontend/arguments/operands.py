"""What can stand for a or b in a call, and the product that it asks for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from evt.ir import product
from evt.ir.errors import ArgumentError


class Grouped(NamedTuple):
    weights: Any
    offsets: Any


def grouped(weights: object, offsets: object) -> Grouped:
    """Stands where `b` stands, and multiplies each group of `a`'s rows by a matrix of its own.

    `weights` has shape (groups, k, n). `offsets` is an i32 vector on the device that tells where
    each group's rows end.
    """
    return Grouped(weights, offsets)


class Concatenated(NamedTuple):
    parts: tuple[Any, ...]


def concatenated(parts: Sequence[object]) -> Concatenated:
    """Stands where `b` stands, and means `torch.cat(parts, -1)`, with no copy.

    So one kernel multiplies by separate weights, such as those of Q, K and V.
    """
    if not isinstance(parts, list | tuple) or not 1 <= len(parts) <= product.MAX_PARTS:
        raise ArgumentError(f"evt.concatenated takes a list of 1 to {product.MAX_PARTS} matrices")
    return Concatenated(tuple(parts))


def split_operands(a: object, b: object) -> tuple[dict[str, Any], tuple[product.Variant, ...]]:
    """What the caller gave for each of `Product.operands`, and the product's variants."""
    if isinstance(b, Grouped):
        operands, variants = split_operands(a, b.weights)
        if "offsets" in operands:
            raise ArgumentError("the weights of evt.grouped cannot be grouped themselves")
        return operands | {"offsets": b.offsets}, (*variants, product.Grouped())
    if isinstance(b, Concatenated) and len(b.parts) > 1:
        parts = {f"b[{place}]": part for place, part in enumerate(b.parts)}
        return {"a": a, **parts}, (product.Concatenated(len(parts)),)
    return {"a": a, "b": b.parts[0] if isinstance(b, Concatenated) else b}, ()
