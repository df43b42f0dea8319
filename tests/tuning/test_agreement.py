import numpy as np
import pytest

import evt
from evt.ir.dtypes import convert
from evt.tuning.agreement import find_disagreement


def two_sums(dtype):
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(s, np.float32) for s in ((150, 512), (512, 200)))
    sums = a @ b, a[:, :100] @ b[:100] + a[:, 100:] @ b[100:]
    return [convert(x > 0 if dtype is evt.bool else x, dtype) for x in sums]


@pytest.mark.parametrize("dtype", [evt.f32, evt.f16, evt.bf16, evt.e4m3, evt.i8, evt.i32, evt.bool])
def test_the_order_of_a_sum_passes_and_a_lost_column_does_not(dtype):
    first, second = two_sums(dtype)
    assert find_disagreement(first, second, dtype) is None
    second[:, -1] = 0
    assert "199]" in find_disagreement(first, second, dtype)


@pytest.mark.parametrize(
    ("x", "y", "agree"),
    [(np.nan, -np.nan, True), (0.0, -0.0, True), (np.nan, 1, False), (np.inf, -np.inf, False)],
)
def test_special_values(x, y, agree):
    first, second = np.array(x, np.float32), np.array(y, np.float32)
    assert (find_disagreement(first, second, evt.f32) is None) == agree
