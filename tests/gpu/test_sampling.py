"""The noise of the recipe `sample`, which rests on an approximate instruction."""

import pytest

import evt
from evt.recipes.serving import gumbel

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.gpu


def test_the_noise_of_every_random_number():
    uniform = (torch.arange(1 << 23, device="cuda").view(4096, -1) + 0.5) / (1 << 23)
    a, b = (uniform.new_empty((size, 0), dtype=torch.bfloat16) for size in uniform.shape)
    noise = evt.epilogue(lambda acc, u: acc + gumbel(u), out_dtype="f32")(a, b.T, uniform)
    assert (noise - -(-uniform.double().log()).log()).abs().max() < 1e-5


def test_tokens_come_as_often_as_the_softmax_says():
    rows, logits = 1 << 18, torch.linspace(-3, 3, 64, device="cuda").bfloat16()
    ones, weights = logits.new_ones((rows, 8)), logits[:, None].repeat(1, 8) / 8
    counts = evt.recipes.sample(ones, weights.T, 7, 2.0).bincount(minlength=64)
    expected = rows * (logits.double() / 2).softmax(-1)
    # With 63 degrees of freedom, chance exceeds this once in 50,000.
    assert ((counts - expected) ** 2 / expected).sum() < 120
