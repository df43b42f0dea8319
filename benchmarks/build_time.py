"""Times the builds of one SM90 kernel in an empty cache. It needs nvcc, and no GPU.

python benchmarks/build_time.py
"""

import os
import resource
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import evt
from evt.api.kernel import program_of
from evt.backend.render import Sources
from evt.runtime.build import build

CONFIG = {"tile": (128, 256, 64), "schedule": "cooperative", "cluster": (2, 1)}


def sources_of(activation: Callable[..., object]) -> Sources:
    epilogue = evt.epilogue(
        lambda acc, bias: activation(acc + bias), name="linear", target="sm90", config=CONFIG
    )
    specs = map(evt.spec, ("bf16[m,k]", "bf16[n,k].T", "bf16[n]"))
    return program_of(epilogue.lower(*specs)).sources


def processor_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def report(label: str, make_sources: Callable[[], Sources], route: str) -> None:
    wall, processor = time.perf_counter(), processor_seconds()
    build(make_sources(), "90a", route)
    wall, processor = time.perf_counter() - wall, processor_seconds() - processor
    print(f"| {label} | {wall:.1f} s | {processor:.1f} s |", flush=True)


def main() -> None:
    gelu = partial(sources_of, partial(evt.gelu, approximate="tanh"))
    naive = Path(__file__).with_name("naive_gemm.cu").read_text(encoding="utf-8")
    print("| Build | Elapsed | Processor |\n|---|---|---|")
    report("CUTLASS's builders and adapter", lambda: replace(gelu(), source=naive), "whole")
    report("whole", gelu, "whole")
    report("quick, the first time", gelu, "quick")
    for activation in (evt.silu, evt.relu, evt.softplus):
        report(f"quick, edited to {activation.__name__}", partial(sources_of, activation), "quick")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EVT_CACHE_DIR"] = folder
        main()
