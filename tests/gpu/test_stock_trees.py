"""Headers of CUTLASS's own nodes, in kernels from CUTLASS's own builders."""

import ctypes

import pytest

from evt.api.kernel import compiled_of
from evt.compiler import lowering
from tests.cases import on_targets
from tests.gpu.device import check_on_device

pytest.importorskip("torch")

from tests.stock.cases import CASES, build_under_cutlass, hosted

pytestmark = pytest.mark.gpu


# The host has one configuration, so the cases that differ only by theirs would repeat a test.
@on_targets(case for name, case in CASES.items() if not name.startswith(("27", "28")))
def test_the_tree_gives_the_reference(case, target, monkeypatch):
    """Their sums are exact in any order, so even atomics give the same bits twice."""
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # For `fill_workspace`.
    kernel = hosted(case, target)
    library = build_under_cutlass(kernel, compiled_of(kernel).architecture(0))
    monkeypatch.setattr(lowering, "build", lambda *_: library)
    for sizes in case.sizes:
        check_on_device(case, kernel, sizes, reference=getattr(case, "expected", None))
