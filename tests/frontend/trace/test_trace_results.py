"""The names, lines and types that a trace gives to nodes and results."""

import pytest

import evt
from evt.ir import nodes
from evt.ir.dtypes import bf16, e4m3, f16, f32
from tests.frontend.tracing import symbolic


def names(graph):
    return {node.name: str(node.action) for node in graph.nodes if node.name}


def test_a_node_is_named_after_the_variable_that_gets_it():
    def helper(x):
        return evt.leaky_relu(x)

    def function(acc, bias):
        pre = acc * 2 + bias
        pre_again = pre
        u, v = abs(pre_again), -pre
        left, right = (u - v).chunk(2, -1)
        shared = helper(left) if acc.ndim == 3 else evt.exp(left)
        leaky = helper(shared.tanh().sin())
        total = (lambda: leaky / right)()
        return total * 2

    graph = symbolic(function, "bf16[n]")
    assert names(graph) == {
        "acc": "accumulator",
        "bias": "argument<0>",
        "pre": "add",
        "u": "abs",
        "v": "neg",
        "left": "slice<1, 0, 1>",
        "right": "slice<1, n / 2, 1>",
        "shared": "exp",
        "leaky": "where",
        "total": "div",
    }
    assert sum(node.name is not None for node in graph.nodes) == 10


def test_names_survive_the_interpreters_specialising():
    def function(acc):
        for _ in range(200):
            step = abs(acc)
            acc = step.relu()
        return acc

    found = {
        (node.name, action.op.name) for node, action in symbolic(function).find(nodes.Pointwise)
    }
    assert found == {("step", "abs"), ("acc", "relu")}


def test_each_node_has_its_line():
    def helper(x):
        return x.mean(-1)

    def function(acc):
        doubled = acc * 2
        return helper(doubled)

    graph, first = symbolic(function), helper.__code__.co_firstlineno
    lines = {str(node.action): node.location.line - first for node in graph.nodes[1:]}
    assert {node.location.file for node in graph.nodes[1:]} == {__file__}
    assert (lines["mul"], lines["reduce<sum, (1,)>"], lines["div"]) == (4, 1, 1)


def test_a_function_with_no_source():
    scope = {"evt": evt}
    exec("def function(acc):\n    β = evt.tanh(acc)\n    return β", scope)
    (tanh, _), *_ = symbolic(scope["function"]).find(nodes.Pointwise)
    assert (tanh.name, tuple(tanh.location)) == ("β", ("<string>", 2))


def test_results_are_named_where_that_is_unambiguous():
    def function(acc, bias):
        pre, twice = acc + bias, acc * 2
        return pre, pre + 1, twice, twice, bias

    def result_names(function):
        return [result.name for result in symbolic(function, "f32[n]").results]

    assert result_names(function) == ["pre", "out[1]", "out[2]", "out[3]", "out[4]"]
    assert result_names(lambda acc, bias: {"q": acc, "bias": acc}) == ["q", "out['bias']"]
    assert result_names(lambda acc, bias: acc) == ["out"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda acc, x: acc + x, "bf16"),
        (lambda acc, x: x, "bf16"),
        (lambda acc, x: acc.float(), "f32"),
        (lambda acc, x: acc.float() + 1, "bf16"),
        (lambda acc, x: acc.to(e4m3).T[1:].reshape(-1), "e4m3"),
        (lambda acc, x: evt.stack([acc.half(), acc.half()]), "f16"),
        (lambda acc, x: evt.stack([acc.half(), acc]), "bf16"),
        (lambda acc, x: evt.pad(acc, (1, 1)), "bf16"),
        (lambda acc, x: evt.scatter(acc.half(), x.int()[:, 0]), "f16"),
        (lambda acc, x: acc > 0, "bool"),
        (lambda acc, x: acc.argmax(-1), "i64"),
        (lambda acc, x: acc.half().sum(0), "f32"),
        (lambda acc, x: evt.rsqrt((acc * acc).mean(-1, True) + x), "f32"),
        (lambda acc, x: acc / acc.amax(-1, True), "bf16"),
    ],
)
def test_result_types(function, expected):
    graph = symbolic(function, "f32[m,1]")
    (output,) = graph.roots
    assert graph.results[0].spec.dtype is output.dtype is output.operands[0].dtype
    assert output.dtype.name == expected


@pytest.mark.parametrize(
    ("operand", "out_dtype", "expected"),
    [("f16", None, f16), ("e4m3", None, bf16), ("i8", None, bf16), ("f16", f32, f32)],
)
def test_the_default_type_follows_a(operand, out_dtype, expected):
    operands = {"a": f"{operand}[m,k]", "b": f"{operand}[k,n]"}
    graph = symbolic(lambda acc: acc * 0.5, **operands, out_dtype=out_dtype)
    assert graph.results[0].spec.dtype is expected
