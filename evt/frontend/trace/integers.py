"""Where integers that NumPy and PyTorch hold in 64 bits are known to fit 32."""

from evt.frontend.trace.builder import current
from evt.frontend.trace.size_guards import assume_at_least, describe_size
from evt.frontend.trace.value import Value, apply_op, cast
from evt.ir.dims import Dim
from evt.ir.dtypes import DType
from evt.ir.errors import ShapeError
from evt.ir.ops import STORE_AS_I32

LARGEST_I32 = 2**31 - 1


def fits_i32(count: Dim, each: int = 1) -> bool:
    """Whether `count * each` fits. Launches check the answer."""
    sizes = current().sizes
    # A launch takes no larger size anyway.
    is_one_size = each == 1 and sizes.resolve(count).symbol is not None
    return is_one_size or assume_at_least(sizes, Dim.of(LARGEST_I32 // each), count)


def check_positions(length: Dim) -> None:
    """Refuse an axis whose coordinates would wrap."""
    if not fits_i32(length):
        raise ShapeError(
            f"positions along an axis are 32-bit integers, but this one has "
            f"{describe_size(current().sizes, length)} elements; keep its rows and columns apart"
        )


def stored_as_i32(x: Value, dtype: DType) -> Value:
    """`x`, which fits i32 and is stored so if it is returned, as a `dtype` for further math."""
    return apply_op(STORE_AS_I32, cast(x, dtype))
