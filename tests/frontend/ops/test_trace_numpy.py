"""A traced function gives what it gives on NumPy arrays."""

import math

import numpy as np
import pytest

import evt
from evt.frontend.trace.symbols import Operand
from evt.ir import nodes
from evt.ir.dtypes import bf16, i32
from evt.ir.spec import Parameter
from evt.ir.variants import Grouped
from tests.frontend.tracing import A, B, assert_matches, check, normal, run, traced

BIAS = normal(8)
LABELS = np.array([3, 0, 7, 7, 1, 2])
INT8 = {"a": (A * 20).astype(np.int8), "b": (B * 20).astype(np.int8)}

SAME = [
    lambda x, y: (x + y, x - y, x * y, x / y, -x, +x, abs(x), x // y, x % y),
    lambda x, y: (2 + x, 2 - x, 2 * x, 2 / x, 2 // x, 2 % x, 2**x, 3**x, np.float32(2) - x),
    lambda x, y: (x < y, x <= y, x > y, x >= y, x == y, x != y, 0 < x, np.array(0.5) > x),  # noqa: SIM300
    lambda x, y: ((x > 0) & (y > 0), (x > 0) | (y > 0), (x > 0) ^ True, ~(x > 0)),
    lambda x, y: [abs(x) ** p for p in (0, 1, 2, 3, 5, 2.0, -1, -2, 0.5, -0.5, 1.5, y)],
    lambda x, y: [f(x) for f in (np.exp, np.exp2, np.sin, np.cos, np.tanh, np.floor, np.ceil)],
    lambda x, y: [f(x) for f in (np.log, np.log2, np.log10, np.log1p, np.sqrt, np.reciprocal)],
    lambda x, y: [f(x) for f in (np.round, np.rint, np.square, np.abs, np.negative, np.copy)],
    lambda x, y: [f(np.log(x) / (y > 0)) for f in (np.isnan, np.isinf, np.isfinite)],
    lambda x, y: [f(np.log(x) * 3) for f in (np.sign, np.trunc, np.fix, np.expm1, np.nan_to_num)],
    lambda x, y: (np.fmod(x, y), np.left_shift(y.view(np.int32), 1), y.view(np.int32) >> 40),
    lambda x, y: [f(x, y) for f in (np.maximum, np.minimum, np.equal, np.mod, np.logical_and)],
    lambda x, y: (np.where(x > 0, y, 1), np.clip(x, -1, y), np.clip(x, max=1), x.clip(0, None)),
    lambda x, y: (np.zeros_like(x), np.ones_like(y), np.full_like(x, 2.5, dtype=np.int32)),
    lambda x, y: (x.astype(np.int32), x.astype(np.float16) + y, np.astype(x, bool)),
    lambda x, y: (x.sum(), x.sum(0), x.mean(axis=-1, keepdims=True), x.prod(axis=0), y.sum()),
    lambda x, y: (x.max(axis=1), x.min(), np.max(x, 0), np.amin(x, (0, 1)), np.mean(x)),
    lambda x, y: (x.argmax(1), np.argmin(x, axis=0), x.argmax(), x.sum().sum(keepdims=True)),
    lambda x, y: ((x > 2).any(1), np.all(x > -2, axis=0), (x > 0).sum(1), (x > 0).mean()),
    lambda x, y: (x.T, x.mT, x.transpose(), x.transpose(1, 0), np.transpose(x), x.swapaxes(0, 1)),
    lambda x, y: (x.reshape(-1), x.reshape(3, 2, -1), np.reshape(x, (4, 12)), x.flatten()),
    lambda x, y: (np.moveaxis(x.reshape(3, 2, 8), 0, -1), x.reshape(3, 2, 8).transpose(2, 0, 1)),
    lambda x, y: (x[1], x[-1, 2], x[..., None, 1::3], x[None, :, -3:], x[2:100], x[5:2], x[()]),
    lambda x, y: (np.expand_dims(x, (0, -1)), x[:, None].squeeze(), np.broadcast_to(y, x.shape)),
    lambda x, y: (np.stack([x, x * y], -1), np.stack((y, y > 0)), *np.unstack(x)),
    lambda x, y: (*np.split(x, 2, axis=1), *np.split(x, [1, 4])),
    lambda x, y: (np.pad(x, 1), np.pad(x, (1, 2)), np.pad(x, ((0, 1), (2, 0)), constant_values=5)),
    lambda x, y: sum(x * k for k in range(3)) / math.sqrt(x.shape[-1]) + x.shape[0] ** -0.5,
]


@pytest.mark.parametrize("function", SAME, ids=lambda f: f"line{f.__code__.co_firstlineno}")
def test_the_same_function_gives_the_same(function):
    check(function, BIAS)


def test_integers_stay_exact():
    def function(acc, zero):
        exact = acc + 33048321 - zero
        return exact, exact**9, exact // 7, exact % 7, acc & 12, ~acc, acc.argmin(1), acc.mean()

    graph = traced(function, np.full(8, 33048320, np.int32), **INT8)
    results = run(graph, np.full(8, 33048320, np.int32), **INT8)
    expected = function(INT8["a"].astype(np.int32) @ INT8["b"], 33048320)
    for result, wanted in zip(results[:-1], expected[:-1], strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)
    assert results[-1] == np.float32(expected[-1])


def test_numbers_are_run_time_values():
    graph = traced(lambda acc, alpha, on: acc * alpha * (on + on), 2.0, True)
    assert_matches(run(graph, 3.0, True), A @ B * 6)


def test_constants_get_the_narrowest_exact_type():
    graph = traced(lambda acc: acc + True + 2**31 + -(2**31) + 2**63 + np.float64(1.5))
    found = [(str(node.dtype), repr(x.value)) for node, x in graph.find(nodes.Constant)]
    assert found == [
        ("bool", "True"),
        ("i64", "2147483648"),
        ("i32", "-2147483648"),
        ("f32", repr(2.0**63)),
        ("f32", "1.5"),
    ]


def test_iota_gives_coordinates():
    def plain(acc):
        return np.where(np.tri(6, 8, dtype=bool), acc, 0), np.arange(8)[None]

    check(
        lambda acc: (evt.where(evt.iota(acc, 1) <= evt.iota(acc, 0), acc, 0), evt.iota(acc, -1)),
        plain=plain,
    )


def test_gathers():
    def function(acc, table, rows):
        picked = np.take_along_axis(acc, rows[:, None], axis=1)
        return table[rows], table[rows, 2:], table[:, rows], table[rows.reshape(2, 3), 1], picked

    check(function, normal(9, 8), LABELS)


def test_an_index_out_of_range_reads_zero():
    table, rows = normal(4, 8), np.array([0, -1, 4, 3, -100, 1])
    graph = traced(lambda acc, table, rows: table[rows], table, rows)
    assert_matches(run(graph, table, rows), table[rows % 4] * ((rows >= 0) & (rows < 4))[:, None])


def test_scatter_casts_its_values_and_takes_its_rows_from_a_size():
    def function(acc, slots, cache):
        return evt.scatter(acc, slots, rows=cache.shape[0])

    slots, cache = np.array([9, 0, -1, 4, 10, 2]), normal(10, 8)
    graph = traced(function, slots, cache, out_dtype=bf16)
    ((scatter, _),) = graph.find(nodes.Scatter)
    assert scatter is graph.roots[0].operands[0]
    assert scatter.dtype is scatter.operands[0].dtype is bf16
    expected = np.zeros((10, 8), bf16.numpy)
    expected[[9, 0, 4, 2]] = (A @ B)[[0, 1, 3, 5]]
    np.testing.assert_array_equal(run(graph, slots, cache)[0], expected)


def test_group_picks_each_experts_row():
    weights, bias = normal(3, 4, 8), normal(3, 8)
    offsets = Operand(Parameter("offsets", evt.spec("i32[3]")), is_example=True)
    graph = traced(
        lambda acc, bias: acc + bias[evt.group(acc)],
        bias,
        b=weights,
        variants=(Grouped(),),
        extras=[offsets],
    )
    ((group, _),) = graph.find(nodes.GroupOf)
    assert group.dtype is i32
    results = run(graph, np.array([2, 2, 6]), bias, b=weights)
    assert_matches(results, np.vstack([A[:2] @ weights[0] + bias[0], A[2:] @ weights[2] + bias[2]]))


def _random_view(rng, shape):
    """A function that is a legal view of an array of this shape."""
    axis = int(rng.integers(len(shape))) if shape else None
    before = (slice(None),) * (axis or 0)
    kind = rng.integers(7) if shape else 0
    if kind == 0:
        return lambda x: x[None]
    if kind == 1:
        order = tuple(map(int, rng.permutation(len(shape))))
        return lambda x: np.transpose(x, order)
    if kind == 2 and shape[axis]:
        index = int(rng.integers(-shape[axis], shape[axis]))
        return lambda x: x[(*before, index)]
    if kind == 3 and all(shape):
        volume = math.prod(shape)
        factor = int(rng.choice([d for d in range(1, volume + 1) if volume % d == 0]))
        target = [(factor, -1), (-1, factor), (factor, volume // factor)][rng.integers(3)]
        return lambda x: x.reshape(target)
    if kind == 4:
        widths = rng.integers(3, size=(len(shape), 2)).tolist()
        return lambda x: np.pad(x, widths, constant_values=7)
    start, stop = (None if rng.random() < 0.5 else int(rng.integers(-9, 10)) for _ in range(2))
    bounds = slice(start, stop, int(rng.integers(1, 4)))
    return lambda x: x[(*before, bounds)]


@pytest.mark.parametrize("seed", range(8))
def test_random_views_are_right_at_every_size_that_the_guards_allow(seed):
    rng = np.random.default_rng(seed)
    others = 0
    for _ in range(25):
        sample, steps = A @ B, []
        for _ in range(rng.integers(1, 5)):
            steps.append(_random_view(rng, sample.shape))
            sample = steps[-1](sample)

        def chain(x, steps=steps):
            for step in steps:
                x = step(x)
            return x

        graph = check(lambda acc, chain=chain: chain(acc))
        for m, n in rng.integers(1, 13, (12, 2)).tolist():
            if all(guard.holds({"m": m, "n": n, "k": 4}) for guard in graph.guards):
                a, b = normal(m, 4), normal(4, n, seed=1)
                assert_matches(run(graph, a=a, b=b), chain(a @ b))
                others += 1
    assert others > 25
