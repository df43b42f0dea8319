"""Why evt has a reduction of its own on SM80. If this fails, CUTLASS may have mended its node."""

import ctypes
from pathlib import Path

import pytest

from evt.build import toolchain
from evt.build.library import Library
from tests.cases import on_targets
from tests.cases.case import Case

pytestmark = pytest.mark.gpu

SOURCE = Path(__file__).with_name("stock_scalar_reduction.cu")
M, N = 100, 120


def total(acc):
    return acc.sum()


def build_stock_sum(capability):
    cutlass = toolchain.cutlass_include_dir()
    return Library(
        SOURCE.stem,
        {SOURCE.name: SOURCE.read_text()},
        ["--expt-relaxed-constexpr", f"-arch=sm_{capability}", SOURCE.name],
        include_dirs={cutlass: toolchain.cutlass_digest(cutlass)},
        message="building CUTLASS's scalar reduction",
    ).build()


def test_the_stock_sum_is_32_times_too_large():
    """Each lane of a warp holds the warp's sum, and each adds it to the result."""
    import torch

    major, minor = torch.cuda.get_device_capability()
    library = ctypes.CDLL(str(build_stock_sum(10 * major + minor)))
    result = torch.tensor(0.0).cuda()
    assert library.stock_sum(ctypes.c_void_p(result.data_ptr()), M, N) == 0
    assert result.item() == 32 * M * N


@on_targets([Case("total", total, targets=("sm80",))])
def test_evts_sum_is_right(case, target):
    import torch

    a, b = (torch.full((rows, 64), 1 / 8, dtype=torch.bfloat16, device="cuda") for rows in (M, N))
    assert case.kernel(target)(a, b.T).item() == M * N
