"""The op table's meanings and gradient rules, against PyTorch."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from evt.ir.dtypes import boolean, f32, i64
from evt.ir.ops import OPS, Typing

ON_FLOATS = Typing.FLOAT, Typing.NUMBER, Typing.COMMON, Typing.SELECT
DIFFERENTIABLE = [op for op in OPS.values() if op.typing in ON_FLOATS]
KINKS_AND_OTHERS = [-30, -3.5, -3, -1, -0.7, 0, 0.3, 0.5, 1, 2, 3, 4.2, 19]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def in_torch(torch, name):
    functional = torch.nn.functional
    special = {
        "floordiv": lambda x, y: torch.div(x, y, rounding_mode="floor"),
        "mod": torch.remainder,
        "normal_cdf": torch.special.ndtr,
        "fma": lambda x, y, z: x * y + z,
        "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    }
    return special.get(name) or getattr(torch, name, None) or getattr(functional, name)


def grid(op, values):
    columns = list(np.array(list(itertools.product(values, repeat=op.arity)), np.float64).T)
    return [columns[0] > 0, *columns[1:]] if op.typing is Typing.SELECT else columns


@pytest.mark.parametrize("op", DIFFERENTIABLE, ids=str)
def test_meaning_is_pytorchs(torch, op):
    xs = grid(op, [*KINKS_AND_OTHERS, -np.inf, np.inf, np.nan, -1e4, 1e4])
    expected = in_torch(torch, op.name)(*map(torch.tensor, xs)).numpy()
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(op.numpy(*xs), expected, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("op", DIFFERENTIABLE, ids=str)
def test_gradient_is_pytorchs(torch, op):
    xs = grid(op, KINKS_AND_OTHERS)
    g = np.random.default_rng(0).standard_normal(len(xs[0]))
    tensors = [torch.tensor(x, requires_grad=x.dtype != bool) for x in xs]
    in_torch(torch, op.name)(*tensors).backward(torch.tensor(g))

    f = SimpleNamespace(**{name: other.numpy for name, other in OPS.items()})
    with np.errstate(all="ignore"):
        cotangents = op.gradient(f, g, op.numpy(*xs), *xs)
    for tensor, cotangent in zip(tensors, cotangents, strict=True):
        if cotangent is None:
            assert tensor.grad is None or not tensor.grad.any()
        else:
            np.testing.assert_allclose(cotangent, tensor.grad, rtol=1e-9, atol=1e-14)


def test_exactly_the_ops_from_floats_to_floats_have_gradients():
    assert [op for op in OPS.values() if op.gradient] == DIFFERENTIABLE


def test_spelling_depends_on_type_and_fast_math():
    add, exp = OPS["add"], OPS["exp"]
    assert [add.spelling(dtype, True) for dtype in (f32, i64, boolean)] == [
        "{0} + {1}",
        "evt::add({0}, {1})",
        "{0} || {1}",
    ]
    assert [exp.spelling(f32, fast) for fast in (False, True)] == [
        "evt::exp({0})",
        "evt::fast::exp({0})",
    ]


def test_docs_state_the_tables_bounds():
    page = (Path(__file__).parents[2] / "docs" / "operations.md").read_text(encoding="utf-8")

    def shown(bound):
        return f"2<sup>-{bound.bits}</sup>" + f" abs({bound.of})" * (bound.of != "1")

    for op in OPS.values():
        if op.fast_error:
            assert f"| `{op.name}` | {shown(op.fast_error)} | {shown(op.error)} |" in page
