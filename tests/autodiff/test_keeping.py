"""The forward pass keeps a deep product, so that nothing is multiplied twice."""

import pytest

import evt
from evt.backend.emit.render import render
from evt.backend.plan.slow import slow_moves
from tests.autodiff import test_math
from tests.autodiff.compare import compare, normal, quarters, torch
from tests.autodiff.counting import counted
from tests.autodiff.test_shipped_weights import gate

F = torch.nn.functional
M, N, DEEP = 6, 32, 512


def gelu(acc, bias):
    return F.gelu(acc / 8 + bias)


def operands(k, dtype=torch.bfloat16):
    return quarters(M, k, dtype=dtype), quarters(N, k, dtype=dtype).T


@pytest.mark.parametrize(
    ("k", "dtype", "options", "products"),
    [
        (DEEP, torch.bfloat16, {}, 3),
        (DEEP, torch.bfloat16, {"recompute": True}, 4),
        (DEEP - 8, torch.bfloat16, {}, 4),
        (2 * DEEP, torch.float16, {}, 3),
        (DEEP, torch.float16, {}, 4),
    ],
)
def test_the_number_of_products(k, dtype, options, products):
    fused, values = evt.epilogue(gelu, **options), (*operands(k, dtype), normal(N))
    with counted() as counts:
        fused(*values).sum().backward()
    assert counts.multiplications == products * M * N * k
    compare(fused, gelu, *values, tolerance=4 * torch.finfo(dtype).eps)


def test_weights_in_parts_under_torch_compile():
    torch.compiler.reset()
    fused = evt.epilogue(lambda acc: F.silu(acc.chunk(2, -1)[0] / 8) * acc.chunk(2, -1)[1])
    x, *weights = (quarters(128, DEEP, dtype=torch.bfloat16, seed=seed) for seed in range(3))

    def layer(x, gate, up):
        return fused(x, evt.concatenated([gate.T, up.T]))

    run = torch.compile(layer, backend="aot_eager", fullgraph=True)
    run(x, *weights)
    with counted() as counts:
        actual = torch.autograd.grad(run(x, *weights).sum(), (x, *weights))
    assert counts.multiplications == 3 * 128 * 256 * DEEP
    x, gate, up = wide = [x.detach().float().requires_grad_() for x in (x, *weights)]
    exact = torch.autograd.grad((F.silu(x @ gate.T / 8) * (x @ up.T)).sum(), wide)
    assert all((x - y).norm() < 2**-7 * y.norm() for x, y in zip(actual, exact, strict=True))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (gate, [(N,)]),
        (test_math.swiglu, []),
        (test_math.several_results, [(N,)]),
        (test_math.residual_rms, [(M, N), (N,)]),
        (test_math.qkv, [(N,), (8,), (M, 4), (M, 4)]),
    ],
)
def test_gradients_from_the_kept_product(device, function, shapes):
    values = *operands(DEEP, torch.float32), *(normal(*shape) for shape in shapes)
    compare(evt.epilogue(function, tf32=True, fast_math=False), function, *values)
    (forward, _), (backward, _) = device.builds
    assert "saved_acc" in render(forward).source and "saved_acc" in render(backward).source


def test_the_backward_kernel_of_a_gate_has_no_slow_part(device):
    values = quarters(M, DEEP, dtype=torch.bfloat16), quarters(256, DEEP, dtype=torch.bfloat16).T
    evt.epilogue(gate)(*values, normal(256)).sum().backward()
    assert [list(slow_moves(plan.graph, plan.target)) for plan, _ in device.builds] == [[], []]


def test_a_softmax_of_large_rounded_logits_still_sums_to_one():
    def function(acc):
        return acc, torch.logsumexp(acc, -1)

    a, b = torch.eye(M, DEEP) * 3, torch.zeros(DEEP, N).add(100 + normal(N).detach())
    a, b = a.bfloat16(), b.bfloat16().requires_grad_()
    evt.epilogue(function)(a, b)[1].sum().backward()
    torch.testing.assert_close(
        b.grad[:M].float().sum(-1), torch.full((M,), 3.0), rtol=2**-7, atol=0
    )


@pytest.mark.parametrize(
    "function",
    [lambda acc: acc.topk(2), lambda acc: (*acc.max(-1, keepdim=True), acc.relu())],
    ids=["topk", "max"],
)
def test_a_gradient_goes_to_the_index_that_was_returned(function):
    a, b = torch.zeros(1, DEEP), torch.zeros(DEEP, N)
    # In bf16 all the sums are 1.
    a[0, :2], b[0], b[1] = 1, 1, torch.arange(N) / 2**14
    b = b.bfloat16().requires_grad_()
    values, indices, *_ = evt.epilogue(function)(a.bfloat16(), b)
    values[0, 0].backward()
    assert b.grad[0].nonzero().item() == indices[0, 0] == N - 1


def test_a_function_that_only_reduces_keeps_no_tile(device):
    evt.epilogue(lambda acc: torch.logsumexp(acc, -1))(*operands(DEEP)).sum().backward()
    assert all(len(result.spec.shape) < 2 for result in device.builds[0][0].graph.results)
