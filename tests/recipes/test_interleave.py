import numpy as np
import pytest

import evt


@pytest.fixture(params=["numpy", "torch", "jax.numpy"])
def library(request):
    return pytest.importorskip(request.param)


@pytest.mark.parametrize("dim", [0, 1, 2, -1])
def test_the_two_alternate_in_their_own_framework(library, dim):
    even = library.arange(24).reshape(2, 3, 4)
    both = evt.interleave(even, even + 100, dim)
    assert (type(both), both.dtype) == (type(even), even.dtype)
    both, even = (np.moveaxis(np.asarray(x), dim, 0) for x in (both, even))
    np.testing.assert_array_equal(both[0::2], even)
    np.testing.assert_array_equal(both[1::2], even + 100)


def test_linear_layers_give_swiglu_its_weights_and_biases():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    gate, up, x = torch.nn.Linear(16, 8), torch.nn.Linear(16, 8), torch.randn(4, 16)
    with torch.no_grad():
        weight, bias = evt.interleave(gate.weight, up.weight), evt.interleave(gate.bias, up.bias)
        expected = torch.nn.functional.silu(gate(x)) * up(x)
    actual = evt.recipes.swiglu.reference(x, weight.T, bias=bias)
    np.testing.assert_allclose(actual, expected.numpy(), atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((2, 3)), np.ones((3, 2))), r"equal types and shapes.*\(2, 3\).*\(3, 2\)"),
        ((np.ones(2, np.float16), np.ones(2, np.int8)), "float16.*int8"),
        ((np.ones(2), np.ones(2), 1), "has no dim 1"),
        (([1], [2]), "needs arrays, not list"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(evt.Error, match=message):
        evt.interleave(*arguments)


def test_two_frameworks_are_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(evt.Error, match="same framework"):
        evt.interleave(np.ones(2), torch.ones(2))
