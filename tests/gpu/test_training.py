"""Kept products, losses by chunks, and the back end under CUDA graphs and after `torch.export`."""

import copy
from functools import partial

import pytest

import evt
from tests.autodiff import test_chunks, test_groups, test_keeping
from tests.autodiff.compare import compare, normal, quarters, torch
from tests.autodiff.test_shipped_weights import gate
from tests.inductor import test_heads
from tests.inductor.architectures import ARCHITECTURES, assert_trains_as_eager_does
from tests.inductor.models import (
    WIDTH,
    Decoder,
    Encoder,
    F,
    assert_as_accurate_as_eager,
    nn,
    tokens,
)

to_vector = nn.utils.parameters_to_vector
pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def on_card(*tensors):
    return [x.detach().cuda().requires_grad_(x.requires_grad) for x in tensors]


@pytest.mark.parametrize("function", [test_keeping.gelu, gate])
def test_gradients_from_the_kept_product(function):
    values = on_card(quarters(300, 512), quarters(512, 512).T, normal(512))
    compare(evt.epilogue(function, tf32=True, fast_math=False), function, *values)


def test_a_loss_by_ragged_chunks():
    m, n, function = 1100, 8192, test_chunks.cross_entropy
    values = on_card(quarters(m, 72), quarters(n, 72).T, normal(n), test_chunks.labels_of(m, n=n))
    compare(evt.epilogue(function, tf32=True, fast_math=False), function, *values, tolerance=1e-4)


def test_large_gradients_are_scaled_by_a_kernel():
    x, w = on_card(*(normal(size, 1024, dtype=torch.bfloat16) for size in (1024, 16384)))
    fused = evt.epilogue(lambda acc, labels: test_chunks.F.cross_entropy(acc, labels))
    labels = test_chunks.labels_of(1024, n=16384).cuda()
    plain, scaled = (torch.autograd.grad(fused(x, w.T, labels) * by, w)[0] for by in (1, 3))
    assert plain.any() and torch.equal(scaled, plain * 3)


@pytest.mark.parametrize("n", [32000, 50257])
def test_the_back_end_holds_one_chunk_of_logits(n):
    values = on_card(*test_heads.inputs(2048, n))
    run = torch.compile(test_heads.causal, backend="evt", fullgraph=True)
    test_heads.outcomes(run, values)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    actual = test_heads.outcomes(run, values)
    assert torch.cuda.max_memory_allocated() - before < 4096 * n * 2 * (1 / 2 + 1 / 10)
    test_heads.assert_as_accurate(actual, test_heads.causal, values, chunks=2)


def test_training_under_cuda_graphs_takes_the_same_steps():
    model = nn.Sequential(Encoder(), nn.Linear(WIDTH, 8192)).bfloat16().cuda()

    def steps(mode):
        own, generator = copy.deepcopy(model), torch.Generator("cuda").manual_seed(0)
        loss_of = torch.compile(lambda x, y: F.cross_entropy(own(x), y), backend="evt", mode=mode)
        optimizer = torch.optim.SGD(own.parameters(), 0.5)
        for rows in (1024, 1024, 1024, 1024, 600, 600, 600, 1024):
            torch.compiler.cudagraph_mark_step_begin()
            x = torch.randn(rows, WIDTH, generator=generator, device="cuda").bfloat16()
            optimizer.zero_grad()
            loss_of(x, x.argmax(-1)).backward()
            optimizer.step()
        return to_vector(own.parameters()).float() - to_vector(model.parameters())

    plain = steps(None)
    torch.compiler.reset()
    with torch.profiler.profile() as profile:
        replayed = steps("reduce-overhead")
    assert any("cudaGraphLaunch" in event.key for event in profile.key_averages())
    # Inductor times its reductions' configurations, so the order of its sums may differ.
    assert (plain - replayed).norm() < 0.05 * plain.norm()


@pytest.mark.parametrize("ends", [[0, 130, 130, 300], [0, 300, 300, 300], [3, 8, 8, 141], [0] * 4])
@pytest.mark.parametrize(("function", "k"), [(test_groups.swiglu, 512), (test_groups.scaled, 72)])
def test_gradients_of_a_grouped_product(function, k, ends):
    """An empty group's must be zeros, so freed memory is poisoned first."""
    poison = [torch.full((1 << j,), torch.nan, device="cuda") for j in range(8, 20)]
    del poison
    test_groups.check(function, ends, torch.bfloat16, 300, 256, k, device="cuda")


def test_an_exported_program():
    model = nn.Sequential(Decoder(), Encoder()).bfloat16().cuda()
    exported = torch.export.export(model, (x := tokens(2, 40).cuda(),))
    with torch.profiler.profile() as profile:
        assert_as_accurate_as_eager(model, torch.compile(exported.module(), backend="evt"), x)
    assert any(event.key == "evt::call" for event in profile.key_averages())


@pytest.mark.filterwarnings("error:evt ")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_other_architectures(name):
    assert_trains_as_eager_does(name, partial(torch.compile, backend="evt"), "cuda")
