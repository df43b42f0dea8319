"""The cases of CUTLASS's own generator on the GPU, and known answers from the same kernels."""

import pytest

from tests.cases import on_targets
from tests.gpu.device import check_on_device

torch = pytest.importorskip("torch")

from tests.cases.peer import BY_NAME, CASES  # noqa: E402

pytestmark = pytest.mark.gpu


def with_kernel_of(name, *targets):
    return on_targets([BY_NAME[name]], *targets)


def full(shape, value, dtype=torch.float16):
    return torch.full(shape, value, dtype=dtype, device="cuda")


def operands_for(acc):
    return full((1, 8, 64), acc / 64), full((1, 64, 8), 1)


@on_targets(CASES)
def test_the_kernel_equals_pytorch(case, target):
    kernel = case.kernel(target)
    for sizes in case.sizes:
        check_on_device(case, kernel, sizes, reference=case.expected)


@with_kernel_of("17_reused_result")
def test_a_result_can_be_used_again(case, target):
    first, second = case.kernel(target)(*operands_for(3))
    assert (first.unique().tolist(), second.unique().tolist()) == ([3], [4])


@with_kernel_of("23_no_lca")
def test_a_shared_value_and_a_dead_line(case, target):
    kernel, bias = case.kernel(target), full((8,), 1).as_strided((8, 1), (1, 0))
    assert (kernel(*operands_for(3), bias) == 8).all()
    assert (kernel(*operands_for(-1), bias) == 2).all()


@with_kernel_of("13_tensor_load")
def test_three_loaded_tiles_fit_beside_the_main_loop(case, target):
    a, b, c = full((1, 128, 64), 1), full((1, 64, 256), 1), full((1, 128, 256), 1)
    assert (case.kernel(target)(a, b, c, c[0], c.float()) == 67).all()


@with_kernel_of("14_row_broadcast")
def test_a_bias_runs_along_the_columns_of_a_product_that_is_not_square(case, target):
    a, b, c = full((1, 128, 64), 1), full((1, 64, 256), 1), full((1, 128, 256), 1)
    n = torch.arange(256).half().cuda()
    assert (case.kernel(target)(a, b, c, n, full((1, 1, 256), 1, torch.float32)) == 66 + n).all()


@with_kernel_of("14_row_broadcast")
def test_an_argument_can_also_be_a(case, target):
    a = (torch.arange(128 * 64) % 251).reshape(1, 128, 64).half().cuda()
    identity, bias = torch.eye(64)[None].half().cuda(), torch.arange(64).half().cuda()
    result = case.kernel(target)(a, identity, a, bias, full((1, 1, 64), 0, torch.float32))
    assert (result == 2 * a + bias).all()


@with_kernel_of("28_mixed_stream_k_no_batch", "sm80")
def test_stream_k_gives_the_same_answer_a_hundred_times(case, target):
    kernel, a, b = case.kernel(target), full((8, 8192), 1), full((8192, 8192), 1)
    tile, column, row = full((8, 8192), 0), full((8, 1), 0), full((8192,), 0)
    runs = [kernel(a, b, tile, tile, column, row, 1.0, 1.0) for _ in range(100)]
    assert all((f == 8192).all() and (peaks == 8192).all() for _, f, peaks, _ in runs)
