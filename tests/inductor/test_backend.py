"""Whole models under `backend="evt"`, with the fused graphs evaluated on the host."""

import warnings

import pytest

from tests.autodiff.counting import counted
from tests.inductor.models import (
    WIDTH,
    Decoder,
    Encoder,
    F,
    assert_as_accurate_as_eager,
    nn,
    tokens,
    torch,
)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def names(device):
    return sorted({plan.interface.name for plan, _ in device.builds})


def compiled(model, **options):
    return torch.compile(model, backend="evt", fullgraph=True, **options)


def test_identical_layers_share_their_kernels(device):
    model = nn.Sequential(Decoder(), Decoder()).bfloat16()
    assert_as_accurate_as_eager(model, compiled(model), tokens(2, 128))
    assert len(device.launches) == 8
    assert {"mm_add", "mm_mul_neg_cat_add", "mm_silu_mul"} <= set(names(device))
    assert len(device.builds) < 8


@pytest.mark.parametrize("kind", [Encoder, Decoder])
def test_training_fuses_the_backward_graph_too(device, kind):
    model = kind().bfloat16()
    run = compiled(model)
    run(tokens(2, 40).requires_grad_())
    forward = len(device.launches)
    assert_as_accurate_as_eager(model, run, tokens(2, 40), trains=True)
    assert len(device.launches) > 2 * forward


@pytest.mark.parametrize("trains", [False, True])
def test_one_graph_serves_every_batch_and_length(device, trains):
    model = nn.Sequential(Decoder(), Encoder()).bfloat16()
    run = compiled(model, dynamic=True)
    assert_as_accurate_as_eager(model, run, tokens(3, 40), trains)
    launches = len(device.launches)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_accurate_as_eager(model, run, tokens(5, 17), trains)
    assert len(device.launches) == 2 * launches >= 10


def test_under_autocast(device):
    model, x = Encoder(), tokens(2, 40).float()
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        actual, eager = compiled(model)(x), model(x)
    assert (actual - model(x)).norm() <= (eager - model(x)).norm()
    assert "mm_add_gelu" in names(device)


def test_float32_weights_along_n_are_copied_for_hoppers_kernel(device, tf32):
    x = torch.randn(64, 64)
    torch.testing.assert_close(compiled(lambda x: (x @ x).relu())(x), (x @ x).relu())
    assert [plan.target.family for plan, _ in device.builds] == ["sm90"] and device.launches


def test_an_exported_program(device):
    model = nn.Sequential(Decoder(), Encoder()).bfloat16()
    shapes = [{1: torch.export.Dim("length", min=2, max=200)}]
    exported = torch.export.export(model, (tokens(2, 40),), dynamic_shapes=shapes)
    assert_as_accurate_as_eager(model, compiled(exported.module()), tokens(2, 17))
    assert {"mm_add_gelu", "mm_mul_neg_cat_add", "mm_silu_mul"} <= set(names(device))


def test_a_step_does_nothing_that_a_cuda_graph_would_miss(device):
    model, x = nn.Sequential(Encoder(), nn.Linear(WIDTH, 1024)).bfloat16(), tokens(24)
    run = compiled(lambda: F.cross_entropy(model(x), torch.arange(24)), mode="reduce-overhead")

    def step():
        torch.autograd.grad(run(), list(model.parameters()))

    step()
    with counted() as counts:
        step()
    assert {"evt::call", "evt::call_with_gradients"} <= counts.ops
    assert counts.held == 0 and "aten::_local_scalar_dense" not in counts.ops


def test_inductors_cache_keeps_the_fused_graph(device, monkeypatch):
    from evt.inductor import backend

    model, x = Encoder().bfloat16(), tokens(2, 24)
    assert_as_accurate_as_eager(model, compiled(model), x)
    launches = len(device.launches)
    torch.compiler.reset()
    monkeypatch.setattr(backend, "fuse_products", None)
    assert_as_accurate_as_eager(model, compiled(model), x)
    assert len(device.launches) == 2 * launches > 0


def test_a_users_own_pass_still_runs(device):
    seen, model = [], Encoder().bfloat16()
    run = compiled(model, options={"post_grad_custom_post_pass": seen.append})
    assert_as_accurate_as_eager(model, run, tokens(2, 24))
    assert seen and device.launches


def test_with_no_card_it_is_inductor_with_one_warning():
    model = Encoder().bfloat16()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in (8, 9):
            assert_as_accurate_as_eager(model, compiled(model), tokens(2, length))
    own = [str(x.message) for x in caught if "evt" in str(x.message)]
    assert own == ["evt leaves the model to Inductor, since its tensors are not on a CUDA device"]
