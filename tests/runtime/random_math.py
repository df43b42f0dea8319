"""Random pointwise math that always has the same loads and stores, with NumPy's result.

Every step is one that IEEE 754 or integer arithmetic defines to the bit. A product is kept only
if it is exact, so that fusing it into a sum changes nothing. Only the last step may be inexact.
"""

import random
from functools import cache

import ml_dtypes
import numpy as np

import evt
from tests.cases.case import Case, sizes

_ARGUMENTS = {"row": "f32[n]", "column": "f32[m,1]", "tile": "f32[m,n]", "count": "i32[n]"}
_SIZES = sizes((130, 136, 64))
_CONFIG = {"tile": (64, 64, 64), "schedule": "pingpong", "cluster": (1, 1), "stages": 4}


def _quarters(rng, shape, sizes):
    return rng.integers(-16, 17, shape) / 4


def _to(x, name):
    if isinstance(x, np.ndarray):
        names = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32, "i32": np.int32}
        return x.astype(names[name])
    return x.to(getattr(evt, name))


def _multiply(xp, x, y):
    return x * y


def _whole(xp, x):
    return _to(xp.minimum(xp.maximum(x, -1000.0), 1000.0), "i32")


# `xp` is evt or NumPy.
_STEPS = (
    _multiply,
    _multiply,
    lambda xp, x, y: x + y,
    lambda xp, x, y: x - y,
    lambda xp, x, y: x / (abs(y) + 1.0),
    lambda xp, x, y: xp.maximum(x, y),
    lambda xp, x, y: xp.minimum(x, -y),
    lambda xp, x, y: xp.where(x > y, x - 1.5, y),
    lambda xp, x, y: xp.where((x <= 0.0) ^ (y != 1.0), x, y + 0.25),
    lambda xp, x, y: xp.sqrt(abs(x)) - y,
    lambda xp, x, y: xp.floor(x) + xp.round(y),
    lambda xp, x, y: _to(_to(x, "bf16"), "f32") + _to(_to(y, "f16"), "f32"),
    lambda xp, x, y: _to(_whole(xp, x) * 3 - _whole(xp, y) % 7, "f32"),
    lambda xp, x, y: _to(_whole(xp, x) // 3 ^ _whole(xp, y), "f32"),
)
# Each with its relative error. CUDA promises 2 units in the last place for both functions.
_ENDS = (
    (lambda xp, x: x, 0),
    (lambda xp, x: x, 0),
    (lambda xp, x: xp.tanh(x), 2.0**-21),
    (lambda xp, x: xp.log1p(abs(x)), 2.0**-21),
)


def _case(function):
    return Case(
        "random_math",
        function,
        _ARGUMENTS,
        sizes=_SIZES,
        options={"fast_math": False, "out_dtype": evt.f32},
        configs={"sm90": _CONFIG},
        data=dict.fromkeys(("row", "column", "tile"), _quarters),
    )


@cache
def inputs():
    return _case(None).inputs(_SIZES[0])


def _leaves(acc, row, column, tile, count):
    return [acc, row, column, tile, _to(count, "f32")]


def random_math(seed):
    """A case, its result for `inputs()`, and the relative error that is allowed."""
    rng, given = random.Random(seed), inputs()
    product = _to(given["a"], "f32") @ _to(given["b"], "f32")
    values = _leaves(product, *(given[name] for name in _ARGUMENTS))
    unused, steps, length = list(range(len(values))), [], rng.randint(4, 14)
    while len(steps) < length or len(unused) > 1:
        step = rng.choice(_STEPS)
        i, j = rng.sample(range(len(values)) if len(steps) < length else unused, 2)
        value = step(np, values[i], values[j])
        is_exact = step is not _multiply or (value == values[i].astype(float) * values[j]).all()
        if is_exact and abs(value).max() < 60000:  # It fits an f16.
            unused = [x for x in unused if x not in (i, j)] + [len(values)]
            values.append(value)
            steps.append((step, i, j))
    end, error = rng.choice(_ENDS)

    def function(acc, row, column, tile, count):
        traced = _leaves(acc, row, column, tile, count)
        for step, i, j in steps:
            traced.append(step(evt, traced[i], traced[j]))
        return end(evt, traced[-1])

    return _case(function), end(np, values[-1].astype(float)), error
