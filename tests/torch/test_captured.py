"""Tensors that a function closes over, or reads from `self`, are arguments like any other."""

import gc
import weakref

import numpy as np
import pytest

import evt
from tests.autodiff.compare import normal, quarters, torch

nn, F = torch.nn, torch.nn.functional
M, N, K = 6, 64, 8
pytestmark = pytest.mark.usefixtures("device")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(K, N), nn.RMSNorm(32)
        self.gain = nn.Parameter(normal(N).detach())
        self.register_buffer("table", normal(20, N).detach())
        self.fused = evt.epilogue(self.after, tf32=True, fast_math=False)

    def after(self, acc):
        x = (acc + self.linear.bias) * (1 + self.gain.float()[None]).to(acc.dtype)
        x = x * self.table[: acc.shape[0]] - 1 / self.gain.exp()
        return self.norm(x.unflatten(-1, (-1, 32)))

    def forward(self, x):
        return self.fused(x, self.linear.weight.T)

    def eager(self, x):
        return self.after(x @ self.linear.weight.T)


def assert_agrees(run, layer, x):
    actual, expected, wanted = run(x), layer.eager(x), [x, *layer.parameters()]
    cotangent = normal(*actual.shape, seed=3)
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(y, wanted, cotangent) for y in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def train_a_step(layer):
    for parameter in layer.parameters():
        parameter.data.add_(0.125)  # No counter of versions sees this.


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return Layer()


@pytest.fixture
def traces(monkeypatch):
    from evt.call import trace

    made, original = [], trace.trace
    monkeypatch.setattr(trace, "trace", lambda *x, **y: made.append(1) or original(*x, **y))
    return made


def test_values_and_gradients_follow_the_weights_with_one_trace(layer, traces):
    for rows in (M, M, 9):
        assert_agrees(layer, layer, quarters(rows, K))
        train_a_step(layer)
    assert len(traces) == 1


def test_a_warm_call_sees_new_values_and_a_new_tensor(layer):
    x = quarters(M, K)
    with torch.no_grad():
        for step in range(6):
            torch.testing.assert_close(layer(x), layer.eager(x))
            train_a_step(layer)
            if step == 2:
                layer.gain = nn.Parameter(normal(N, seed=5).detach())
    assert any(layer.fused._shortcuts.values())


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_under_torch_compile(layer, backend):
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    for step in range(3):
        assert_agrees(compiled, layer, quarters(M, K))
        train_a_step(layer)
        if step == 1:
            layer.gain = nn.Parameter(normal(N, seed=5).detach())


def test_an_exported_program_has_them_as_its_parameters(layer):
    x = quarters(M, K).detach()
    with torch.no_grad():
        exported = torch.export.export(layer, (x,)).module()
        train_a_step(layer)
        exported.load_state_dict(layer.state_dict())
        torch.testing.assert_close(exported(x), layer.eager(x))


def test_a_kernel_has_them_in_its_struct(layer):
    kernel = layer.fused.lower(quarters(M, K), layer.linear.weight.T)
    assert "const void* self_gain;" in kernel.header
    train_a_step(layer)
    assert_agrees(lambda x: kernel(x, layer.linear.weight.T), layer, quarters(M, K))


def test_a_tensor_that_is_also_read_is_watched():
    weight, a, b = normal(N).detach(), quarters(M, K).detach(), quarters(K, N).detach()

    def function(acc):
        return torch.mul(acc + weight, weight[0]) * float(weight.max())

    fused = evt.epilogue(function, tf32=True)
    for _ in range(3):
        torch.testing.assert_close(fused(a, b), function(a @ b))
        weight += 1


def test_steps_that_evt_cannot_trace_run_in_pytorch_at_each_call():
    weight, a, b = normal(N), quarters(M, K), quarters(K, N)

    def function(acc):
        return acc * weight.cumsum(0)

    fused = evt.epilogue(function, tf32=True)
    for _ in range(2):
        results = fused(a, b), function(a @ b)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(x.sum(), weight) for x in results))
        weight.data.add_(1)
    with pytest.raises(Exception, match="a compiled graph would not repeat them"):
        torch.compile(lambda x: fused(x, b), backend="eager", fullgraph=True)(a)


def test_writes_to_real_tensors():
    weight, a, b = normal(N).detach(), quarters(M, K).detach(), quarters(K, N).detach()

    def before(acc):
        mask = weight * 2
        mask[:5] = 0
        return acc + mask

    def after(acc):
        x = acc + weight
        weight.add_(1)
        return x

    for _ in range(2):
        torch.testing.assert_close(evt.epilogue(before, tf32=True)(a, b), before(a @ b))
    with pytest.raises(evt.Error, match="writes to a real tensor after"):
        evt.epilogue(after, tf32=True)(a, b)


def test_numpy_arrays_for_a_reference():
    bias, a, b = np.arange(4, dtype=np.float32), np.ones((2, 3), "f4"), np.ones((3, 4), "f4")
    fused = evt.epilogue(lambda acc: acc + bias * 2)
    for _ in range(2):
        np.testing.assert_array_equal(fused.reference(a, b), a @ b + bias * 2)
        bias += 1


def test_a_compiled_layer_is_freed():
    layer = Layer()
    torch.compile(layer, backend="eager", fullgraph=True)(quarters(M, K))
    gain = weakref.ref(layer.gain)
    del layer
    torch.compiler.reset()
    gc.collect()
    gc.collect()
    assert gain() is None


def test_pytorch_takes_the_type_of_a_traced_value():
    def function(acc, mask):
        return acc.masked_fill(mask, torch.finfo(acc.dtype).min) + torch.ones(N, dtype=acc.dtype)

    a, b, mask = quarters(M, K).detach(), quarters(K, N).detach(), normal(M, N) > 0
    torch.testing.assert_close(evt.epilogue(function, tf32=True)(a, b, mask), function(a @ b, mask))


WEIGHT, TABLE, INDICES = normal(N), normal(9, N), torch.tensor([3, 0, 8, 1, 1, 2])
SPELLINGS = [
    lambda x: WEIGHT * x - WEIGHT**2 + 2**WEIGHT - (1 - WEIGHT) // 2,
    lambda x: F.layer_norm(x.unflatten(-1, (-1, 32)), (32,), *WEIGHT.chunk(2)),
    lambda x: x * TABLE[INDICES] + F.embedding(INDICES, TABLE.data) + TABLE.T.mT[2],
    lambda x: x + torch.cat([WEIGHT[:8], WEIGHT.detach()[8:]]).type_as(x),
    lambda x: torch.where(WEIGHT > 0, x, WEIGHT).masked_fill(~(TABLE[0] < 1), 0),
    lambda x: F.cross_entropy(x, INDICES, WEIGHT.abs()) + F.prelu(x, WEIGHT).sum(),
    lambda x: x.gather(-1, INDICES[:, None]) * torch.arange(M).view(x.shape[0], 1),
    lambda x: torch.stack([x, WEIGHT.expand_as(x)], -1),
]


@pytest.mark.parametrize("function", SPELLINGS)
def test_any_op_takes_them_with_no_trace_for_a_second_call(function, traces):
    a, b, fused = quarters(M, K), quarters(K, N), evt.epilogue(function, tf32=True)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(fused(a, b), function(a @ b))
    assert len(traces) == 1
