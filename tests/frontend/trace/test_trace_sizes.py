"""Sizes stay symbolic, and whatever the trace assumed of them becomes a guard."""

import re

import numpy as np
import pytest

import evt
from evt.ir import nodes
from evt.ir.dtypes import i32, i64
from evt.ir.errors import ArgumentError, ShapeError, TraceError
from evt.ir.printer import format_graph
from evt.ir.variants import Grouped
from tests.frontend.tracing import check, guards, normal, shapes, symbolic, traced


def identity(acc):
    return acc


def operands(graph):
    return str(graph.product.a), str(graph.product.b)


def test_use_tells_a_row_from_a_column_at_equal_sizes():
    def function(acc, row, column):
        return acc * row + column[:, None]

    graph = traced(function, normal(8), normal(8), a=normal(8, 8), b=normal(8, 8))
    assert (shapes(graph.arguments), shapes(graph.results)) == (["n", "m"], ["m × n"])
    assert not graph.guards


def test_the_graph_does_not_depend_on_the_example():
    def function(acc, table, positions):
        return acc[:, ::2] * table[positions]

    def text(m, n):
        arguments = normal(m + 5, n // 2), normal(m).astype("int32")
        return format_graph(traced(function, *arguments, a=normal(m, 4), b=normal(4, n)))

    assert text(6, 8) == text(1, 64) == text(32, 32)


@pytest.mark.parametrize(
    ("m", "shape", "expected"),
    [(6, (1, 8), "1 × n"), (6, (6, 1), "m × 1"), (6, (1,), "1"), (1, (1, 1), "m × 1")],
)
def test_axes_of_size_one(m, shape, expected):
    graph = check(lambda acc, scale: acc * scale, normal(*shape), a=normal(m, 4))
    assert shapes(graph.arguments) == [expected]
    assert not graph.guards


@pytest.mark.parametrize(
    ("function", "shape", "expected"),
    [
        (lambda x, t: x + t.reshape(-1, x.shape[-1]), (8,), "n"),
        (lambda x, t: x * t.reshape(x.shape[1], -1), (6,), "m"),
        (lambda x, t: x * t.reshape(x.shape[0], -1, x.shape[2]), (2, 8), "l × n"),
        (lambda x, t: x * t.reshape(x.shape[0], -1, x.shape[2]), (16,), "l * n"),
        (lambda x, t: x + t.reshape(-1, x.shape[-1]), (2, 4), "n / 4 × 4"),
        (lambda x, t: x + np.broadcast_to(t.reshape(-1, x.shape[-1]), x.shape), (8,), "n"),
        (lambda x, t: np.where(t[:, :1].reshape(-1, 1) > 0, t.reshape(-1, 8), x), (1, 8), "1 × 8"),
    ],
)
def test_a_computed_size_of_one_broadcasts(function, shape, expected):
    graph = check(function, normal(*shape), a=normal(2, 6, 4))
    assert shapes(graph.arguments) == [expected]


def test_sizes_that_are_equal_may_both_broadcast_against_a_third():
    def function(x, mask, row):
        return np.where(mask.reshape(-1, x.shape[1]), row.reshape(-1, x.shape[1]), x)

    assert shapes(check(function, normal(8) > 0, normal(8)).arguments) == ["n", "n"]


def test_a_divisor_that_turns_out_to_be_a_sum():
    check(lambda x, t: x[:, 2:] + t.reshape(-1, x.shape[1] - 2), normal(6))
    check(lambda x, t, u: (t.reshape(-1, u.shape[0]), x[:, 2:] + u), normal(12), normal(6))


def test_specs_that_agree_only_when_empty_do_not_broadcast():
    with pytest.raises(ShapeError, match="do not broadcast"):
        symbolic(lambda x, bias: x[:, ::2] + bias, "f32[n]")


def test_a_real_axis_of_size_one_broadcasts_against_a_spec():
    assert shapes(symbolic(lambda acc, scale: acc * scale, normal(1, 1)).arguments) == ["1 × 1"]


def test_an_axis_that_nothing_ties_down():
    graph = traced(lambda acc, long, short: acc + long.sum() + short.sum(), normal(5), normal(1))
    assert shapes(graph.arguments) == ["long_size0", "1"]


@pytest.mark.parametrize(
    ("a", "b", "expected", "expected_guards"),
    [
        ("bf16[4096,k]", "bf16[k,n]", ("bf16[4096, k]", "bf16[k, n]"), {"m == 4096"}),
        ("bf16[tokens,hidden]", "bf16[hidden,ffn]", ("bf16[m, k]", "bf16[k, n]"), set()),
        ("bf16[tokens,d]", "bf16[d,d]", ("bf16[m, k]", "bf16[k, k]"), {"n == k"}),
        ("bf16[1,m,k]", "bf16[l,k,n]", ("bf16[1, m, k]", "bf16[l, k, n]"), set()),
        ("e4m3[batch,m,k]", "e5m2[k,n]", ("e4m3[l, m, k]", "e5m2[k, n]"), set()),
        (normal(1, 6, 4), normal(3, 4, 8), ("f32[1, m, k]", "f32[l, k, n]"), set()),
        (normal(1, 6, 4), normal(1, 4, 8), ("f32[l, m, k]", "f32[l, k, n]"), set()),
        (normal(6, 4), "f32[4,n]", ("f32[m, 4]", "f32[4, n]"), {"k == 4"}),
    ],
)
def test_products(a, b, expected, expected_guards):
    graph = traced(identity, a=a, b=b)
    assert (operands(graph), guards(graph)) == (expected, expected_guards)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (normal(6, 4), normal(8, 4), r"agree on k.*`\.T`"),
        ("f32[m,k]", "f32[n,k]", "agree on k"),
        ("f32[tokens,hidden]", "f32[ffn,hidden]", "agree on k"),
        (normal(6, 4), "f32[8,n]", "agree on k"),
        (normal(6, 4), normal(5, 8), r"agree on k: a is \[m, k\] and b is \[k, n\](?!,)"),
        (normal(2, 6, 4), normal(3, 4, 8), "agree on l: their batches"),
        (normal(4), normal(4, 8), "a must be"),
        (normal(6, 4), normal(4), "b must be"),
        (normal(3, 1, 6, 4), normal(3, 2, 4, 8), "the same leading axes"),
    ],
)
def test_operands_that_do_not_multiply(a, b, message):
    with pytest.raises(ShapeError, match=message):
        traced(identity, a=a, b=b)


def test_operands_need_one_type_and_groups_their_ranks():
    with pytest.raises(ArgumentError, match="a is bf16 and b is f16"):
        symbolic(identity, b="f16[k,n]")
    with pytest.raises(ShapeError, match="grouped"):
        symbolic(identity, variants=(Grouped(),))


def test_specs_mean_what_they_say():
    def function(acc, bias):
        return acc + bias

    assert guards(symbolic(function, "bf16[4096]")) == {"n == 4096"}
    assert shapes(symbolic(function, "bf16[width]").arguments) == ["n"]
    with pytest.raises(ShapeError, match=r"\[m, n\] and \[m\] do not broadcast"):
        symbolic(function, "bf16[m]")


def test_free_symbols_are_distinct_c_identifiers():
    def function(acc, x, β):
        return acc + x.sum() + β.sum()

    graph = traced(function, "f32[int,INT,NULL]", normal(3, 3))
    names = [size.symbol for argument in graph.arguments for size in argument.spec.shape]
    assert len(set(names)) == 5
    assert all(re.fullmatch(r"[a-z][a-z0-9]*_size\d?", name) for name in names)


@pytest.mark.parametrize(
    ("function", "shape", "expected_guards"),
    [
        (lambda x: x.reshape(-1, 3, 2, 4), "m / 3 × 3 × 2 × 4", {"n == 8", "m % 3"}),
        (lambda x: x.reshape(-1, 6, 2, 4), "m / 6 × 6 × 2 × 4", {"n == 8", "m % 6"}),
        (lambda x: x.reshape(x.shape[0], -1, 8), "m × n / 8 × 8", {"n % 8"}),
        (lambda x: x.reshape(6, -1, 2), "6 × n / 2 × 2", {"m == 6", "n % 2"}),
        (lambda x: x.reshape(-1, 16), "m * n / 16 × 16", {"m * n % 16"}),
        (lambda x: x.unflatten(-1, (-1, 4)), "m × n / 4 × 4", {"n % 4"}),
        (lambda x: x[:, 1::2], "m × n / 2", {"n % 2"}),
        (lambda x: x[:, ::3], "m × 3", {"n == 8"}),
        (lambda x: x[:, :4], "m × 4", {"n >= 4"}),
        (lambda x: x[:, :100], "m × n", {"100 >= n + 1"}),
        (lambda x: x[:, -2:], "m × 2", {"n >= 2"}),
        (lambda x: x[:, x.shape[1] // 2 :], "m × n / 2", {"n % 2"}),
        (lambda x: x.chunk(4, -1)[1], "m × n / 4", {"n % 4"}),
        (lambda x: x.split(x.shape[1] // 2, -1)[1], "m × n / 2", {"n % 2"}),
        (lambda x: x * len(range(x.shape[1])), "m × 8", {"n == 8"}),
        (lambda x: x if x.shape[1] > 4 else -x, "m × n", {"n >= 5"}),
        (lambda x: x if x.shape[0] == x.shape[1] else -x, "m × n", {"n >= m + 1"}),
        (lambda x: x if x.shape[1] % 4 == 0 else -x, "m × n", {"n % 4"}),
        (lambda x: x if x.shape == x.T.T.shape else -x, "m × n", set()),
        (lambda x: evt.pad(x, (x.shape[0], 1)), "m × m + n + 1", set()),
    ],
)
def test_what_a_trace_learns(function, shape, expected_guards):
    graph = traced(function)
    assert (shapes(graph.results), guards(graph)) == ([shape], expected_guards)


def test_without_examples_bounds_are_assumed_and_guarded():
    graph = symbolic(lambda x: (x[:, :64], x[1:, 0::2], x.reshape(x.shape[0], -1, 128)))
    assert shapes(graph.results) == ["m × 64", "m - 1 × n / 2", "m × n / 128 × 128"]
    assert {"n >= 64", "n % 2", "n % 128"} < guards(graph)


@pytest.mark.parametrize(
    "function",
    [lambda x: x * int(x.shape[1]), lambda x: x if x.shape[1] > 4 else -x, lambda x: x.unbind()],
)
def test_without_examples_a_size_has_no_value(function):
    with pytest.raises(TraceError, match="only at launch"):
        symbolic(function)


def test_assumptions_that_contradict_each_other():
    with pytest.raises(ShapeError, match="contradict"):
        symbolic(lambda x, bias: (x[:, ::2], x + bias), "f32[7]")


def test_sizes_are_numbers_in_math():
    graph = check(lambda x: x / x.shape[1] + x.mean())
    found = [(str(size.size), node.dtype) for node, size in graph.find(nodes.SizeOf)]
    assert found == [("n", i32), ("m * n", i64)]


@pytest.mark.parametrize(("m", "n"), [(0, 8), (1, 8), (6, 0)])
def test_empty_and_single_rows(m, n):
    check(
        lambda x: (x[:, 1::2], x.reshape(x.shape[0], x.shape[1] // 2, 2).sum(-1), x.sum(0)),
        a=normal(m, 4),
        b=normal(4, n),
    )
