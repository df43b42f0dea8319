"""What can stand for a or b in a call, and the product that it asks for."""

from typing import Any, NamedTuple

from evt.ir import product


class Grouped(NamedTuple):
    weights: Any
    offsets: Any


def grouped(weights: object, offsets: object) -> Grouped:
    """Stands where `b` stands, and multiplies each group of `a`'s rows by a matrix of its own.

    `weights` has shape (groups, k, n). `offsets` is an i32 vector on the device that tells where
    each group's rows end.
    """
    return Grouped(weights, offsets)


def split_operands(a: object, b: object) -> tuple[dict[str, Any], tuple[product.Variant, ...]]:
    """What the caller gave for each of `Product.operands`, and the product's variants."""
    if isinstance(b, Grouped):
        return {"a": a, "b": b.weights, "offsets": b.offsets}, (product.Grouped(),)
    return {"a": a, "b": b}, ()
