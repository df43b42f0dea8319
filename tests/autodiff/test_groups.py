"""Gradients of grouped products, against a plain loop over the groups."""

import pytest

import evt
from tests.autodiff.compare import as_tuple, gradients, normal, quarters, torch

F = torch.nn.functional
L, M, N, K = 4, 21, 32, 16
ROUTINGS = {
    "empty groups": [0, 9, 9, M],
    "one group": [0, M, M, M],
    "rows of no group": [3, 8, 8, 14],
    "no rows in groups": [0, 0, 0, 0],
    "out of range": [-5, 8, 40, 50],
}


def swiglu(acc, group, bias):
    gate, up = (acc / 4 + bias[group]).chunk(2, -1)
    return F.silu(gate) * up


def gelu(acc, group, bias):
    return F.gelu(acc / 4 + bias[group])


def relu(acc, group, bias):
    return F.relu(acc + bias[group])


def scaled(acc, group, by_group, by_row, by_column, single):
    return torch.tanh(acc / 4 * by_group[group] * by_row + by_column) * single


def with_residual(acc, group, residual, gain):
    h = acc + residual
    return h, (h * h).mean(-1) * gain


def by_a_total(acc, group, weight):
    return acc.sum(-1) * weight.sum()


CASES = {
    swiglu: lambda m, n: [(L, n)],
    gelu: lambda m, n: [(L, n)],
    relu: lambda m, n: [(L, n)],
    scaled: lambda m, n: [(L, 1), (m, 1), (n,), ()],
    with_residual: lambda m, n: [(m, n), ()],
    by_a_total: lambda m, n: [(n,)],
}


def check(function, ends, dtype, m=M, n=N, k=K, parts=1, wrap=lambda x: x, device="cpu", **options):
    fused = evt.epilogue(lambda acc, *x: function(acc, evt.group(acc), *x), tf32=True, **options)
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    weights = [quarters(L, n // parts, k, seed=j) for j in range(parts)]
    wide = [quarters(m, k), *weights, *(normal(*x) for x in CASES[function](m, n))]
    values = [x.detach().to(device, dtype).requires_grad_() for x in wide]
    wide = [x.detach().cpu().double().requires_grad_() for x in values]

    def call(x, *rest):
        b = evt.concatenated([w.mT for w in rest[:parts]])
        return fused(x, evt.grouped(b, offsets), *rest[parts:])

    def loop(x, *rest):
        group = torch.searchsorted(offsets.cpu(), torch.arange(m), right=True)
        is_in, w = group < L, torch.cat(rest[:parts], 1)
        acc = sum((x @ w[j].T) * (group == j)[:, None] for j in range(L))
        results = as_tuple(function(acc, group.clamp(max=L - 1), *rest[parts:]))
        return [(y.movedim(0, -1) * is_in).movedim(-1, 0) for y in results]

    actual, expected = as_tuple(wrap(call)(*values)), loop(*wide)
    cotangents = [quarters(*y.shape, seed=9).detach() for y in expected]
    pairs = zip(
        gradients(actual, cotangents, values), gradients(expected, cotangents, wide), strict=True
    )
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5 if device == "cpu" else 2e-3)
    for got, wanted in pairs:
        assert got.shape == wanted.shape
        assert (got.cpu() - wanted).norm() <= tolerance * wanted.norm()
    return gradients(as_tuple(call(*values)), cotangents, values)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("function", CASES)
def test_against_a_loop(function, routing):
    check(function, ROUTINGS[routing], torch.float32, fast_math=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (gelu, {}),
        (gelu, {"n": 20}),
        (gelu, {"m": 0}),
        (gelu, {"m": 1}),
        (gelu, {"k": 1024}),
        (swiglu, {"n": 128, "parts": 2}),
        (swiglu, {"n": 128, "k": 1024}),
    ],
)
def test_sixteen_bits(function, sizes, dtype):
    d_x, d_w, *_, d_bias = check(function, ROUTINGS["rows of no group"], dtype, **sizes)
    assert not (d_x[14:].any() or d_w[2].any() or d_bias[2].any())


def test_a_bias_needs_no_tile_of_its_own(device):
    check(relu, ROUTINGS["empty groups"], torch.float16)
    (plan,) = (plan for plan, _ in device.builds if plan.interface.name.endswith("_backward"))
    shapes = [tuple(map(str, x.spec.shape)) for x in plan.graph.results]
    assert sorted(shapes) == [("l", "n"), ("m", "n")]


def compiled(call):
    torch.compiler.reset()
    return torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)


@pytest.mark.parametrize("function", [swiglu, scaled])
def test_torch_compile(function):
    check(function, ROUTINGS["rows of no group"], torch.bfloat16, n=128, wrap=compiled)


def test_torch_compile_takes_only_bf16_weights():
    with pytest.raises(Exception, match="gradient of grouped weights only in bf16"):
        check(gelu, ROUTINGS["one group"], torch.float16, wrap=compiled)


def test_a_weighted_scatter():
    x, w, weight = quarters(M, K), quarters(L, K, N).mT.contiguous().mT, normal(M, 1)
    rows, offsets = torch.arange(M).flip(0), torch.tensor([5, 5, 9, M], dtype=torch.int32)
    fused = evt.epilogue(lambda acc, weight, rows: evt.scatter(acc * weight, rows), tf32=True)
    actual = fused(x, evt.grouped(w, offsets), weight, rows)
    expected = (torch._grouped_mm(x, w, offsets) * weight).flip(0)
    both = (gradients([y], [normal(M, N)], (x, w, weight)) for y in (actual, expected))
    torch.testing.assert_close(*both)


@pytest.mark.parametrize("wrap", [lambda call: call, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_gathered_rows(is_grouped, wrap):
    x, w = quarters(5, K, dtype=torch.bfloat16), quarters(L, N, K, dtype=torch.bfloat16)
    rows, offsets = torch.arange(M, dtype=torch.int32) % 7 - 1, torch.tensor([5, 5, 9, M])
    fused = evt.epilogue(lambda acc: F.relu(acc))

    def call(x, w):
        return fused(evt.gathered(x, rows), evt.grouped(w.mT, offsets) if is_grouped else w[0].T)

    def plain(x, w):
        a = F.pad(x, (0, 0, 1, 1)).float()[rows + 1]
        return F.relu(
            torch._grouped_mm(a, w.float().mT, offsets.int()) if is_grouped else a @ w[0].float().T
        )

    cotangent = quarters(M, N).detach().sign()  # So all sums are exact in bf16.
    actual, expected = (gradients([f(x, w)], [cotangent], (x, w)) for f in (wrap(call), plain))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def statistics(acc, group, total, bias):
    h = torch.tanh(acc / 4 + bias[group])
    sums = total.index_add(0, group, h * h, alpha=0.5)
    pairs = total[:, :16].index_add(0, group, acc[:, 0::2] * acc[:, 1::2])
    return sums, (sums * bias).sin()[1:].sum(0), pairs, total[:, 0].index_add(0, group, h.sum(-1))


def extremes(acc, group, total, bias):
    h = acc + bias[group]
    reduced = (total.index_reduce(0, group, h, how) for how in ("amax", "amin"))
    return *reduced, total.T.index_reduce(1, group, 1 + h.T / 16, "prod")


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("function", [statistics, extremes])
def test_reductions_by_group(function, routing):
    fused = evt.epilogue(lambda acc, *x: function(acc, evt.group(acc), *x), tf32=True)
    offsets = torch.tensor(ROUTINGS[routing], dtype=torch.int32)
    group = torch.searchsorted(offsets, torch.arange(M), right=True)
    group = group[group < L]
    x, w, *rest = values = quarters(M, K), quarters(L, N, K), normal(L, N), normal(L, N, seed=1)
    actual = fused(x, evt.grouped(w.mT, offsets), *rest)
    expected = function(torch.einsum("mk,mnk->mn", x[: len(group)], w[group]), group, *rest)
    cotangents = [quarters(*y.shape, seed=9).detach() for y in expected]
    both = ((*y, *gradients(y, cotangents, values)) for y in (actual, expected))
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-4)


def test_what_would_need_a_group_after_a_reduction_is_refused():
    @evt.epilogue(tf32=True)
    def fused(acc, weight):
        return acc.new_zeros(2).index_add(0, evt.group(acc), acc.sum(-1) * weight)

    b = evt.grouped(quarters(2, N, K).mT, torch.tensor([4, M], dtype=torch.int32))
    with pytest.raises(evt.Error, match="needs a row's group after a reduction"):
        fused(quarters(M, K), b, normal(M))
