"""`evt/ops/math.hpp` on the GPU. Run with `-s` to see each function's worst error."""

import ctypes

import pytest

from tests.ir import math_harness as harness

pytestmark = pytest.mark.gpu


# Code for sm_80 takes the portable FP8 conversions, whatever the card.
@pytest.fixture(scope="module", params=["native", "as_sm80"])
def library(request):
    import torch

    major, minor = torch.cuda.get_device_capability()
    card = 10 * major + minor
    virtual = card if request.param == "native" else 80
    return ctypes.CDLL(str(harness.build_for_device(virtual, card)))


@pytest.mark.parametrize("case", harness.CASES, ids=str)
def test_means_what_numpy_means(library, case):
    print(harness.check(library, case, count=2**18 if case.bound else 2**15))


def test_activations_are_right_far_from_zero(library):
    harness.check_far_tails(library)
