import gc
import math

import numpy as np
import pytest

from evt.frontend.arguments.specs import spec
from evt.frontend.ops.define_op import define_op
from evt.frontend.trace.symbols import Operand
from evt.frontend.tracer import trace
from evt.ir.dtypes import f32, i32
from evt.ir.errors import ArgumentError, TraceError
from evt.ir.evaluate import evaluate
from evt.ir.ops import OPS, find_op
from evt.ir.spec import Parameter

A = np.array([[1, -2], [3, 0.5]], np.float32)
hypot = define_op("hypot", numpy=np.hypot, cpp="hypotf({0},\n  {1})")


def traced(function):
    a = Operand(Parameter("a", spec("f32[m,k]")), is_example=False)
    b = Operand(Parameter("b", spec("f32[k,n]")), is_example=False)
    return trace(lambda acc, _: [("out", function(acc))], a, b, [])


def on_a(function):
    sizes = {"l": 1, "m": 2, "n": 2, "k": 2}
    return evaluate(traced(function), (A, np.eye(2, dtype=np.float32)), sizes)[0]


def op_of(function):
    node = traced(function).roots[0]
    while not hasattr(node.action, "op"):
        (node,) = node.operands
    return node.action.op


def test_applies_to_values_and_numbers_as_floats():
    np.testing.assert_allclose(on_a(lambda x: hypot(x.to(i32), 4)), np.hypot(A.astype(int), 4))


def test_cpp_is_one_line_of_type_float():
    op = op_of(lambda x: hypot(x, x))
    assert op.spelling(f32, True).format("x", "y") == "float(hypotf(x, y))"


def test_cpp_may_hold_escaped_braces():
    cpp = "[](float v) {{ return v * v; }}({0})"
    op = op_of(define_op("square", numpy=np.square, cpp=cpp))
    assert op.cpp.format("x") == "float([](float v) { return v * v; }(x))"


def test_ops_of_one_name_stay_apart():
    double = define_op("scale", numpy=lambda x: 2 * x, cpp="2.0f * {0}")
    triple = define_op("scale", numpy=lambda x: 3 * x, cpp="3.0f * {0}")
    np.testing.assert_array_equal(on_a(lambda x: double(x) + triple(x)), 5 * A)


def test_a_built_in_name_does_not_give_the_built_in():
    relu = define_op("relu", numpy=lambda x: x > 0, cpp="{0} > 0")
    np.testing.assert_array_equal(on_a(relu), A > 0)
    assert op_of(relu).name not in OPS


def test_a_wrong_number_of_operands_points_at_the_call():
    with pytest.raises(TraceError, match=r"(?s)test_define_op.py.*hypot is 2, not 1"):
        traced(lambda x: hypot(x))


def test_gradient_gives_one_cotangent_for_each_operand():
    def rule(gradient):
        return op_of(define_op("square", numpy=np.square, cpp="{0} * {0}", gradient=gradient))

    assert rule(None).gradient is None
    assert rule(lambda f, g, y, x: 2 * g * x).gradient(None, 1, 9, 3) == (6,)
    with pytest.raises(ArgumentError, match="one value for each"):
        rule(lambda f, g, y, x: (g, g)).gradient(None, 1, 9, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "my op"}, "needs a name"),
        ({"cpp": None}, "must be a string"),
        ({"cpp": "expf(x)"}, "uses no operand"),
        ({"cpp": "expf({})"}, "not an operand"),
        ({"cpp": "expf({x})"}, "not an operand"),
        ({"cpp": "expf({0:f})"}, "not an operand"),
        ({"cpp": "expf({0)"}, "stray brace"),
        ({"cpp": "expf({1})"}, r"uses \{1\} but not \{0\}"),
        ({"cpp": "expf({0}"}, r"unmatched `\(`"),
        ({"cpp": "{0}) + (1"}, r"unmatched `\)`"),
        ({"cpp": "expf({0});"}, "without `;`"),
        ({"cpp": "return expf({0})"}, "one expression"),
        ({"cpp": "expf({0}) // e^x"}, "comments"),
        ({"cpp": "{0} + {1}"}, "2 operands, but exp takes 1"),
        ({"numpy": lambda x, y: x}, "1 operand as in cpp"),
        ({"numpy": math.exp}, "function of arrays"),
        ({"numpy": np.sum}, "one value for each element"),
        ({"gradient": lambda x: x}, "must take f, g, y"),
    ],
)
def test_bad_definitions_are_refused(change, message):
    with pytest.raises(ArgumentError, match=message):
        define_op(**{"name": "mine", "numpy": np.exp, "cpp": "expf({0})"} | change)


def test_an_op_is_found_by_its_name_and_cpp_while_it_lives():
    thrice = define_op("thrice", numpy=lambda x: 3 * x, cpp="3 * {0}")
    found = find_op("thrice", "float(3 * {0})")
    assert found.user_defined
    assert find_op("thrice", None) is None
    assert find_op("thrice", "float(4 * {0})") is None
    assert not find_op("relu", None).user_defined
    del thrice, found
    gc.collect()
    assert find_op("thrice", "float(3 * {0})").user_defined
