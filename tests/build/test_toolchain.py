"""Finding the tools, and a small build with the real ones."""

import ctypes
from pathlib import Path
from types import SimpleNamespace

import pytest

from evt.build import toolchain
from evt.build.library import build
from evt.build.nvcc_log import spill_bytes
from evt.ir.errors import BuildError, LaunchError

SOURCE = """
#include "math.h"
#include "evt/twice.hpp"
#include <cutlass/version.h>
#include <math.h>

__global__ void __maxnreg__(24) spills(float* p) {
  float kept[64];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) kept[i] = ((float volatile*)p)[i];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) ((float volatile*)p)[i] = kept[63 - i];
}

extern "C" int hidden() { return 0; }
extern "C" __attribute__((visibility("default"))) int answer() { return twice(HALF); }
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EVT_CACHE_DIR", str(tmp_path / "a cache, 100% $MINE"))


def sources(source):
    includes = {"evt/twice.hpp": "inline int twice(int x) { return 2 * x; }  // β"}
    return SimpleNamespace(name="math", source=source, header="#define HALF 21", includes=includes)


@pytest.mark.nvcc
def test_a_real_library_loads_and_reports_its_spills():
    path = build(sources(SOURCE), "90a")
    library = ctypes.CDLL(str(path))
    assert library.answer() == 42
    assert not hasattr(library, "hidden")
    assert spill_bytes(path) > 0


@pytest.mark.nvcc
def test_a_real_error_is_shown():
    with pytest.raises(BuildError, match=r'math\.cu\(1\): error: identifier "nonsense"'):
        build(sources("__global__ void kernel() { nonsense(); }"), "80")


def test_the_wheels_headers_are_found_beside_our_own_folder(monkeypatch):
    monkeypatch.delenv("CUTLASS_PATH", raising=False)
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    assert (toolchain.cutlass_include_dir() / "cute" / "tensor.hpp").is_file()


def test_cutlass_path_is_a_checkout_or_its_include_folder(tmp_path, monkeypatch):
    include = tmp_path / "include"
    monkeypatch.setenv("CUTLASS_PATH", str(tmp_path))
    with pytest.raises(BuildError, match="CUTLASS_PATH"):
        toolchain.cutlass_include_dir()

    (include / "cutlass").mkdir(parents=True)
    (include / "cutlass" / "cutlass.h").touch()
    assert toolchain.cutlass_include_dir() == include
    monkeypatch.setenv("CUTLASS_PATH", str(include))
    assert toolchain.cutlass_include_dir() == include


def test_a_broken_nvcc_is_named(tmp_path, monkeypatch):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho libnvvm is missing; exit 1")
    nvcc.chmod(0o700)
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildError, match="libnvvm is missing"):
        toolchain.find_nvcc()


def nvcc_of_release(folder, release):
    nvcc = folder / release / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text(f"#!/bin/sh\necho Cuda compilation tools, release {release}, V{release}.1")
    nvcc.chmod(0o700)
    return nvcc


@pytest.mark.parametrize("release", ["9.2", "11.8", "12.3"])
def test_an_old_nvcc_is_refused_unless_there_is_a_newer(tmp_path, monkeypatch, release):
    finder = "cuda.pathfinder.find_nvidia_binary_utility"
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.setenv("PATH", str(nvcc_of_release(tmp_path, release).parent))
    monkeypatch.setattr(finder, lambda _: None)
    with pytest.raises(BuildError, match=f"needs nvcc 12.4 or later, but found {release}"):
        build(sources(""), "80")

    monkeypatch.setattr(finder, lambda _: str(nvcc_of_release(tmp_path, "12.10")))
    assert toolchain.find_nvcc().run([], tmp_path).args == [str(tmp_path / "12.10" / "nvcc")]


@pytest.mark.parametrize(
    ("nvcc", "oldest", "too_old", "message"),
    [
        ("12.9", (12, 0), (11, 8), "needs one for CUDA 12 or later"),
        ("13.2", (13, 0), (12, 9), "nvcc 13.2.*CUDACXX at an nvcc of CUDA 12"),
    ],
)
def test_the_driver_must_be_of_nvccs_major_release(
    tmp_path, monkeypatch, nvcc, oldest, too_old, message
):
    monkeypatch.setenv("CUDACXX", str(nvcc_of_release(tmp_path, nvcc)))
    toolchain.check_driver(oldest)
    with pytest.raises(LaunchError, match=message):
        toolchain.check_driver(too_old)
