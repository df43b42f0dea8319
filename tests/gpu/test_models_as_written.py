"""Whole calls on a model's own tensors, and the back end for torch.compile."""

import pytest

import evt
from tests.autodiff.compare import compare, normal, quarters, torch
from tests.autodiff.test_shipped_weights import gate, whole_heads
from tests.inductor.models import Decoder, Encoder, assert_as_accurate_as_eager, tokens

pytestmark = pytest.mark.gpu


def on_card(*tensors):
    return [x.detach().cuda().requires_grad_() for x in tensors]


def test_gradients_where_far_columns_meet():
    values = on_card(quarters(300, 72), quarters(496, 72).T, normal(496))
    # The gradient of the product is multiplied again by PyTorch, in float32.
    compare(evt.epilogue(gate, tf32=True, fast_math=False), gate, *values)


@pytest.mark.parametrize("leading", [(64, 1), (4, 5, 3)])
def test_a_decoding_batch(leading):
    tables = (normal(leading[-1], 64, seed=seed) for seed in range(2))
    values = on_card(quarters(*leading, 72), quarters(256, 72).T, *tables)
    compare(evt.epilogue(whole_heads, tf32=True), whole_heads, *values)


@pytest.mark.parametrize(("mode", "trains"), [(None, True), ("reduce-overhead", False)])
def test_the_back_end(mode, trains):
    torch.manual_seed(0)
    model = torch.nn.Sequential(Decoder(), Encoder()).bfloat16().cuda()
    compiled = torch.compile(model, backend="evt", mode=mode, fullgraph=True)
    with torch.profiler.profile() as profile:
        for length in (128, 128, 128, 40):
            assert_as_accurate_as_eager(model, compiled, tokens(2, length).cuda(), trains)
    assert any(event.key == "evt::call" for event in profile.key_averages())
