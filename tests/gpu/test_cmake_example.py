import pytest

from evt.runtime import driver
from tests.cli.cmake_example import build_example, call, needs_cmake

pytestmark = [pytest.mark.gpu, needs_cmake]


def test_the_example_builds_and_checks_its_results(tmp_path):
    build_example(tmp_path)
    output = call(tmp_path / "two_kernels")
    for m in (1, 16, 300):
        assert f"linear_gelu at m = {m}: ok" in output
    assert "a is null" in output
    assert "residual_rms: ok" in output
    assert "scaled_silu: ok" in call(tmp_path / "stock_tree")
    if driver.compute_capability(0) == 90:
        assert "gated_residual: ok" in call(tmp_path / "own_kernel")
