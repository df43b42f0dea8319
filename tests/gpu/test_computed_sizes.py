"""Views of real tensors whose sizes are computed, and turn out to be 1."""

import numpy as np
import pytest

import evt
from tests.gpu.device import to_device

pytestmark = pytest.mark.gpu


def broadcasts(acc, bias, scale, gate):
    l, m, n = acc.shape
    return (acc + bias.reshape(-1, n)) * scale.reshape(m, -1) * gate.reshape(l, -1, n)


def test_they_broadcast():
    epilogue, rng = evt.epilogue(broadcasts, out_dtype=evt.f32), np.random.default_rng(0)
    l, n, k = 3, 504, 72
    for m in (129, 136):
        shapes = (l, m, k), (k, n), (n,), (m,), (l, n)
        a, b, *arguments = (rng.integers(-2, 3, shape).astype(np.float16) for shape in shapes)
        actual = epilogue(*map(to_device, (a, b, *arguments)))
        expected = broadcasts(a.astype(np.float32) @ b, *arguments)
        np.testing.assert_array_equal(actual.cpu().numpy(), expected)
