"""`evt.torch.moe` against a plain loop, with the host standing in for the card."""

from itertools import product

import pytest

import evt

torch = pytest.importorskip("torch")

from tests.layers import experts  # noqa: E402
from tests.layers.experts import assert_near, layer, plain_loop  # noqa: E402

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(("tokens", "routing"), [(0, "even"), *product((1, 19), experts.ROUTINGS)])
def test_results_and_gradients(tokens, routing):
    experts.check_with_gradients(evt.torch.moe, layer(tokens, routing))


@pytest.mark.parametrize("kind", ["fp8 products", "fp8 weights", "int4"])
def test_quantised_weights(kind):
    experts.check_quantised(kind, layer(19, "skipped"))


def test_rows_that_nothing_wrote_are_never_read(monkeypatch):
    def poisoned(self, shape, dtype=None):
        return self.new_full(shape, torch.nan, dtype=dtype)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    experts.check_with_gradients(evt.torch.moe, layer(19, "skipped"))


def test_leading_axes_and_autocast():
    x, w13, w2, ids, weights = layer(6, dtype=torch.float32)
    with torch.autocast("cpu"):
        found = evt.torch.moe(x.view(2, 3, -1), w13, w2, ids.view(2, 3, -1), weights.view(2, 3, -1))
    rounded = (each.bfloat16() for each in (x, w13, w2))
    assert_near(found, plain_loop(*rounded, ids, weights).view(2, 3, -1))


def test_it_compiles_whole_and_so_never_reads_the_device():
    compiled = torch.compile(evt.torch.moe, fullgraph=True, backend="aot_eager")
    for tokens in (7, 12):
        experts.check_with_gradients(compiled, layer(tokens, "skipped"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, w13, w2, ids, p: (x, w13, w2, p, ids), "the ids come first"),
        (lambda x, w13, w2, ids, p: (x, w13, w2.mT, ids, p), r"\[experts, 256, inner\]"),
        (lambda x, w13, w2, ids, p: (x, w13[0], w2, ids, p), "`w13` .* needs 3 axes"),
        (lambda x, w13, w2, ids, p: (x, w13, w2, ids[1:], p[1:]), r"both must be \[4\]"),
        (lambda x, w13, w2, ids, p: (x, w13, w2, ids.tolist(), p), "`topk_ids` must be PyTorch's"),
        (lambda x, w13, *rest: (x.float(), w13.requires_grad_(), *rest), "`x` is torch.float32"),
        (lambda x, w13, w2, *rest: (x, w13, w2.half(), *rest), "`w2` is torch.float16"),
        (lambda x, w13, w2, *rest: (x, w13[:, :40], w2[..., :20], *rest), "inner size of 8"),
        (lambda x, *rest: (experts.block_fp8(x, 1)[0], *rest), "`w13` must be FP8 too"),
        (
            lambda x, w13, w2, *rest: (x, w13, evt.scaled(w2, w2[:, :1, :2], (128, 128)), *rest),
            r"scales of `w2` are \[5, 1, 2\], but must be \[5, 2, 1\]",
        ),
        (
            lambda x, w13, w2, ids, p: (x, experts.int4(w13)[0], w2, ids, p.requires_grad_()),
            "quantised experts have no gradient",
        ),
    ],
)
def test_refusals_name_their_cause(change, message):
    with pytest.raises(evt.Error, match=message):
        evt.torch.moe(*change(*layer(4)))


@pytest.mark.parametrize(
    ("scales", "block", "message"),
    [((2, 1, 2), (128, 128), r"blocks of \(1, 128\)"), ((100, 2, 2), (1, 128), "must be")],
)
def test_scales_that_would_fit_only_once_flattened(scales, block, message):
    x, w13, w2, ids, weights = layer(200)
    x = evt.scaled(x.view(2, 100, -1).to(experts.FP8), torch.rand(scales), block)
    w13, w2 = (experts.block_fp8(each, 128)[0] for each in (w13, w2))
    with pytest.raises(evt.Error, match=message):
        evt.torch.moe(x, w13, w2, ids.view(2, 100, -1), weights.view(2, 100, -1))


def test_tokens_in_any_layout():
    x, *rest = layer(7)
    experts.check_with_gradients(evt.torch.moe, (x.T.contiguous().T, *rest))


def test_the_benchmark_compares_one_function():
    from benchmarks import experts as benchmark

    torch.manual_seed(0)
    given = benchmark.make_layer(benchmark.Model(8, 2, 64, 32), 24, skew=1.0, device="cpu")
    runs = benchmark.with_evt, benchmark.with_grouped_mm
    assert_near(*(run(given) for run in runs), bound=2**-6)
    steps = (torch.manual_seed(0) and benchmark.training_step(run, given)() for run in runs)
    for actual, expected in zip(*steps, strict=True):
        assert_near(actual, expected, bound=2**-5)


def test_wide_experts_take_a_copy_of_their_rows(device, monkeypatch):
    monkeypatch.setattr("evt.layers.experts._WORTH_A_COPY", 0)
    monkeypatch.setattr("evt.layers.experts._TILE_ROWS", 0)
    experts.check_with_gradients(evt.torch.moe, layer(19, "skipped"))
    assert not any(plan.graph.product.gathers for plan, _ in device.builds)


def test_a_long_k_takes_the_largest_tile(device, monkeypatch):
    monkeypatch.setattr("evt.layers.experts._LONG_K", experts.INNER)
    monkeypatch.setattr("evt.layers.experts._TILE_ROWS", 1)
    experts.check_with_gradients(evt.torch.moe, layer(19, "skipped"))
    tiles = [x.tiling.tile for x, _ in device.builds if x.interface.name == "to_slots"]
    assert tiles == [(128, 256, 64)] * 2  # The down projection, and the gradient of x.


def test_a_retained_graph_serves_again():
    x, *rest = layer(5)
    total = evt.torch.moe(x.requires_grad_(), *rest).sum()
    first, second = (torch.autograd.grad(total, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


def test_fp8_without_scales():
    x, w13, w2, *rest = layer(7)
    narrow = [each.to(experts.FP8) for each in (x, w13, w2)]
    assert_near(evt.torch.moe(*narrow, *rest), plain_loop(*(y.bfloat16() for y in narrow), *rest))
