"""In-place operators mean what they mean in NumPy, or are refused."""

import copy

import numpy as np

from tests.frontend.tracing import A, B, check, normal, refusal

BIAS = normal(8)


def test_aliases_see_an_update_and_copies_do_not():
    def scale(x):
        x *= 2

    def function(acc, bias):
        alias, before, copied = acc, acc + 0, copy.deepcopy(acc)
        acc += bias
        scale(acc)
        acc **= 2
        acc /= 3
        return alias, before, copied

    check(function, BIAS)


def test_an_update_keeps_the_type():
    def function(acc):
        narrow = acc.astype(np.float16)
        narrow += 0.25
        return narrow

    check(function)


def test_a_number_is_replaced_and_not_changed():
    def function(acc, alpha):
        scale, width = alpha, acc.shape[1]
        scale *= acc
        width += 1
        return scale, acc * alpha * width * acc.shape[1]

    check(function, 0.5)


def test_a_view_can_be_updated_if_its_base_is_done_with():
    def function(acc):
        pairs = acc.reshape(-1, 2)
        pairs += 1
        return pairs

    check(function)


def test_a_view_that_missed_an_update_is_refused():
    def used(acc):
        left = acc[:, :4]
        acc += 1
        return left * 2

    def returned(acc):
        left = acc[:, :4]
        left += 1
        return acc

    assert refusal(used, match="shares memory") == 3
    assert refusal(returned, match="shares memory") == 2


def test_an_argument_can_be_updated_only_if_it_is_returned():
    def returned(acc, residual):
        residual += acc
        return residual

    def hidden(acc, bias):
        bias *= 2
        return acc + bias

    check(returned, normal(6, 8))
    assert refusal(hidden, BIAS, match="the caller's `bias`") == 1


def test_what_numpy_refuses():
    def grows(acc, bias):
        bias += acc
        return bias

    def to_float(acc):
        acc *= 0.5
        return acc

    assert refusal(grows, BIAS, match="cannot grow") == 1
    assert refusal(to_float, a=A.astype(np.int8), b=B.astype(np.int8), match="i32 into f32") == 1


def test_item_assignment_is_refused():
    def function(acc):
        acc[:, :4] += 1
        return acc

    assert refusal(function, match="evt.where") == 1
