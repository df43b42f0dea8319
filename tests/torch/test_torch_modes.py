"""Calls under PyTorch's tracers and autocast, with the host standing in for the device."""

import gc
import weakref
from dataclasses import dataclass
from functools import partial

import pytest

import evt

# Before the other test modules, which stay half imported once they have skipped.
pytest.importorskip("torch")

import torch

from tests.api.test_call import operands, same, twice, whole
from tests.torch.test_torch_compile import compiled

pytestmark = pytest.mark.usefixtures("device")


def make_fx(function, **options):
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, **options)


class Layer(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.weight, self.gain = torch.nn.Parameter(whole(16, 8)), gain

    @evt.epilogue
    def scaled(self, acc, shift):
        return {"y": acc * self.gain + shift[0], "total": acc.sum(-1)}

    def forward(self, x):
        results = self.scaled(x, self.weight.T, (1.0,))
        return results["y"] + results["total"][:, None].half()


TRACERS = {
    "real": lambda layer, x: make_fx(layer)(x),
    "early": lambda layer, x: make_fx(layer, pre_dispatch=True)(x),
    "symbolic": lambda layer, x: make_fx(
        layer, tracing_mode="symbolic", _allow_non_fake_inputs=True
    )(x),
    "strict": lambda layer, x: torch.export.export(layer, (x,), strict=True).module(),
    "not strict": lambda layer, x: torch.export.export(layer, (x,), strict=False).module(),
}


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
def test_a_recorded_graph_launches_what_was_traced(tracer, is_training):
    layer, x = Layer(2.0), whole(5, 8)
    with torch.set_grad_enabled(is_training):
        layer(x)  # It leaves a shortcut, which the tracer must not take.
        graph = tracer(layer, x)
        expected = layer(x + 1)
    assert same(graph(x + 1), expected)
    layer.gain = 3.0
    assert same(graph(x + 1), expected)
    with pytest.raises(evt.Error, match="recorded graph has no gradient"):
        graph(x.requires_grad_()).sum().backward()


def test_make_fx_records_a_backward_pass_and_a_write_in_place():
    fused = evt.epilogue(lambda acc, x: acc * x * x)

    def step(a, b, x, out):
        fused(a, b, x.detach(), out=out)
        return torch.autograd.grad(fused(a, b, x).sum(), x)[0]

    (a, b), x, out = operands(), whole(5, 16).requires_grad_(), whole(5, 16)
    graph = make_fx(step)(a, b, x, out)
    assert same(graph(-a, b, x, out), -2 * (a @ b) * x) and same(out, -(a @ b) * x * x)


def test_fake_tensors_give_fake_results(device):
    with torch._subclasses.FakeTensorMode():
        y = evt.epilogue(lambda acc: acc.sum(-1))(torch.ones(5, 8).half(), torch.ones(8, 16).half())
    assert (y.shape, y.dtype) == ((5,), torch.float32) and not device.builds


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_jit_trace_is_refused_with_the_line():
    fused, (a, b) = evt.epilogue(lambda acc: acc * 2), operands()
    twice(partial(fused, a, b))
    with pytest.raises(evt.Error, match=r"torch\.jit\.trace.*\n.*fused\(a, b\)"):
        torch.jit.trace(lambda a, b: fused(a, b), (a, b))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_jit_traces_own_refusal_of_a_learned_constant_is_passed_on():
    fused, (a, b) = evt.epilogue(lambda acc: acc * 2), operands()
    b.requires_grad_()
    with pytest.raises(RuntimeError, match="requires grad as a constant"):
        torch.jit.trace(lambda a: fused(a, b), (a,))


@pytest.mark.parametrize("is_watched", [True, False])
@pytest.mark.parametrize("saves", [False, True])
def test_a_compiled_backward_pass_is_never_stale(saves, is_watched):
    layer = Layer(2.0)
    source = layer if is_watched else weakref.proxy(layer)

    @evt.epilogue
    def fused(acc):
        return acc.sum(-1).square() * source.gain if saves else acc * source.gain

    (a, b), (fast, _) = operands(), compiled(lambda a, b: fused(a, b).sum())
    a.requires_grad_()
    for _ in range(2):
        gradients = (torch.autograd.grad(y, a)[0] for y in (fast(a, b), fused(a, b).sum()))
        assert same(*gradients)
    with torch.no_grad():
        fast(a, b)
        layer.gain = 3.0
        assert same(fast(a, b), fused(a, b).sum())
    assert same(*(torch.autograd.grad(y, a)[0] for y in (fast(a, b), fused(a, b).sum())))


def test_a_compiled_call_does_not_keep_its_module_alive():
    layer = Layer(2.0)
    compiled(layer)[0](whole(5, 8)).sum().backward()
    reference = weakref.ref(layer)
    del layer
    torch.compiler.reset()
    gc.collect()  # One pass does not free all that a compilation leaves.
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("use", [lambda p: p, lambda p: p * 1], ids=["itself", "derived"])
def test_a_closed_over_parameter_never_silently_goes_without_a_gradient(use):
    gain = torch.nn.Parameter(torch.tensor(2.0))
    fused, (a, b) = evt.epilogue(lambda acc: acc * use(gain)), operands()
    with torch.no_grad():
        assert same(twice(partial(fused, a, b)), 2 * a @ b)
    with pytest.raises(evt.Error, match="gets no gradient"):
        fused(a, b, out=whole(5, 16))
    for x in (a, a, a.clone().requires_grad_()):
        y = fused(x, b)
        assert same(y, 2 * a @ b)
        with pytest.raises(evt.Error, match=r"gets no gradient.*\n.*acc \* use\(gain\)"):
            y.sum().backward()
    assert same(torch.autograd.grad(fused(x, b).sum(), x)[0], 2 * b.sum(1).expand(5, 8))
    with pytest.raises(Exception, match="gets no gradient"):  # Dynamo wraps it.
        compiled(lambda a, b: fused(a, b))[0](a, b)
    gain.requires_grad_(False)
    assert not fused(a, b).requires_grad


@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast_converts_the_operands_as_for_a_product(is_compiled):
    fused = evt.epilogue(lambda acc, bias: acc + bias)
    call = compiled(lambda *x: fused(*x))[0] if is_compiled else fused
    (a, b), bias = operands(), whole(16).float()
    for dtype in (None, torch.bfloat16, torch.float16, torch.bfloat16, None):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            for _ in range(2):
                y = call(a, b, bias)
                assert y.dtype == (a @ b).dtype and same(y, a @ b + bias)
    weight = b.float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        y = call(a.float(), weight, bias)
    y.sum().backward()
    assert (y.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert same(weight.grad, a.sum(0)[:, None].expand(8, 16))


@dataclass
class Wrapped:
    data: object


evt.register_adapter(Wrapped)(lambda wrapped: wrapped.data)


def test_what_autocast_reaches():
    fused, (a, b) = evt.epilogue(lambda acc: acc + 1), operands()
    kernel, ends = fused.lower(a, b), torch.tensor([5], dtype=torch.int32)
    with torch.autocast("cpu", torch.bfloat16):
        assert fused(a, evt.grouped(b[None], ends)).dtype == torch.bfloat16
        assert kernel(a, b).dtype == fused(a, b, out=whole(5, 16)).dtype == torch.float16
        assert same(fused(Wrapped(a.bfloat16()), b), a @ b + 1)
        with pytest.raises(evt.Error, match=r"`b` into torch\.bfloat16"):
            fused(a, Wrapped(b))
