"""Calls under `torch.compile(fullgraph=True)`, with the host standing in for the device."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import pytest

import evt

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("device")


def whole(*shape):
    generator = torch.Generator().manual_seed(hash(shape) % 1000)
    return torch.randint(-2, 3, shape, generator=generator).half()


def compiled(function, **options):
    """The compiled function, and a counter of its compilations."""
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, fullgraph=True, backend=counter, **options), counter


@evt.epilogue
def block(acc, bias, residual, alpha):
    y = alpha * acc + bias + residual
    return y, y.sum(dim=-1)


@evt.epilogue
def glu(acc):
    return acc[:, ::2] * acc[:, 1::2]


def test_sizes_and_numbers_stay_symbolic():
    def model(x, w, bias, residual, alpha):
        y, total = block(x + 1, w.T, bias, residual, alpha=alpha)
        return glu(y[:, :8], w.T) + total[:, None]

    fast, counter = compiled(model, dynamic=True)
    frames = []
    for m, alpha in ((5, 2.0), (7, 0.5), (9, -1.0)):
        arguments = whole(m, 8), whole(16, 8), whole(16), whole(m, 16), alpha
        assert torch.equal(fast(*arguments), model(*arguments))
        frames.append(counter.frame_count)
    assert frames[0] == frames[-1]


def test_out_writes_in_place():
    def step(x, w, bias, residual):
        return block(x, w.T, bias, residual, 1, out=(residual, None))[1]

    x, w, bias, residual = whole(5, 8), whole(16, 8), whole(16), whole(5, 16)
    total = compiled(step)[0](x, w, bias, residual)
    assert torch.equal(residual, x @ w.T + bias + whole(5, 16))
    assert torch.equal(total, residual.float().sum(-1))


@dataclass(frozen=True)
class Quant:
    scale: object
    dtype: object


class Pair(NamedTuple):
    y: object
    top: object


@dataclass
class Outputs:
    pair: Pair


@evt.epilogue
def nested(acc, quant, act, *, keep):
    y = act(acc * quant.scale).to(quant.dtype)
    return {"outputs": Outputs(Pair(y, evt.where(keep, y, 0.0).amax()))}


def test_containers_and_constants():
    def model(x, w, scale):
        result = nested(x, w.T, Quant(scale, evt.f32), evt.relu, keep=True)["outputs"].pair
        return result.y - result.top

    arguments = whole(5, 8), whole(16, 8), whole(16)
    assert torch.equal(compiled(model)[0](*arguments), model(*arguments))


@evt.epilogue
def heads(acc, size: evt.Constexpr):
    return acc.unflatten(-1, (-1, size))


def test_a_new_constexpr_compiles_again():
    fast, _ = compiled(lambda x, w, size: heads(x, w.T, size) + 1, dynamic=True)
    for size in (4, 16):
        assert fast(whole(5, 8), whole(32, 8), size).shape == (5, 32 // size, size)


@dataclass
class Packed:
    data: object


evt.register_adapter(Packed)(lambda packed: packed.data.T)


def test_a_kernel_with_an_adapted_weight():
    x, w = whole(5, 8), Packed(whole(16, 8))
    kernel = glu.lower(x, w)
    assert torch.equal(compiled(kernel)[0](x, w), glu(x, w.data.T))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo cannot list an object's attributes")
def test_a_namespace():
    fused = evt.epilogue(lambda acc, extras: acc + extras.bias)
    x, w, extras = whole(5, 8), whole(8, 16), SimpleNamespace(bias=whole(16))
    assert torch.equal(compiled(fused)[0](x, w, extras), x @ w + extras.bias)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gain = torch.nn.Parameter(whole(16, 8)), 3.0

    @evt.epilogue
    def scaled(self, acc):
        return acc * self.gain

    def forward(self, x):
        return self.scaled(x, self.weight.T)


def test_a_method_of_a_module():
    layer, x = Layer(), whole(5, 8)
    fast, _ = compiled(layer)
    with torch.no_grad():
        assert torch.equal(fast(x), 3 * x @ layer.weight.T)
    fast(x).sum().backward()
    assert torch.equal(layer.weight.grad, 3 * x.sum(0).expand(16, 8))


def test_a_change_to_what_the_function_reads_compiles_again():
    gain, x, w = 2.0, whole(5, 8), whole(8, 16)
    fused = evt.epilogue(lambda acc, *, shift=0.0: acc * gain + shift)
    fast, counter = compiled(lambda x, w: fused(x, w))
    for gain, compilations in ((2.0, 1), (2.0, 1), (3.0, 2), (2.0, 2)):
        assert torch.equal(fast(x, w), gain * x @ w) and counter.frame_count == compilations
    fused.__wrapped__.__kwdefaults__["shift"] = 1.0
    assert torch.equal(fast(x, w), 2 * x @ w + 1)


class Slotted:
    __slots__ = ("data", "gain")

    def __init__(self, data, gain):
        self.data, self.gain = data, gain


evt.register_adapter(Slotted)(lambda x: (x.data, -x.gain))


def test_tensors_in_defaults_and_behind_adapters_are_inputs_of_the_graph():
    x, w, bias, scale = whole(5, 8), whole(8, 16), whole(16).requires_grad_(), whole(5, 16)
    fused = evt.epilogue(lambda acc, pair, bias=bias: acc * pair[0] * pair[1] + bias)
    fast, _ = compiled(lambda x, w, pair: fused(x, w, pair), dynamic=True)
    for gain in (1.0, 2.0):
        y = fast(x, w, Slotted(scale, gain))
        assert torch.equal(y, x @ w * scale * -gain + bias)
    assert torch.autograd.grad(y.sum(), bias)[0].eq(5).all()


def test_an_integer_that_outgrows_i32_compiles_again():
    fused, x, w = evt.epilogue(lambda acc, big: acc.to(evt.i64) + big), whole(5, 8), whole(8, 16)
    fast, _ = compiled(lambda x, w, big: fused(x, w, big), dynamic=True)
    for big in (5, 7, 2**40):
        assert torch.equal(fast(x, w, big), (x @ w).long() + big)
