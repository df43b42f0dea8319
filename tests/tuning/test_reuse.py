"""A built kernel takes the place of the best one only where nobody could tell."""

import pytest

import evt
from evt.api.kernel import compiled_of
from evt.tuning.reuse import Equals, cover

SPECS = evt.spec("bf16[m,k]"), evt.spec("bf16[n,k].T")
SIZES = [{"l": 1, "m": m, "n": 14336, "k": 4096} for m in range(8, 8193, 88)]


def calls_of(function):
    lowered = compiled_of(evt.epilogue(function).lower(*SPECS)).lowered
    return [Equals(lowered, lowered.chooser.equals(sizes)) for sizes in SIZES]


def test_a_call_prefers_an_equal_that_is_built(device):
    call = next(call for call in calls_of(evt.relu) if len(call.configs) > 1)
    best, second, *_ = call.kernels()
    assert call.prefer_built(0) is best
    second.launcher(0)
    assert call.prefer_built(0) is second


def test_kernels_that_add_in_another_order_are_no_equals():
    assert {len(call.configs) for call in calls_of(lambda acc: acc.sum(-1))} == {1}
    for call in calls_of(evt.relu):
        assert len(call.configs) == 1 or not any(config.stream_k for config in call.configs)


@pytest.mark.usefixtures("device")
def test_a_cover_spares_builds_and_is_what_calls_then_take():
    calls = calls_of(evt.relu)
    covering = cover(calls, 0)
    assert len(set(covering.values())) < len({call.configs[0] for call in calls})
    for kernel in covering.values():
        kernel.launcher(0)
    assert all(call.prefer_built(0) is covering[call] for call in calls)
