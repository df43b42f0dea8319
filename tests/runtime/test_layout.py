import pytest

import evt
from evt.runtime.layout import Layout


@pytest.mark.parametrize(
    ("spec", "shape", "strides", "misalignment", "expected"),
    [
        ("f16[m,n]", (5, 16), (16, 1), 0, (1, 8)),
        ("f16[m,n]", (5, 16), (16, 1), 4, (1, 2)),
        ("f16[m,n]", (5, 16), (20, 1), 0, (1, 4)),
        ("f16[m,n]", (5, 50257), (50257, 1), 0, (1, 1)),
        ("f16[m,n]", (8, 16), (1, 8), 0, (0, 8)),
        ("f16[m,n]", (5, 16), (32, 2), 0, (None, 1)),
        # The stride of an axis of size 1 says nothing, and nor do those of an empty tensor.
        ("f16[m,n]", (1, 16), (3, 1), 0, (1, 8)),
        ("f16[m,n]", (0, 16), (0, 0), 0, (1, 8)),
        ("f16[k,n]", (0, 16), (1, 1), 0, (0, 8)),
        # A value for each row is the same to a kernel at every m.
        ("f32[m,1]", (1, 1), (1, 1), 0, (0, 1)),
        ("f32[m,1]", (4096, 1), (1, 1), 0, (0, 1)),
        ("f32[l,m]", (2, 4096), (4096, 1), 0, (1, 1)),
    ],
)
def test_unit_axis_and_alignment(spec, shape, strides, misalignment, expected):
    spec = evt.spec(spec)
    described = Layout(spec.dtype, shape, strides, misalignment).describe(spec)
    assert (described.unit_axis, described.align) == expected
