import subprocess
from pathlib import Path

import pytest

from evt.backend.resources import library_dir
from evt.build import toolchain


@pytest.mark.kernels
def test_sm100_mends_the_descriptors_of_tensors_below_128_kib(tmp_path):
    source = Path(__file__).with_name("tensor_map_check.cu")
    arguments = ["-std=c++17", "--expt-relaxed-constexpr", str(source), "-o", "check"]
    includes = [library_dir(), toolchain.cutlass_include_dir()]
    built = toolchain.find_nvcc().run(arguments, tmp_path, includes)
    assert built.returncode == 0, built.stdout
    cleared = subprocess.check_output([tmp_path / "check"], text=True).split()
    assert [int(bits, 16) for bits in cleared] == [1 << 21, 0] * 3
