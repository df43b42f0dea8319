"""The order of tiles and stream-K's split, on the host, with undefined behaviour made fatal."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from evt.backend.resources import library_dir
from evt.backend.sm90.cost_model import count_sharers
from evt.build import toolchain

pytestmark = pytest.mark.nvcc


def printed_by(name, folder, *arguments):
    source = Path(__file__).with_name(name)
    checks = "-Xcompiler=-fsanitize=undefined,-fsanitize-undefined-trap-on-error"
    includes = [library_dir(), toolchain.cutlass_include_dir()]
    built = toolchain.find_nvcc().run(["-std=c++17", "-O1", checks, str(source)], folder, includes)
    assert built.returncode == 0, built.stdout
    walked = subprocess.run([folder / "a.out", *arguments], capture_output=True, text=True)
    assert walked.returncode == 0, walked.stdout.splitlines()[-1:]
    return walked.stdout


def test_every_tile_is_taken_once(tmp_path):
    assert printed_by("tile_order_check.cu", tmp_path) == "24000"


def test_every_step_is_added_once_and_the_cost_model_knows_by_how_many(tmp_path):
    lines = printed_by("shares_check.cu", tmp_path).splitlines()
    schedules = [tuple(map(int, line.split())) for line in lines]
    assert sum(sharers > 0 for *_, sharers in schedules) > 5000, "few schedules split anything"
    tiles, clusters, depth, step, sums, sharers = np.array(schedules).T
    counted = count_sharers((tiles - 1) % clusters + 1, clusters, depth, step, sums)
    assert (counted == sharers)[depth <= 1 << 16].all()
