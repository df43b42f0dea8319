"""Configures and builds examples/cmake, with an evt that may be on the path but not installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from evt.build.toolchain import find_nvcc

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples" / "cmake"

needs_cmake = pytest.mark.skipif(
    not (shutil.which("cmake") and shutil.which("ninja")), reason="needs CMake and Ninja"
)


def call(*command):
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    path = os.pathsep.join(str(Path(folder).absolute()) for folder in (ROOT, *filter(None, given)))
    result = subprocess.run(
        list(map(str, command)),
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def configure(source, build):
    definitions = {
        "evt_DIR": call(sys.executable, "-m", "evt", "cmake-dir").strip(),
        "Python3_EXECUTABLE": sys.executable,
        "CMAKE_CUDA_COMPILER": find_nvcc().path,
    }
    options = (f"-D{name}={value}" for name, value in definitions.items())
    call("cmake", "-S", source, "-B", build, "-G", "Ninja", *options)


def build_example(build):
    configure(EXAMPLE, build)
    call("cmake", "--build", build, "--parallel", os.cpu_count())
