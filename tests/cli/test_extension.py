"""examples/torch_extension, as far as it can be built with a PyTorch that has no CUDA to link."""

import runpy
import shutil
from pathlib import Path

import pytest

from evt.build.toolchain import find_nvcc
from tests.cli.cmake_example import ROOT


@pytest.mark.kernels
def test_its_sources_compile_with_pytorchs_flags(tmp_path, monkeypatch):
    extensions = pytest.importorskip("torch.utils.cpp_extension")
    monkeypatch.chdir(shutil.copytree(ROOT / "examples/torch_extension", tmp_path / "example"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    given = {}
    monkeypatch.setattr(extensions, "CUDAExtension", lambda _, files, **more: (files, more))
    monkeypatch.setattr("setuptools.setup", given.update)
    runpy.run_path("setup.py")

    [((binding, *sources), options)] = given["ext_modules"]
    folders = list(map(Path, (*options["include_dirs"], *extensions.include_paths())))
    # Among them are those that take the operators of half and bfloat16 away.
    flags = [*extensions.COMMON_NVCC_FLAGS, *options["extra_compile_args"]["nvcc"]]
    commands = [[*flags, "-Werror=all-warnings", source] for source in sources]
    for command in (*commands, ["-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE", binding]):
        result = find_nvcc().run(["-std=c++20", "-c", *command], Path.cwd(), folders)
        assert result.returncode == 0, result.stdout
    assert len(list(Path().glob("linear_gelu_sm90_*.o"))) == 3
