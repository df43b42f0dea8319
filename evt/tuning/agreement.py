"""Whether two kernels, which may add in different orders, gave the same result.

Two values agree if they differ by at most a tolerance times the sum of the smaller magnitude and
the result's median non-zero magnitude. The tolerance is 2^-8, or the type's epsilon if that is
larger. Integers may differ by 1 more, booleans must be equal, and one element in 10,000 is excused.
"""

import numpy as np

from evt.ir.dtypes import Array, DType, Kind

# A long sum, or a value that passed through 16 bits, is no more exact in a wider type.
_LEAST_TOLERANCE = 2**-8
# A comparison or an argmax turns a last bit into any difference, but in few elements.
_ELEMENTS_PER_OUTLIER = 10_000
_SAMPLES = 100_000


def find_disagreement(first: Array, second: Array, dtype: DType) -> str | None:
    """Words for how they differ, if rounding does not explain it."""
    bits = f"u{dtype.size}"
    differs = first.view(bits) != second.view(bits)
    if not differs.any():
        return None
    x, y = first[differs].astype(np.float64), second[differs].astype(np.float64)
    with np.errstate(invalid="ignore"):
        allowed = _allowance(np.minimum(abs(x), abs(y)) + _typical_magnitude(first), dtype)
        is_close = (abs(x - y) <= allowed) & np.isfinite(x - y)
    wrong = np.flatnonzero(~(is_close | (np.isnan(x) & np.isnan(y))))
    if len(wrong) <= first.size // _ELEMENTS_PER_OUTLIER:
        return None
    index = np.unravel_index(np.flatnonzero(differs)[wrong[0]], first.shape)
    return (
        f"in {len(wrong)} of {first.size} elements, first at {list(map(int, index))}: "
        f"{x[wrong[0]]:g} against {y[wrong[0]]:g}"
    )


def _allowance(magnitude: Array, dtype: DType) -> Array:
    if dtype.kind is Kind.FLOAT:
        one, two = np.array([1, 2], dtype.numpy).view(f"u{dtype.size}")
        epsilon = 1 / int(two - one)  # The values from 1 to 2 are evenly spaced.
        return np.asarray(magnitude * max(epsilon, _LEAST_TOLERANCE))
    return np.asarray(magnitude * _LEAST_TOLERANCE + (dtype.kind is Kind.INTEGER))


def _typical_magnitude(values: Array) -> float:
    """A sum that cancels is small, but its error is as large as that of the others."""
    places = np.random.default_rng(0).integers(values.size, size=_SAMPLES)
    sample = abs(values.flat[places].astype(np.float64))
    sample = sample[np.isfinite(sample) & (sample > 0)]
    return float(np.median(sample)) if sample.size else 0.0
