"""The recipes' special cases leave the gradients of their formulas alone."""

import pytest

from evt import recipes
from tests.autodiff.compare import compare, normal, quarters, torch


def test_a_beta_that_starts_at_zero_can_be_learnt():
    linear = recipes.linear.options(tf32=True)
    compare(
        lambda a, b, c, beta: linear(a, b, c=c, beta=beta),
        lambda acc, c, beta: acc + beta * c,
        quarters(8, 8),
        quarters(8, 16),
        normal(8, 16),
        torch.zeros((), requires_grad=True),
    )


def test_a_weights_scale_has_its_gradient_by_column():
    compare(
        recipes.scaled_mm.options(tf32=True),
        lambda acc, scale_a, scale_b: acc * scale_a[:, None] * scale_b.T,
        quarters(8, 8),
        quarters(8, 8, seed=1),
        normal(8),
        normal(8, 1),
    )


@pytest.mark.parametrize("experts", [8, 12])
@pytest.mark.parametrize("is_biased", [False, True])
def test_a_router_has_the_gradient_of_the_experts_that_it_chose(experts, is_biased):
    def plain(acc, bias, selection_bias):
        scores = (acc + bias).softmax(-1)
        keys = scores + selection_bias if is_biased else scores
        chosen = keys.argsort(descending=True, stable=True)[:, :3]
        weights = scores.gather(-1, chosen)
        return weights / weights.sum(-1, keepdim=True), chosen

    router = recipes.router.options(tf32=True)
    compare(
        lambda a, b, bias, other: router(a, b, 3, bias, other if is_biased else None),
        plain,
        quarters(24, 4),  # So few terms leave many ties.
        quarters(4, experts, seed=1),
        quarters(experts),
        normal(experts).detach() / 10,
    )
