"""Gradients against eager PyTorch, with the host standing in for the device."""

import random

import pytest

import evt
from evt.backend.emit.render import render
from tests.autodiff.compare import compare, normal, quarters, torch

F = torch.nn.functional
L, M, N, K = 3, 6, 32, 8


def rotate(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def swiglu(x):
    return F.silu(x[..., 0::2]) * x[..., 1::2]


def every_argument(acc, row, column, scalar, tile, alpha):
    return torch.tanh(alpha * acc * scalar + row) * column + tile * tile


def several_results(acc, bias):
    pre = acc + bias
    return {"y": F.gelu(pre), "pre": pre, "mask": pre > 0, "best": pre.argmax(-1), "b": bias * 2}


def residual_rms(acc, residual, weight):
    h = acc + residual
    return h, h * weight, torch.rsqrt((h * h).mean(-1) + 1e-6)


def shares(acc, weight):
    norms = (acc * acc).sum(-1).sqrt() * weight
    return norms / norms.sum(), (norms / norms.amax()).mean()


def head_norm(acc, weight):
    return F.rms_norm(acc.unflatten(-1, (-1, 8)), (8,), weight, 1e-6).flatten(-2)


def rope_by_head(acc, cos, sin):
    heads = acc.unflatten(0, (-1, 3)).unflatten(-1, (-1, 8))
    return rotate(heads, cos[:, None], sin[:, None]).permute(0, 2, 1, 3)


def qkv(acc, bias, weight, cos, sin):
    q, k, v = (acc + bias).split([16, 8, 8], -1)
    return head_norm(q, weight), rotate(k, cos, sin), F.gelu(v)


def arbitrary_outside(acc, positive):
    """Outside its slice, each function would give NaN."""
    left = torch.log(acc[:, :16] * acc[:, :16] + positive)
    return left, left.unflatten(-1, (-1, 4)).sum(-1).exp(), 1 / (left * left).sum(0), swiglu(left)


def group_extremes(acc):
    blocks = acc.unflatten(-1, (-1, 8))
    return blocks / (blocks.abs().amax(-1, keepdim=True) + 1), blocks.softmax(-1), blocks.prod(-1)


def moved_arguments(acc, transposed, wide, short):
    return torch.sin(acc * transposed.T + wide[:, 1::2] + F.pad(short, (2, 6), value=1.5))


def first_of_ties(acc):
    x = acc + (acc.clamp(-1, 1).round() - acc).detach()
    fours, pairs = x.unflatten(-1, (-1, 4)), x[:, 0::2] + x[:, 1::2]
    shifted = x - x.max(-1, keepdim=True).values
    whole = *x.max(-1), x.min(0).values, x.sum(-1).max(0).values, shifted.logsumexp(-1)
    parts = fours * fours.min(-1, keepdim=True).values, x.unflatten(0, (-1, 2)).max(1).values
    return *whole, *parts, pairs.max(-1).values, pairs.min(0).values, x.max()


LABELS = torch.tensor([3, 0, -100, 31, 7, 7])
CASES = {
    "every_argument": (every_argument, normal(N), normal(M, 1), normal(), normal(M, N), 0.5),
    "linear": (lambda acc, bias, skip: acc + bias + skip, normal(N), normal(M, N)),
    "several_results": (several_results, normal(N)),
    "parameter_math": (lambda acc, log_scale: acc * log_scale.exp() + log_scale, normal(N)),
    "sums": (lambda acc: (acc.sin().sum(-1), acc.cos().mean(0), (acc * acc).sum()),),
    "ties": (lambda acc: (acc.relu().amax(-1), acc.amin(0, keepdim=True), acc.abs().amax()),),
    "first_of_ties": (first_of_ties,),
    "products": (lambda acc: (acc.prod(0), (1 + acc / 8).prod(-1)),),
    "cross_entropy": (lambda acc, b, y: F.cross_entropy(acc + b, y), normal(N), LABELS),
    "shifted": (lambda acc: (acc - acc.amax(-1, keepdim=True)).logsumexp(-1),),
    "z_loss": (lambda acc: torch.logsumexp(acc, -1) ** 2,),
    "residual_rms": (residual_rms, normal(M, N), normal(N)),
    "shares": (shares, normal(M)),
    "penalty": (lambda acc, w: (acc * w).sum() + (w * w).sum(), normal(N)),
    "swiglu": (lambda acc, bias: swiglu(acc + bias), normal(N)),
    "after_swiglu": (lambda acc, w, x: swiglu(acc) * w + x, normal(N // 2), normal(M, N // 2)),
    "swiglu_sums": (lambda acc: (swiglu(acc).sum(-1).sin(), swiglu(acc).amax(0)),),
    "rope": (rope_by_head, normal(3, 4).detach(), normal(3, 4, seed=1).detach()),
    "learnt_rope": (rope_by_head, normal(3, 4), normal(3, 4, seed=1)),
    "head_norm": (head_norm, normal(8)),
    "qkv": (qkv, normal(N), normal(8), normal(M, 4).detach(), normal(M, 4, seed=1).detach()),
    "arbitrary_outside": (arbitrary_outside, (normal(M, 16).detach().abs() + 1).requires_grad_()),
    "group_extremes": (group_extremes,),
    "padded": (lambda acc, x: F.pad(acc.exp()[1:, 3:], (1, 2), value=2.0)[::2] * x, normal(N)),
    "stacked": (lambda acc, x: torch.stack([acc.sin(), x, acc * x], 1), normal(M, N)),
    "moved_arguments": (moved_arguments, normal(N, M), normal(M, 2 * N), normal(N - 8)),
    "reshaped": (lambda acc, x: (acc.reshape(2, 3, 4, 8) * x).transpose(1, 2), normal(2, 3, 4, 8)),
    "flat": (lambda acc, x: acc.floor() + x.round(), normal(N)),
    "steps": (lambda acc, x: acc * x.sign() + x * acc.trunc() + (acc + x).ceil(), normal(N)),
    "elu": (lambda acc, x: (F.elu(acc * x, 0.5), F.prelu(acc, x), acc.expm1()), normal(N)),
    "fmod": (lambda acc, x: acc.fmod(x) + (acc + 1 / (x > 0)).nan_to_num(1, 2, 3), normal(N)),
    "bits": (lambda acc: acc * (acc.float().view(torch.int32) >> 23 << 23).view(torch.float32),),
    "table": (lambda acc, t, i: acc * t[i], normal(4, N).detach(), torch.tensor([1, 0, 3] * 2)),
}


def fuse(function, **options):
    return evt.epilogue(function, tf32=True, **options)


@pytest.mark.parametrize("target", ["sm80", "sm90"])
@pytest.mark.parametrize("name", CASES)
def test_against_eager(device, name, target):
    function, *arguments = CASES[name]
    a, b = quarters(M, K), quarters(N, K).T
    compare(fuse(function, target=target), function, a, b, *arguments)
    for plan, _ in device.builds:
        assert plan.target.family == target and plan.interface.name in render(plan).source


@pytest.mark.parametrize(
    "function",
    [
        F.cross_entropy,
        lambda x, _: x.unflatten(-1, (-1, 8)).softmax(-1),
        lambda x, _: x[..., None].log_softmax(-1),
    ],
)
def test_rows_of_huge_ties(function):
    def masked(acc, labels):
        return function(acc - acc.detach() - 1e9, labels)

    compare(fuse(masked), masked, quarters(M, K), quarters(K, N), LABELS)


def test_every_op():
    unary = (
        *(torch.abs, torch.neg, torch.exp, torch.exp2, torch.sin, torch.cos, torch.erf, torch.tanh),
        *(torch.sigmoid, F.relu, F.silu, F.gelu, F.hardswish, F.softplus, F.leaky_relu),
        lambda x: F.gelu(x, approximate="tanh"),
    )
    of_positive = torch.log, torch.log2, torch.log1p, torch.sqrt, torch.rsqrt
    binary = torch.sub, torch.div, torch.pow, torch.maximum, torch.minimum, torch.remainder

    def function(acc, bias):
        x, positive = acc + bias, acc * acc + 0.3
        return (
            *(op(x) for op in unary),
            *(op(positive) for op in of_positive),
            *(op(positive, bias) for op in binary),
        )

    values = quarters(M, K), quarters(K, N), normal(N)
    fused = fuse(function)
    for position in range(len(unary) + len(of_positive) + len(binary)):
        compare(fused, function, *values, used=[position])


@pytest.mark.parametrize("a", [(M, K), (1, M, K), (L, M, K)])
@pytest.mark.parametrize("b", [(1, K, N), (L, K, N), (K, N)])
def test_batches(a, b):
    def function(acc, bias, per_entry):
        y = torch.tanh(acc + bias) * per_entry
        return y, y.sum(0).sin(), torch.logsumexp(y, -1)

    entries = max((*a[:-2], *b[:-2]), default=None)
    per_entry = normal(M, 1) if entries is None else normal(entries, 1, 1)
    compare(fuse(function), function, quarters(*a), quarters(*b), normal(N), per_entry)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 8), (5, 7, 3), (0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_awkward_sizes(m, n, k):
    def function(acc, bias):
        return F.gelu(acc + bias), (acc * bias).sum(-1).sin()

    compare(fuse(function), function, quarters(m, k), quarters(k, n), normal(n))


def random_function(seed):
    """A graph of smooth steps, whose values all have one shape until a last step for each."""
    choose = random.Random(seed).choice
    steps = [
        lambda x, y: x + y,
        lambda x, y: x * torch.tanh(y),
        lambda x, y: x / (1 + y * y),
        lambda x, y: torch.where(x > 0.1, F.silu(x), y),
        lambda x, y: torch.maximum(x, y + 0.01),
        lambda x, y: rotate(x, y[:, 0::2].cos(), y[:, 1::2].sin()),
        lambda x, y: (x.unflatten(-1, (-1, 4)).softmax(-1)).flatten(-2) * y,
    ]
    ends = [
        lambda x: x,
        swiglu,
        lambda x: x[1:, 8:24].exp2(),
        lambda x: x[:, 1::2].sum(0).cos(),
        lambda x: x.unflatten(-1, (4, 8)).transpose(0, 1),
        lambda x: x.unflatten(-1, (-1, 2)).amin(-1),
        lambda x: torch.logsumexp(x, -1).mean(),
        lambda x: x.amax(-1) * x.mean(),
    ]
    program = [(choose(steps), choose(range(-2, 0)), choose(range(4 + j))) for j in range(5)]
    results = [(choose(ends), -1), (choose(ends), choose(range(-5, 0)))]

    def function(acc, row, column, tile):
        values = [acc + row, acc * column, acc * tile, acc - tile]
        for step, x, y in program:
            values.append(step(values[x], values[y]))
        return [end(values[x]) for end, x in results]

    return function


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs(seed):
    function, rng = random_function(seed), random.Random(seed)
    values = [quarters(M, K), quarters(K, N), normal(N), normal(M, 1), normal(M, N)]
    for position in rng.sample([0, 2, 3, 4], rng.randrange(4)):
        values[position] = values[position].detach()
    fused = fuse(function, target=("sm80", "sm90")[seed % 2])
    compare(fused, function, *values, used=rng.choice([None, [0], [1]]), tolerance=1e-4)
