"""Quantises a Llama model's MLPs to each format, runs them on evt, and compares the logits.

    python examples/quantized.py [--model NAME_OR_FOLDER] [--text TEXT] [--only FORMAT...]

Each weight is rounded to the nearest value, with no calibration: this shows the formats' tensors,
not their methods' accuracy. It needs `torch`, `transformers` and an SM90 card. With no GPU, it is
evaluated in NumPy, slowly.
"""

import argparse
import copy

import numpy as np
import torch
import torch.nn.functional as F

import evt
from evt import recipes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Sunlight is scattered by the air, blue light most of all, and that is why the sky is blue."
GROUP = 64
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)

# Each format takes f32 weights as (n, k). It gives evt's operand, and the weights that it means.


def awq(w):
    codes, scales, zeros, decoded = to_int4(w)
    qweight, qzeros = (in_words(x.T, order=(0, 2, 4, 6, 1, 3, 5, 7)) for x in (codes, zeros))
    return evt.packed("awq", qweight=qweight, qzeros=qzeros, scales=scales.T), decoded


def gptq(w):
    """Inputs of like size share a group, so that `g_idx` is out of order, as with `desc_act`."""
    order = w.norm(dim=0).argsort()
    places = order.argsort()
    codes, scales, zeros, decoded = to_int4(w[:, order])
    tensors = {
        "qweight": in_words(codes[:, places]).T,
        "qzeros": in_words(zeros.T) - 0x11111111,
        "scales": scales.T,
        "g_idx": (places // GROUP).int(),
    }
    return evt.packed("gptq", **tensors), decoded[:, places]


def compressed_tensors(w):
    codes, scales, _, decoded = to_int4(w, is_symmetric=True)
    b = evt.packed("compressed-tensors", weight_packed=in_words(codes), weight_scale=scales)
    return b, decoded


def mxfp4(w):
    groups, values = w.unflatten(1, (-1, 32)), w.new_tensor(E2M1)
    exponents = (groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) / E2M1[-1]).log2().ceil()
    nearest = torch.bucketize(groups.abs() / 2**exponents, (values[1:] + values[:-1]) / 2)
    codes = (nearest + 8 * (groups < 0)).byte()
    blocks, scales = codes[..., 0::2] | codes[..., 1::2] << 4, (exponents[..., 0] + 127).byte()
    decoded = values[nearest].copysign(groups) * 2**exponents
    return evt.packed("mxfp4", blocks=blocks, scales=scales), decoded.flatten(1)


def block_fp8(w):
    values, scales, decoded = to_fp8(w, rows=128)
    return evt.scaled(values.T, scales.T, (128, 128)), decoded


# The weights' format, and whether the activations are FP8 too.
FORMATS = {
    "awq": (awq, False),
    "gptq": (gptq, False),
    "compressed-tensors": (compressed_tensors, False),
    "mxfp4": (mxfp4, False),
    "fp8-weights": (block_fp8, False),
    "block-fp8": (block_fp8, True),
}


def to_int4(w, is_symmetric=False):
    """The codes, each group's scale and zero point, and the weights that they mean."""
    groups = w.unflatten(1, (-1, GROUP))
    low, high = groups.amin(-1).clamp_max(0), groups.amax(-1).clamp_min(0)
    width = 2 * torch.maximum(-low, high) if is_symmetric else high - low
    scales = (width / 15).clamp_min(1e-8).bfloat16()
    zeros = torch.full_like(low, 8) if is_symmetric else (-low / scales).round().clamp(0, 15)
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
    decoded = (codes - zeros[..., None]) * scales[..., None]
    return codes.flatten(1), scales, zeros, decoded.flatten(1)


def in_words(values, order=range(8)):
    """Eight neighbours along the last axis in each i32."""
    eights = values.long().unflatten(-1, (-1, 8))
    return sum(eights[..., own] << 4 * place for place, own in enumerate(order)).int()


def to_fp8(x, rows):
    """The values, a scale for each block of `rows` × 128, and the matrix that they mean."""
    peaks = F.max_pool2d(x.float().abs()[None], (rows, 128), ceil_mode=True)[0]
    scales = peaks.clamp_min(1e-4) / 448
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(128, 1)[: len(x), : x.shape[1]]
    values = (x / spread).to(torch.float8_e4m3fn)
    return values, scales, values.float() * spread


def run(epilogue, a, b, *, on, **kwargs):
    if on.type == "cuda":
        return epilogue(a, b, **kwargs)
    results = epilogue.reference(a, b, **kwargs)
    return tuple(map(to_torch, results)) if isinstance(results, tuple) else to_torch(results)


def to_torch(array):
    return torch.from_numpy(array.astype(np.float32)).to(getattr(torch, array.dtype.name))


class FusedMLP(torch.nn.Module):
    """Two kernels. With FP8 activations, the first one's results are the second one's operand."""

    def __init__(self, gate_up, down, is_fp8):
        super().__init__()
        self.gate_up, self.down, self.is_fp8 = gate_up, down, is_fp8

    def forward(self, x):
        rows = x.flatten(0, -2)
        if self.is_fp8:
            a = evt.scaled(*to_fp8(rows, 1)[:2], (1, 128))
            hidden = run(recipes.swiglu_block_fp8, a, self.gate_up, on=x.device)
            hidden = evt.scaled(*hidden, (1, 128))
        else:
            hidden = run(recipes.swiglu, rows, self.gate_up, on=x.device, halves=True)
        return run(recipes.linear, hidden, self.down, on=x.device).view_as(x)


class DecodedMLP(FusedMLP):
    """The same in plain PyTorch, on the decoded weights."""

    def forward(self, x):
        gate, up = self.linear(x.flatten(0, -2), self.gate_up).chunk(2, -1)
        return self.linear(F.silu(gate) * up, self.down).view_as(x)

    def linear(self, x, w):
        return (to_fp8(x, 1)[2].to(x.dtype) if self.is_fp8 else x) @ w.to(x.dtype).T


def logits_of(stock, name, tokens):
    """On evt, and from the decoded weights in bf16 and in float32. `stock` is a bf16 model."""
    (quantize, is_fp8), model = FORMATS[name], copy.deepcopy(stock)
    fused, decoded = [], []
    for mlp in (layer.mlp for layer in stock.model.layers):
        # Weights with a `g_idx` cannot be parts of `evt.concatenated`, so these are joined.
        matrices = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]), mlp.down_proj.weight
        operands, weights = zip(*(quantize(w.float()) for w in matrices), strict=True)
        fused.append(FusedMLP(*operands, is_fp8))
        decoded.append(DecodedMLP(*weights, is_fp8))

    def with_mlps(model, mlps):
        for layer, mlp in zip(model.model.layers, mlps, strict=True):
            layer.mlp = mlp
        return model(tokens).logits.float()

    return with_mlps(model, fused), with_mlps(model, decoded), with_mlps(model.float(), decoded)


def error(logits, exact):
    return float((logits - exact).norm() / exact.norm())


@torch.no_grad()
def main():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--text", default=TEXT)
    parser.add_argument("--only", nargs="+", choices=FORMATS, default=list(FORMATS))
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    stock = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)
    config = stock.config
    if config.model_type != "llama" or config.hidden_act != "silu" or config.mlp_bias:
        raise SystemExit("this example takes Llama models with SwiGLU and without biases")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text, return_tensors="pt").input_ids.to(device)
    original = stock(tokens).logits.float()

    print("The logits' relative distance from those of the decoded weights in float32:")
    print(f"{'':18} {'evt':>8} {'PyTorch, bf16':>14} {'not quantised':>14}")
    for name in args.only:
        *logits, exact = logits_of(stock, name, tokens)
        own, plain, before = (error(x, exact) for x in (*logits, original))
        print(f"{name:18} {own:8.2%} {plain:14.2%} {before:14.2%}", flush=True)


if __name__ == "__main__":
    main()
