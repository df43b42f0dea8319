"""Counts what a step multiplies and what it allocates, with the host standing in for the device."""

import math
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.api import host_device

torch = pytest.importorskip("torch")

_PRODUCTS = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::addmm_": 1}


@contextmanager
def counted():
    """Gives evt's and PyTorch's `multiplications`, the `peak` of new bytes, and those `held`."""
    counts, evaluate = SimpleNamespace(multiplications=0, peak=0, held=0), host_device.evaluate

    def counting(graph, inputs, *rest):
        a, *parts = inputs[: len(graph.product.matrices)]
        counts.multiplications += a.size * sum(part.shape[-1] for part in parts)
        return evaluate(graph, inputs, *rest)

    profile = torch.profiler.profile(record_shapes=True, profile_memory=True)
    with pytest.MonkeyPatch.context() as patch, profile:
        patch.setattr(host_device, "evaluate", counting)
        yield counts

    counts.ops = {event.name for event in profile.events()}
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda x: x.start_ns()):
        if event.name() == "[memory]":
            counts.held += event.nbytes()
            counts.peak = max(counts.peak, counts.held)
        elif event.name() in _PRODUCTS:
            a, b = event.shapes()[_PRODUCTS[event.name()] :][:2]
            counts.multiplications += math.prod(a) * b[-1]
