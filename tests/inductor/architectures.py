"""Small Hugging Face models of kinds that the back end was not developed on."""

import copy

import pytest

from tests.inductor.models import torch

_DECODER = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "head_dim": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
ARCHITECTURES = {
    "Qwen3ForCausalLM": _DECODER,
    "Gemma2ForCausalLM": _DECODER | {"attn_implementation": "eager"},
    "Phi3ForCausalLM": _DECODER | {"pad_token_id": 0},
    "GPTNeoXForCausalLM": _DECODER,
    "MixtralForCausalLM": _DECODER | {"num_local_experts": 2},
    "T5ForConditionalGeneration": {
        "d_model": 128,
        "d_ff": 256,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 0,
        "feed_forward_proj": "gated-gelu",
    },
}


def assert_trains_as_eager_does(name, compile_, device):
    kind = getattr(pytest.importorskip("transformers"), name)
    torch.manual_seed(0)
    config = kind.config_class(**ARCHITECTURES[name], vocab_size=1024, use_cache=False)
    model = kind(config).to(device, torch.bfloat16).eval()
    tokens = torch.randint(1024, (2, 24), device=device)

    def gradients(model, compile_=lambda function: function):
        loss = compile_(lambda: model(tokens, labels=tokens).loss)()
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, [*model.parameters()])])

    exact = gradients(copy.deepcopy(model).float())
    actual, eager = gradients(model, compile_), gradients(model)
    assert (actual - exact).norm() <= 1.25 * (eager - exact).norm()
