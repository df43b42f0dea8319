"""Random numbers: what decides their bits, and how evenly they fall."""

import numpy as np
import pytest

import evt
from evt import recipes

uniform = evt.epilogue(lambda acc, seed: evt.random(acc, seed), out_dtype=evt.f32)


def draw(*shape, seed):
    a, b = np.zeros((*shape[:-1], 8), np.float16), np.zeros((8, shape[-1]), np.float16)
    return uniform.lower(a, b, seed).reference(a, b, seed)


def test_bits_depend_only_on_seed_row_and_column():
    whole = draw(12, 40, seed=5)
    np.testing.assert_array_equal(draw(7, 24, seed=5), whole[:7, :24])
    np.testing.assert_array_equal(draw(3, 4, 40, seed=np.array(5)), whole.reshape(3, 4, 40))
    assert (draw(12, 40, seed=5 + 2**32) != whole).all()


def test_the_bits_are_those_of_the_documented_formula():
    def mix(x, steps, bits):
        for shift, factor in steps:
            x = (x ^ x >> shift) * factor % 2**bits
        return x

    wide = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)
    narrow = (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)
    high, low = divmod(mix(mix(1234, wide, 64) + 2, wide, 64), 2**32)
    bits = mix(mix((low + 5) % 2**32, narrow, 32) ^ high, narrow, 32)
    assert draw(3, 8, seed=1234)[2, 5] == (bits % 2**23 + 0.5) / 2**23


def test_neighbours_in_column_row_and_seed_are_evenly_spread_together():
    first, second = (draw(512, 512, seed=seed) for seed in (0, 1))
    assert first.min() > 0 and first.max() < 1
    for x, y in ((first[:, :-1], first[:, 1:]), (first[:-1], first[1:]), (first, second)):
        counts, *_ = np.histogram2d(x.ravel(), y.ravel(), 32, [[0, 1], [0, 1]])
        chi_square = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
        assert abs(chi_square - 1023) < 4 * (2 * 1023) ** 0.5


def test_samples_follow_the_softmax():
    logits, rows = np.array([[2, 0, -1, 1, 1, -30, 0.5, 3]], np.float16), 40_000
    tokens = recipes.sample.reference(np.ones((rows, 1), np.float16), logits, 3, temperature=1.5)
    odds = np.exp(logits[0].astype(float) / 1.5)
    expected = rows * odds / odds.sum()
    assert (abs(np.bincount(tokens, minlength=8) - expected) <= 4 * expected**0.5).all()


def test_stochastic_rounding_keeps_the_mean():
    @evt.epilogue
    def rounded(acc, seed):
        bits = acc.view(evt.i32) + (evt.random(acc, seed) * 65536).int()
        return (bits & -65536).view(evt.f32).to(evt.bf16)

    exact = 1 + 3 / 1024
    values = rounded.reference(np.ones((256, 1), "f2"), np.full((1, 256), exact, "f2"), 0)
    assert set(values.astype(float).ravel()) == {1, 1 + 1 / 128}
    assert values.astype(float).mean() == pytest.approx(exact, abs=4 / 128 / 512)


def test_a_seed_is_an_integer():
    with pytest.raises(evt.Error, match="a seed is an integer"):
        draw(8, 8, seed=0.5)
