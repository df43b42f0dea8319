"""The reducers that keep several numbers as their state, compiled for the host."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from evt.backend.resources import library_dir
from evt.build import toolchain
from evt.ir.reducers import ENTROPY, SPREAD

pytestmark = [pytest.mark.nvcc, pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")]
NORMAL = np.random.default_rng(0).standard_normal(5003)
ROWS = {
    "plain": NORMAL * 3,
    "a small spread around a large mean": NORMAL * 0.05 + 1000,
    "equal": np.full(100, 1000.25),
    "all but certain": np.r_[NORMAL, 40],
    "one": [3.0],
    "masked": np.where(NORMAL > 0, NORMAL, -np.inf),
    "all masked": [-np.inf] * 9,
    "huge": [-3e38, 1, 2, *[-3e38] * 20],
    "infinite": np.r_[NORMAL, np.inf],
    "NaN": np.r_[np.nan, NORMAL],
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder, source = (
        tmp_path_factory.mktemp("reducers"),
        Path(__file__).with_name("reducers_check.cpp"),
    )
    includes = [library_dir(), toolchain.cutlass_include_dir()]
    flags = ["-std=c++17", "-O1", "-Xcompiler=-ffp-contract=off", str(source)]
    built = toolchain.find_nvcc().run(flags, folder, includes)
    assert built.returncode == 0, built.stdout
    return folder / "a.out"


@pytest.mark.parametrize("name", ROWS)
def test_they_agree_with_numpy(program, name):
    row = np.asarray(ROWS[name], np.float32).astype(np.float64)
    printed = subprocess.check_output(program, input=" ".join(map(str, row)), text=True)
    for got, reducer in zip(map(float, printed.split()), (ENTROPY, SPREAD), strict=True):
        with np.errstate(all="ignore"):
            wanted = reducer.numpy(row, (0,)).astype(np.float32)
        if np.isfinite(wanted) or reducer is ENTROPY:
            # A mean in f32 is off by half a unit, and Chan's bound grows with that over the spread.
            is_far = reducer is SPREAD and row.std() > 0
            rtol = 2e-5 + (2**-24 * abs(row.mean()) / row.std() if is_far else 0)
            np.testing.assert_allclose(got, wanted, rtol=rtol, atol=1e-6)
        else:
            assert not np.isfinite(got)
