import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from evt.ir.errors import LaunchError
from evt.runtime import driver

SCRIPT = """
import evt
from evt.runtime import driver
try:
    driver.compute_capability(0)
except evt.Error as error:
    print(error)
"""


def test_without_a_gpu_the_error_says_what_still_works():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    message = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)
    assert "CUDA driver" in message and ".reference" in message


def test_bindings_that_are_newer_than_the_driver_are_named(monkeypatch):
    def absent(*_):
        raise RuntimeError('Function "cuEventElapsedTime_v2" not found')

    api = SimpleNamespace(cuEventElapsedTime=absent, cuDriverGetVersion=lambda: (0, 12040))
    monkeypatch.setattr(driver, "_api", lambda: api)
    assert driver.cuda_release() == (12, 4)
    with pytest.raises(LaunchError, match=r"install `cuda-bindings==12\.\*`"):
        driver.call("cuEventElapsedTime", 1, 2)
