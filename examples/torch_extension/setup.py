"""A PyTorch extension around an emitted kernel. evt runs while it is built, and never after.

    pip install --no-build-isolation examples/torch_extension

That needs evt, setuptools 70.1 or later, a PyTorch for CUDA, and an nvcc of the same major release.
PyTorch looks for CUDA in CUDA_HOME. EVT_TARGET=sm80 builds for another card than Hopper.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

# One target only, because PyTorch compiles all sources with the same flags.
command = [
    *(sys.executable, "-m", "evt", "emit", "evt.recipes:linear_gelu"),
    *("bf16[m,k]", "bf16[n,k].T", "bias=bf16[n]", "--m", "16,256,4096"),
    *("--target", os.environ.get("EVT_TARGET", "sm90"), "--output", "build/generated", "--json"),
]
emitted = json.loads(subprocess.check_output(command))
sources = [os.path.relpath(source["path"]) for source in emitted["sources"]]
gencode = emitted["sources"][-1]["flags"]
flags = ["-DNDEBUG", "-fmad=false", "--expt-relaxed-constexpr", "-Xcompiler=-fvisibility=hidden"]

setup(
    name="fused-linear",
    version="1.0",
    packages=["fused_linear"],
    install_requires=["torch"],
    ext_modules=[
        CUDAExtension(
            "fused_linear._ops",
            ["ops.cpp", *sources],
            include_dirs=[str(Path(emitted["header"]).parent)],
            extra_compile_args={
                "cxx": [],
                "nvcc": [*flags, *gencode, "-isystem", emitted["cutlass"]],
            },
        )
    ],
    cmdclass={"build_ext": BuildExtension},
)
