"""The dispatching entry point, linked with stand-ins for the card and for the kernels."""

import subprocess
from pathlib import Path

import pytest

from evt.build.toolchain import find_nvcc
from tests.cli.words import BIASED

PROGRAM = r"""
#include <cstdio>
#include <initializer_list>
#include <cuda_runtime.h>

static int card;
#define cudaGetDevice(device) (*(device) = 0, cudaSuccess)
#define cudaDeviceGetAttribute(value, which, device) \
  (*(value) = (which) == cudaDevAttrComputeCapabilityMajor ? card / 10 : card % 10, \
   (void)device, cudaSuccess)
#include "biased.cu"

#define KERNEL(sm)                                                                              \
  void biased_sm##sm##_dense_strides(biased_sm##sm##_arguments* a) { a->a_stride_m = a->k; }    \
  size_t biased_sm##sm##_workspace_size(const biased_sm##sm##_arguments*) { return sm; }        \
  int biased_sm##sm##_launch(const biased_sm##sm##_arguments* a, void*, size_t, void*) {        \
    return a->a_stride_m == 64 ? 1 : 3;                                                         \
  }                                                                                             \
  const char* biased_sm##sm##_error() { return "sm" #sm; }
KERNEL(89) KERNEL(90) KERNEL(100)

int main() {
  biased_arguments args = {};
  args.k = 64;
  biased_dense_strides(&args);
  for (int capability : {86, 89, 90, 100, 103, 120}) {
    card = capability;
    int const status = biased_launch(&args, nullptr, 0, nullptr);
    std::printf("%d: %zu %d %s\n", card, biased_workspace_size(&args), status, biased_error());
  }
}
"""


@pytest.mark.nvcc
def test_each_card_gets_its_kernel(run):
    run("emit", *BIASED, "-t", "sm100,sm89,sm90")
    Path("program.cu").write_text(PROGRAM)
    built = find_nvcc().run(["-std=c++17", "program.cu", "-o", "program"], Path.cwd())
    assert built.returncode == 0, built.stdout
    assert subprocess.check_output(["./program"], text=True).splitlines() == [
        "86: 0 2 biased has kernels for sm89, sm90, sm100, and none for this card",
        "89: 89 1 sm89",
        "90: 90 1 sm90",
        "100: 100 1 sm100",
        "103: 100 1 sm100",
        "120: 89 1 sm89",
    ]
