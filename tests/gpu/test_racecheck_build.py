"""With `EVT_RACECHECK`, kernels with scales count other arrivals. A wrong count would hang."""

import pytest

from tests.cases import CASES
from tests.gpu.device import check_on_device

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["scaled", "int4_few"])
def test_it_gives_the_same_results(monkeypatch, name):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-DEVT_RACECHECK")
    kernel = CASES[name].kernel("sm90")
    for sizes in CASES[name].sizes:
        check_on_device(CASES[name], kernel, sizes)
