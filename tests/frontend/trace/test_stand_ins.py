"""A traced value, its type and its shape answer as a tensor's do, or refuse."""

import numpy as np
import pytest

import evt
from evt.frontend.ops import dispatch
from tests.frontend.tracing import check, normal, refusal, traced

torch = pytest.importorskip("torch")

HALVES = {torch.float16, torch.bfloat16}
LIMITS = {torch.float16: 2, torch.float32: 3, torch.int8: 5}
OWN = {evt.f16: 2, evt.f32: 3, evt.i8: 5}
NUMPY = {np.dtype(np.float16): 2, np.dtype(np.float32): 3, np.dtype(np.int8): 5}

QUESTIONS = [
    lambda t: t.dtype in {torch.float16, torch.bfloat16},
    lambda t: (t.dtype in HALVES) + 2 * (t.dtype not in HALVES),
    lambda t: t.dtype in (torch.float16, torch.int8),
    lambda t: LIMITS[t.dtype],
    lambda t: {torch.int8: 7}.get(t.dtype, 1) * (t.dtype == torch.int8) + LIMITS[t.float().dtype],
    lambda t: t.dtype.is_floating_point,
    lambda t: t.dtype.itemsize,
    lambda t: t.shape.numel(),
    lambda t: t.size()[1:].numel() + (t.shape + t.shape).numel(),
]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8])
@pytest.mark.parametrize("ask", QUESTIONS, ids=lambda f: f"line{f.__code__.co_firstlineno}")
def test_the_answer_is_a_tensors(ask, dtype):
    check(lambda acc, t: acc + ask(t), normal(6, 8).astype(dtype), convert=torch.tensor)


def test_one_function_can_look_in_tables_of_every_library():
    def function(acc, t):
        found = [table[t.dtype] for table in (OWN, LIMITS, NUMPY, OWN)]
        return acc * sum(found) + (t.dtype in {evt.f16, evt.bf16}) + (acc.dtype in HALVES)

    check(function, normal(8).astype(np.float16), plain=lambda acc, t: acc * 8 + 1)


def test_numpy_takes_a_type():
    check(lambda acc: acc / np.finfo(acc.dtype).eps * np.issubdtype(acc.dtype, np.floating))


def test_a_key_that_is_missing_stays_missing():
    with pytest.raises(KeyError):
        traced(lambda acc: acc * LIMITS[acc.long().dtype])


def test_a_function_without_look_ups_runs_once():
    runs = []
    traced(lambda acc: runs.append(acc.dtype == torch.float32) or evt.stack([acc, acc.half()]))
    assert runs == [True]


def test_a_negative_index_counts_from_the_end():
    def function(acc, index):
        return acc.take_along_dim(index, 1), acc.T.take_along_dim(index.T, 0)

    check(function, np.array([[-1], [0], [-8], [7], [-3], [2]]), convert=torch.tensor)


def test_a_fill_takes_the_kind_of_its_tensor():
    def function(acc, fill):
        mask = acc > 0
        return (
            acc.int().masked_fill(mask, 2.7),
            acc.long().masked_fill(mask, fill),
            mask.masked_fill(~mask, 2),
        )

    check(function, -2.7, convert=torch.tensor)


REFUSED = [
    (lambda x: x.view_as(3), "from a tensor"),
    (lambda x: np.pad(x, []), "pad_width"),
    (lambda x: x.dtype.is_complex, "no `is_complex`"),
    (lambda x: x.dtype.kind == "f", "is_floating_point"),
    (lambda x: x.dtype.kind in "fc", "evt's types"),
    (lambda x: x.size == 48, "numel"),
]


@pytest.mark.parametrize(("function", "message"), REFUSED)
def test_refusals(function, message):
    assert refusal(function, match=message) == 0


JUNK = [3, 2.5, None, "text", [], [[]], [1, [2]], np.ones(2), evt.f16]


def test_no_function_lets_a_raw_exception_out_of_evt():
    def attempt(name, call):
        try:
            traced(lambda acc: (call(acc), acc)[1])
        except evt.Error:
            pass
        except Exception as error:
            raw.append((name, error))

    raw = []
    for junk in JUNK:
        for name in (name for name in dispatch.METHODS if not name.startswith("_")):
            attempt(name, lambda x, name=name, junk=junk: getattr(x, name)(junk))
            attempt(name, lambda x, name=name, junk=junk: getattr(x, name)(1, junk))
        for name in dispatch.NUMPY:
            attempt(name, lambda x, name=name, junk=junk: dispatch.call_numpy(name, (x, junk), {}))
    assert not raw
