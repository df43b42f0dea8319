"""The benchmarks of models and of training run, at tiny sizes and on the host."""

import pytest

torch = pytest.importorskip("torch")

from benchmarks import steps, training  # noqa: E402

SIZES = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 256, "vocab_size": 1027}
# On the host, fused attention has no dropout.
OTHERS = {"attn_pdrop": 0, "attention_probs_dropout_prob": 0, "num_key_value_heads": 1}


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    for name in ("WARM_CALLS", "ROUNDS", "CALLS"):
        monkeypatch.setattr(steps, name, 1)


def tiny_setups():
    pytest.importorskip("transformers")
    from benchmarks.models import MODELS, Setup

    def tiny(model):
        config = model.config | SIZES | OTHERS | {"image_size": 32}
        return model._replace(config=config, batch=2, length=model.length and 24)

    return {name: Setup(tiny(model), 1, "cpu") for name, model in MODELS.items()}


def rows(capsys):
    lines = capsys.readouterr().out.splitlines()
    return [
        line.strip("| ").split(" | ")
        for line in lines
        if line.endswith(tuple(f"{x} |" for x in range(10)))
    ]


def test_models(monkeypatch, capsys):
    setups, contenders = tiny_setups(), {x: {"disable": True} for x in ("evt", "default")}
    from benchmarks import models

    monkeypatch.setattr(models, "CONTENDERS", contenders)
    monkeypatch.setattr(models, "UNDER_GRAPHS", contenders)
    models.report(setups, ["inference", "training", "decoding"])
    assert [float(row[-1]) > 0 for row in rows(capsys)] == [True] * (5 + 5 + 6)


def test_training(device, monkeypatch, capsys):
    cases = {name: case._replace(shape=(8, 256, 16)) for name, case in training.CASES.items()}
    monkeypatch.setattr(training, "CASES", cases)
    monkeypatch.setattr(training, "LOSS_PEERS", {})
    monkeypatch.setattr(training, "peak_gib", lambda _: 0.0)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    training.report(list(cases), "cpu")
    assert [float(row[2]) > 0 for row in rows(capsys)] == [True] * 12 and device.launches
