"""What the recipes promise beyond their formulas."""

import subprocess
import sys
from functools import partial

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
        (recipes.rope, {"table": evt.spec("bf16[m,128]"), "table_order": "halves"}),
        (recipes.qkv_rope, {"table": evt.spec("bf16[m,64]"), "rotated_heads": 8}),
        (recipes.qk_norm, {"weight": evt.spec("bf16[n]"), "table": evt.spec("f32[m,128]")}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_views_stay_on_tma_at_any_sequence_length(recipe, arguments):
    plan = recipe.lower(evt.spec("bf16[l,m,k]"), evt.spec("bf16[n,k].T"), **arguments).explain()
    assert "<box>" in plan
    assert "<direct>" not in plan


def whole(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(np.float16)


def lowered(recipe, *arguments, **options):
    """What the kernel computes, after every pass."""
    return recipe.lower(*arguments, **options).reference(*arguments, **options)


@pytest.mark.parametrize("junk", [np.nan, np.inf])
@pytest.mark.parametrize("beta", [0.0, -0.0, 0, np.zeros((), np.float32)], ids=repr)
def test_a_factor_of_zero_ignores_c(beta, junk):
    ones, c = np.ones((8, 8), np.float16), np.full((8, 8), junk, np.float16)
    assert (lowered(recipes.linear, ones, ones, c=c, beta=beta) == 8).all()
    assert (lowered(recipes.relu_backward, ones, ones, ones > 0, c=c, beta=beta)[1] == 64).all()
    assert lowered(recipes.scaled_mm_fp8, ones, ones, 1.0, 1.0, 1.0, c=c, scale_c=beta)[1] == 8
    np.testing.assert_array_equal(lowered(recipes.linear, ones, ones, c=c, beta=beta + 2), c)


@pytest.mark.parametrize(("m", "n"), [(8, 8), (5, 8), (1, 8), (8, 1)])
@pytest.mark.parametrize("column_shape", [(-1,), (1, -1), (-1, 1)])
@pytest.mark.parametrize("row_shape", [(-1,), (-1, 1)])
def test_a_scale_goes_with_its_operand(row_shape, column_shape, m, n):
    a, b, rows, columns = whole(m, 8), whole(8, n, seed=1), whole(m, seed=2), whole(n, seed=3)
    product, scales = a @ b, (rows.reshape(row_shape), columns.reshape(column_shape))
    outer = np.outer(rows, columns)
    np.testing.assert_array_equal(lowered(recipes.scaled_mm, a, b, *scales), product * outer)
    actual = recipes.scaled_mm_zero_point.reference(a, b, *scales, *scales[::-1])
    np.testing.assert_array_equal(actual, (product - outer) * outer)
    quantised, _ = recipes.scaled_mm_fp8.reference(a, b, *scales, 1.0)
    np.testing.assert_array_equal(quantised, (product * outer).astype(quantised.dtype))


@pytest.mark.parametrize("scale", ["f32[n,1]", "f32[n|1,1]", "f32[channels,1]", "f32[8,1]"])
def test_a_weights_scale_in_a_spec(scale):
    specs = map(evt.spec, ("f16[m,k]", "f16[k,n]", "f32[]", scale))
    a, b, columns = whole(8, 8), whole(8, 8, seed=1), whole(8, 1).astype(np.float32)
    actual = recipes.scaled_mm.lower(*specs).reference(a, b, np.ones((), np.float32), columns)
    np.testing.assert_array_equal(actual, a @ b * columns.T)


@pytest.mark.parametrize("shapes", [((8,), (5, 1)), ((5, 8), (5, 8)), ((1,), (1, 1)), ((), ())])
def test_other_scales_broadcast(shapes):
    a, b, (scale_a, scale_b) = whole(5, 8), whole(8, 8), (np.asarray(whole(*x)) for x in shapes)
    actual = lowered(recipes.scaled_mm, a, b, scale_a, scale_b)
    np.testing.assert_array_equal(actual, a @ b * scale_a * scale_b)


@pytest.mark.parametrize("positions", [None, np.array([4, 0, 0, 2, 1])], ids=["rows", "gathered"])
@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        (recipes.rope, {}),
        (recipes.qkv_rope, {"rotated_heads": 1}),
        (recipes.qk_norm, {"weight": whole(64), "head_width": 32}),
    ],
    ids=["rope", "qkv_rope", "qk_norm"],
)
def test_a_table_in_either_order(recipe, options, positions):
    cos, sin = whole(5, 16), whole(5, 16, seed=1)
    run = partial(lowered, recipe, whole(5, 8), whole(8, 64), positions=positions, **options)
    np.testing.assert_array_equal(
        run(table=np.concatenate([cos, sin], -1), table_order="halves"),
        run(table=evt.interleave(cos, sin, -1)),
    )
    with pytest.raises(evt.Error, match="not 'neox'"):
        run(table=whole(5, 32), table_order="neox")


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
