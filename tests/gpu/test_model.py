"""One layer of the Llama example, on a real model's weights and activations.

It downloads the model, unless `EVT_TEST_LAYER` names a safetensors file of `record_layer()`.
"""

import os

import pytest

from tests.recipes.examples import import_example

torch = pytest.importorskip("torch")
llama = import_example("llama")

pytestmark = pytest.mark.gpu

# The layer in which a few activations of the first token grow a thousandfold.
LAYER, EPS = 11, 1e-5
TEXT = (
    "A matrix product reads each operand many times, so it is limited by arithmetic. What follows "
    "it, such as a bias, a norm or an activation, reads each value once, and is limited by memory. "
    "In 2017, the transformer had 6 layers of width 512; today's have 80 or more. Why not fuse "
    "them?\n\ndef rms(x):\n    return (x * x).mean(-1) ** 0.5\n\n"
) * 2


@torch.no_grad()
def record_layer():
    """The layer's weights and inputs, and what the stock layer makes of them in both types."""
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModel.from_pretrained(llama.MODEL, dtype=torch.bfloat16)
    tokens = transformers.AutoTokenizer.from_pretrained(llama.MODEL)(TEXT, return_tensors="pt")
    h = model(**tokens, output_hidden_states=True).hidden_states[LAYER]
    cos, sin = model.rotary_emb(h.float(), torch.arange(h.shape[1])[None])
    layer = model.layers[LAYER]
    record = layer.state_dict() | {"h": h, "cos": cos, "sin": sin}
    for name, dtype in (("unfused", torch.bfloat16), ("exact", torch.float32)):
        angles = cos.to(dtype), sin.to(dtype)
        record[name] = layer.to(dtype)(h.to(dtype), position_embeddings=angles)
    return record


def load_layer():
    path = os.environ.get("EVT_TEST_LAYER")
    return pytest.importorskip("safetensors.torch").load_file(path) if path else record_layer()


def test_a_layer_with_outliers_is_as_accurate_as_the_stock_one():
    record = {name: tensor.cuda() for name, tensor in load_layer().items()}
    h, exact = record["h"], record["exact"]
    assert exact.abs().max() > 1000 * exact.abs().median()

    state = {name: x.bfloat16() for name, x in record.items() if name.endswith("weight")}
    weight = state["input_layernorm.weight"]
    stream = llama.start_stream(h, weight, EPS)
    (fused, norm, _), _ = llama.Layer(state, weight, EPS)(
        stream, record["cos"][0], record["sin"][0]
    )

    # Token by token, or else the outliers would be all that counts.
    ours, stock = (
        (x - exact).norm(dim=-1) / exact.norm(dim=-1) for x in (fused, record["unfused"])
    )
    print(f"mean error {ours.mean():.3%} and worst {ours.max():.3%}", end="; ")
    print(f"unfused {stock.mean():.3%} and {stock.max():.3%}")
    assert ours.mean() <= stock.mean()
    assert ours.max() <= 2 * stock.max()  # Which rounding hits a single token is chance.
    # A row's rms is off by no larger a share than the row itself.
    _, exact_norm, _ = llama.start_stream(exact, weight, EPS)
    torch.testing.assert_close(norm, exact_norm, rtol=stock.max().item(), atol=0)
