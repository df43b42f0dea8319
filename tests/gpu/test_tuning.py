import json

import pytest

import evt
from evt.tuning import autotune, records, trial

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def block(acc, residual):
    y = acc + residual
    return y, y.sum(dim=-1)


def test_tuning_in_place_and_then_from_the_record(monkeypatch, tmp_path):
    monkeypatch.setattr(autotune, "MAX_CANDIDATES", 3)
    # Racecheck takes about a gigabyte of the host's memory for each launch that it has to hold.
    monkeypatch.setattr(trial, "_MAX_COPIES", 2)
    monkeypatch.setattr(trial, "_ROUNDS", 2)
    monkeypatch.setattr(records, "cache_dir", lambda: tmp_path)
    torch.manual_seed(0)
    # Small whole numbers, so that every result is exact.
    a, w, residual = (
        torch.randint(-2, 3, shape, device="cuda").half()
        for shape in ((300, 256), (504, 256), (300, 504))
    )
    product = a.float() @ w.float().T
    expected = product + residual

    # The refusal comes before any work, so the capture goes on unharmed.
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with pytest.raises(evt.Error, match="CUDA graph"):
            evt.epilogue(block, tune=True)(a, w.T, residual)
        product.add_(0)

    _, total = evt.epilogue(block, tune=True)(a, w.T, residual, out=(residual, None))
    assert torch.equal(residual.float(), expected) and torch.equal(total, expected.sum(-1))
    (path,) = (tmp_path / "tuning").iterdir()
    record = json.loads(path.read_text())
    times = record["microseconds"]
    assert len(times) == 3 and min(times.values()) > 0
    assert times[repr(evt.Config(**record["config"]))] == min(times.values())

    # A new epilogue has only the record, and could not tune during a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, _ = evt.epilogue(block, tune=True)(a, w.T, residual)
    graph.replay()
    assert torch.equal(y.float(), expected + product)
