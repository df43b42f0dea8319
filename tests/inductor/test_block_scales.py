"""`_scaled_mm` and `F.scaled_mm` with block scales, which PyTorch cannot run on the host."""

import pytest

import evt
from tests.inductor.models import F, torch

M, N, K = 256, 384, 640
TYPES = {1: F.ScalingType.BlockWise1x128, 128: F.ScalingType.BlockWise128x128}


def quantised(rows, lines, k=K):
    """Values and scales, each with k last, and the matrix that they stand for."""
    values = (torch.randn(rows, k) / 4).to(torch.float8_e4m3fn)
    scales = torch.rand(-(-rows // lines), -(-k // 128)) + 0.5
    spread = scales.repeat_interleave(lines, 0).repeat_interleave(128, 1)
    return values, scales, values.float() * spread[:rows, :k]


def for_cublas(scales, lines):
    """In the strides that `_scaled_mm` asks for on a card."""
    return scales.T.contiguous().T if lines == 1 else scales


def for_functional(scales, lines):
    padded = F.pad(scales, (0, -scales.shape[1] % 4), value=float("nan"))
    return scales.T.contiguous().T if lines == 1 else padded.T


def product(x, sx, w, sw, **options):
    return torch._scaled_mm(x, w.T, sx, sw.T, out_dtype=torch.float32, **options)


def names(fused):
    return [x.found if isinstance(x.found, str) else x.found.compiled.name for x in fused.outcomes]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("lines", [(1, 128), (1, 1), (128, 1)], ids=str)
@pytest.mark.parametrize("dynamic", [False, True])
def test_scaled_mm(fused, lines, dynamic):
    compiled = fused(lambda *given: product(*given, use_fast_accum=True).relu(), dynamic=dynamic)
    w, sw, plain_w = quantised(208, lines[1], 272)
    for m in (200, 300) if dynamic else (200,):
        x, sx, plain_x = quantised(m, lines[0], 272)
        found = compiled(x, for_cublas(sx, lines[0]), w, for_cublas(sw, lines[1]))
        assert_close(found, (plain_x @ plain_w.T).relu())
    assert set(names(fused)) == {"mm_relu"}


@pytest.mark.parametrize("lines", [(1, 128), (1, 1), (128, 1)], ids=str)
def test_the_functional_form_has_other_shapes(device, lines):
    def function(x, sx, w, sw):
        kinds = [TYPES[count] for count in lines]
        return F.scaled_mm(x, w.T, sx, kinds[0], sw, kinds[1], output_dtype=torch.float32).relu()

    (x, sx, plain_x), (w, sw, plain_w) = quantised(M, lines[0]), quantised(N, lines[1])
    compiled = torch.compile(function, backend="evt", fullgraph=True)
    found = compiled(x, for_functional(sx, lines[0]), w, for_functional(sw, lines[1]))
    assert_close(found, (plain_x @ plain_w.T).relu())
    assert len(device.launches) == 1


def test_the_functional_form_with_a_scale_for_each_row(fused):
    def function(x, sx, w, sw):
        kind = F.ScalingType.RowWise
        return F.scaled_mm(x, w.T, sx, kind, sw, kind, output_dtype=torch.float32).relu()

    x, w, sx, sw = quantised(M, 1)[0], quantised(N, 1)[0], torch.rand(M, 1), torch.rand(1, N)
    assert_close(fused(function)(x, sx, w, sw), (x.float() @ w.float().T * sx * sw).relu())
    assert names(fused) == ["mm_mul_relu"]


def test_gate_and_up_share_a_kernel(fused):
    def function(x, sx, gate, up):
        return F.silu(product(x, sx, *gate)) * product(x, sx, *up)

    (x, sx, plain_x), gate, up = quantised(24, 1), quantised(160, 128), quantised(160, 128)
    expected = F.silu(plain_x @ gate[2].T) * (plain_x @ up[2].T)
    assert_close(fused(function)(x, sx, gate[:2], up[:2]), expected)
    assert names(fused) == ["mm_silu_mul"]


def test_products_with_other_scales_of_a_stay_apart(fused):
    def function(x, sx, other, w, sw):
        return product(x, sx, w, sw).relu(), product(x, other, w, sw).relu()

    (x, sx, plain_x), (w, sw, plain_w) = quantised(24, 1), quantised(160, 128)
    first, second = fused(function)(x, sx, 2 * sx, w, sw)
    assert_close(first, (plain_x @ plain_w.T).relu())
    assert_close(second, 2 * first)
    assert names(fused) == ["mm_relu"] * 2


def test_scales_of_another_kind_stay_with_inductor():
    def function(x, scales):
        return torch._scaled_mm(x, x.T, scales, scales, out_dtype=torch.bfloat16).relu()

    x = torch.empty(128, 128, dtype=torch.float8_e4m3fn, device="meta")
    scales = torch.empty(512, dtype=torch.float8_e8m0fnu, device="meta")
    (reason,) = evt.torch.explain(function, x, scales).skipped
    assert "stays with Inductor" in reason and "failed" not in reason
