"""Code as models have it fuses, with PyTorch's values and gradients."""

import pytest

import evt
from evt.ir import nodes
from tests.autodiff.compare import compare, normal, quarters, torch
from tests.passes.lowering import graph_of

F = torch.nn.functional
L, M, N, K = 3, 6, 32, 8


def rows(x):
    return x.reshape(-1, x.shape[-1])


def shifted(acc, labels, weight):
    return F.cross_entropy(rows(acc[..., :-1, :].contiguous()), labels[..., 1:].reshape(-1))


def shifted_by_padding(acc, labels, weight):
    labels = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(acc.view(-1, N), labels.view(-1), ignore_index=-100)


def smoothed(reduction, is_weighted):
    def function(acc, labels, weight):
        options = {"weight": weight if is_weighted else None, "reduction": reduction}
        return F.cross_entropy(rows(acc), labels.view(-1), label_smoothing=0.1, **options)

    return function


def chosen(acc, labels, weight):
    index = labels.clamp(min=0)[..., None]
    log_probabilities = (acc / 0.7).log_softmax(-1)
    return log_probabilities.gather(-1, index), (acc.softmax(-1) * weight).gather(-1, index)


def masked_mean(acc, labels, weight):
    losses = F.cross_entropy(rows(acc), labels.view(-1), reduction="none")
    return losses.sum() / (labels.view(-1) >= 0).sum()


LOSSES = [
    lambda acc, labels, weight: F.cross_entropy(rows(acc), labels.view(-1)),
    lambda acc, labels, weight: F.cross_entropy(rows(acc), labels.view(-1), weight),
    lambda acc, labels, weight: F.cross_entropy(acc.mT, labels, weight, label_smoothing=1.0),
    lambda acc, labels, weight: F.nll_loss(rows(acc).log_softmax(1), labels.view(-1), weight),
    *(smoothed(x, y) for x in ("none", "sum", "mean") for y in (False, True)),
    shifted,
    shifted_by_padding,
    chosen,
    masked_mean,
]


@pytest.mark.parametrize("function", LOSSES)
def test_losses_store_no_logits(function):
    labels = torch.randint(N, (L, M), generator=torch.Generator().manual_seed(0))
    labels[1, 2] = labels[2, 0] = -100
    values = quarters(L, M, K), quarters(K, N), labels, normal(N).detach().abs()
    fused = evt.epilogue(function, tf32=True, out_dtype=evt.f32)
    compare(fused, function, *values)
    stores = graph_of(fused.lower(*values)).find(nodes.Store)
    assert all(store.domain is not None for _, store in stores)


def test_an_index_out_of_range_takes_zero_whatever_follows_the_reduction():
    fused = evt.epilogue(lambda acc, index: acc.softmax(-1).gather(-1, index), tf32=True)
    taken = fused(torch.ones(3, K), torch.ones(K, N), torch.tensor([[-1], [N], [5]]))
    torch.testing.assert_close(taken, torch.tensor([[0], [0], [1 / N]]))


def heads(x):
    return x.unflatten(-1, (-1, 8))


OF_A_TILE = [
    lambda x, y: (F.mse_loss(x, y), F.l1_loss(x, y, reduction="none")),
    lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), reduction="sum"),
    lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()),
    lambda x, y: F.binary_cross_entropy_with_logits(
        x, y.sigmoid(), y.detach(), pos_weight=y.detach()[0, 0].abs(), reduction="none"
    ),
    lambda x, y: (x.norm(dim=-1), (x * y).norm(3), (x * 0).norm(dim=1)),
    lambda x, y: (F.normalize(heads(x + y), dim=-1), heads(x + y).std(-1), heads(x).var(-1)),
    lambda x, y: (
        (x + y).var(-1),
        x.std((0, 1)),
        (x * y).var(),
        x[..., 3:].var(-1, unbiased=False),
    ),
    lambda x, y: (x[..., 0::2] * y[..., 1::2]).std(-1),
    lambda x, y: -((x / 0.7).softmax(-1) * (x / 0.7).log_softmax(-1)).sum(-1),
    lambda x, y: (
        (-(logs := F.log_softmax(x + y, 1, dtype=torch.float32)).exp() * logs).sum(1).mean()
    ),
    lambda x, y: ((p := heads(x).softmax(-1)).log() * p).sum(-1),
    lambda x, y: x.logsumexp(-1) - (x.float().softmax(-1) * x).sum(-1),
    lambda x, y: ((x * y).unflatten(1, (-1, 3)).sum(2), rows(x + y).unflatten(0, (-1, 2)).amax(1)),
    lambda x, y: heads(x + y).unflatten(1, (-1, 2)).logsumexp((2, 4)).square().sum(1),
    lambda x, y: ((x + y).unflatten(1, (-1, 3)).var(2), x.unflatten(1, (-1, 2)).mean((2, 3))),
    lambda x, y: F.layer_norm(heads(x + y), (8,)),
    lambda x, y: (x.tril(1) + y.triu(), x.narrow(-1, 8, 16)),
    lambda x, y: (torch.cat([x[..., :8] * 2, x[..., 8:].tanh()], -1), torch.cat([y, x], 1)),
    lambda x, y: x * torch.cat([-y[..., N // 2 :], y[..., : N // 2]], -1),
    lambda x, y: torch.cat([x.sum(-1, True), (x * y).mean(-1, True)], -1),
]


@pytest.mark.parametrize("function", OF_A_TILE, ids=lambda f: f"line{f.__code__.co_firstlineno}")
def test_functions_of_a_tile(function):
    fused = evt.epilogue(function, tf32=True, out_dtype=evt.f32)
    compare(fused, function, quarters(L, M, K), quarters(K, N), normal(L, M, N))


def test_binary_cross_entropy_is_finite_where_it_is_certain():
    def function(acc, target):
        return F.binary_cross_entropy(acc, target, reduction="none")

    p = torch.tensor([[0.0, 1.0, 0.0, 1.0] * 2] * 8, requires_grad=True)
    target = torch.tensor([[0.0, 0.0, 1.0, 1.0] * 2] * 8)
    compare(evt.epilogue(function, tf32=True), function, p, torch.eye(8), target)


def test_a_tile_and_its_reduction_are_not_joined():
    fused = evt.epilogue(lambda acc: torch.cat([acc, acc.sum(-1, True)], -1))
    with pytest.raises(evt.Error, match="cannot be joined"):
        fused.lower(evt.spec("bf16[m,k]"), evt.spec("bf16[k,n]"))


def test_only_a_softmax_times_its_own_logarithm_is_an_entropy():
    fused = evt.epilogue(lambda acc, y: (acc.softmax(-1) * (acc + y).log_softmax(-1)).sum(-1))
    with pytest.raises(evt.Error, match="cannot feed back"):
        fused.lower(*map(evt.spec, ("bf16[m,k]", "bf16[k,n]", "f32[n]")))


def test_a_masked_logit_adds_no_entropy():
    def function(acc, mask):
        logits = acc + mask
        return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)

    mask, b = torch.tensor([0.0, -torch.inf] * 16), quarters(K, N)
    entropy = evt.epilogue(function, tf32=True)(torch.zeros(M, K), b, mask)
    torch.testing.assert_close(entropy, torch.full((M,), 16.0).log())
    assert torch.autograd.grad(entropy.sum(), b)[0].isfinite().all()


def test_the_backward_pass_draws_dropouts_mask_again():
    def dropout(acc, seed):
        return evt.where(evt.random(acc, seed) < 0.25, 0, acc / 0.75)

    fused, a = evt.epilogue(dropout, tf32=True), torch.ones(L, M, K, requires_grad=True)
    result = fused(a, torch.eye(K), 11)
    assert 0 < (result == 0).sum() < result.numel() / 2
    torch.testing.assert_close(torch.autograd.grad(result.sum(), a)[0], result)
