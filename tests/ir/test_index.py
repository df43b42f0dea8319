"""`Index` simplifies as it is built. Its value, range and C text are held to brute force."""

import operator
import random

import numpy as np
import pytest

from evt.backend import cpp
from evt.ir.dims import Dim
from evt.ir.index import Index, Var
from tests.passes.emulator import evaluate_c

P, Q = Dim.of("p"), Dim.of("q")
# As guards would have it, q is even.
SIZES = ({"p": 1, "q": 2}, {"p": 3, "q": 4}, {"p": 4, "q": 10})
VARIABLES = (Var("x", Dim.of(12)), Var("y", P), Var("z", Q), Var("w", None))
FACTORS = (*map(Dim.of, (1, 2, 2, 3, 4, 4, 6, 8, 12)), P, Q, Q / 2, 2 * P, P * Q, P + 1)
OFFSETS = (*map(Dim.of, (-8, -3, -1, 1, 2, 4, 12)), P, -P, Q / 2, -Q / 2, -Q + 1)


def points(sizes):
    ranges = (np.arange(12), np.arange(sizes["p"]), np.arange(sizes["q"]), np.array([-7, -1, 5]))
    return dict(zip("xyzw", np.meshgrid(*ranges, indexing="ij"), strict=True))


def expressions(seed):
    """Each as an `Index`, beside its values for each of `SIZES`."""
    choice = random.Random(seed).choice
    pool = [(Index.of(x), [points(sizes)[x.name] for sizes in SIZES]) for x in VARIABLES]
    for _ in range(14):
        (index, values), (other, others) = choice(pool), choice(pool)
        apply = choice([operator.mul, operator.floordiv, operator.mod, operator.add, operator.sub])
        if apply not in (operator.add, operator.sub) or choice([True, False, False]):
            other = choice(OFFSETS if apply in (operator.add, operator.sub) else FACTORS)
            others = [other.evaluate(sizes) for sizes in SIZES]
        pool.append((apply(index, other), list(map(apply, values, others))))
        yield pool[-1]


def check(seed):
    for index, all_values in expressions(seed):
        for sizes, values in zip(SIZES, all_values, strict=True):
            assert (index.evaluate(points(sizes), sizes) == values).all(), index
            assert (evaluate_c(cpp.index(index, "size"), points(sizes), sizes) == values).all(), (
                index
            )
            if index.range is not None:
                low, high = (end.exact(sizes) for end in index.range)
                assert low <= int(values.min()) and int(values.max()) <= high, index


@pytest.mark.parametrize("first", range(0, 200, 100))
def test_random_expressions(first):
    for seed in range(first, first + 100):
        check(seed)


def test_splitting_and_joining_gives_back_the_same_expression():
    x, y, z, _ = map(Index.of, VARIABLES)
    assert x // 4 * 4 + x % 4 == x
    assert x // 2 % 3 * 2 + x % 2 == x % 6
    assert ((y * Q + z) // Q, (y * Q + z) % Q) == (y, z)


def test_c_divides_with_care_only_what_may_be_negative():
    z = Index.of(VARIABLES[2])
    assert cpp.index(z // 4 * 8, "size") == "z / 4 * 8LL"
    assert cpp.index((z - P) % 4, "size") == "evt::mod<int64_t>(z - size.p, 4)"
