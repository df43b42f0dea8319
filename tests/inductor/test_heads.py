"""A linear layer and its cross-entropy, under `backend="evt"`."""

import pytest

import evt
from tests.autodiff.counting import counted
from tests.inductor.models import F, torch

BATCH, LENGTH, N, K = 2, 12, 1024, 16


def inputs(length=LENGTH, n=N, dtype=torch.bfloat16):
    torch.manual_seed(0)
    h, w, bias = torch.randn(BATCH, length, K), torch.randn(n, K) / 2, torch.randn(n)
    labels = torch.randint(n, (BATCH, length))
    labels[0, :3] = -100
    return *(x.to(dtype).requires_grad_() for x in (h, w, bias)), labels


def outcomes(function, values):
    loss = function(*values)
    return loss, *torch.autograd.grad(loss.sum(), values[:3], materialize_grads=True)


def assert_as_accurate(actual, function, values, chunks=1):
    wide = [*(x.detach().float().requires_grad_() for x in values[:3]), values[3]]
    rows = actual, outcomes(function, values), outcomes(function, wide)
    for got, eager, exact, roundings in zip(*rows, (0, 0, chunks - 1, 0), strict=True):
        assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
        # Eager's error in one number may be nothing, by chance.
        rounding = 2**-9 * exact.norm()
        usual = 1.25 * max((eager - exact).norm(), rounding)
        # The weights' gradient is rounded after each chunk, and such errors add up in squares.
        assert (got - exact).norm() ** 2 <= usual**2 + roundings * rounding**2


def causal(h, w, bias, labels):
    logits = F.linear(h, w).float()
    shifted = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(logits.view(-1, len(w)), shifted.view(-1))


def test_three_products_and_one_chunk_of_logits(device):
    values, run = inputs(1024, 8191), torch.compile(causal, backend="evt", fullgraph=True)
    outcomes(run, values)
    with counted() as counts:
        actual = outcomes(run, values)
    assert counts.multiplications == 3 * 2048 * 8192 * K
    assert 2048 * 8192 * 2 / 2 <= counts.peak < 2048 * 8192 * 2 * (1 / 2 + 1 / 12)
    assert_as_accurate(actual, causal, values, chunks=2)


def test_a_label_out_of_range_is_refused_and_any_length_is_served(device):
    run = torch.compile(causal, backend="evt", fullgraph=True, dynamic=True)
    outcomes(run, inputs())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_accurate(outcomes(run, values := inputs(20)), causal, values)
        values[3][1, 1] = N
        with pytest.raises(RuntimeError, match="out of range"):
            run(*values)
    assert device.launches


@pytest.fixture
def with_heads(device):
    """Compiles with only this pass."""
    from evt.inductor.heads import find_heads, replace_head

    def backend(module, values):
        for head in find_heads(module.graph, lambda _: True):
            replace_head(head)
        module.recompile()
        return torch._dynamo.lookup_backend("aot_eager")(module, values)

    return lambda function: torch.compile(function, backend=backend, fullgraph=True)


def shifted(h, w, bias, labels):
    logits = F.linear(h, w, bias)[..., :-1, :].contiguous()
    loss = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
    return loss(logits.view(-1, len(w)), labels[:, 1:].reshape(-1))


def capped(h, w, bias, labels, smoothing=0.0):
    logits = 5 * torch.tanh((h @ w.T + bias).float() / 5)
    weight = bias.detach().float().abs()
    return F.cross_entropy(logits.transpose(1, 2), labels, weight, label_smoothing=smoothing)


def written_later(h, w, bias, labels):
    logits = F.linear(h, w, own := bias * 2).flatten(0, 1)
    own.zero_()
    return F.cross_entropy(logits, labels.flatten(), reduction="sum") + own.sum()


def under_autocast(h, w, bias, labels):
    with torch.autocast("cpu", enabled=h.dtype is torch.bfloat16):
        logits = F.linear(h.float(), w.float(), bias.float())
    return F.cross_entropy(logits[0].float(), labels[0])


def of_logits(change, reduction="mean"):
    def function(h, w, bias, labels):
        logits = change(F.linear(h, w, bias)).flatten(0, 1)
        return F.cross_entropy(logits, labels.flatten().clamp(max=500), reduction=reduction)

    return function


def uses_logits(h, w, bias, labels):
    logits = F.linear(h, w, bias)[0]
    return F.cross_entropy(logits, labels[0]) + logits.mean()


FUSED = [shifted, capped, written_later, under_autocast]
LEFT = [
    uses_logits,
    lambda *values: capped(*values, smoothing=0.1),  # A head, which evt refuses.
    of_logits(lambda x: x, "none"),
    of_logits(lambda x: x[..., 8:]),
    of_logits(lambda x: x * x),
    of_logits(lambda x: 1 / (x.abs() + 1)),
    of_logits(lambda x: x.transpose(0, 1)),
    of_logits(lambda x: x.view(LENGTH, BATCH, -1)[:, :]),
    of_logits(lambda x: x.half().float()),
]


@pytest.mark.parametrize("function", FUSED + LEFT)
def test_what_is_a_head(device, with_heads, function):
    values = inputs(n=N + 3)
    assert_as_accurate(outcomes(with_heads(function), values), function, values)
    assert bool(device.launches) == (function in FUSED)


@pytest.mark.filterwarnings("ignore:This overload of add is deprecated")
def test_an_addition_with_a_factor_is_no_step(with_heads):
    def function(h, w, bias, labels):
        return F.cross_entropy(F.linear(h, w).add(3, bias)[0], labels[0])

    assert_as_accurate(outcomes(with_heads(function), values := inputs()), function, values)


def test_the_loss_of_each_token_for_evaluation(device, with_heads):
    def function(h, w, bias, labels):
        return F.cross_entropy(F.linear(h, w).permute(0, 2, 1), labels, reduction="none")

    h, w, *rest = inputs()
    with torch.no_grad():
        exact = function(h.float(), w.float(), *rest)
        torch.testing.assert_close(with_heads(function)(h, w, *rest), exact.bfloat16())
    assert len(device.launches) == 1


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_explain_shows_it(where):
    explanation = evt.torch.explain(shifted, *(x.to(where) for x in inputs()))
    assert [kernel.name for kernel in explanation.kernels] == ["mm_cross_entropy"]
    assert "22×1024×16" in str(explanation) and not explanation.skipped


def test_a_bias_is_added_before_any_rounding(with_heads):
    def losses(h, w, bias, labels):
        return F.cross_entropy(F.linear(h, w, bias).float(), labels, reduction="none")

    h, w, _, labels = (x.detach() for x in inputs())
    h[..., 0], w[:, 0] = 1, w[:, 0] * 128  # An offset for each class, which the bias takes off.
    values = h[1], w, -w[:, 0].contiguous(), labels[1]
    exact = losses(*(x.float() for x in values[:3]), labels[1])
    torch.testing.assert_close(with_heads(losses)(*values), exact, atol=1e-4, rtol=0)
