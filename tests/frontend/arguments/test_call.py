from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, Optional

import numpy as np
import pytest

from evt.frontend.arguments import constexpr
from evt.frontend.arguments.adapters import register_adapter
from evt.frontend.arguments.call import Signature
from evt.frontend.arguments.constexpr import Constexpr, is_constexpr
from evt.ir.errors import ArgumentError

if TYPE_CHECKING:
    from torch import Tensor

Count = Constexpr[int]


def traced(function, *args, **kwargs):
    """What the function returns when each leaf is replaced by its path."""
    signature = Signature(function)
    _, structure = signature.bind(args, kwargs)
    return signature.call("acc", structure, structure.paths)()


def everything(acc, first, /, second=2.0, *rest, mode="tanh", **more):
    return acc, first, second, rest, mode, more


def test_every_kind_of_parameter():
    assert traced(everything, 1) == ("acc", "first", "second", (), "tanh", {})
    assert traced(everything, 1, None, 3, mode="erf", extra=[4]) == (
        ("acc", "first", None, ("rest[0]",), "erf", {"extra": ["extra[0]"]})
    )


def test_the_spelling_of_a_call_does_not_matter():
    signature = Signature(lambda acc, x, y=2: None)
    spellings = [((1, 2), {}), ((1,), {}), ((), {"y": 2, "x": 1})]
    calls = [signature.bind(*spelling) for spelling in spellings]
    assert [leaves for leaves, _ in calls] == [[1, 2]] * 3
    assert len({structure for _, structure in calls}) == 1


def test_new_defaults_apply():
    def function(acc, x=1): ...

    signature = Signature(function)
    function.__defaults__ = (2,)
    assert signature.bind((), {})[0] == [2]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "missing its argument 'bias'"),
        ((1, 2), {}, r"takes \(bias\) after a and b, but got 2"),
        ((1,), {"bias": 2}, "two values for 'bias'"),
        ((), {"bais": 2}, "no keyword 'bais'"),
        ((np.zeros(1),), {}, "^bias: .*float64"),
    ],
)
def test_bad_calls(args, kwargs, message):
    with pytest.raises(ArgumentError, match=message):
        Signature(lambda acc, bias: acc).bind(args, kwargs)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda acc, out: 0, "named 'out'"),
        (lambda: 0, "first positional"),
        (lambda *, acc: 0, "first positional"),
        (3, "not int"),
    ],
)
def test_bad_functions(function, message):
    with pytest.raises(ArgumentError, match=message):
        Signature(function)


def scaled(acc, x: Tensor, count: Count = 3):
    return acc, x, count


@dataclass
class Layer:
    def method(self, acc, x: Tensor, count: Count = 3):
        return acc, x, count

    __call__ = method
    class_method = classmethod(method)


@functools.wraps(scaled)
def forwarding(*args, **kwargs):
    return scaled(*args, **kwargs)


@pytest.mark.parametrize(
    "function",
    [
        *(scaled, forwarding, Layer(), Layer().method, Layer.class_method),
        functools.partial(scaled, x=1.0),
        functools.partial(Layer.method, None),
    ],
)
def test_every_kind_of_callable(function):
    assert traced(function, x=1) == ("acc", "x", 3)


def test_functions_without_a_python_signature():
    signature = Signature(np.maximum)
    assert signature.call(3, signature.bind((1,), {})[1], [5])() == 5


def test_a_torch_module_has_the_parameters_of_forward():
    torch = pytest.importorskip("torch")

    class Module(torch.nn.Module):
        forward = Layer.method

    assert traced(Module(), 1) == ("acc", "x", 3)


@pytest.mark.parametrize(
    "annotation",
    [
        *(Constexpr, Constexpr[int], Constexpr[int] | None, Annotated[int, Constexpr]),
        *("Constexpr", "constexpr.Constexpr[Unknown]", "Count | None", "'Count'"),
        "imported_elsewhere.Constexpr[int]",
        Optional["Count"],
    ],
)
def test_spellings_of_constexpr(annotation):
    assert is_constexpr(annotation, {**globals(), "constexpr": constexpr})


@pytest.mark.parametrize("annotation", [int, "Tensor", "a scale!", Literal["Constexpr"], None])
def test_other_annotations(annotation):
    assert not is_constexpr(annotation, globals())


def test_constexpr_on_inherited_fields_and_variadic_parameters():
    @dataclass
    class Base:
        count: Constexpr[Tensor]

    @dataclass
    class Derived(Base):
        scale: float

    def function(acc, x, *axes: Constexpr, **flags: Constexpr):
        return vars(x), axes, flags

    expected = {"count": 1, "scale": "x.scale"}, (3,), {"fast": True}
    assert traced(function, Derived(1, 2), 3, fast=True) == expected


def test_a_torch_tensor_is_no_constant_though_it_is_hashable():
    torch = pytest.importorskip("torch")
    with pytest.raises(ArgumentError, match=r"^count: a tensor cannot be fixed"):
        traced(scaled, 1, (torch.ones(()),))


def test_an_adapter_runs_once_a_call():
    class Box: ...

    runs = []
    register_adapter(Box)(lambda box: runs.append(box) or (1, 2))
    assert traced(lambda acc, box: box, Box()) == ("box[0]", "box[1]")
    assert len(runs) == 1


def test_another_call_is_matched_by_keys_and_none_may_stand_for_a_leaf():
    signature = Signature(lambda acc, scales, bias=None, mode="tanh": acc)
    _, structure = signature.bind(({"a": 0, "b": 0}, 0), {})

    def arranged(*args, **kwargs):
        return structure.arrange(*signature.bind(args, kwargs)[::-1])

    assert arranged({"b": 2, "a": 1}, 3) == [1, 2, 3]
    assert arranged({"a": 1, "b": 2}) == [1, 2, None]
    with pytest.raises(ArgumentError, match=r"^mode: expected 'tanh', got 'erf'"):
        arranged({"a": 1, "b": 2}, mode="erf")
    with pytest.raises(ArgumentError, match=r"^scales: expected a dict of 2, got None"):
        arranged(None)
