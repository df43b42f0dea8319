"""Every shared case, on each target that the card can run."""

import pytest

from tests.cases import CASES, on_targets
from tests.gpu.device import check_on_device

pytestmark = pytest.mark.gpu


@on_targets(CASES.values(), "sm80", "sm89", "sm90")
def test_the_kernel_matches_the_reference(case, target):
    kernel = case.kernel(target)
    for sizes in case.sizes:
        check_on_device(case, kernel, sizes)
