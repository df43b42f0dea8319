"""A Hugging Face Llama model in which all but attention and the embedding is fused products.

    python examples/llama.py [--model NAME_OR_FOLDER] [--prompt TEXT] [--tokens COUNT]

It needs `torch` and `transformers`. With no GPU, the kernels are evaluated in NumPy, slowly.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F

import evt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def lower(head_width, target):
    """Four kernels serve every layer, at every batch size and length."""
    x, weight = evt.spec("bf16[l,m,k]"), evt.spec("bf16[n,k].T")
    norm, table = evt.spec("f32[l,m,1]"), evt.spec(f"f32[m,{head_width}]")

    def kernel(recipe, **arguments):
        return recipe.options(target=target).lower(x, weight, **arguments)

    return {
        "qkv": kernel(evt.recipes.qkv_rope, table=table, rotated_heads=0, row_scale=norm),
        "residual": kernel(evt.recipes.residual_rms, residual=evt.spec("bf16[l,m,n]")),
        "swiglu": kernel(evt.recipes.swiglu, row_scale=norm),
        "head": kernel(evt.recipes.linear, alpha=norm),
    }


def load_kernels(head_width, device):
    if torch.device(device).type == "cpu":
        return {name: in_numpy(kernel) for name, kernel in lower(head_width, "sm90").items()}
    major, minor = torch.cuda.get_device_capability(device)
    kernels = lower(head_width, f"sm{major}{minor}")
    with ThreadPoolExecutor() as pool:
        list(pool.map(evt.Kernel.build, kernels.values()))
    return kernels


def in_numpy(kernel):
    def to_torch(array):
        return torch.from_numpy(array.astype(np.float32)).to(getattr(torch, array.dtype.name))

    def run(*args, **kwargs):
        results = kernel.reference(*args, **kwargs)
        return tuple(map(to_torch, results)) if isinstance(results, tuple) else to_torch(results)

    return run


def with_norm(weight, norm_weight):
    """The matrix that also multiplies by the weight of the norm before it."""
    return (weight.float() * norm_weight.float()).bfloat16()


def halves_to_pairs(weight, head_width):
    """Hugging Face turns feature i of a head with feature i + width / 2. evt turns neighbours.

    Q and K are reordered alike, so their dot products stay the same.
    """
    first, second = weight.unflatten(0, (-1, head_width)).chunk(2, dim=1)
    return evt.interleave(first, second, dim=1).flatten(0, 1)


def rope_table(cos, sin):
    """From Hugging Face's (1, length, width) tensors, in which each angle appears twice."""
    return evt.interleave(cos[0].chunk(2, -1)[0], sin[0].chunk(2, -1)[0], dim=-1)


def inverse_rms(h, eps):
    return torch.rsqrt(h.float().square().mean(-1, keepdim=True) + eps)


class Layer:
    """A decoder layer. No norm is stored: `h` travels with its rows' `1 / rms`, called `norm`."""

    def __init__(self, state, head_width, eps, kernels):
        q, k, v, o = (state[f"self_attn.{name}_proj.weight"] for name in "qkvo")
        gate, up, down = (state[f"mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
        qkv = torch.cat([halves_to_pairs(q, head_width), halves_to_pairs(k, head_width), v])
        gate_up = evt.interleave(gate, up)
        self.qkv = with_norm(qkv, state["input_layernorm.weight"]).T
        self.gate_up = with_norm(gate_up, state["post_attention_layernorm.weight"]).T
        self.o, self.down = o.bfloat16().T, down.bfloat16().T
        self.heads = [len(weight) // head_width for weight in (q, k, v)]
        self.eps, self.kernels = eps, kernels

    def __call__(self, h, norm, table, cache=None):
        """`cache` holds the keys and values so far. With one, `h` is a single new token."""
        qkv = self.kernels["qkv"](h, self.qkv, table, sum(self.heads[:2]), row_scale=norm)
        q, k, v = qkv.split(self.heads, dim=1)
        if cache is not None:
            k, v = torch.cat([cache[0], k], dim=2), torch.cat([cache[1], v], dim=2)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=cache is None, enable_gqa=True)
        mixed = mixed.transpose(1, 2).flatten(2).contiguous()
        h, norm = self.kernels["residual"](mixed, self.o, h, eps=self.eps)
        hidden = self.kernels["swiglu"](h, self.gate_up, norm)
        h, norm = self.kernels["residual"](hidden, self.down, h, eps=self.eps)
        return h, norm, (k, v)


class FusedLlama:
    def __init__(self, stock):
        config, body = stock.config, stock.model
        is_llama = config.model_type == "llama" and config.hidden_act == "silu"
        if not is_llama or config.attention_bias or config.mlp_bias:
            raise SystemExit("this example takes Llama models with SwiGLU and without biases")
        self.eps, self.kernels = config.rms_norm_eps, load_kernels(config.head_dim, stock.device)
        self.embedding, self.rotary = body.embed_tokens.weight.bfloat16(), body.rotary_emb
        self.layers = [
            Layer(layer.state_dict(), config.head_dim, self.eps, self.kernels)
            for layer in body.layers
        ]
        self.head = with_norm(stock.lm_head.weight, body.norm.weight).T

    def __call__(self, tokens, caches=None):
        """The logits, and the caches with which to go on by one token."""
        h = self.embedding[tokens]
        norm = inverse_rms(h, self.eps)
        start = caches[0][0].shape[2] if caches else 0
        positions = start + torch.arange(tokens.shape[1], device=tokens.device)
        table = rope_table(*self.rotary(norm, positions[None]))  # `norm` only gives its type, f32.
        caches = list(caches or [None] * len(self.layers))
        for index, layer in enumerate(self.layers):
            h, norm, caches[index] = layer(h, norm, table, caches[index])
        return self.kernels["head"](h, self.head, alpha=norm), caches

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
