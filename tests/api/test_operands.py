"""Gathered, scaled and narrow operands mean what PyTorch computes from the plain ones."""

import numpy as np
import pytest

import evt
from evt.frontend.arguments.operands import PackedWeights
from evt.recipes import block_fp8, linear

torch = pytest.importorskip("torch")

FP8 = torch.float8_e4m3fn
product = evt.epilogue(lambda acc: acc, name="product", out_dtype="f32")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def quantised(*shape, block):
    """Values and scales as a checkpoint has them, and the matrix that they stand for."""
    values, (rows, columns) = torch.randn(shape).to(FP8), shape[-2:]
    scales = torch.rand(*shape[:-2], -(-rows // block[0]), -(-columns // block[1])) + 0.5
    spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return values, scales, values.float() * spread[..., :rows, :columns]


def deepseek(*rows, n=200, k=272):
    (x, sx, plain_x), (w, sw, plain_w) = (
        quantised(*rows, k, block=(1, 128)),
        quantised(n, k, block=(128, 128)),
    )
    return evt.scaled(x, sx, (1, 128)), evt.scaled(w.T, sw.T, (128, 128)), plain_x @ plain_w.T


def assert_close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rows", [(1,), (130,), (3, 1), (2, 3, 5)])
def test_block_scales(device, rows):
    a, b, expected = deepseek(*rows)
    assert_close(product.reference(a, b), expected)
    for _ in range(2):
        assert_close(product(a, b), expected)


def test_scales_in_any_order_share_a_kernel(device):
    a, b, expected = deepseek(130)
    own = evt.epilogue(lambda acc: acc, out_dtype="f32")
    own(a, b)
    assert_close(own(a._replace(scales=a.scales.T.contiguous().T), b), expected)
    assert len(device.builds) == 1


def test_a_block_fp8_result_feeds_the_next_product(device):
    a, b, hidden = deepseek(70, n=256)
    values, scales = block_fp8(a, b)
    w, sw, plain = quantised(64, 256, block=(128, 128))
    found = product(evt.scaled(values, scales, (1, 128)), evt.scaled(w.T, sw.T, (128, 128)))
    assert_close(found, (values.float() * scales.repeat_interleave(128, -1)) @ plain.T)
    assert (found - hidden @ plain.T).norm() < 0.05 * found.norm()


def test_each_part_has_blocks_of_its_own(device):
    x = torch.randn(9, 272).to(FP8)
    parts = [quantised(n, 272, block=(128, 128)) for n in (160, 96)]
    b = evt.concatenated([evt.scaled(w.T, s.T, (128, 128)) for w, s, _ in parts])
    assert_close(product(x, b), x.float() @ torch.cat([plain for *_, plain in parts]).T)


@pytest.mark.parametrize("dtype", [torch.int8, FP8])
def test_narrow_weights_against_wide_activations(device, dtype):
    x, w = torch.randn(5, 64).bfloat16(), (torch.randn(24, 64) * 30).to(dtype)
    assert_close(product(x, w.T), x.float() @ w.float().T)
    assert linear(x, w.T).dtype is torch.bfloat16


@pytest.mark.parametrize("index", [torch.int32, torch.int64])
def test_gathered_rows_of_groups(device, index):
    x, w = torch.randn(4, 32).bfloat16(), torch.randn(3, 16, 32).bfloat16()
    rows, offsets = torch.tensor([3, -1, 0, 0, 4, 2, 1], dtype=index), torch.tensor([2, 2, 6])
    taken = torch.cat([x, torch.zeros(1, 32)])[rows.long()]
    expected = torch.cat(
        [taken[:2] @ w[0].float().T, taken[2:6] @ w[2].float().T, taken[6:, :16] * 0]
    )
    a, b = evt.gathered(x, rows), evt.grouped(w.mT, offsets.to(index))
    assert_close(product.reference(a, b), expected)
    assert_close(product(a, b), expected)
    assert_close(product(a, w[1].T), taken @ w[1].float().T)


def test_a_second_call_takes_the_short_way_and_reads_its_own_tensors(device, monkeypatch):
    own = evt.epilogue(lambda acc: acc, out_dtype="f32")
    rows = torch.tensor([5, 0, 2])
    a, b, _ = deepseek(6)
    own(evt.gathered(a, rows), b)
    monkeypatch.delattr("evt.torch.eager.call")
    a, b, expected = deepseek(6)
    assert_close(own(evt.gathered(a, rows), b), expected[rows])


def test_under_torch_compile(device):
    def layer(x, sx, w, sw, rows):
        a = evt.gathered(evt.scaled(x, sx, (1, 128)), rows)
        return product(a, evt.scaled(w.T, sw.T, (128, 128)))

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (6, 9):
        a, b, expected = deepseek(count)
        rows = torch.randperm(count)[:-2]
        assert_close(compiled(a.values, a.scales, b.values.T, b.scales.T, rows), expected[rows])


@pytest.mark.parametrize("lines", [1, 128, None])
def test_prebuild_makes_what_calls_ask_for(device, lines):
    def operands(m):
        x, sx, _ = quantised(m if lines else 50, 256, block=(lines or 1, 128))
        a = evt.scaled(x, sx, (lines or 1, 128))
        return a if lines else evt.gathered(a, torch.arange(m)), torch.zeros(64, 256).to(FP8).T

    own, counts = evt.epilogue(lambda acc: acc), (1, 40, 129, 700)
    own.prebuild(*operands(300), m=counts)
    built = len(device.builds)
    for m in counts:
        own(*operands(m))
    assert len(device.builds) == built


def test_gradients_are_refused(device):
    x, w = torch.randn(4, 32).bfloat16().requires_grad_(), torch.ones(16, 32, dtype=torch.int8)
    with pytest.raises(evt.Error, match="gradient"):
        product(x, w.T).sum().backward()


s = evt.spec
X, W = s("e4m3[m,512]"), s("e4m3[256,512].T")
SX, SW = s("f32[m,4]"), s("f32[2,4].T")
HALF = s("bf16[m,512]")


def packed(layout="evt packed 1: int4, 128, bf16", scales="i32[2,256]", order=None):
    return PackedWeights(s("u8[256,256].T"), s(scales), order, layout)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: (evt.scaled(X, SX, (1, 64)), W), r"block of \(1, 128\)"),
        (lambda: (evt.scaled(X, SX, 128), W), r"block of \(1, 128\)"),
        (lambda: (X, evt.scaled(W, SW, (1, 128))), r"`b` must be 128 long along k, as in \(128, 1"),
        (lambda: (X, evt.scaled(W, SW.T, (128, 128))), r"`b.scales` .* must have shape \[4, 2\]"),
        (lambda: (evt.scaled(X, s("f32[m]"), (1, 128)), W), r"must have shape \[m, 4\]"),
        (lambda: (evt.scaled(X, s("bf16[m,4]"), (1, 128)), W), "`a.scales` is bf16.* f32"),
        (lambda: (evt.scaled(HALF, SX, (1, 128)), W), "e4m3 or e5m2 values, but `a` is bf16"),
        (lambda: (X, evt.concatenated([evt.scaled(W, SW, (128, 128)), W])), "in one way"),
        (lambda: (X, evt.scaled(evt.grouped(W, SX), SW, (128, 128))), "evt.grouped cannot stand"),
        (lambda: (X, evt.gathered(W, s("i32[n]"))), "evt.gathered cannot stand"),
        (lambda: (packed(), W), "evt.packed cannot stand"),
        (lambda: (evt.gathered(X, s("i32[x,y]")), W), "a matrix and a vector"),
        (lambda: (evt.gathered(X, s("f32[x]")), W), "`a.rows` is f32"),
        (lambda: (evt.gathered(s("bf16[512,p].T"), s("i32[m]")), s("bf16[512,8]")), "row-major a"),
        (lambda: (X, s("bf16[512,256]")), "must have one type"),
        (lambda: (HALF, s("i8[512,256]")), "contiguous along k"),
        (lambda: (s("f16[m,512]"), packed()), "decode to bf16"),
        (lambda: (s("bf16[m,256]"), packed()), "do not agree on k"),
        (lambda: (HALF, packed(scales="i32[4,256]")), r"must have shape \[2, 256\]"),
        (lambda: (HALF, packed("evt packed 2: int3")), "have layout 2, but this evt reads 1"),
        (lambda: (HALF, packed("evt packed 1: int4, 48, bf16")), "is no layout"),
        (lambda: (HALF, evt.concatenated([packed(order=s("i32[512]"))] * 2)), "pack those"),
    ],
)
def test_refusals_name_their_cause(make, message):
    with pytest.raises(evt.Error, match=message):
        product.lower(*make())


@pytest.mark.parametrize("target", ["sm80", "sm89", "sm100"])
def test_other_targets_refuse(target):
    for a, b in ((HALF, packed()), (HALF, s("i8[256,512].T"))):
        with pytest.raises(evt.Error, match=f"needs sm90's kernel.* the target is {target}"):
            product.options(target=target).lower(a, b)


def test_a_lowered_kernel_checks_the_scales_of_each_call():
    kernel = product.lower(
        evt.scaled(s("e4m3[m,k]"), s("f32[m,blocks]"), (1, 128)), s("e4m3[n,k].T")
    )
    x, w = torch.ones(2, 144).to(FP8), torch.ones(8, 144).to(FP8).T
    found = kernel.reference(evt.scaled(x, torch.tensor([[1.0, 2], [3, 4]]), (1, 128)), w)
    np.testing.assert_array_equal(found[:, 0], [128 + 2 * 16, 3 * 128 + 4 * 16])
    with pytest.raises(evt.Error, match="must be at least k"):
        kernel.reference(evt.scaled(x, torch.ones(2, 1), (1, 128)), w)
