"""A loss that is a sum over rows takes three products, and the memory of one chunk."""

import pytest

import evt
from tests.autodiff.compare import compare, normal, quarters, torch
from tests.autodiff.counting import counted

F = torch.nn.functional
M, N, K = 300, 32, 8


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("evt.torch.chunks.LEAST_ROWS", 128)
    monkeypatch.setattr("evt.torch.chunks.LEAST_ELEMENTS", 1)


def labels_of(*shape, n=N):
    labels = torch.randint(n, shape, generator=torch.Generator().manual_seed(0))
    labels.view(-1)[:140] = -100  # A whole chunk, and a part of the next.
    return labels


def cross_entropy(acc, bias, labels):
    return F.cross_entropy(acc + bias, labels)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_head_and_its_loss(compiled):
    torch.compiler.reset()
    m, n, k = 2048, 8192, 16
    values = [normal(*shape, dtype=torch.bfloat16) for shape in ((m, k), (n, k), (n,))]
    fused, labels = evt.epilogue(cross_entropy), labels_of(m, n=n)

    def step(x, w, bias):
        return fused(x, w.T, bias, labels) * 3

    run = torch.compile(step, backend="aot_eager", fullgraph=True) if compiled else step
    with counted() as counts:
        actual = torch.autograd.grad(loss := run(*values), values)
    assert counts.multiplications == 3 * m * n * k
    assert m * n * 2 / 4 <= counts.peak < m * n * 2 / 3

    def outcomes(values):
        loss = F.cross_entropy(F.linear(*values).float(), labels) * 3
        return loss, *torch.autograd.grad(loss, values)

    exact = outcomes([x.detach().float().requires_grad_() for x in values])
    torch.testing.assert_close(loss, exact[0])
    for got, eager, wanted in zip(actual, outcomes(values)[1:], exact[1:], strict=True):
        assert (got - wanted).norm() < 1.25 * (eager - wanted).norm()


def capped(acc, labels, weight):
    logits = 5 * torch.tanh(acc / 5)
    return F.cross_entropy(logits, labels, weight, label_smoothing=0.1), acc.argmax(-1)


def with_z_loss(acc, labels, scale):
    logits = acc * scale
    return F.cross_entropy(logits, labels, reduction="sum") + logits.logsumexp(-1).square().mean()


def distilled(acc, teacher, weight):
    return F.cross_entropy(acc, teacher, weight, label_smoothing=0.1)


# With their arguments, and whether they go by chunks.
LOSSES = [
    (cross_entropy, lambda: (normal(N), labels_of(M)), True),
    (capped, lambda: (labels_of(M), normal(N).detach().abs()), True),
    (with_z_loss, lambda: (labels_of(M), normal(M, 1)), True),
    (lambda acc, y: F.cross_entropy(acc, y.view(-1)), lambda: (labels_of(3, 100),), True),
    (lambda acc, y: F.cross_entropy(acc, y.T.flatten()), lambda: (labels_of(3, 100),), False),
    (lambda acc, p: F.cross_entropy(acc, p), lambda: (normal(M, N).detach().softmax(-1),), True),
    (distilled, lambda: (normal(M, N), normal(N).detach().abs()), True),
    (lambda acc, y: F.mse_loss(acc, y), lambda: (normal(M, N),), True),
    (lambda acc, w: (acc * w).sum(), lambda: (normal(N),), True),
    (lambda acc: acc.unflatten(-1, (-1, 2)).sum(-1).square().sum(), tuple, True),
    (lambda acc: (acc[:, :16] * acc[:, 16:]).sum(), tuple, True),
    (lambda acc, y: F.cross_entropy(acc[:, :29], y), lambda: (labels_of(M, n=29),), True),
    (lambda acc: (acc.square().sum(), acc.sum()), tuple, True),
    (lambda acc, y: F.cross_entropy(acc, y, reduction="none"), lambda: (labels_of(M),), True),
    (lambda acc, y: F.cross_entropy(acc[:-1], y[1:]), lambda: (labels_of(M),), False),
    (lambda acc, y: F.cross_entropy(acc, y).exp(), lambda: (labels_of(M),), False),
    (lambda acc, y: F.cross_entropy(acc, y) + 1, lambda: (labels_of(M),), False),
    (lambda acc, w: (acc.sum(-1) * w).sum() / w.sum(), lambda: (normal(M).abs(),), False),
    (lambda acc: acc.sum(0).square().sum(), tuple, False),
    (lambda acc: acc.square().sum(-1).amax(), tuple, False),
]


@pytest.mark.parametrize(("function", "arguments", "is_chunked"), LOSSES)
def test_what_goes_by_chunks(device, small_chunks, function, arguments, is_chunked):
    fused = evt.epilogue(function, tf32=True, fast_math=False)
    compare(fused, function, quarters(M, K), quarters(N, K).T, *arguments())
    assert any("_chunk_" in plan.interface.name for plan, _ in device.builds) == is_chunked


@pytest.mark.parametrize("leading", [(3, 100), (2, 3, 50), (1, M), (M, 1), (0,)])
def test_leading_axes(device, small_chunks, leading):
    def function(acc, labels, shift):
        logits = acc.flatten(0, -2) + shift.flatten(0, -2)
        return F.cross_entropy(logits, labels.flatten(), reduction="sum")

    values = quarters(*leading, K), quarters(K, N), labels_of(*leading), normal(*leading, N)
    compare(evt.epilogue(function, tf32=True, fast_math=False), function, *values)
    # The rows of a batch entry are cut, so it needs several.
    assert leading[-1] == 1 or all("_chunk_" in plan.interface.name for plan, _ in device.builds)


@pytest.mark.parametrize(
    ("rows", "labels"), [((1, M), (1, M)), ((M, 1), (M, 1)), ((M,), (1, M)), ((3, 100), (M, 1))]
)
def test_flattened_labels_with_an_axis_of_one(small_chunks, rows, labels):
    def function(acc, labels):
        return F.cross_entropy(acc.view(-1, acc.size(-1)), labels.view(-1))

    fused = evt.epilogue(function, tf32=True, fast_math=False)
    compare(fused, function, quarters(*rows, K), quarters(K, N), labels_of(*labels))
    compare(fused, function, quarters(2, 150, K), quarters(K, N), labels_of(2, 150))


def test_a_backward_pass_under_autocast(small_chunks):
    x, w = (quarters(size, K, dtype=torch.float16) for size in (M, N))
    loss = evt.epilogue(cross_entropy)(x, w.T, normal(N), labels_of(M))
    expected = torch.autograd.grad(loss, (x, w), retain_graph=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert all(map(torch.equal, torch.autograd.grad(loss, (x, w)), expected))


@pytest.mark.parametrize("used", [[0], [1], [0, 1]])
def test_the_recipe_with_either_result(small_chunks, used):
    def function(acc, labels):
        return F.cross_entropy(acc, labels), acc.logsumexp(-1)

    fused = evt.recipes.cross_entropy.options(tf32=True, fast_math=False)
    compare(fused, function, quarters(M, K), quarters(N, K).T, labels_of(M), used=used)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("dtype", "reduction"), [(torch.float16, "mean"), (torch.bfloat16, "none")]
)
def test_a_loss_that_waits_for_its_cotangents(small_chunks, compiled, dtype, reduction):
    def function(acc, labels):
        return F.cross_entropy(acc.flatten(0, 1), labels.flatten(), reduction=reduction)

    torch.compiler.reset()
    fused, n = evt.epilogue(function), 512
    values = quarters(2, 512, K, dtype=dtype), quarters(n, K, dtype=dtype).T, labels_of(2, 512)
    run = (
        torch.compile(lambda *x: fused(*x), backend="aot_eager", fullgraph=True)
        if compiled
        else fused
    )
    compare(run, function, *values, tolerance=4 * torch.finfo(dtype).eps)
    with counted() as counts:
        run(*values).sum().backward()
    assert counts.multiplications == 4 * 1024 * n * K and counts.peak < 1024 * n * 2 / 2


def test_frozen_weights_take_two_products(small_chunks):
    x, w = quarters(M, K, dtype=torch.bfloat16), quarters(K, N, dtype=torch.bfloat16).detach()
    with counted() as counts:
        evt.recipes.cross_entropy(x, w, labels_of(M))[0].backward()
    assert counts.multiplications == 2 * M * N * K


def test_a_retained_graph_gives_its_gradients_again(small_chunks):
    values = quarters(M, K), quarters(K, N), normal(N)
    loss = evt.epilogue(cross_entropy, tf32=True)(*values, labels_of(M))
    first, second = (torch.autograd.grad(loss * x, values, retain_graph=True) for x in (2, 4))
    torch.testing.assert_close([2 * x for x in first], list(second))


def test_f16_waits_for_the_scale_of_the_loss():
    """Without it these gradients are below f16's least number."""
    x, w = quarters(M, K, dtype=torch.float16), quarters(K, N, dtype=torch.float16)
    (evt.epilogue(lambda acc: (acc * 2**-26).sum())(x, w) * 2**26).backward()
    assert torch.equal(x.grad, w.sum(1).expand(M, K))


def test_recompute_leaves_the_gradients_to_the_backward_pass():
    x, w = quarters(M, K, dtype=torch.bfloat16), quarters(K, N, dtype=torch.bfloat16)
    with counted() as counts:
        evt.recipes.cross_entropy.options(recompute=True)(x, w, labels_of(M))
    assert counts.multiplications == M * N * K


def test_a_kernel_scales_large_gradients_as_pytorch_does(device, small_chunks, monkeypatch):
    def gradients():
        x, w = (quarters(size, K, dtype=torch.bfloat16) for size in (M, N))
        loss = evt.epilogue(cross_entropy)(x, w.T, normal(N), labels_of(M))
        return torch.autograd.grad(loss * 0.375, (x, w))

    expected = gradients()
    monkeypatch.setattr("evt.torch.autograd._WORTH_A_KERNEL", 1)
    assert all(map(torch.equal, gradients(), expected))
    assert any(plan.interface.name == "scaled" for plan, _ in device.builds)
