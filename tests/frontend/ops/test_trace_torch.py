"""A traced function gives what it gives on PyTorch tensors."""

from operator import lshift, rshift

import numpy as np
import pytest

import evt
from tests.frontend.tracing import check, guards, normal, refusal, symbolic

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

BIAS = normal(8)

SAME = [
    lambda x, y: [f(x) for f in (F.relu, F.gelu, F.silu, F.sigmoid, F.tanh, F.hardswish, F.mish)],
    lambda x, y: [f(x) for f in (F.relu6, F.hardtanh, F.hardsigmoid, F.logsigmoid, F.leaky_relu)],
    lambda x, y: (F.gelu(x, approximate="tanh"), F.leaky_relu(x, 0.2), F.dropout(x, 0.1, False)),
    lambda x, y: (F.softplus(x), F.softplus(x, 2), F.softplus(x, beta=0.5, threshold=0.5)),
    lambda x, y: (nn.GELU("tanh")(x), nn.Sequential(nn.SiLU(), nn.Softplus(), nn.Tanh())(x)),
    lambda x, y: (nn.ReLU(inplace=True)(x), x + 1),
    lambda x, y: [f(x) for f in (torch.erf, torch.rsqrt, torch.special.expit, torch.reciprocal)],
    lambda x, y: (torch.add(x, y, alpha=2), torch.sub(input=x, other=y), torch.addcmul(x, x, y)),
    lambda x, y: (torch.div(x, y, rounding_mode="floor"), torch.pow(2, x), x.lerp(y, 0.25)),
    lambda x, y: (torch.where(x > 0, input=y, other=x), x.where(x > 0, y), torch.max(x, y)),
    lambda x, y: (x.clamp(min=0), torch.clamp(x, -1, 1), x.clamp_max(1), x.masked_fill(y > 0, 9)),
    lambda x, y: (x.relu(), x.exp(), x.square(), x.abs().sqrt(), x.pow(3), x.neg(), x.gt(y)),
    lambda x, y: (torch.tensor(2.0) - x, torch.tensor(2.0) / x, x * torch.tensor(3)),
    lambda x, y: (torch.tensor(2.0) ** x, torch.tensor(2.0) // x, torch.tensor(2.0) % x),
    lambda x, y: (torch.tensor(1.0).where(x > 0, y), torch.tensor(0.0) == x.relu()),
    lambda x, y: (x.half().float(), x.bfloat16().float(), x.int(), x.long(), x.relu().bool()),
    lambda x, y: (x.to(torch.int32), x.to(dtype=y.dtype), x.type_as(y.int()), x.to(y.int())),
    lambda x, y: (x.sum(-1, True), x.mean(dim=(0, 1)), torch.amax(x, 0), x.logsumexp(1)),
    lambda x, y: (x.sum(0, dtype=torch.float32), torch.argmax(x, dim=1, keepdim=True), x.max()),
    lambda x, y: (*x.max(dim=1), *torch.min(x, 0), x.max(-1, keepdim=True).values),
    lambda x, y: (F.softmax(x, dim=-1), x.log_softmax(0), F.rms_norm(x, (8,), y, 1e-6)),
    lambda x, y: (x.view(3, -1, 4).permute(2, 0, 1), x.transpose(0, 1), x.t(), x.unsqueeze(-2)),
    lambda x, y: (x.unflatten(-1, (-1, 2)).flatten(0, 1), y.expand(3, -1), y.expand_as(x)),
    lambda x, y: (x[:, None].squeeze(1), x.squeeze(0), x.view(x.size(0), 2, -1).contiguous()),
    lambda x, y: (torch.reshape(x, (x.shape[0], -1, 2)), x.view(x.numel()), x.select(1, -2)),
    lambda x, y: (*x.chunk(2, -1), *x.chunk(4), *torch.split(x, [1, 3, 4], 1), *x.split(3, dim=1)),
    lambda x, y: (*x.unflatten(1, (4, 2)).unbind(-1), torch.stack([x, -x], dim=-1).flatten(-2)),
    lambda x, y: (F.pad(x, (1, 2)), F.pad(x, (0, 0, 3, 0), value=-1.0), torch.zeros_like(x)),
    lambda x, y: [f(3 * x) for f in (torch.sign, torch.trunc, torch.ceil, torch.expm1, F.elu)],
    lambda x, y: (x.log().sign(), (x > 0).sign(), x.fmod(y), (9 * x).int().fmod(-4), x.fix()),
    lambda x, y: (nn.ELU(0.5)(x), F.prelu(x, y), F.prelu(x.view(3, 8, 2), y), x.prelu(y[:1])),
    lambda x, y: (x.log().nan_to_num(), torch.nan_to_num(y / x.relu(), 1.0, neginf=-2.0)),
    lambda x, y: ((y / x.relu()).half().nan_to_num().float(), x.int().nan_to_num()),
    lambda x, y: [f((99 * x).int(), (30 * y).int()) for f in (lshift, rshift)],
    lambda x, y: (1 << x.long(), torch.tensor(-64) >> x.int(), x.int().bitwise_left_shift(3)),
    lambda x, y: (y.view(torch.int32) >> 23, (y.view(torch.int32) & -65536).view(torch.float32)),
    lambda x, y: (torch.cat([x, y[None], -x]), torch.concat((x[:, :3].int(), x), dim=-1)),
    lambda x, y: (x.narrow(1, 2, 3), torch.narrow(x, 0, -2, 2), x.tril(), torch.triu(x, -2)),
    lambda x, y: (*x.max(1), x.min(0)[0], x.norm(), x.norm(dim=-1), torch.norm(x, 1, 0, True)),
    lambda x, y: [torch.linalg.vector_norm(x.relu(), p, 1) for p in (0, 1, 3, np.inf, -np.inf)],
    lambda x, y: (torch.linalg.norm(x), torch.linalg.norm(x, 1, -1), F.normalize(x.relu(), dim=0)),
    lambda x, y: (x.var(), x.var(-1), x.std(False), torch.std(x, 0, correction=2, keepdim=True)),
    lambda x, y: (x.var(1, unbiased=False), x[:1].var(0), (x + 100).std(dim=(0, 1))),
    lambda x, y: (F.layer_norm(x, (8,), y, -y, 0.1), F.layer_norm(x, x.shape)),
    lambda x, y: (x.add_(y).mul_(2).relu_(), x.clone().clamp_(max=1), x),
]


@pytest.mark.parametrize("function", SAME, ids=lambda f: f"line{f.__code__.co_firstlineno}")
def test_the_same_function_gives_the_same(function):
    check(function, BIAS, convert=torch.tensor)


@pytest.mark.parametrize(
    "name", ["relu", "leaky_relu", "gelu", "silu", "sigmoid", "tanh", "hardswish", "softplus"]
)
def test_evts_activations_mean_pytorchs(name):
    check(lambda acc: getattr(evt, name)(acc), plain=getattr(F, name), convert=torch.tensor)


@pytest.mark.parametrize(
    "name",
    [
        "abs",
        "exp",
        "exp2",
        "log",
        "log2",
        "log1p",
        "sqrt",
        "rsqrt",
        "erf",
        "sin",
        "cos",
        "round",
        "floor",
        "argmax",
    ],
)
def test_evts_functions_mean_pytorchs(name):
    check(lambda acc: getattr(evt, name)(acc), plain=getattr(torch, name), convert=torch.tensor)


def test_gathers():
    def function(acc, table, labels):
        column = labels[:, None]
        return F.embedding(labels, table), acc.gather(-1, column), acc.take_along_dim(column, 1)

    check(function, normal(9, 8), np.array([3, 0, 7, 7, 1, 2]), convert=torch.tensor)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_cross_entropy_skips_ignored_labels(reduction):
    def function(acc, labels):
        return F.cross_entropy(acc, labels, reduction=reduction)

    check(function, np.array([3, -100, 7, 0, -100, 2]), convert=torch.tensor)


def test_pytorchs_functions_take_symbolic_sizes():
    graph = symbolic(lambda x: torch.reshape(x, (x.shape[0], -1, 2)))
    assert guards(graph) == {"n % 2"}


WEIGHT = torch.ones(8)
REFUSED = [
    (lambda x: torch.tensor(1.0).add_(x), "real tensor in place"),
    (lambda x: torch.cumsum(x, 0), "cannot trace `cumsum`"),
    (lambda x: torch.cat([x, x[:2]], 1), "differ only along axis 1"),
    (lambda x: x.narrow(1, 6, 3), "do not lie in axis 1"),
    (lambda x: x.to("cpu"), "cannot move"),
    (lambda x: x.var(0, True, ddof=1), "not both"),
    (lambda x: torch.linalg.norm(x, 1), "norm of a matrix"),
    (lambda x: torch.exp(x, out=WEIGHT), "'out'"),
    (lambda x: torch.div(x, 2, rounding_mode="trunc"), "rounding_mode"),
    (lambda x: F.pad(x, (1, 1), mode="reflect"), "mode='constant'"),
    (lambda x: F.dropout(x), "random"),
    (lambda x: F.cross_entropy(x, x[:, 0].long(), label_smoothing=2.0), "label_smoothing"),
    (lambda x: x << 1, "not floats"),
    (lambda x: F.prelu(x, x), "a number or a vector"),
    (lambda x: torch.tensor(x), "evt"),
    (lambda x: x.to(torch.float64), "no type"),
]


@pytest.mark.parametrize(("function", "message"), REFUSED)
def test_refusals(function, message):
    assert refusal(function, match=message) == 0


def test_values_are_on_the_card():
    def function(x, y):
        assert x.device.type == "cuda" and x.device == y.device
        return y.to(x.device) + x.to(device="cuda:0", dtype=torch.int32, non_blocking=True)

    check(function, BIAS, plain=lambda x, y: y + x.int(), convert=torch.tensor)


def test_numpys_moments_divide_by_the_count():
    check(lambda x: (np.var(x, 1), np.std(x, ddof=1), x.var(axis=0), x.std(-1, keepdims=True)))
    check(lambda x: (np.linalg.norm(x, axis=1), np.tril(x, k=1), np.concatenate([x, x], axis=1)))


def test_nan_to_num_stays_finite_in_the_results_type():
    fused = evt.epilogue(lambda acc: (acc.nan_to_num(), acc.float().nan_to_num().float()))
    plain, wide = fused.reference(np.full((1, 1), np.inf, np.float16), np.ones((1, 1), np.float16))
    assert (plain.item(), wide.item()) == (65504, np.finfo(np.float32).max)
