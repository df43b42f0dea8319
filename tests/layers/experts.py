"""An expert layer's tensors, and the plain loop that says what it means."""

import torch
import torch.nn.functional as F

import evt
from evt.frontend.arguments.operands import PackedWeights
from evt.ir.dtypes import bf16
from evt.ir.packing import layout_text, pack_codes, pack_scales
from evt.ir.variants import Code, Packed

EXPERTS, TOP, HIDDEN, INNER = 5, 2, 256, 128
FP8 = torch.float8_e4m3fn
# For each way of routing, the ids of so many tokens.
ROUTINGS = {
    "even": lambda count: torch.rand(count, EXPERTS).topk(TOP).indices,
    "empty experts": lambda count: torch.tensor([3, 1]).expand(count, TOP),
    "one expert": lambda count: torch.full((count, TOP), 4, dtype=torch.int32),
    "skipped": lambda count: torch.randint(-2, EXPERTS + 2, (count, TOP)),
    "all skipped": lambda count: torch.full((count, TOP), -1),
}


def layer(tokens, routing="even", device="cpu", dtype=torch.bfloat16):
    """x, w13, w2, the ids and their weights."""
    torch.manual_seed(tokens)
    x, w13 = torch.randn(tokens, HIDDEN), torch.randn(EXPERTS, 2 * INNER, HIDDEN) / HIDDEN**0.5
    w2 = torch.randn(EXPERTS, HIDDEN, INNER) / INNER**0.5
    rest = ROUTINGS[routing](tokens), torch.rand(tokens, TOP)
    return *(each.to(device, dtype) for each in (x, w13, w2)), *(each.to(device) for each in rest)


def plain_loop(x, w13, w2, ids, weights):
    y = x.float() * 0 + sum(each.sum() * 0 for each in (w13, w2, weights))  # All get a gradient.
    for expert in range(len(w13)):
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        gate, up = (x[tokens].float() @ w13[expert].float().T).chunk(2, -1)
        own = (F.silu(gate) * up) @ w2[expert].float().T
        y = y.index_add(0, tokens, own * weights[tokens, choices, None])
    return y


def assert_near(actual, expected, bound=2**-7):
    """Within two units of bf16's rounding, in the norm."""
    assert actual.shape == expected.shape
    assert (actual.float() - expected.float()).norm() <= bound * expected.float().norm()


def check_with_gradients(function, tensors):
    x, w13, w2, _, weights = tensors
    learned = [each.requires_grad_() for each in (x, w13, w2, weights)]
    found, expected = function(*tensors), plain_loop(*tensors)
    assert_near(found, expected)
    # A weight's gradient is one sum over a row. With the signs it does not cancel to nearly zero.
    d_y = torch.randn_like(found) + expected.detach().sign().to(found)
    both = (torch.autograd.grad(y, learned, d_y.to(y.dtype)) for y in (found, expected))
    for actual, wanted in zip(*both, strict=True):
        assert actual.dtype is wanted.dtype
        assert_near(actual, wanted)
    with torch.no_grad():
        assert torch.equal(function(*tensors), found)


def block_fp8(tensor, rows):
    """As `evt.scaled`, and decoded again."""
    blocks = tensor.float().unflatten(-1, (-1, 128)).unflatten(-3, (-1, rows))
    scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
    values = (blocks / scales).to(FP8)
    scaled = evt.scaled(values.view(tensor.shape), scales[..., 0, :, 0], (rows, 128))
    return scaled, (values.float() * scales).view(tensor.shape)


def int4(weights):
    groups = weights.float().cpu().unflatten(-1, (-1, 64))
    scales = (groups.abs().amax(-1, keepdim=True) / 7).bfloat16()
    codes = (groups / scales).round()
    stored = (
        pack_codes((codes + 8).flatten(-2).mT.byte().numpy()),
        pack_scales(Code.INT4, scales[..., 0].mT.contiguous().view(torch.int16).numpy()),
    )
    tensors = (torch.from_numpy(each).to(weights.device) for each in stored)
    packed = PackedWeights(*tensors, None, layout_text(Packed(Code.INT4, 64, bf16)))
    return packed, (codes * scales).flatten(-2).to(weights)


def check_quantised(kind, tensors):
    x, w13, w2, *choices = tensors
    quantise = int4 if kind == "int4" else lambda weights: block_fp8(weights, 128)
    x, plain_x = block_fp8(x, 1) if kind == "fp8 products" else (x, x)
    (w13, plain_w13), (w2, plain_w2) = quantise(w13), quantise(w2)
    found = evt.torch.moe(x, w13, w2, *choices)
    assert found.dtype is torch.bfloat16
    # Between two FP8 products, a value keeps three bits of its fraction.
    bound = 2**-4 if kind == "fp8 products" else 2**-7
    assert_near(found, plain_loop(plain_x, plain_w13, plain_w2, *choices), bound)
