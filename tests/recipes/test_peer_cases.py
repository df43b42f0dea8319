"""The cases of CUTLASS's own generator, lowered and then evaluated on the CPU."""

import numpy as np
import pytest

from tests.cases import on_targets
from tests.cases.case import assert_close, leaves

torch = pytest.importorskip("torch")

from tests.cases.peer import CASES, TRANSCENDENTAL  # noqa: E402


def test_all_29_are_there():
    assert {int(case.name[:2]) for case in CASES} == set(range(1, 30))


@on_targets(CASES)
def test_the_lowered_graph_equals_pytorch(case, target):
    kernel = case.kernel(target)
    small = [sizes for sizes in case.sizes if sizes["m"] * sizes["n"] < 5000]
    for sizes in small or case.sizes:
        inputs = case.inputs(sizes)
        results = leaves(case.call(kernel.reference, inputs))
        for actual, expected in zip(results, leaves(case.expected(inputs)), strict=True):
            assert_close(actual, expected, case.tolerance)


@pytest.mark.parametrize("case", TRANSCENDENTAL, ids=lambda case: case.name)
def test_an_error_within_the_bound_changes_no_f16_result(case):
    every_product = torch.arange(-2048, 2049, dtype=torch.float64)
    truth = case.function(every_product).numpy()
    with np.errstate(over="ignore"):
        low, high = ((truth * (1 + error)).astype(np.float16) for error in (-(2**-21), 2**-21))
    np.testing.assert_array_equal(low, high)
