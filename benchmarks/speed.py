"""Times evt beside its peers, in one run: `python -m benchmarks.speed`.

Prints Markdown. Each figure is a time divided by that of the plain GEMM of the same shape.
"""

import argparse
import json
import os
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

import evt
from benchmarks import layer, quack_peer
from benchmarks.host_time import time_host
from benchmarks.timing import compare, copies_needed
from benchmarks.workloads import DECODE, LARGE, WORKLOADS, Shape, Workload

EXTRAS = ("layer", "host")


def kernels(names: list[str]) -> Iterator[evt.Kernel]:
    with torch.device("meta"):
        for workload in (WORKLOADS[name] for name in names if name in WORKLOADS):
            for shape in workload.shapes:
                inputs = workload.inputs(*shape)
                arguments, out = workload.arguments(*inputs), workload.out(*inputs)
                yield workload.epilogue.lower(*arguments, out=out)
        if "layer" in names:
            yield from layer.kernels(layer.make_layer())


def time_workload(name: str, shape: Shape, tune: bool) -> dict[str, float]:
    workload = WORKLOADS[name]
    with torch.device("cuda"):
        copies = [workload.inputs(*shape)]
        count = copies_needed([x for x in copies[0] if isinstance(x, torch.Tensor)])
        copies += [workload.inputs(*shape) for _ in range(count - 1)]

    def on_copies(function: Callable[..., Any]) -> Callable[[int], Any]:
        return lambda index: function(*copies[index])

    functions = {"baseline": workload.baseline, "evt": partial(run, workload, workload.epilogue)}
    if tune:
        functions["evt, tuned"] = partial(run, workload, workload.epilogue.options(tune=True))
    functions |= workload.peers
    if workload.unfused is not None and shape in (*LARGE, DECODE, workload.shapes[0]):
        functions["torch.compile"] = torch.compile(workload.unfused, dynamic=False)
    contenders = {name: on_copies(function) for name, function in functions.items()}
    quack = [quack_peer.contender(name, x, w.mT, *rest) for x, w, *rest in copies]
    if all(quack):
        contenders["QuACK"] = lambda index: quack[index]()
    return compare(contenders, count)


def run(workload: Workload, epilogue: evt.Epilogue, *inputs: Any) -> Any:
    return epilogue(*workload.arguments(*inputs), out=workload.out(*inputs))


def time_layer() -> dict[str, float]:
    with torch.device("cuda"):
        x = layer.make_layer()
    compiled = torch.compile(layer.unfused, dynamic=False)
    return compare({"evt": lambda _: layer.fused(x), "torch.compile": lambda _: compiled(x)}, 1)


def summarise(rows: list[dict[str, Any]]) -> str:
    """Of the drawn shapes."""
    times = [row["times"] for row in rows]
    behind = [each["evt"] / each["cuBLASLt"] for each in times]
    means = (
        f"{name} {statistics.geometric_mean(each[name] / each['baseline'] for each in times):.3f}"
        for name in ("evt", "cuBLASLt")
    )
    return (
        f"{len(times)} drawn shapes: geometric means {', '.join(means)}. "
        f"evt is more than 3% behind at {sum(ratio > 1.03 for ratio in behind)}, "
        f"and takes {max(behind):.3f} of cuBLASLt's time at worst."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*WORKLOADS, *EXTRAS], metavar="NAME")
    parser.add_argument("--tune", action="store_true", help="time tuned plans too")
    parser.add_argument("--json", type=Path, help="also write the times here, for the chart")
    parser.add_argument("--build", action="store_true", help="only fill the cache; needs no GPU")
    options = parser.parse_args()
    names = options.only or [*WORKLOADS, *EXTRAS]

    distinct = {kernel.source: kernel for kernel in kernels(names)}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(evt.Kernel.build, distinct.values()))
    if options.build:
        return

    # Each shape is compiled anew, and past the limit torch.compile would run eagerly.
    torch._dynamo.config.recompile_limit = 64
    torch.manual_seed(0)
    card = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    print(f"{card}\n\n| Epilogue | m×n×k | GEMM, µs | Ratios |\n|---|---|--:|---|")
    rows = []
    for name in (name for name in names if name in WORKLOADS):
        for shape in WORKLOADS[name].shapes:
            times = time_workload(name, shape, options.tune)
            rows.append({"title": WORKLOADS[name].title, "shape": shape, "times": times})
            base = times["baseline"]
            ratios = ", ".join(f"{x} {t / base:.3f}" for x, t in times.items() if x != "baseline")
            size = "×".join(map(str, shape))
            print(f"| {WORKLOADS[name].title} | {size} | {base:.1f} | {ratios} |", flush=True)
            if options.json:
                options.json.write_text(json.dumps({"card": card, "rows": rows}, indent=1))
    if "drawn" in names:
        print(f"\n{summarise([row for row in rows if row['title'] == WORKLOADS['drawn'].title])}")
    for name, measure in (("layer", time_layer), ("host", time_host)):
        if name in names:
            print(f"\n{name}:", ", ".join(f"{x} {t:.1f} µs" for x, t in measure().items()))


if __name__ == "__main__":
    main()
