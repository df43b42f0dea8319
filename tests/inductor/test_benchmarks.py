"""The benchmarks of models, training and experts run, at tiny sizes and on the host."""

import sys
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from benchmarks import experts, steps, training  # noqa: E402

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


class HostDeepGemm:
    def set_mk_alignment_for_contiguous_layout(self, block):
        self.block = block

    def m_grouped_bf16_gemm_nt_contiguous(self, a, b, d, ends, *, use_psum_layout):
        assert use_psum_layout and ends.dtype is torch.int32 and ends[-1] <= len(a)
        d.fill_(torch.nan)
        start = 0
        for w, end in zip(b, ends.tolist(), strict=True):
            assert start <= end
            d[start:end] = a[start:end] @ w.T
            start = end + -end % self.block


def host_sonic_moe(x, router, w1, b1, w2, b2, top, stream, *, is_inference_mode_enabled):
    best, ids = torch.nn.functional.linear(x, router).float().topk(top)
    h = torch.einsum("th,ihe->tei", x.float(), w1.float())
    y = torch.einsum("tei,hie->teh", h[..., ::2] * h[..., ::2].sigmoid() * h[..., 1::2], w2.float())
    return (y.take_along_dim(ids[..., None], 1) * best.softmax(-1)[..., None]).sum(1), None, None


def test_experts(device, monkeypatch, capsys):
    sonic = SimpleNamespace(moe_TC_softmax_topk_layer=host_sonic_moe)
    monkeypatch.setitem(sys.modules, "sonicmoe", sonic)
    monkeypatch.setitem(sys.modules, "deep_gemm", HostDeepGemm())
    monkeypatch.setitem(experts.PEERS, "wrong", lambda layer: layer.x.clone)
    monkeypatch.setitem(experts.MODELS, "tiny", experts.Model(8, 2, 64, 32))
    monkeypatch.setattr(experts, "bytes_in_a_microsecond", lambda: 1.0)
    times = 1.0, 2.0, 5.0, 4.0, 8.0
    monkeypatch.setattr(experts, "compare", lambda calls, _: dict(zip(calls, times, strict=True)))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    torch.manual_seed(0)
    experts.report(["tiny"], [1, 300], ["SonicMoE", "DeepGEMM", "wrong"], "cpu")
    out = capsys.readouterr().out
    table = [line.strip("| ").split(" | ") for line in out.splitlines() if line.endswith("% |")]
    are_near = [[float(x[:-1]) < 5 for x in row[-4:]] for row in table]
    assert are_near == [[True, True, True, False]] * 4
    assert "pipeline: a geometric mean of 0.50" in out and "peer: a geometric mean of 0.25" in out
