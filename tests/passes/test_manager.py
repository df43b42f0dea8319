"""The pass manager, users' own passes, and the verifier that guards against them."""

from dataclasses import replace

import numpy as np
import pytest

import evt
from evt.ir import nodes
from evt.ir.dims import ONE, Dim, Guard
from evt.ir.errors import PassError
from evt.ir.ops import OPS
from evt.passes.manager import PassManager
from evt.passes.pipeline import PASSES
from evt.passes.split_phases import split_phases
from tests.passes.lowering import graphs, lower


def keep(graph, target):
    return graph


def linear_relu(acc, bias):
    return evt.relu(acc + bias)


def with_passes(*passes, **options):
    return lower(linear_relu, "bf16[n]", passes=passes, **options)


def order(*passes):
    return "".join(step.name for step in PassManager(passes).passes)


def test_passes_keep_their_order_unless_they_must_move():
    a, b, c = (evt.Pass(name, keep) for name in "abc")
    assert order(c, a, b) == "cab"
    assert order(evt.Pass("d", keep, after="b"), c, b, a) == "cbda"
    assert order(a, b, c, evt.Pass("d", keep, before=["b"])) == "acdb"


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ([("a", "b"), ("b", "a")], "cycle: a -> b -> a"),
        ([("a", "a")], "cycle: a -> a"),
        ([("a", "typo")], "'a' depends on 'typo', which is not among the passes: a"),
        ([("a", ()), ("a", ())], "2 passes are named 'a'"),
    ],
)
def test_passes_that_cannot_be_ordered_are_named(passes, message):
    with pytest.raises(PassError, match=message):
        PassManager(evt.Pass(name, keep, after=after) for name, after in passes)


@pytest.mark.parametrize("promise", ["requires", "ensures"])
def test_a_broken_promise_is_named(promise):
    def is_impossible(graph):
        return False

    with pytest.raises(PassError, match=f"'mine' {promise} is_impossible"):
        with_passes(evt.Pass("mine", keep, **{promise: (is_impossible,)}))


def test_a_variant_goes_by_target_and_then_by_family():
    ran = []

    def noting(label):
        return lambda graph, target: ran.append(label) or graph

    step = evt.Pass("mine", noting("plain"), variants={"sm80": noting(80), "sm100": noting(100)})
    for target in ("sm80", "sm89", "sm90", "sm100"):
        with_passes(step, target=target)
    assert ran == [80, 80, "plain", 100]


def test_dump_sees_every_pass():
    assert list(graphs(linear_relu, "bf16[n]")) == [step.name for step in PASSES]


def on_relu(change):
    def run(graph, target):
        relu = nodes.Pointwise(OPS["relu"])
        return graph.rewrite(lambda node: change(node) if node.action == relu else node)

    return evt.Pass("mine", run, after="simplify", before="form_fma")


@pytest.mark.parametrize("form", evt.ir.Form)
def test_a_pass_runs_where_the_graph_has_its_form(form):
    seen = []
    with_passes(evt.Pass("mine", lambda graph, _: seen.append(graph.form) or graph, takes=form))
    assert seen == [form]


def test_a_pass_cannot_be_placed_outside_its_form_or_leave_it_unannounced():
    with pytest.raises(PassError, match=r"cycle: .*mine"):
        with_passes(evt.Pass("mine", keep, after="fold_views", takes=evt.ir.Form.TENSOR))
    with pytest.raises(PassError, match=r"'mine' broke the graph: .*no root of the element form"):
        with_passes(evt.Pass("mine", split_phases, takes=evt.ir.Form.ELEMENT))


@pytest.mark.parametrize(
    ("action", "problem"),
    [(nodes.Finish(3), "slot 3 is finished before it"), (nodes.Field(0), "needs a fused operand")],
)
def test_the_phased_form_has_rules_of_its_own(action, problem):
    def run(graph, target):
        def rule(node):
            operands = node.operands[: isinstance(action, nodes.Field)]
            return node.derive(action, *operands) if isinstance(node.action, nodes.Fused) else node

        return graph.rewrite(rule)

    with pytest.raises(PassError, match=problem):
        with_passes(evt.Pass("mine", run))


def test_a_users_pass_changes_the_kernel():
    to_abs = on_relu(lambda node: node.derive(nodes.Pointwise(OPS["abs"]), *node.operands))
    a, bias = np.ones((1, 8), np.float16), np.full(8, -11, np.float16)
    kernel = evt.epilogue(linear_relu, passes=[to_abs]).lower(a, np.ones((8, 8), np.float16), bias)
    assert "evt::abs(" in kernel.source
    assert (kernel.reference(a, np.ones((8, 8), np.float16), bias) == 3).all()


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda node: node.with_operands(node.operands * 2), "takes 1 operands, not 2"),
        (lambda node: node.with_operands(()), "cannot have 0 operands"),
        (lambda node: replace(node, dtype=evt.i32), "does not give i32"),
        (lambda node: node.derive(nodes.Finish(3)), "no place in the element form"),
        (lambda node: node.derive(nodes.Reshape(), *node.operands), "no place in the element"),
        (lambda node: replace(node, shape=(ONE,)), "cannot have a shape"),
        (lambda node: node.derive(nodes.Pick(0), *node.operands, dtype=evt.f16), "changes its"),
        (lambda node: node.derive(nodes.Scalar(7)), "names no parameter"),
    ],
)
def test_a_pass_that_breaks_a_node_is_caught_at_the_users_line(change, problem):
    with pytest.raises(PassError, match=f"'mine' broke the graph: .*{problem}") as caught:
        with_passes(on_relu(change))
    assert "evt.relu(acc + bias)" in str(caught.value)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda graph, target: None, "returned None, not a graph"),
        (lambda graph, target: graph.with_roots(()), "nothing writes the result out"),
    ],
)
def test_a_pass_that_loses_the_graph_is_caught(run, message):
    with pytest.raises(PassError, match=message):
        with_passes(evt.Pass("mine", run))


def test_an_axis_that_only_a_guard_makes_one_is_caught():
    def loosen(graph, target):
        rows = Dim.of("rows")

        def rule(node):
            is_bias = isinstance(node.action, nodes.Argument)
            return replace(node, shape=(rows, *node.shape)) if is_bias else node

        (bias,) = graph.arguments
        bias = replace(bias, spec=replace(bias.spec, shape=(rows, *bias.spec.shape)))
        return replace(graph.rewrite(rule), arguments=(bias,), guards=(Guard(rows, "==", ONE),))

    with pytest.raises(PassError, match=r"'mine' broke the graph: .*does not broadcast"):
        with_passes(evt.Pass("mine", loosen, before="propagate"))


def test_a_rule_that_forgets_to_return_is_told():
    forgetful = evt.Pass("forgetful", lambda graph, _: graph.rewrite(lambda node: None))
    with pytest.raises(evt.Error, match="a rule gave None"):
        evt.epilogue(evt.relu, passes=forgetful).lower(evt.spec("f16[m,k]"), evt.spec("f16[k,n]"))


def test_one_check_needs_no_tuple():
    assert evt.Pass("checked", lambda graph, _: graph, requires=bool).requires == (bool,)


def test_a_pass_that_gives_a_form_says_which_it_takes():
    with pytest.raises(evt.Error, match="needs `takes`"):
        evt.Pass("mine", lambda graph, _: graph, gives=evt.ir.Form.TENSOR)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        (nodes.Reduce, lambda x: x.derive(replace(x.action, axes=(2,)), *x.operands), "an axis"),
        (nodes.Reshape, lambda x: replace(x, shape=x.shape * 2), "does not fit"),
        (nodes.Argument, lambda x: replace(x, shape=()), "does not fit"),
        (nodes.Permute, lambda x: x.derive(nodes.Permute((0, 0)), *x.operands), "each axis once"),
    ],
)
def test_shapes_that_no_tensor_has_are_refused(kind, change, message):
    def damage(graph, target):
        return graph.rewrite(lambda node: change(node) if isinstance(node.action, kind) else node)

    step = evt.Pass("damage", damage, before="propagate")
    fused = evt.epilogue(lambda acc, bias: (acc + bias).T.sum(0), passes=step)
    with pytest.raises(evt.Error, match=f"'damage' broke the graph.*{message}"):
        fused.lower(*map(evt.spec, ("f16[m,k]", "f16[k,n]", "f16[n]")))
