"""What autograd sees of a call, what each call launches, and what has no gradient."""

import weakref

import numpy as np
import pytest

import evt
from tests.autodiff.compare import compare, normal, quarters, torch

F = torch.nn.functional
M, N, K = 6, 16, 8
HALF = 2e-3  # A few roundings to f16.


def operands(dtype=torch.float16):
    return quarters(M, K, dtype=dtype), quarters(N, K, dtype=dtype).T


def gelu(acc, bias):
    return F.gelu(acc + bias)


def loss(acc, labels, scale):
    return F.cross_entropy(acc * scale, labels)


def backward_plans(device):
    return [plan for plan, _ in device.builds if plan.interface.name.endswith("_backward")]


def names(parameters):
    return [parameter.name for parameter in parameters]


def test_a_training_step_launches_two_kernels_and_builds_them_once(device):
    fused, layer = evt.epilogue(gelu), torch.nn.Linear(K, N, dtype=torch.float16)
    for step in (1, 2):
        fused(quarters(M, K).half(), layer.weight.T, layer.bias).sum().backward()
        assert (len(device.builds), len(device.launches)) == (2, 2 * step)
    assert sorted(names(backward_plans(device)[0].graph.results)) == ["d_acc", "d_bias"]
    compare(fused, gelu, *operands(), layer.bias, tolerance=HALF)


def test_only_what_is_needed_is_computed(device):
    a, b = (x.detach() for x in operands())
    compare(evt.epilogue(gelu), gelu, a, b, normal(N), tolerance=HALF)
    assert names(backward_plans(device)[0].graph.results) == ["d_bias"]


def test_a_cotangent_that_passes_through_needs_no_kernel(device):
    def function(acc, skip):
        return acc + skip

    compare(evt.epilogue(function), function, *operands(), normal(M, N), tolerance=HALF)
    assert len(device.launches) == 1


def test_a_linear_function_neither_multiplies_again_nor_keeps_its_tensors(monkeypatch):
    from tests.api import host_device

    depths, evaluate = [], host_device.evaluate

    def recording(graph, inputs, *rest):
        depths.append(inputs[0].shape[-1])
        return evaluate(graph, inputs, *rest)

    monkeypatch.setattr(host_device, "evaluate", recording)
    leaf, (a, b) = normal(M, N), operands()
    skip = leaf + 1
    y = evt.epilogue(lambda acc, skip: 2 * acc + skip)(a, b, skip)
    skip = weakref.ref(skip)
    assert skip() is None
    y.sum().backward()
    assert depths == [K, 0]
    assert torch.equal(a.grad, 2 * b.sum(1).expand(M, K)) and leaf.grad.eq(1).all()


def test_cross_entropy_saves_its_reductions_and_runs_one_backward_kernel(device):
    labels = torch.arange(M)
    compare(evt.epilogue(loss), loss, *operands(), labels, 0.5, tolerance=HALF)
    assert len(device.launches) == 2
    assert all(len(result.spec.shape) < 2 for result in device.builds[0][0].graph.results)


def test_a_cast_passes_the_gradient_through():
    def function(acc):
        return acc.to(torch.bfloat16).to(torch.float32) * 3, acc.to(torch.int32)

    compare(evt.epilogue(function), function, *operands(), tolerance=HALF)


def test_detach_stops_the_gradient():
    def function(acc, scale):
        return acc * (acc * scale).detach() + scale

    compare(evt.epilogue(function), function, *operands(), normal(N), tolerance=HALF)


def test_one_tensor_in_two_places():
    def function(acc, x):
        return acc * x

    x = quarters(K, K, dtype=torch.float16)
    (actual,) = torch.autograd.grad(evt.epilogue(function)(x, x, x).sum(), x)
    assert torch.equal(actual, torch.autograd.grad(function(x @ x, x).sum(), x)[0])


def test_a_scatter():
    rows = torch.tensor([4, -1, 0, 7, 99, 2])
    fused = evt.epilogue(lambda acc, rows: (evt.scatter(acc * acc, rows, 8), acc.sum(-1).sin()))

    def function(acc, rows):
        kept = (rows >= 0) & (rows < 8)
        return acc.new_zeros(8, N).index_put((rows[kept],), acc[kept] ** 2), acc.sum(-1).sin()

    compare(fused, function, *operands(), rows, tolerance=HALF)


@pytest.mark.parametrize("scale", [normal(M, N), normal(N), normal(M, 1), normal(), None])
def test_a_kernel_with_flexible_and_optional_arguments(scale):
    def function(acc, scale):
        y = acc * (1 if scale is None else scale)
        return y.sin(), torch.logsumexp(y, -1)

    specs = evt.spec("f16[m,k]"), evt.spec("f16[n,k]").T, evt.spec("f32[m|1,n|1] or 1")
    compare(evt.epilogue(function).lower(*specs), function, *operands(), scale, tolerance=HALF)


def test_a_pinned_tile_holds_for_the_backward_kernel(device):
    fused = evt.epilogue(gelu, config={"tile": (128, 192, 64)})
    fused(*operands(), normal(N)).sum().backward()
    assert backward_plans(device)[0].config.tile == (128, 192, 64)


def test_a_config_that_only_the_forward_kernel_fits_is_dropped(device):
    def function(acc, x):
        return (acc * x).sin()

    fused = evt.epilogue(function, config={"tile": (128, 128, 64), "stages": 6})
    compare(fused, function, *operands(), normal(M, N), tolerance=HALF)
    forward, backward = (plan.config for plan, _ in device.builds)
    assert (forward.tile, forward.stages) == ((128, 128, 64), 6) != (backward.tile, backward.stages)


def test_the_backward_pass_is_that_of_the_function_as_it_was_called():
    gain = 2.0
    fused, (a, b) = evt.epilogue(lambda acc: acc * gain), operands()
    first = fused(a, b).sum()
    gain = 3.0
    totals = [torch.autograd.grad(y, a)[0] for y in (first, fused(a, b).sum())]
    assert torch.equal(totals[0] * 3, totals[1] * 2)


def test_an_edit_in_place_is_caught():
    bias = normal(N) + 1
    y = evt.epilogue(gelu)(*operands(), bias)
    bias.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_checkpointing():
    from torch.utils.checkpoint import checkpoint

    def recomputed(*values):
        return checkpoint(evt.epilogue(loss), *values, use_reentrant=False)

    compare(recomputed, loss, *operands(), torch.arange(M), normal(), tolerance=HALF)


def test_own_ops():
    meaning = {"numpy": np.hypot, "cpp": "hypotf({0}, {1})"}
    smooth = evt.define_op(
        "smooth", **meaning, gradient=lambda f, g, y, a, b: (g * a / y, g * b / y)
    )
    compare(evt.epilogue(smooth), torch.hypot, *operands(), normal(N), tolerance=HALF)

    opaque = evt.define_op("opaque", **meaning)
    fused = evt.epilogue(lambda acc, x: acc * opaque(x, 1.0))
    assert fused(*operands(), normal(N).detach()).requires_grad
    with pytest.raises(evt.Error, match=r"test_autograd.py:\d+: `opaque` has no gradient"):
        fused(*operands(), normal(N))


def test_what_has_no_gradient_is_refused_before_any_launch(device):
    fused, (a, b), bias = evt.epilogue(gelu), operands(), normal(N)
    with pytest.raises(evt.Error, match="`a` requires grad, but a call with `out=`"):
        fused(a, b, bias, out=torch.empty(M, N, dtype=a.dtype))
    with pytest.raises(evt.Error, match="`a` requires grad, but a tensor of e4m3"):
        fused(*operands(torch.float8_e4m3fn), bias)
    with pytest.raises(evt.Error, match="`table` requires grad, but a table"):
        evt.epilogue(lambda acc, table, i: acc + table[i])(a, b, normal(9, N), torch.arange(M))
    with pytest.raises(evt.Error, match="changes PyTorch's grad mode"):
        evt.epilogue(lambda acc: acc * torch.no_grad()(torch.abs)(acc))(a, b)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(evt.Error, match="`bias` is a dual"):
        fused(a, b, torch.autograd.forward_ad.make_dual(bias, bias))
    assert not device.launches


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_the_scale_of_a_quantised_product(dtype):
    a, b = ((4 * x.detach()).to(dtype) for x in (quarters(M, 16), quarters(N, 16).T))
    scale = normal(N)
    evt.epilogue(lambda acc, scale: acc * scale)(a, b, scale).sum().backward()
    assert torch.equal(scale.grad, (a.float() @ b.float()).sum(0))


def test_a_second_derivative_is_refused():
    a, b = operands()
    with pytest.raises(evt.Error, match="no second derivative"):
        torch.autograd.grad(evt.epilogue(gelu)(a, b, normal(N)).sum(), a, create_graph=True)


def block(acc, bias, weight, alpha):
    y = (alpha * acc + bias).unflatten(-1, (-1, 8)) * weight
    return y.flatten(-2), torch.logsumexp(acc * alpha, -1), acc.amax(-1), acc > 0


@pytest.mark.parametrize("function", [block, lambda acc, x, _, alpha: gelu(acc * alpha, x)])
def test_torch_compile(function):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    fused, counter = evt.epilogue(function), CompileCounterWithBackend("aot_eager")
    fast = torch.compile(
        lambda *values: fused(*values), fullgraph=True, dynamic=True, backend=counter
    )
    frames = []
    for m, alpha in ((5, 2.0), (7, 0.5), (9, -1.0)):
        a, b = quarters(m, K, dtype=torch.float16), quarters(K, N, dtype=torch.float16)
        compare(fast, function, a, b, normal(N), normal(8), alpha, tolerance=HALF)
        frames.append(counter.frame_count)
    assert frames[0] == frames[-1]
