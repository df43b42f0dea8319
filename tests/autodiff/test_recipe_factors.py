"""The recipes' special cases leave the gradients of their formulas alone."""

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
