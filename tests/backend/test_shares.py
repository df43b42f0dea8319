"""`evt/shares.hpp` on the host, with undefined behaviour made fatal."""

import subprocess
from pathlib import Path

import pytest

from evt.backend.resources import library_dir
from evt.runtime import toolchain


@pytest.mark.nvcc
def test_every_step_of_every_tile_is_added_once(tmp_path):
    source = Path(__file__).with_name("shares_check.cu")
    checks = "-Xcompiler=-fsanitize=undefined,-fsanitize-undefined-trap-on-error"
    folders = [library_dir(), toolchain.cutlass_include_dir()]
    built = toolchain.find_nvcc().run(["-std=c++17", "-O1", checks, str(source)], tmp_path, folders)
    assert built.returncode == 0, built.stdout
    walked = subprocess.run([tmp_path / "a.out"], capture_output=True, text=True)
    assert walked.returncode == 0, walked.stdout
    assert int(walked.stdout) > 5000, "few of the schedules split anything"
