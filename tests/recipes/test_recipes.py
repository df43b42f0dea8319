"""What the recipes promise beyond their formulas."""

import subprocess
import sys

import numpy as np
import pytest

import evt
from evt import recipes


def test_they_load_when_first_used():
    script = "import sys, evt; assert 'evt.recipes' not in sys.modules; evt.recipes.swiglu"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("recipe", "arguments"),
    [
        (recipes.swiglu, {"keep_pre": True}),
        (recipes.rope, {"table": evt.spec("f32[m,128]")}),
        (recipes.qkv_rope, {"table": evt.spec("bf16[m,64]"), "rotated_heads": 8}),
        (recipes.qk_norm, {"weight": evt.spec("bf16[n]"), "table": evt.spec("f32[m,128]")}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_views_stay_on_tma_at_any_sequence_length(recipe, arguments):
    plan = recipe.lower(evt.spec("bf16[l,m,k]"), evt.spec("bf16[n,k].T"), **arguments).explain()
    assert "<box>" in plan
    assert "<direct>" not in plan


def test_ignored_and_stray_labels():
    x, weight = np.ones((4, 8), np.float16), np.ones((8, 8), np.float16)
    labels = np.array([0, 5, 8, -1])

    def loss(**options):
        return recipes.cross_entropy.reference(x, weight, labels, **options)[0]

    right, stray = np.log(8), 8 + np.log(8)
    np.testing.assert_allclose(
        loss(ignore_index=5, reduction="none"), [right, 0, stray, stray], rtol=1e-6
    )
    np.testing.assert_allclose(loss(ignore_index=5), (right + 2 * stray) / 3, rtol=1e-6)
    labels[:] = -100
    assert np.isnan(loss())  # As in PyTorch.
    with pytest.raises(evt.Error, match="not 'average'"):
        loss(reduction="average")


def test_the_recipes_of_a_block_chain_into_its_gradient():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    shapes = (5, 8), (8, 16), (5, 16), (16,), (16, 48), (24, 16), (5, 16)
    x, before, residual, weight, gate_up, down, d_y = map(torch.randn, shapes)

    h, inverse_rms, weighted = recipes.residual_rms.reference(x, before, residual, weight)
    _, pre = recipes.swiglu.reference(weighted, gate_up, inverse_rms, keep_pre=True)
    d_pre, _, dot = recipes.swiglu_backward.reference(d_y, down.T, pre)
    actual = recipes.rms_backward.reference(d_pre, gate_up.T, h, inverse_rms, weight, dot, d_y)

    h = (x @ before + residual).requires_grad_()
    pre = torch.nn.functional.rms_norm(h, (16,), weight.requires_grad_(), 1e-6) @ gate_up
    y = h + (torch.nn.functional.silu(pre[:, 0::2]) * pre[:, 1::2]) @ down
    for ours, expected in zip(actual, torch.autograd.grad(y, (h, weight), d_y), strict=True):
        np.testing.assert_allclose(ours, expected.numpy(), atol=1e-5 * expected.abs().max().item())
