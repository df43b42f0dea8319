import os
import subprocess
import sys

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
