"""What each pass does to a small graph."""

import pytest

import evt
from evt.ir import nodes
from tests.passes.lowering import accesses, after, graphs


def test_propagate_spells_out_promotion():
    assert after("propagate", lambda acc, bias: acc + bias, "i8[n]").splitlines()[1:4] == [
        "%1 = argument bias : i8[n]  # bias",
        "%2 = cast (%1) : f32[n]",
        "%3 = add (%0, %2) : f32[m, n]",
    ]


def test_fold_views_leaves_views_only_in_loads_and_stores():
    def by_head(acc, skip):
        return (acc + skip.T).unflatten(-1, (-1, 64)).permute(1, 0, 2)

    text = after("fold_views", by_head, "f32[n,m]")
    assert "load skip[n, m]" in text
    assert "store out[n // 64, m, n % 64]" in text
    assert "reshape" not in text and "permute" not in text


@pytest.mark.parametrize(
    ("function", "operations"),
    [
        (lambda acc: acc * 1, []),
        (lambda acc: acc + 0, ["add"]),  # Turns -0.0 into 0.0.
        (lambda acc: acc * 0, ["mul"]),  # Keeps NaN.
        (lambda acc: acc / 4, ["mul"]),
        (lambda acc: acc / 3, ["div"]),
        (lambda acc: acc * evt.exp(2.0), ["mul"]),
        (lambda acc: evt.where(True, acc, evt.exp(acc)), []),
        (lambda acc: evt.exp(acc) - evt.exp(acc), ["exp", "sub"]),
        (lambda acc: (acc * 0.0) - (acc * -0.0), ["mul", "mul", "sub"]),
    ],
)
def test_simplify_does_only_what_is_exact(function, operations):
    graph = graphs(function)["simplify"]
    assert [action.op.name for _, action in graph.find(nodes.Pointwise)] == operations


def test_simplify_leaves_the_last_rounding_to_the_store():
    assert "cast" not in after("simplify", lambda acc: acc.to(evt.f16))
    assert "cast (%0) : f16" in after("simplify", lambda acc: acc.to(evt.f16).to(evt.bf16))


def test_simplify_passes_an_integer_as_a_float_unless_it_is_used_as_one():
    graph = graphs(lambda acc, x, y: acc * x + (y + 1), 2, 3)["simplify"]
    assert [argument.spec.dtype for argument in graph.arguments] == [evt.f32, evt.i32]


def test_a_peak_is_read_from_the_partial_results_of_a_log_sum_of_the_same_values():
    def partials(function):
        graph = graphs(function)["split_stages"]
        return [action.reduction.reducer.name for _, action in graph.find(nodes.Partial)]

    assert partials(lambda acc: (acc.amax(-1), acc.logsumexp(-1))) == ["logsumexp"]
    assert partials(lambda acc: (acc.amax(0), acc.logsumexp(-1))) == ["amax", "logsumexp"]
    assert partials(lambda acc: ((-acc).amax(-1), acc.logsumexp(-1))) == ["amax", "logsumexp"]


def test_form_fma_keeps_a_product_that_is_shared():
    assert "fma" in after("form_fma", lambda acc, x: acc * x + x, 0.5)
    assert "fma" not in after("form_fma", lambda acc, x: (acc * x + x, acc * x), 0.5)


def test_split_phases_gives_each_round_of_reductions_a_launch():
    def shares(acc):
        sums = acc.sum(-1)
        return sums / sums.sum(), acc.amax(0)

    stages = [root.action.domain for root in graphs(shares)["split_stages"].roots]
    assert stages == [None, "m", "n", "", "m"]


def diamonds(acc, skip):
    for _ in range(50):
        acc = evt.relu(acc + skip) - evt.tanh(acc)
    return acc, acc * skip


def test_fuse_pointwise_makes_one_functor_of_any_tangle():
    graph = graphs(diamonds, "bf16[m,n]")["fuse_pointwise"]
    ((_, functor),) = graph.find(nodes.Fused)
    assert (len(functor.inputs), len(functor.outputs)) == (2, 2)
    assert len(graph.find(nodes.Load)) == 1


def test_fuse_pointwise_stops_at_a_pick():
    graph = graphs(lambda acc: (acc + 1)[:, 0::2] * (acc + 1)[:, 1::2])["fuse_pointwise"]
    assert len(graph.find(nodes.Fused)) == 2


@pytest.mark.parametrize(
    ("spec", "on_sm90", "on_sm80"),
    [
        ("f32[]", "scalar", "scalar"),
        ("f32[n]", "row", "row"),
        ("f32[n|1]", "row", "direct"),
        ("f32[m,1]", "column", "column"),
        ("bf16[m,n]", "c", "tile"),
        ("i8[m,n]", "tile", "tile"),
        ("bf16[n,m].T", "c", "direct"),
        ("i64[m,n]", "direct", "direct"),
        (evt.spec("bf16[m,n]", align=2), "rows", "direct"),
    ],
    ids=str,
)
def test_select_nodes_takes_the_fastest_access_that_fits(spec, on_sm90, on_sm80):
    for target, access in (("sm90", on_sm90), ("sm80", on_sm80)):
        assert accesses(lambda acc, x: acc + x, spec, target=target)[0] == {"x": access}


def test_choose_c_and_d_takes_one_of_each():
    found = accesses(lambda acc, x, y: (acc + x, acc * y), "bf16[m,n]", "bf16[m,n]")
    assert found == ({"x": "c", "y": "tile"}, ["d", "tile"])


@pytest.mark.parametrize(
    ("operands", "residual", "access"),
    [("i8", "bf16[m,n]", "c"), ("i8", "bf16[n,m].T", "tile"), ("bf16", "bf16[n,m].T", "c")],
)
def test_a_float_c_is_never_held_in_an_integer_accumulator(operands, residual, access):
    a, b = f"{operands}[m,k]", f"{operands}[n,k].T"
    loads, _ = accesses(lambda acc, x: acc + x, residual, a=a, b=b, target="sm100")
    assert loads == {"x": access}


def test_form_trees_makes_steps_only_of_what_is_shared():
    def steps(function):
        return len(graphs(function, "bf16[n]")["form_trees"].roots[0].operands)

    assert steps(lambda acc, bias: evt.relu(acc + bias) * acc) == 1
    assert steps(lambda acc, bias: (acc + bias, acc + bias)) == 3


def test_a_store_takes_over_only_the_rounding_of_f32():
    both = evt.epilogue(lambda acc, c: (acc, c))
    kernel = both.lower(evt.spec("bf16[m,k]"), evt.spec("bf16[k,n]"), evt.spec("f16[m,n]"))
    assert "evt::to_bf16(c)" in kernel.source
    assert "evt::to_bf16(acc)" not in kernel.source
