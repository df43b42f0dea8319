"""Traces a plain function and runs its graph, with nothing between the test and the tracer."""

import inspect

import numpy as np
import pytest

from evt.frontend.arguments.specs import spec
from evt.frontend.trace.symbols import Operand
from evt.frontend.tracer import trace
from evt.ir.binding import bind_sizes
from evt.ir.dims import as_shape
from evt.ir.dtypes import as_dtype, f32
from evt.ir.errors import Error
from evt.ir.evaluate import evaluate
from evt.ir.graph import Form
from evt.ir.spec import Parameter, Spec
from evt.ir.verify import verify


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


A, B = normal(6, 4), normal(4, 8)


def _operand(name, given):
    if isinstance(given, str):
        return Operand(Parameter(name, spec(given)), is_example=False)
    if isinstance(given, np.ndarray):
        dense = Spec.dense(as_dtype(given.dtype), as_shape(given.shape))
        return Operand(Parameter(name, dense), is_example=True)
    return Operand(Parameter(name, Spec(as_dtype(type(given)), (), None, 1), by_value=True), False)


def _leaves(returned):
    if isinstance(returned, dict):
        return [(f"out[{key!r}]", leaf) for key, leaf in returned.items()]
    if isinstance(returned, tuple | list):
        return [(f"out[{position}]", leaf) for position, leaf in enumerate(returned)]
    return [] if returned is None else [("out", returned)]


def traced(function, *arguments, a=A, b=B, **options):
    """The graph, for operands that are arrays, numbers, or the text of specs."""
    names = list(inspect.signature(function).parameters)[1:]
    graph = trace(
        lambda acc, values: _leaves(function(acc, *values)),
        _operand("a", a),
        _operand("b", b),
        list(map(_operand, names, arguments)),
        **options,
    )
    verify(graph, Form.TENSOR)
    return graph


def symbolic(function, *arguments, **options):
    return traced(function, *arguments, **{"a": "bf16[m,k]", "b": "bf16[k,n]", **options})


def run(graph, *arguments, a=A, b=B, **options):
    sizes = bind_sizes(graph, list(map(np.shape, (a, b, *arguments))))
    return evaluate(graph, (a, b, *arguments), sizes, **options)


def assert_matches(results, expected):
    expected = [np.asarray(leaf) for _, leaf in _leaves(expected)]
    assert [x.shape for x in results] == [x.shape for x in expected]
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype.kind == "b") == (wanted.dtype.kind == "b")
        np.testing.assert_allclose(result, wanted, rtol=2e-5, atol=2e-5)


def check(function, *arguments, a=A, b=B, plain=None, convert=np.copy):
    """Hold the graph to the same function, or to `plain`, on real arrays."""
    graph = traced(function, *arguments, a=a, b=b, out_dtype=f32)
    product = (a.astype(np.float64) @ b).astype(graph.product.accumulator.numpy)
    real = [convert(x) if isinstance(x, np.ndarray) else x for x in (product, *arguments)]
    with np.errstate(all="ignore"):
        assert_matches(run(graph, *arguments, a=a, b=b), (plain or function)(*real))
    return graph


def refusal(function, *arguments, match, **options):
    """Check that tracing fails with that message, and return the line that it points at."""
    with pytest.raises(Error, match=match) as caught:
        traced(function, *arguments, **options)
    assert caught.value.location.file == function.__code__.co_filename
    return caught.value.location.line - function.__code__.co_firstlineno


def shapes(parameters):
    return [" × ".join(map(str, parameter.spec.shape)) for parameter in parameters]


def guards(graph):
    return {f"{guard.left} {guard.relation} {guard.right}" for guard in graph.guards}
