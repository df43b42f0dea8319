"""Whole calls, with gradients, on operands as a checkpoint and a model have them."""

import pytest

import evt
from tests.autodiff.compare import compare, normal, quarters, torch
from tests.inductor.models import rotate_half

F = torch.nn.functional
M, K = 6, 8


def rope(heads, cos, sin):
    return heads * cos.unsqueeze(-2) + rotate_half(heads) * sin.unsqueeze(-2)


def gate(acc, bias):
    first, second = (acc + bias).chunk(2, -1)
    return F.silu(first) * second


def whole_heads(acc, cos, sin):
    return rope(acc.view(*acc.shape[:-1], -1, cos.shape[-1]), cos, sin)


def leading_part(acc, cos, sin):
    heads, width = acc.unflatten(-1, (-1, 64)), cos.shape[-1]
    return torch.cat([rope(heads[..., :width], cos, sin), heads[..., width:]], -1)


def qwen(acc, cos, sin, weight):
    q, k, v = (x.unflatten(-1, (-1, 32)) for x in acc.split([128, 32, 32], -1))
    return *(rope(F.rms_norm(x, (32,), weight, 1e-6), cos, sin) for x in (q, k)), v


def thirds(acc, cos, sin):
    q, k, v = (x.unflatten(-1, (-1, 32)) for x in acc.chunk(3, -1))
    return rope(q, cos, sin), rope(k, cos, sin), v


def fused(function):
    return evt.epilogue(function, tf32=True, fast_math=False)


def tables(width, *leading):
    return normal(*leading, M, width), normal(*leading, M, width, seed=1)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (gate, [normal(192)]),
        (lambda acc: (F.glu(acc), acc, acc.logsumexp(-1)), []),
        (lambda acc: torch.mul(*acc.unflatten(-1, (2, -1)).unbind(-2)).sum(0), []),
        (whole_heads, tables(64)),
        (leading_part, tables(32)),
        (leading_part, tables(48)),
        (qwen, [*tables(32), normal(32)]),
        (thirds, tables(32)),
    ],
)
@pytest.mark.parametrize("widths", [[192], [96, 96], [128, 32, 32]])
def test_columns_that_lie_apart_meet(function, arguments, widths):
    count, epilogue = len(widths), fused(function)
    parts = [quarters(width, K, seed=j) for j, width in enumerate(widths)]

    def separate(a, _, *rest):
        return epilogue(a, evt.concatenated([x.T for x in rest[:count]]), *rest[count:])

    # An identity for b leaves the product to the function.
    def joined(a, *rest):
        return function(a @ torch.cat(rest[:count]).T, *rest[count:])

    compare(separate, joined, quarters(M, K), torch.eye(K), *parts, *arguments)


def test_a_head_of_another_width_traces_again():
    epilogue = fused(whole_heads)
    for width in (64, 32, 64):
        compare(epilogue, whole_heads, quarters(M, K), quarters(128, K).T, *tables(width))


def test_parts_of_other_widths_share_a_kernel_where_they_can(device):
    epilogue, a = fused(lambda acc: acc.relu()), quarters(M, K).detach()
    for widths, builds in (([64, 32], 1), ([32, 200], 1), ([40, 32], 2)):
        parts = [quarters(width, K, seed=j).detach().T for j, width in enumerate(widths)]
        for _ in range(2):
            result = epilogue(a, evt.concatenated(parts))
            torch.testing.assert_close(result, (a @ torch.cat(parts, -1)).relu())
        assert len({id(plan.graph) for plan, _ in device.builds}) == builds


def test_parts_under_autocast_and_torch_compile():
    epilogue, a, bias = fused(gate), quarters(M, K), normal(64)
    parts = [quarters(32, K, seed=j) for j in range(2)]

    def layer(x):
        return epilogue(x, evt.concatenated([w.T for w in parts]), bias)

    expected = gate(a @ torch.cat(parts).T, bias)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(a).dtype is torch.bfloat16
    result = torch.compile(layer, backend="aot_eager", fullgraph=True)(a)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), parts) for x in (result, expected)))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((2, 3), ()),
        ((2, 3), (2, 3)),
        ((), (2, 3)),
        ((2, 3), (1, 1)),
        ((1, 3), (3,)),
        ((1, 1), ()),
        ((2, 1, 3), ()),
        ((0, 3), ()),
    ],
)
def test_any_number_of_leading_axes(a, b):
    def function(acc, residual, scale):
        return acc * scale + residual, acc.flatten(0, -2).sum(0), acc.transpose(1, -2)

    batch = torch.broadcast_shapes(a, b)
    arguments = normal(*batch, M, 16), normal(batch[-1], 1, 16)
    compare(fused(function), function, quarters(*a, M, K), quarters(*b, 16, K).mT, *arguments)


def test_leading_axes_that_are_not_evenly_spaced_are_refused():
    a = quarters(3, 2, M, K).detach().transpose(0, 1)
    with pytest.raises(evt.Error, match=r"`a` has strides .* make it contiguous"):
        fused(lambda acc: acc)(a, quarters(16, K).detach().T)


@pytest.mark.parametrize("leading", [(64, 1), (16, 4), (4, 8, 1), (4, 2, 3)])
def test_a_decoding_batch_is_one_product_whatever_the_function_does(device, leading):
    def function(acc, cos, sin):
        heads = whole_heads(acc, cos, sin).transpose(-3, -2)
        return heads, acc.sum(-2), acc.sum(0) / acc.shape[0]

    def plain(acc, cos, sin):
        return function(acc, cos, sin)[0]

    values = quarters(*leading, K), quarters(128, K).T, *[normal(leading[-1], 64)] * 2
    with torch.no_grad():
        torch.testing.assert_close(fused(plain)(*values), plain(values[0] @ values[1], *values[2:]))
    product = device.builds[0][0].graph.product
    assert product.merges_rows and not product.is_batched
    if len(leading) == 2:
        compare(fused(function), function, *values[:3], normal(leading[-1], 64, seed=1))


def test_prebuild_builds_what_calls_take_for_parts_captures_and_few_rows(device):
    table = normal(16, 64).detach()
    epilogue = fused(lambda acc: whole_heads(acc, table[: acc.shape[1]], table[: acc.shape[1]]))
    parts = evt.concatenated([quarters(64, K, seed=j).detach().T for j in range(2)])
    kernels = epilogue.prebuild(torch.zeros(4, 16, K), parts, m=[1, 2, 9, 16])
    built = len(device.builds)
    for rows in (1, 2, 9, 16):
        epilogue(torch.zeros(4, rows, K), parts)
    assert len(device.builds) == built

    a = quarters(4, 1, K).detach()
    merged = next(x for x in kernels if "a: f32[m, 1, k]" in x.header)
    torch.testing.assert_close(merged(a, parts), epilogue(a, parts))


def test_a_saved_program_keeps_parts_and_pairs():
    from evt.call import saved

    values = quarters(2, 3, M, K), evt.concatenated([quarters(32, K).T] * 2), normal(64)
    executable = fused(gate).lower(*values)._function.trace.executable
    read = saved._read(saved.save(executable))
    assert read.pinned.plan.graph.product == executable.pinned.plan.graph.product
