"""A Hugging Face Llama model in which all but attention and the embedding is fused products.

    python examples/llama.py [--model NAME_OR_FOLDER] [--prompt TEXT] [--tokens COUNT]

The kernels read the checkpoint's own tensors: no weight is joined, reordered or rescaled.
It needs `torch`, `transformers` and an SM90 card. With no GPU, it is evaluated in NumPy, slowly.
"""

import argparse

import numpy as np
import torch
import torch.nn.functional as F

import evt
from evt import recipes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


@evt.epilogue
def attention_inputs(acc, norm, cos, sin, widths: evt.Constexpr):
    """Q, K and V, each as (batch, heads, length, width)."""
    parts = (acc * norm).split(widths, -1)
    q, k, v = (x.unflatten(-1, (-1, cos.shape[-1])).transpose(1, 2) for x in parts)
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin, v


def run(epilogue, x, weights, *args, **kwargs):
    """The product of `x` with the weights of some linear layers, side by side."""
    b = evt.concatenated([weight.T for weight in weights])
    if x.is_cuda:
        return epilogue(x, b, *args, **kwargs)
    results = epilogue.reference(x, b, *args, **kwargs)
    return tuple(map(to_torch, results)) if isinstance(results, tuple) else to_torch(results)


def to_torch(array):
    return torch.from_numpy(array.astype(np.float32)).to(getattr(torch, array.dtype.name))


def start_stream(h, norm_weight, eps):
    """The residual `h`, its rows' `1 / rms`, and `h` times the next norm's weight.

    A row's scale passes through a product, so the next kernel completes the norm.
    """
    return h, torch.rsqrt(h.float().square().mean(-1, keepdim=True) + eps), h * norm_weight


class Layer:
    def __init__(self, state, next_norm_weight, eps):
        self.qkv = [state[f"self_attn.{name}_proj.weight"] for name in "qkv"]
        self.gate_up = [state[f"mlp.{name}_proj.weight"] for name in ("gate", "up")]
        self.o, self.down = [state["self_attn.o_proj.weight"]], [state["mlp.down_proj.weight"]]
        self.norm_weights = state["post_attention_layernorm.weight"], next_norm_weight
        self.eps = eps

    def __call__(self, stream, cos, sin, cache=None):
        """`cache` holds the keys and values so far. With one, there is a single new token."""
        (h, norm, x), widths = stream, tuple(map(len, self.qkv))
        q, k, v = run(attention_inputs, x, self.qkv, norm, cos, sin, widths)
        if cache is not None:
            k, v = torch.cat([cache[0], k], dim=2), torch.cat([cache[1], v], dim=2)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=cache is None, enable_gqa=True)
        mixed = mixed.transpose(1, 2).flatten(2).contiguous()
        h, norm, x = run(recipes.residual_rms, mixed, self.o, h, self.norm_weights[0], self.eps)
        hidden = run(recipes.swiglu, x, self.gate_up, norm, halves=True)
        stream = run(recipes.residual_rms, hidden, self.down, h, self.norm_weights[1], self.eps)
        return stream, (k, v)


class FusedLlama:
    def __init__(self, stock):
        config, body = stock.config, stock.model
        is_llama = config.model_type == "llama" and config.hidden_act == "silu"
        if not is_llama or config.attention_bias or config.mlp_bias:
            raise SystemExit("this example takes Llama models with SwiGLU and without biases")
        self.eps, self.head = config.rms_norm_eps, [stock.lm_head.weight]
        self.embedding, self.rotary = body.embed_tokens.weight, body.rotary_emb
        self.first_norm, *norms = (x.input_layernorm.weight for x in body.layers)
        pairs = zip(body.layers, (*norms, body.norm.weight), strict=True)
        self.layers = [Layer(layer.state_dict(), norm, self.eps) for layer, norm in pairs]

    def __call__(self, tokens, caches=None):
        """The logits, and the caches with which to go on by one token."""
        stream = start_stream(self.embedding[tokens], self.first_norm, self.eps)
        start = caches[0][0].shape[2] if caches else 0
        positions = start + torch.arange(tokens.shape[1], device=tokens.device)
        (cos,), (sin,) = self.rotary(stream[1], positions[None])  # In the type of that, f32.
        caches = list(caches or [None] * len(self.layers))
        for index, layer in enumerate(self.layers):
            stream, caches[index] = layer(stream, cos, sin, caches[index])
        _, norm, x = stream
        return run(recipes.linear, x, self.head, alpha=norm), caches

    def generate(self, tokens, count, stop):
        latest, caches = tokens, None
        for _ in range(count):
            logits, caches = self(latest, caches)
            latest = logits[:, -1:].argmax(-1)
            tokens = torch.cat([tokens, latest], dim=1)
            if latest.item() == stop:
                break
        return tokens


@torch.no_grad()
def main():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--prompt", default="Why is the sky blue? Answer in one sentence.")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate at most")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def load(dtype):
        return AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)

    tokenizer, text = AutoTokenizer.from_pretrained(args.model), args.prompt
    is_chat = tokenizer.chat_template is not None
    if is_chat:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, add_special_tokens=not is_chat, return_tensors="pt").input_ids

    stock = load(torch.bfloat16)
    fused = FusedLlama(stock)
    tokens = fused.generate(prompt.to(device), args.tokens, stop=tokenizer.eos_token_id)
    print(tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True))

    exact = load(torch.float32)(tokens).logits
    print(f"\nThe logits of {tokens.shape[1]} tokens, against the stock model in float32:")
    for name, logits in (("stock, bf16", stock(tokens).logits), ("evt, bf16", fused(tokens)[0])):
        error = (logits - exact).norm() / exact.norm()
        same = (logits.argmax(-1) == exact.argmax(-1)).float().mean()
        print(f"  {name:12} relative error {error:.2%}, same top token {same:.0%}")


if __name__ == "__main__":
    main()
