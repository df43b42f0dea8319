"""Random numbers that depend only on a seed and on the element's position.

With the last steps of SplitMix64 as `wide`, and those of MurmurHash3 as `narrow`, a row's key is
`wide(wide(seed) + row)`. An element's bits are `narrow(narrow(low + column) ^ high)` of the key's
halves, and its number is `(bits % 2**23 + 0.5) / 2**23`.
"""

from functools import partial

from evt.frontend.ops.indexing import iota
from evt.frontend.ops.views import expand, shape_of
from evt.frontend.trace.size import as_size
from evt.frontend.trace.value import Value, ValueLike, apply_op, as_value, cast, operation
from evt.ir import OPS
from evt.ir.dtypes import Kind, i32, i64
from evt.ir.errors import TraceError

_BITS = 23  # With the half that is added, all that a float holds.
_scramble = partial(apply_op, OPS["scramble"])


@operation
def random(x: Value, seed: ValueLike) -> Value:
    """Uniform numbers strictly between 0 and 1, in the shape of `x`.

    Each depends only on the integer `seed` and on its element's row and column, where the row
    counts all leading axes. A tensor of seeds broadcasts against `x`.
    """
    x, seed = as_value(x), as_value(seed)
    if seed.dtype.kind is not Kind.INTEGER:
        raise TraceError(f"a seed is an integer or a tensor of integers, not {seed.dtype}")
    row = cast(as_value(0), i64)
    for axis, size in enumerate(shape_of(x)[:-1]):
        row = row * as_size(size) + iota(x, axis)
    # A thread works out a row's key once, and then needs only 32 bits for each element.
    key = _scramble(_scramble(cast(seed, i64)) + row)
    column = iota(x, -1) if x.ndim else 0
    bits = _scramble(_scramble(cast(key, i32) + column) ^ cast(key >> 32, i32))
    return +expand(((bits & (2**_BITS - 1)) + 0.5) * 2.0**-_BITS, x.shape)
