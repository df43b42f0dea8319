"""Times the host's share of a warm call: `python -m benchmarks.host_time`."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import evt
from benchmarks.workloads import DECODE, WORKLOADS, random


@dataclass
class Affine:
    bias: torch.Tensor
    alpha: float


class Results(NamedTuple):
    y: Any
    pre: Any


@evt.epilogue
def nested(acc: Any, layer: dict[str, Any]) -> Results:
    pre = layer["affine"].alpha * acc + layer["affine"].bias
    return Results(evt.gelu(pre, approximate="tanh") + layer["residual"], pre)


def calls(device: str) -> dict[str, Callable[[], Any]]:
    """`nested` has two tensors more than the flat call, and so has two results to allocate."""
    workload = WORKLOADS["linear_gelu"]
    flat, (m, n, _) = workload.epilogue, DECODE
    with torch.device(device):
        x, w, bias = workload.inputs(*DECODE)
        layer = {"affine": Affine(bias, 0.5), "residual": random(m, n)}
        out, outs = random(m, n), Results(random(m, n), random(m, n))
    return {
        "evt": lambda: flat(x, w, bias, out=out),
        "evt, nested": lambda: nested(x, w, layer, out=outs),
        "torch.mm": lambda: torch.mm(x, w, out=out),
        "evt, no out=": lambda: flat(x, w, bias),
        "evt, nested, no out=": lambda: nested(x, w, layer),
        "torch.mm, no out=": lambda: torch.mm(x, w),
    }


def time_host() -> dict[str, float]:
    """Microseconds in the call itself. The queue is drained before it can fill up and block."""
    contenders = calls("cuda")
    for call in contenders.values():
        call()
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for name, call in list(contenders.items()) * 30:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            call()
        samples[name].append((time.perf_counter() - start) * 1e4)
    return {name: statistics.median(times) for name, times in samples.items()}


if __name__ == "__main__":
    for name, microseconds in time_host().items():
        print(f"{name}: {microseconds:.1f} µs")
