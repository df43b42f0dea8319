"""`evt/ops/math.hpp` under a host compiler, with undefined behaviour made fatal."""

import ctypes
import shutil
import subprocess

import pytest

from tests.ir import math_harness as harness


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    folder = tmp_path_factory.mktemp("math")
    (folder / "cases.cpp").write_text(harness.source())
    flags = "-std=c++17 -O1 -ffp-contract=off -shared -fPIC -Wall -Wno-bool-compare -Werror"
    checks = "-fsanitize=undefined,float-cast-overflow -fsanitize-undefined-trap-on-error"
    command = ["g++", *flags.split(), *checks.split(), f"-I{harness.HEADER.parents[2]}"]
    subprocess.run([*command, "cases.cpp", "-o", "cases.so"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "cases.so"))


@pytest.mark.parametrize("case", harness.CASES, ids=str)
def test_means_what_numpy_means(library, case):
    print(harness.check(library, case, count=2**15))


def test_activations_are_right_far_from_zero(library):
    harness.check_far_tails(library)


@pytest.mark.nvcc
@pytest.mark.parametrize("architecture", [80, 90])
def test_compiles_for_the_device(architecture, tmp_path, monkeypatch):
    monkeypatch.setenv("EVT_CACHE_DIR", str(tmp_path))
    library = harness.build_for_device(architecture, architecture)
    assert "warning #" not in library.with_name("build.log").read_text()
