import re
import shutil
import sys

import pytest

from tests.cli.cmake_example import ROOT, build_example, call, configure, needs_cmake

pytestmark = needs_cmake

PROJECT = """\
cmake_minimum_required(VERSION 3.20)
project(test LANGUAGES CUDA)
find_package(evt CONFIG REQUIRED)
evt_add_kernel(scaled FUNCTION "my kernels.py:f" ARGUMENTS "BF16[M, K]" bf16[n,k].T TARGETS sm_90a)
evt_add_kernel(rows FUNCTION evt.recipes:linear ARGUMENTS bf16[m,64] bf16[64,512] M 1,4096)
"""


@pytest.mark.nvcc
def test_an_edit_to_an_imported_file_regenerates(tmp_path):
    source, build = tmp_path / "my project", tmp_path / "my build"
    source.mkdir()
    (source / "CMakeLists.txt").write_text(PROJECT)
    (source / "my kernels.py").write_text("from factor import X\ndef f(acc): return acc * X\n")
    (source / "factor.py").write_text("X = 3.5\n")
    configure(source, build)
    commands = call("ninja", "-C", build, "-t", "commands")
    for flag in ("-fmad=false", "--expt-relaxed-constexpr", "-DNDEBUG", "code=sm_90a"):
        assert flag in commands
    assert len(re.findall(r"code=sm_90a.* -c .*/rows_sm90_\d+x\d+\.cu", commands)) == 2

    (source / "factor.py").write_text("X = 4.5\n")
    call("ninja", "-C", build, "build.ninja")
    assert "4.5f" in (build / "evt_generated/scaled/scaled.cu").read_text()


@pytest.mark.parametrize("chosen", [None, "EVT_COMMAND", "Python3_EXECUTABLE"])
def test_it_runs_the_evt_that_printed_its_folder(run, tmp_path, monkeypatch, chosen):
    environment = tmp_path / "my env"
    record = environment / "lib/evt_compiler-1.dist-info/RECORD"
    for file in (record, environment / "bin/evt"):
        file.parent.mkdir(parents=True)
        file.write_text("../share/cmake/evt/evtConfig.cmake,,\n")
    folder = shutil.copytree(ROOT / "evt/cmake", environment / "share/cmake/evt")
    monkeypatch.syspath_prepend(environment / "lib")
    assert run("cmake-dir").stdout == f"{folder}\n"

    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(test NONE)\n"
        'find_package(evt CONFIG REQUIRED)\nlist(GET EVT_COMMAND 0 first)\nmessage("<${first}>")'
    )
    choice = [f"-D{chosen}={sys.executable}"] if chosen else []
    output = call("cmake", "-B", "build", "-G", "Ninja", f"-Devt_DIR={folder}", *choice)
    assert f"<{sys.executable if chosen else environment / 'bin/evt'}>" in output

    (folder / "evtConfig.cmake").write_text("# Of an earlier commit.")
    assert run("cmake-dir").stdout != f"{folder}\n"


@pytest.mark.kernels
def test_the_example_builds(tmp_path):
    """Its `own_kernel` has just the types, inside a kernel from CUTLASS's builders."""
    build_example(tmp_path)
    assert (tmp_path / "two_kernels").is_file()
    assert len(list(tmp_path.glob("evt_generated/linear_gelu/*_sm90_*.cu"))) > 1
    assert (tmp_path / "own_kernel").is_file()
    assert (tmp_path / "stock_tree").is_file()
