"""Functions that are made of several operations, on huge, tiny, infinite and tied values."""

import math

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import evt  # noqa: E402
from evt import recipes  # noqa: E402
from tests.frontend.ops.edge_values import EDGES, assert_is_one_of, fused, in_pytorch  # noqa: E402

F = torch.nn.functional

POINTWISE = {
    "add": lambda x, y, z: torch.add(x, y, alpha=3),
    "sub": lambda x, y, z: torch.sub(x, y, alpha=0.5),
    "addcmul": lambda x, y, z: torch.addcmul(x, y, z),
    "addcmul_scaled": lambda x, y, z: torch.addcmul(x, y, z, value=2.0**-40),
    "lerp": lambda x, y, z: torch.lerp(x, y, z),
    **{f"lerp_{w}": lambda x, y, z, w=w: torch.lerp(x, y, w) for w in (0.0, 0.25, 0.75, 1.0)},
    **{f"pow_{p}": lambda x, y, z, p=p: x**p for p in (0, 1, 2, 3, 8, -1, -2, -8, 0.5, -0.5, 9)},
    "pow_of_two": lambda x, y, z: 2**x,
    "clamp": lambda x, y, z: torch.clamp(x, y, z),
    "clamp_min_max": lambda x, y, z: x.clamp_min(y).clamp_max(z),
    "masked_fill": lambda x, y, z: x.masked_fill(y > z, -math.inf),
    "logical": lambda x, y, z: torch.logical_xor(x.logical_and(y), z.logical_not().logical_or(x)),
    "full_like": lambda x, y, z: torch.full_like(x, 2.5) + torch.zeros_like(y),
    "softplus_steep": lambda x, y, z: F.softplus(x, beta=4),
    "softplus_early": lambda x, y, z: F.softplus(x, beta=0.5, threshold=1),
    "leaky_relu_flat": lambda x, y, z: F.leaky_relu(x, 0.0),
    **{
        name: lambda x, y, z, name=name: getattr(torch, name)(x)
        for name in ("ceil", "log10", "square", "reciprocal", "isnan", "isinf", "isfinite")
    },
    **{
        name: lambda x, y, z, name=name: getattr(F, name)(x)
        for name in ("mish", "relu6", "hardtanh", "hardsigmoid", "logsigmoid", "leaky_relu")
    },
}


@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise(name):
    operands = [x.reshape(-1, len(EDGES)) for x in np.meshgrid(EDGES, EDGES, EDGES)]
    # PyTorch has fused multiply-adds, as only the final graph does.
    _, actual = fused(POINTWISE[name], *operands)
    assert_is_one_of(actual, in_pytorch(POINTWISE[name], *operands))


def rows(width):
    """Two edge values in every mix: all tied, one apart, half and half, and with noise on top."""
    first, second = (x.reshape(-1, 1) for x in np.meshgrid(EDGES, EDGES))
    column = np.arange(width)
    noise = np.random.default_rng(0).integers(-8, 8, (len(first), width)).astype(np.float32)
    mixes = [np.where(mask, first, second) for mask in (column == 0, column % 2 == 0)]
    return np.vstack([*mixes, mixes[1] + noise])


OVER_ROWS = {
    "softmax": lambda x, y: x.softmax(-1),
    "log_softmax": lambda x, y: x.log_softmax(-1),
    "logsumexp": lambda x, y: x.logsumexp(-1),
    "shifted_logsumexp": lambda x, y: (x - x.amax(-1, keepdim=True)).logsumexp(-1),
    "cross_entropy": lambda x, y: F.cross_entropy(x, y, reduction="none"),
    "rms_norm": lambda x, y: F.rms_norm(x, x.shape[-1:]),
    "mean": lambda x, y: x.abs().mean(-1),
    "max": lambda x, y: x.max(dim=-1).values,
    "min": lambda x, y: x.min(dim=-1).indices,
    "argmax": lambda x, y: x.argmax(-1),
    "any": lambda x, y: x.any(-1),
    "all": lambda x, y: x.all(-1),
    "gather": lambda x, y: x.gather(-1, y[:, None]),
}


@pytest.mark.parametrize("width", [1, 64])
@pytest.mark.parametrize("name", OVER_ROWS)
def test_over_rows(name, width):
    x = rows(width)
    labels = np.arange(len(x)) % min(width, 2)
    # The logarithm of a sum that is nearly 1 has the sum's rounding error, in PyTorch too.
    atol = 2e-7 if "log" in name or name == "cross_entropy" else 1e-36
    for actual in fused(OVER_ROWS[name], x, labels):
        assert_is_one_of(actual, in_pytorch(OVER_ROWS[name], x, labels), atol)


@pytest.mark.parametrize(("result", "name"), [(0, "cross_entropy"), (1, "logsumexp")])
def test_the_recipe_for_cross_entropy(result, name):
    x = rows(24)
    labels = np.arange(len(x)) % 2

    def function(x, labels):
        return recipes.cross_entropy.__wrapped__(x, labels, reduction="none")[result]

    for actual in fused(function, x, labels):
        assert_is_one_of(actual, in_pytorch(OVER_ROWS[name], x, labels), 2e-7)


def test_an_integer_weight_of_lerp_is_passed_as_a_float():
    epilogue = evt.epilogue(lambda acc, weight: acc.lerp(acc * 2, weight))
    assert "float weight;" in epilogue.lower(evt.spec("f16[m,k]"), evt.spec("f16[k,n]"), 1).header


@pytest.mark.parametrize("dim", [0, (0, 1)])
def test_a_single_row_that_is_sliced_to_nothing_has_a_product_of_one(dim):
    a, b = np.ones((1, 8), np.float16), np.ones((8, 8), np.float16)
    epilogue = evt.epilogue(lambda acc: acc[:0].prod(dim))
    kernel = epilogue.lower(evt.spec("f16[1,k]"), evt.spec("f16[k,n]"))
    np.testing.assert_array_equal(kernel.reference(a, b), (a @ b)[:0].prod(dim))
