"""Each mistake gives an `evt.Error` at the user's line, with the way out."""

import math

import numpy as np
import pytest

import evt
from evt.ir.errors import FusionError, TraceError
from evt.ir.graph import MAX_NODES
from tests.frontend.tracing import normal, refusal, traced

CAPTURED = normal(8)

REFUSED = [
    (lambda x: x if x > 0 else 0, "evt.where"),
    (lambda x: max(x, 0), "evt.maximum"),
    (lambda x: max(x), "amax"),
    (lambda x: float(x), r"float\(\)"),
    (lambda x: math.exp(x), "evt.exp"),
    (lambda x: np.asarray(x), "no data"),
    (lambda x: np.array([x, x]), "evt.stack"),
    (lambda x: x.item(), "no data"),
    (lambda x: CAPTURED[x.int()], "traced value"),
    (lambda x: x + None, "is not None"),
    (lambda x: x + "1", "not str"),
    (lambda x: x + 10**400, "too large"),
    (lambda x: x @ x, "second epilogue"),
    (lambda x: x & 1, "not floats"),
    (lambda x: divmod(x, 2), "does not take traced values"),
    (lambda x: np.arctan(x), "cannot trace `arctan`.*define_op"),
    (lambda x: np.add.reduce(x), "cannot trace `add.reduce`; write it with a reduction"),
    (lambda x: x.view(np.int8), "not f32 as i8"),
    (lambda x: x.view(evt.bf16), "not f32 as bf16"),
    (lambda x: x.view(dtype="int64"), "not f32 as i64"),
    (lambda x: x.sigmoidd(), "did you mean `sigmoid`"),
    (lambda x: np.exp(x, where=True), "'where'"),
    (lambda x: np.sum(x, initial=1), "'initial'"),
    (lambda x: x.reshape(-1, order="F"), "'order'"),
    (lambda x: x.max(axis=0, initial=1), "'initial'"),
    (lambda x: evt.gelu(x, fast=True), "'fast'"),
    (lambda x: evt.gelu(x, approximate=True), '"none" or "tanh"'),
    (lambda x: evt.clamp(x), "needs a `min`"),
    (lambda x: round(x, 2), "decimals=0"),
    (lambda x: x.max(1) * 2, r"\.amax\(dim\)"),
    (lambda x: x + x.sum(1), r"\[m=6, n=8\] and \[m=6\] do not broadcast"),
    (lambda x: x.sum(2), "use -2 to 1"),
    (lambda x: x.sum((0, -2)), "twice"),
    (lambda x: x.sum(()), "empty dim"),
    (lambda x: x.sum(1.0), "must be an integer"),
    (lambda x: x.sum(dim=0, axis=1), "not both"),
    (lambda x: x.reshape(5, -1), "cannot reshape"),
    (lambda x: x.reshape(-1, -1), "cannot reshape"),
    (lambda x: x.reshape(-6, -8), "cannot reshape"),
    (lambda x: x.permute(0), "each of the value's 2 axes"),
    (lambda x: x.expand(6, 1), "cannot expand"),
    (lambda x: x.split([3, 3], 1), "do not add up"),
    (lambda x: x[6], "out of range"),
    (lambda x: x[0, 0, 0], "too many"),
    (lambda x: x[::-1], "must be positive"),
    (lambda x: x[[0, 1]], "list cannot be an index"),
    (lambda x: x[x > 0], "evt.where"),
    (lambda x: x[x[:, 0]], "must be integers"),
    (lambda x: x[x.int(), x.int()], "gather"),
    (lambda x: x.gather(1, x.int()), "size 1"),
    (lambda x: evt.stack([x, x[0]]), "equal shapes"),
    (lambda x: evt.pad(x, (1,)), "two amounts"),
    (lambda x: evt.pad(x, (-1, 0)), "negative"),
    (lambda x: evt.group(x), "evt.grouped"),
    (lambda x: evt.scatter(x, x[0].int()), "one index for each row"),
    (lambda x: evt.scatter(x, x[:, 0].int()).half(), "can only be returned"),
]


@pytest.mark.parametrize(("function", "message"), REFUSED)
def test_refusals(function, message):
    assert refusal(function, match=message) == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x, heads: x.reshape(-1, heads * 2),
        lambda x, heads: x.sum(heads),
        lambda x, heads: x[:heads],
        lambda x, heads: x[heads],
        lambda x, heads: x if heads > 1 else -x,
        lambda x, heads: [x for _ in range(heads)],
    ],
)
def test_a_run_time_number_cannot_shape_the_trace(function):
    assert refusal(function, 1, match="`heads`.*evt.Constexpr") == 0


@pytest.mark.parametrize(("returned", "message"), [(None, "nothing"), (1.0, "a plain float")])
def test_a_result_must_be_traced(returned, message):
    with pytest.raises(TraceError, match=message):
        traced(lambda acc: returned)


def test_a_value_lives_only_in_its_own_trace():
    kept = []
    traced(lambda acc: kept.extend([acc, acc.shape[0]]) or acc)
    assert refusal(lambda acc: acc + kept[0], match="another trace") == 0
    assert refusal(lambda acc: acc[: kept[1]], match="another trace") == 0
    with pytest.raises(TraceError, match="only inside an epilogue") as caught:
        evt.relu(kept[0])
    assert caught.value.location.file == __file__


def test_hasattr_works_on_a_value():
    found = []
    traced(lambda acc: found.extend(hasattr(acc, name) for name in ("relu", "cumsum")) or acc)
    assert found == [True, False]


def test_the_users_own_exceptions_pass_through():
    with pytest.raises(TypeError, match="NoneType"):
        traced(lambda acc: acc * len(None))


def test_an_endless_loop_stops_at_the_limit():
    def function(acc):
        while True:
            acc = -acc

    with pytest.raises(FusionError, match=f"{MAX_NODES:,}"):
        traced(function)
