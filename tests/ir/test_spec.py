import pytest

import evt


@pytest.mark.parametrize(
    "text",
    [
        "bf16[l, m, n / 2]",
        "e4m3[n, k].T",
        "f32[]",
        "f32[m|1, 1]",
        "bf16[n] or 0",
        "f32[n] or -0",
        "f32[n] or -inf",
        "f32[n] or 0.123456789",
        "i32[n] or 16777217",
    ],
)
def test_a_spec_prints_as_it_is_written(text):
    assert repr(evt.spec(text)) == text
