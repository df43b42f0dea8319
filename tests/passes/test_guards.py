"""Sizes that fail a guard are refused at the line that needs it."""

import numpy as np
import pytest

import evt
from tests.passes.lowering import lower


def ones(*shape):
    return np.ones(shape, np.float16)


def assert_refused(run, message, function):
    with pytest.raises(evt.Error, match=message) as caught:
        run()
    assert caught.value.location == (__file__, function.__code__.co_firstlineno)


@pytest.mark.parametrize(
    ("function", "shape", "message"),
    [
        (lambda acc, v: (acc, v.sum(0)), (5,), r"outside.*axis 0 of `v`.* n \(5 must equal n, "),
        (lambda acc, v: (acc, v * 2), (5, 24), r"axis 0 of `v`.* m \(5 must equal m, "),
        (lambda acc, v: acc + v.sum(0), (5, 24), "a reduction of an argument"),
        (lambda acc, v: evt.pad(acc, (0, 100)), (1,), "padding must be the shorter"),
    ],
)
def test_while_lowering(function, shape, message):
    epilogue = evt.epilogue(function)
    assert_refused(
        lambda: epilogue.lower(ones(16, 8), ones(8, 24), ones(*shape)), message, function
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda acc: acc[:, ::2], "n must be a multiple of 2, where n = 7"),
        (lambda acc: acc[:, :64], "n must be at least 64"),
    ],
)
def test_in_a_call_of_a_kernel(function, message):
    kernel = lower(function, a="f16[m,k]", b="f16[n,k].T")
    assert_refused(lambda: kernel.reference(ones(16, 8), ones(8, 7)), message, function)


def test_where_specs_contradict_each_other():
    def function(acc, bias):
        halves = acc[:, ::2]
        return halves, acc + bias

    with pytest.raises(evt.Error, match=r"(?s)contradict.*halves = "):
        lower(function, "f32[7]")
