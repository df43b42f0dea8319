import runpy
from pathlib import Path

import pytest

import evt
from tests.api import host_device
from tests.recipes.examples import EXAMPLES, import_example


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_linear_gelu_writes_its_source(run):
    assert run("linear_gelu.py") == "wrote build/linear_gelu.cu\n"
    assert "int linear_gelu_launch(" in Path("build/linear_gelu.cu").read_text()


def test_scaled_mm_takes_both_kinds_of_scale(run):
    assert run("scaled_mm.py").endswith("one scale: [16 16]\na scale for each row: [32 64]\n")
    assert len(list(Path("build").glob("*.cu"))) == 3


def test_geglu_halves_the_width(run):
    assert run("geglu.py").endswith("shape (4, 128)\n")


def test_llama_is_as_accurate_as_the_stock_model_with_and_without_its_cache(monkeypatch):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
    )
    stock, tokens = transformers.LlamaForCausalLM(config), torch.randint(256, (2, 24))
    with torch.no_grad():
        for name, weight in stock.named_parameters():
            weight.copy_((weight.uniform_(0.5, 1.5) if "norm" in name else weight).bfloat16())
        exact = stock(tokens).logits
        # Whole calls, with the host for a device.
        llama = import_example("llama")
        host_device.install(monkeypatch)
        monkeypatch.setattr(evt.Epilogue, "reference", evt.Epilogue.__call__)
        monkeypatch.setattr(llama, "to_torch", torch.clone)
        fused = llama.FusedLlama(stock.bfloat16())
        logits, caches = fused(tokens[:, :20])
        for position in range(20, 24):
            more, caches = fused(tokens[:, position, None], caches)
            logits = torch.cat([logits, more], dim=1)
        unfused = stock(tokens).logits
    for part in (slice(20), slice(20, 24)):
        assert (logits - exact)[:, part].norm() <= (unfused - exact)[:, part].norm()
