"""Times many configurations at many shapes, for the fit of the SM90 cost model.

    python -m benchmarks.sweep sweep.json --seed 1 --count 200

It goes through each kernel's C interface on memory that all share, which makes a figure cost
milliseconds. Its figures are rougher than those of `benchmarks.speed`.
"""

import argparse
import ctypes
import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

import evt
from benchmarks.timing import MAX_COPIES, ROTATED_BYTES
from benchmarks.workloads import LARGE, WORKLOADS, Shape, drawn_shapes
from evt.api.kernel import compiled_of
from evt.backend.interface import Interface, Port
from evt.build.parallel import build_each
from evt.compiler.lowering import Lowered
from evt.ir.binding import extents
from evt.runtime import driver
from evt.torch.launch import TORCH_DTYPES

SWEPT = ("linear_gelu", "linear_gelu_aux", "swiglu", "residual_rms", "logsumexp", "scaled_mm")
_MOST_CONFIGS = 12
# Long enough for the card to settle at its power limit, as it does under a model.
_GRAPH_MICROSECONDS, _ROUNDS = 1500, 5
_C_TYPES = {"int64_t": ctypes.c_int64, "int32_t": ctypes.c_int32, "float": ctypes.c_float}

# Launches on a stream, with the inputs' copy of that number.
Launch = Callable[[int, int], object]


@cache
def lowered_of(name: str) -> Lowered:
    workload = WORKLOADS[name]
    with torch.device("meta"):
        kernel = workload.epilogue.lower(*workload.arguments(*workload.inputs(*LARGE[0])))
    return compiled_of(kernel).lowered


@cache
def pool(dtype: torch.dtype, role: str) -> torch.Tensor:
    """Random values, enough for any drawn shape's tensor."""
    values = torch.empty(1 << 31, dtype=dtype, device="cuda")
    for part in values.split(1 << 28):
        part.copy_(torch.randn(part.shape, device="cuda") / (64 if role == "b" else 1))
    return values


def tensor_of(port: Port, sizes: Mapping[str, int], copy: int, role: str) -> torch.Tensor:
    count = torch.Size(extents(port.spec, sizes)).numel()
    start = -(-count // 256) * 256 * copy
    return pool(TORCH_DTYPES[port.spec.dtype], role)[start : start + count]


def addresses(interface: Interface, sizes: Mapping[str, int]) -> list[dict[str, int]]:
    """By member, for each copy of the inputs."""
    inputs = [x for x in (*interface.operands, *interface.arguments) if x.spec.shape]
    size = sum(tensor_of(port, sizes, 0, port.member.name).nbytes for port in inputs)
    outputs = {
        port.member.name: tensor_of(port, sizes, 0, f"result {i}").data_ptr()
        for i, port in enumerate(interface.results)
    }
    return [
        outputs
        | {x.member.name: tensor_of(x, sizes, copy, x.member.name).data_ptr() for x in inputs}
        for copy in range(min(-(-ROTATED_BYTES // size), MAX_COPIES))
    ]


class CKernel:
    def __init__(self, library: Path, interface: Interface) -> None:
        self._library, self._name = ctypes.CDLL(str(library)), interface.name
        fields = [(x.name, _C_TYPES.get(x.c_type, ctypes.c_void_p)) for x in interface.members]
        self._struct = type("Arguments", (ctypes.Structure,), {"_fields_": fields})

    def launcher(self, sizes: Mapping[str, int], copies: Sequence[Mapping[str, int]]) -> Launch:
        structs = [ctypes.byref(self._struct(**sizes, **copy)) for copy in copies]
        for struct in structs:
            self._library[f"{self._name}_dense_strides"](struct)
        workspace, function = pool(torch.uint8, "workspace"), self._library[f"{self._name}_launch"]
        room = ctypes.c_void_p(workspace.data_ptr()), ctypes.c_size_t(workspace.nbytes)

        def launch(copy: int, stream: int) -> None:
            if status := function(structs[copy], *room, ctypes.c_void_p(stream)):
                raise RuntimeError(f"{self._name} failed at {sizes} with status {status}")

        return launch


def time_each(launches: Sequence[Launch], copies: int, about: float) -> list[float]:
    """Median microseconds, for launches that take `about` that many."""
    from cuda.bindings.driver import CUstreamCaptureMode

    calls = min(max(round(_GRAPH_MICROSECONDS / about / copies), 1) * copies, 2 * MAX_COPIES)
    stream, graphs = torch.cuda.current_stream().cuda_stream, []
    for launch in launches:
        launch(0, stream)
        driver.call(
            "cuStreamBeginCapture", stream, CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        )
        for call in range(calls):
            launch(call % copies, stream)
        graph = driver.call("cuStreamEndCapture", stream)
        graphs.append(driver.call("cuGraphInstantiate", graph, 0))
        driver.call("cuGraphDestroy", graph)

    # The first round is not timed: it uploads the graphs, and lets the host get ahead.
    order = [int(i) for _ in range(_ROUNDS + 1) for i in torch.randperm(len(graphs))]
    marks = [torch.cuda.Event(enable_timing=True) for _ in order]
    for index, mark in zip(order, marks, strict=True):
        driver.call("cuGraphLaunch", graphs[index], stream)
        mark.record()
    torch.cuda.synchronize()
    times: list[list[float]] = [[] for _ in graphs]
    for turn in range(len(graphs), len(order)):
        times[order[turn]].append(marks[turn - 1].elapsed_time(marks[turn]) * 1000 / calls)
    for graph in graphs:
        driver.call("cuGraphExecDestroy", graph)
    return list(map(statistics.median, times))


def rough_microseconds(m: int, n: int, k: int) -> float:
    return 3 + max(m * n * k / 3.3e8, (m * k + n * k + m * n) / 1.3e6)


def sizes_of(shape: Shape) -> dict[str, int]:
    return {"l": 1, **dict(zip("mnk", shape, strict=True))}


def swept_shapes(seed: str, count: int) -> list[Shape]:
    """A quarter are large, and a sixth have few rows and wide weights.

    Few such are drawn otherwise, and models spend their time on them.
    """
    large, few = count // 4, count // 6
    wide = drawn_shapes(f"{seed} few", few, (9, 2048, 768), most=(128, 14336, 16384))
    rest = drawn_shapes(seed, count - large - few)
    return [*rest, *drawn_shapes(seed, large, (1024, 2048, 512)), *wide]


def sweep(name: str, shapes: Sequence[Shape]) -> list[dict[str, Any]]:
    lowered = lowered_of(name)
    ranked = {shape: lowered.chooser.rank(sizes_of(shape))[:_MOST_CONFIGS] for shape in shapes}
    programs = {x: lowered.compile(x) for configs in ranked.values() for x in configs}
    build_each(lambda program: program.launcher(0), list(programs.values()), f"sweeping {name}")
    interface = lowered.best(None).plan.interface
    kernels = {
        x: CKernel(program.launcher(0).library, interface) for x, program in programs.items()
    }
    rows = []
    for shape, configs in ranked.items():
        sizes = sizes_of(shape)
        copies = addresses(interface, sizes)
        launches = [kernels[config].launcher(sizes, copies) for config in configs]
        times = time_each(launches, len(copies), rough_microseconds(*shape))
        timed = zip(map(evt.Config.given, configs), times, strict=True)
        rows.append({"workload": name, "shape": shape, "times": list(timed)})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--only", nargs="+", choices=SWEPT, default=SWEPT, metavar="NAME")
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--count", type=int, default=100, help="shapes for each epilogue")
    options = parser.parse_args()
    rows = []
    with torch.cuda.stream(torch.cuda.Stream()):  # The default stream cannot be captured.
        for name in options.only:
            rows += sweep(name, swept_shapes(f"{name} {options.seed}", options.count))
            options.json.write_text(json.dumps(rows))
            pool.cache_clear()


if __name__ == "__main__":
    main()
