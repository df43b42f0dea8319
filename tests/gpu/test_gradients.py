"""Gradients against eager PyTorch. Three epilogues, and a forward and a backward kernel of each."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import evt
from evt.compiler import lowering
from tests.autodiff.compare import as_tuple, compare, normal, quarters, torch

F = torch.nn.functional
pytestmark = pytest.mark.gpu

N, K = 384, 72
CONFIG = {"tile": (128, 128, 64), "cluster": (1, 1)}
# The product's cotangent is rounded to f16, and so are the gradients made from it.
TOLERANCE = 2e-3


def gated(acc, bias, scale, residual, alpha):
    pre = alpha * acc * scale + bias
    return F.silu(pre[:, 0::2]) * pre[:, 1::2] + residual


def loss(acc, labels):
    return F.cross_entropy(acc, labels, reduction="sum"), acc.amax(-1)


def attention(acc, weight, cos, sin):
    q = F.rms_norm(acc[:, :256].unflatten(-1, (-1, 64)), (64,), weight, 1e-6)
    even, odd, cos, sin = q[..., 0::2], q[..., 1::2], cos[:, None], sin[:, None]
    turned = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)
    return turned.transpose(0, 1), acc[:, 256:]


ARGUMENTS = {
    gated: lambda m: (normal(N), normal(m, 1), normal(m, N // 2, dtype=torch.float16), 0.5),
    loss: lambda m: (torch.arange(m) * 7 % N,),
    attention: lambda m: (normal(64), normal(m, 32).detach(), normal(m, 32, seed=1).detach()),
}
FUSED = {function: evt.epilogue(function, config=CONFIG) for function in ARGUMENTS}


def on_device(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().cuda().requires_grad_(value.requires_grad)


def inputs(function, m):
    a, b = quarters(m, K, dtype=torch.float16), quarters(N, K, dtype=torch.float16).T
    return [on_device(value) for value in (a, b, *ARGUMENTS[function](m))]


class Unloaded:
    """In a launcher's place, it lets a step say which kernels it would run."""

    def __init__(self, program):
        self.interface = program.plan.interface

    def workspace_size(self, arguments):
        return 0

    def launch(self, *arguments):
        return 0


@pytest.fixture(scope="module", autouse=True)
def built_together():
    """Autograd runs all of a device's backward passes on one thread, so one build after another."""
    programs = []

    def collect(program, device):
        programs.append(program)
        return Unloaded(program)

    def build(program):
        # A failure shows in the epilogue's own test.
        with suppress(evt.Error):
            program.launcher(0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lowering.Compiled, "launcher", collect)
        patch.setattr(lowering.Compiled, "spill_bytes", lambda program, device: 0)
        for function in ARGUMENTS:
            results = as_tuple(evt.epilogue(function, config=CONFIG)(*inputs(function, 129)))
            sum(result.sum() for result in results).backward()
    with ThreadPoolExecutor(len(programs)) as pool:
        list(pool.map(build, programs))


@pytest.mark.parametrize("m", [129, 1000])
@pytest.mark.parametrize("function", ARGUMENTS)
def test_against_eager(function, m):
    compare(FUSED[function], function, *inputs(function, m), tolerance=TOLERANCE)


@pytest.mark.parametrize("function", [gated, loss])
def test_torch_compile(function):
    fused = FUSED[function]
    torch.compiler.reset()
    fast = torch.compile(lambda *values: fused(*values), fullgraph=True)
    compare(fast, function, *inputs(function, 129), tolerance=TOLERANCE)


def test_the_same_inputs_give_the_same_bits():
    def step():
        a, b, weight, *tables = inputs(attention, 1000)
        q, v = FUSED[attention](a, b, weight, *tables)
        return torch.autograd.grad(q.float().square().sum() + v.float().sum(), (a, b, weight))

    assert all(map(torch.equal, step(), step()))
