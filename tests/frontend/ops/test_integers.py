"""Integers do not wrap where NumPy's, PyTorch's and Python's own do not."""

import numpy as np
import pytest

import evt
from evt.frontend.trace import integers
from tests.frontend.tracing import guards, refusal, symbolic

A, B = np.full((3, 4096), 127, np.int8), np.full((64, 4096), 127, np.int8).T
ACC = A.astype(np.int32) @ B


def both_forms(function, *arguments, a=A, b=B):
    epilogue = evt.epilogue(function, out_dtype=evt.f32)
    return [x.reference(a, b, *arguments) for x in (epilogue, epilogue.lower(a, b, *arguments))]


WIDE = [
    lambda x: x.sum(-1),
    lambda x: x.sum(),
    lambda x: x.reshape(3, -1, 64).sum(-1),
    lambda x: (x // 1000).prod(0),
    lambda x: (x % 100).astype(np.int8).prod(0) * 100_000,
    lambda x: (x > 0).sum() ** 5,
    lambda x: (x > 0).sum(-1) * 100_000_000,
    lambda x: (x % 100).astype(np.int8).sum(-1) * 100_000_000,
]


@pytest.mark.parametrize("function", WIDE, ids=lambda f: f"line{f.__code__.co_firstlineno}")
def test_sums_and_products_have_64_bits(function):
    expected = function(ACC)
    assert expected.min() > 2**31
    for actual in both_forms(function):
        np.testing.assert_array_equal(actual, expected, strict=True)


SMALL = [
    lambda x: (x > 0).sum(),
    lambda x: (x > 0).sum(-1)[:, None],
    lambda x: (x > 0).prod(0),
    lambda x: (x > 0).max(axis=0),
    lambda x: (x % 100).astype(np.uint8).sum(-1),
    lambda x: x.sum(-1, dtype=np.int32),
]


@pytest.mark.parametrize("function", SMALL, ids=lambda f: f"line{f.__code__.co_firstlineno}")
def test_a_result_that_must_fit_is_stored_as_i32(function):
    for actual in both_forms(function):
        np.testing.assert_array_equal(actual, function(ACC).astype(np.int32), strict=True)


def test_booleans_stay_booleans_through_a_maximum_and_a_gather():
    def function(acc, index):
        return ~(acc > 0).max(axis=0), ~np.take_along_axis(acc < 0, index, 1)

    index = np.zeros((3, 1), np.int64)
    for results in both_forms(function, index):
        for actual, expected in zip(results, function(ACC, index), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


NUMBERS = [
    lambda p, q: p * q,
    lambda p, q: p * 50_000 + q * 10_000,
    lambda p, q: -(p * q) // 3 % (q * q),
    lambda p, q: abs(p - (2**31 - 1) - q),
    lambda p, q: q**3,
    lambda p, q: (p * q > 0) + (q * q > p),
]


@pytest.mark.parametrize("formula", NUMBERS, ids=lambda f: f"line{f.__code__.co_firstlineno}")
def test_python_integers_do_not_wrap(formula):
    def function(acc, p, q):
        number = formula(p, q)
        return np.where(acc > 0, number, 0), acc / number, acc < number, acc // number

    number = formula(32768, 128256)
    for chosen, ratio, is_less, quotient in both_forms(function, 32768, 128256):
        assert (chosen == number).all() and (is_less == (number > int(ACC[0, 0]))).all()
        np.testing.assert_allclose(ratio, ACC / float(number), rtol=1e-6)
        np.testing.assert_array_equal(
            quotient, (ACC // np.int64(number)).astype(np.int32), strict=True
        )


def test_a_python_integer_times_a_size_does_not_wrap():
    for actual in both_forms(lambda acc, p: acc / (acc.shape[1] * p), 2**30):
        np.testing.assert_allclose(actual, ACC / 2.0**36, rtol=1e-6)


def test_python_integers_are_still_passed_in_32_bits():
    header = evt.epilogue(lambda acc, p, q: acc / (p * q)).lower(A, B, 2, 3).header
    assert "int32_t p;" in header and "int32_t q;" in header


@pytest.mark.parametrize(
    "function", [lambda x: x.argmax(), lambda x: (x > 0).sum(), lambda x: evt.iota(x.flatten(), 0)]
)
def test_a_kernel_refuses_more_elements_than_it_can_count(function):
    assert guards(symbolic(function)) == {"2147483647 >= m * n"}


def test_one_axis_can_always_be_counted():
    assert not guards(symbolic(lambda x: (x.argmax(1), (x > 0).sum(0), evt.iota(x, 0))))


def test_real_arrays_with_more_elements_get_wider_integers(monkeypatch):
    monkeypatch.setattr(integers, "LARGEST_I32", 10)
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-1, 2, shape).astype(np.float16) for shape in ((3, 5, 8), (3, 8, 8)))

    def function(acc):
        return acc.argmax(), acc.argmin(), acc[1:].argmax(), (acc > 0).sum()

    for results in both_forms(function, a=a, b=b):
        for actual, expected in zip(results, function(a @ b), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_one_axis_that_is_too_long_is_refused():
    huge = {"a": "f16[65536,8]", "b": "f16[8,65536]"}
    assert refusal(lambda x: x.flatten().argmax(), match="32-bit", **huge) == 0
