"""Layers that each format's own library packed have the weights that it decodes from them."""

import numpy as np
import pytest

import evt

torch = pytest.importorskip("torch")

K, N = 256, 64
product = evt.epilogue(lambda acc: acc, name="product", out_dtype="f32")


def assert_decodes_to(expected, format, **tensors):
    identity = torch.eye(len(expected), dtype=expected.dtype)
    found = product.reference(identity, evt.packed(format, **tensors))
    np.testing.assert_array_equal(found, expected.float())


def on_a_grid(groups, dtype=torch.float16):
    """A layer that 4 bits hold exactly, with scales and zero points as (groups, n)."""
    torch.manual_seed(0)
    count = int(groups.max()) + 1
    scales, zeros = (torch.rand(count, N) / 50 + 0.01).to(dtype), torch.randint(16, (count, N))
    linear = torch.nn.Linear(K, N, bias=False, dtype=dtype).requires_grad_(False)
    linear.weight.copy_(((torch.randint(16, (K, N)) - zeros[groups]) * scales[groups]).T)
    return linear, scales, zeros


@pytest.mark.parametrize("group", [32, 128, K])
def test_autoawq(group):
    gemm = pytest.importorskip("awq.modules.linear.gemm")
    linear, scales, zeros = on_a_grid(torch.arange(K) // group)
    layer = gemm.WQLinear_GEMM.from_linear(linear, 4, group, scales=scales, zeros=zeros)
    expected = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, group)
    assert torch.equal(expected, linear.weight.T)
    assert_decodes_to(expected, "awq", **layer.state_dict())


@pytest.mark.parametrize(("group", "is_reordered"), [(64, False), (128, True), (K, False)])
def test_gptqmodel(group, is_reordered):
    layers = pytest.importorskip("gptqmodel.nn_modules.qlinear.torch")
    from gptqmodel import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    steps = torch.randperm(K) if is_reordered else torch.arange(K)
    linear, scales, zeros = on_a_grid(steps // group)
    layer = layers.TorchLinear(4, -1 if group == K else group, False, is_reordered, K, N)
    layer.pack_original(linear, scales.T, zeros.T, (steps // group).int())
    assert_decodes_to(linear.weight.T, "gptq_v2", **layer.state_dict())
    assert (zeros == 0).any()  # The first version cannot store these in their own four bits.
    convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(bits=4))
    assert_decodes_to(linear.weight.T, "gptq", **layer.state_dict())


@pytest.mark.parametrize("is_symmetric", [True, False])
@pytest.mark.parametrize("group", [32, 128, K])
def test_compressed_tensors(group, is_symmetric):
    library = pytest.importorskip("compressed_tensors.compressors.pack_quantized.base")
    from compressed_tensors.quantization import QuantizationScheme

    linear, scales, zeros = on_a_grid(torch.arange(K) // group, torch.bfloat16)
    strategy = {"strategy": "channel"} if group == K else {"group_size": group}
    weights = {"num_bits": 4, "symmetric": is_symmetric, **strategy}
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    state = {"weight": linear.weight, "weight_scale": scales.T}
    state |= {} if is_symmetric else {"weight_zero_point": (zeros.T - 8).to(torch.int8)}
    tensors = library.PackedQuantizationCompressor.compress(state, scheme)
    expected = library.PackedQuantizationCompressor.decompress(tensors, scheme)["weight"]
    assert_decodes_to(expected.T, "compressed-tensors", **tensors)


def test_mxfp4_as_torchao_makes_it_and_transformers_reads_gpt_oss():
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    gpt_oss = pytest.importorskip("transformers.integrations.mxfp4")
    torch.manual_seed(0)
    weights = torch.randn(N, K)
    scales, codes = (x.view(torch.uint8) for x in mx.to_mx(weights, torch.float4_e2m1fn_x2, 32))
    blocks, scales = codes.reshape(N, -1, 16), scales.reshape(N, -1)
    (expected,) = gpt_oss.convert_moe_packed_tensors(blocks[None], scales[None])
    assert (expected - weights.T).norm() < 0.15 * weights.norm()
    assert_decodes_to(expected, "mxfp4", blocks=blocks, scales=scales)
