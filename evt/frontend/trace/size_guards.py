"""Answers questions about run-time sizes while tracing, and leaves a guard for each answer."""

from evt.ir.dims import Dim, Shape, format_shape
from evt.ir.errors import TraceError
from evt.ir.sizes import PRODUCT_SIZES, Sizes


def is_at_least(sizes: Sizes, left: Dim, right: Dim) -> bool | None:
    """Whether `left >= right`. None if neither the symbols nor the examples tell."""
    difference = sizes.resolve(left - right)
    if difference.is_nonnegative:
        return True
    if (-difference).is_positive:
        return False
    example = sizes.example(difference)
    if example is None:
        return None
    if example >= 0:
        sizes.require(left, ">=", right)
    else:
        sizes.require(right, ">=", left + 1)
    return example >= 0


def assume_at_least(sizes: Sizes, left: Dim, right: Dim) -> bool:
    """Whether `left >= right`, which is taken to hold where nothing tells."""
    answer = is_at_least(sizes, left, right)
    return sizes.require(left, ">=", right) if answer is None else answer


def is_equal(sizes: Sizes, left: Dim, right: Dim) -> bool | None:
    """Whether `left == right`. None if neither the symbols nor the examples tell."""
    difference = sizes.resolve(left - right)
    if difference.is_positive or (-difference).is_positive:
        return False
    example = sizes.example(difference)
    if example is None:
        return None
    if example == 0:
        return sizes.unify(left, right)
    smaller, larger = (left, right) if example < 0 else (right, left)
    sizes.require(larger, ">=", smaller + 1)
    return False


def fix(sizes: Sizes, size: Dim, purpose: str) -> int:
    """The size as a number, at the price of a kernel that takes no other."""
    number = sizes.specialize(size)
    if number is None:
        raise TraceError(
            f"{purpose} needs the value of {sizes.resolve(size)}, which is known only at launch; "
            "give that size as a number in its spec, or lower with real arrays"
        )
    return number


def describe(sizes: Sizes, shape: Shape) -> str:
    """A shape in the user's terms, such as `[m=128, 64]`."""
    return format_shape(describe_size(sizes, size) for size in sizes.shape(shape))


def describe_size(sizes: Sizes, size: Dim) -> str:
    example = sizes.example(size)
    if example is None:
        return str(size)
    return f"{size}={example}" if size.symbol in PRODUCT_SIZES else str(example)
