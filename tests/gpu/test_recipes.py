"""Every recipe on the GPU. Run with `-s` to see its error beside that of unfused PyTorch."""

import numpy as np
import pytest

import evt
from tests.cases import on_targets
from tests.cases.case import leaves
from tests.gpu.device import Guarded, check_on_device, to_device, to_host

torch = pytest.importorskip("torch")

from tests.cases.recipes import BY_NAME, CASES  # noqa: E402

pytestmark = pytest.mark.gpu

E4M3 = torch.float8_e4m3fn


def with_kernel_of(name):
    return on_targets([BY_NAME[name]])


def full(shape, value, dtype=torch.bfloat16):
    return torch.full(shape, value, dtype=torch.float64).to(dtype).cuda()


def on_device(case, inputs):
    return {name: to_device(inputs[name], spec) for name, spec in case.specs.items()}


@on_targets(CASES)
def test_a_recipe_is_right_and_as_accurate_as_unfused(case, target):
    kernel = case.kernel(target)

    def run(sizes, inputs):
        expected = case.expected(inputs)
        check_on_device(case, kernel, sizes, reference=lambda _: expected)
        out = case.out and tuple(map(to_device, map(np.zeros_like, expected), case.out))
        results = case.call(kernel, on_device(case, inputs), out=out)
        return list(map(to_host, leaves(results), leaves(expected)))

    case.assert_as_accurate_as_unfused(run)


def test_linear_ignores_c_where_beta_is_zero():
    ones, c = full((8, 8), 1.0), full((8, 8), np.nan)
    assert (evt.recipes.linear(ones, ones, c=c, beta=0.0) == 8).all()
    assert evt.recipes.linear(ones, ones, c=c, beta=1.0).isnan().all()


def test_rope_takes_a_table_in_halves():
    x, weight, cos, sin = (torch.randint(-2, 3, (256, 64)).bfloat16().cuda() for _ in range(4))
    halves = evt.recipes.rope(x, weight.T, torch.cat([cos, sin], -1), table_order="halves")
    pairs = torch.view_as_complex((x.float() @ weight.float().T).view(256, 2, 64, 2))
    turned = pairs * torch.complex(cos.float(), sin.float())[:, None]
    assert torch.equal(halves, torch.view_as_real(turned).flatten(1).bfloat16())


@with_kernel_of("cross_entropy")
def test_cross_entropy_needs_under_5_percent_of_the_logits_memory(case, target):
    kernel, (m, vocabulary, k) = case.kernel(target), (2048, 128_256, 64)
    torch.manual_seed(0)
    x, weight = (torch.randn(rows, k).bfloat16().cuda() for rows in (m, vocabulary))
    labels, row_scale = torch.randint(vocabulary, (m,)).cuda(), full((m, 1), 0.5, torch.float32)

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss, log_sum = kernel(x, weight.T, labels, row_scale)
    share = (torch.cuda.max_memory_allocated() - before) / (m * vocabulary * x.itemsize)
    print(f"peak memory: {share:.2%} of the bf16 logits'")
    assert share < 0.05

    logits = x.float() @ weight.float().T * row_scale
    torch.testing.assert_close(log_sum, logits.logsumexp(-1), rtol=1e-5, atol=0)
    expected = torch.nn.functional.cross_entropy(logits, labels)
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)


@with_kernel_of("cross_entropy")
def test_labels_out_of_range_select_nothing(case, target):
    inputs = case.inputs({"m": 129, "n": 504, "k": 64})
    strays = [504, 511, -1, 2**31, 2**32 + 1, -(2**32) + 1, 2**63 - 1, -(2**63)]
    inputs["labels"] = np.resize(np.array(strays), 129)
    loss, log_sum = (Guarded(np.empty(shape, np.float32), None, False) for shape in ((), (129,)))
    case.call(case.kernel(target), on_device(case, inputs), out=(loss.tensor, log_sum.tensor))
    loss.assert_bands_untouched()
    log_sum.assert_bands_untouched()
    torch.testing.assert_close(loss.tensor, log_sum.tensor.mean(), rtol=1e-5, atol=0)


@with_kernel_of("moe_swiglu")
@pytest.mark.parametrize(
    "offsets",
    [
        (200, 50, 10, 300),
        (100, 301, 500, 100_000),
        (-300, -1, 20, 300),
        (2**31 - 1, -(2**31), 0, 5),
    ],
    ids=["decreasing", "past_the_end", "negative", "extreme"],
)
def test_bad_offsets_write_nothing_outside_the_result(case, target, offsets):
    kernel, sizes = case.kernel(target), {"m": 300, "n": 272, "k": 64, "l": 4}
    inputs = case.inputs(sizes) | {"offsets": np.array(offsets, np.int32)}
    out = Guarded(np.empty((300, 136), evt.bf16.numpy), None, False)
    case.call(kernel, on_device(case, inputs), out=out.tensor)
    out.assert_bands_untouched()
    check_on_device(case, kernel, sizes, reference=case.expected)


@with_kernel_of("moe_swiglu")
def test_each_expert_has_its_own_scale(case, target):
    experts = evt.grouped(full((2, 16, 64), 1).mT, torch.tensor([3, 133]).int().cuda())
    scales = full((133, 1), 1, torch.float32), torch.tensor([[1.0], [2.0]]).cuda()
    hidden = case.kernel(target)(full((133, 64), 1), experts, full((2, 16), 0), *scales)
    assert hidden.tolist() == [[64 * 64] * 8] * 3 + [[128 * 128] * 8] * 130


@with_kernel_of("swiglu")
def test_swiglu_of_a_known_row(case, target):
    row, identity = torch.tensor([[1, 2, 0, 5] * 4]).bfloat16(), torch.eye(16).bfloat16()
    one = full((1, 1), 1, torch.float32)
    hidden, _ = case.kernel(target)(row.cuda(), identity.cuda().T, one, keep_pre=True)
    assert hidden.tolist() == torch.tensor([[1.4621, 0] * 4]).bfloat16().tolist()


@with_kernel_of("scaled_mm")
def test_one_kernel_takes_a_scalar_or_a_vector_and_reads_it_on_the_device(case, target):
    kernel, a, b = case.kernel(target), full((64, 64), 1, E4M3), full((256, 64), 1, E4M3).T
    scale, one = full((1,), 0.5, torch.float32), full((1,), 1, torch.float32)
    per_row = torch.arange(1.0, 65)[:, None].cuda()
    assert (kernel(a, b, per_row, one, None) == 64 * per_row).all()
    out = kernel(a, b, scale, one, None)
    assert (out == 32).all()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel(a, b, scale, one, None, out=out)
    scale.fill_(2)
    graph.replay()
    assert (out == 128).all()


@with_kernel_of("scaled_mm")
def test_awkward_sizes_are_refused_with_the_multiple_they_need(case, target):
    a, b, one = full((5, 72), 1, E4M3), full((100, 72), 1, E4M3).T, full((1,), 1, torch.float32)
    with pytest.raises(evt.Error, match=r"\b[kmn]\b.* multiple of (8|16)"):
        case.kernel(target)(a, b, one, one, None)


@with_kernel_of("scaled_mm_zero_point")
def test_a_zero_point_is_subtracted_in_integers(case, target):
    a, b = full((8, 2064), 127, torch.int8), full((16, 2064), 127, torch.int8)
    a[:, 2049:] = 0  # The product is 33,048,321, which no float holds.
    sums, zero_point = full((16,), 33_048_320, torch.int32), full((1,), 1, torch.int32)
    one = full((1,), 1, torch.float32)
    assert (case.kernel(target)(a, b.T, one, one, sums, zero_point, None) == 1).all()
