"""As `benchmarks.sweep`, for quantised and grouped products, which it calls from PyTorch.

python -m benchmarks.sweep_variants variants.json --seed 2 --count 20
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import evt
from benchmarks import quantized
from benchmarks.timing import MAX_COPIES, ROTATED_BYTES, compare
from benchmarks.workloads import Shape, drawn_shapes, random
from evt.api.kernel import compiled_of
from evt.build.parallel import build_each
from evt.compiler.lowering import Lowered
from evt.layers.experts import to_slots

_MOST_CONFIGS, _ROUNDS, _GROUPS = 8, 5, 64


class Variant(NamedTuple):
    call: Callable[[int, int, int], partial[Any]]  # An epilogue, with all its arguments.
    least: Shape
    most: Shape
    groups: int = 1


def of_table(name: str) -> Callable[[int, int, int], partial[Any]]:
    table = quantized.TABLES[name]
    return lambda *shape: quantized.with_evt(table.epilogue, table.make(*shape))


def experts(m: int, n: int, k: int) -> Any:
    """Each row falls to any of them."""
    ends = torch.randint(_GROUPS, (m, 1)).le(torch.arange(_GROUPS)).sum(0).int()
    return evt.grouped(torch.randn(_GROUPS, n, k, dtype=torch.bfloat16).mT, ends)


def gathered(m: int, n: int, k: int) -> partial[Any]:
    a = evt.gathered(random(m // 4, k), torch.randint(m // 4, (m,)).int())
    return partial(evt.recipes.swiglu, a, experts(m, n, k), halves=True)


def scattered(m: int, n: int, k: int) -> partial[Any]:
    rest = torch.randperm(m).int(), random(m)
    return partial(to_slots, random(m, k), experts(m, n, k), *rest, out=random(m, n))


_NARROW, _WIDE = (1, 1024, 1024), (32768, 16384)
_SMALL, _LARGE = (64, 1024, 768), (131072, 4096, 4096)
VARIANTS = {
    "fp8": Variant(of_table("fp8"), _NARROW, (8192, *_WIDE)),
    "fp8_swiglu": Variant(of_table("fp8_swiglu"), _NARROW, (8192, *_WIDE)),
    "fp8_experts": Variant(
        of_table("fp8_experts"), (128, 512, 512), (65536, 3072, 3072), quantized.EXPERTS
    ),
    "int4": Variant(of_table("int4"), _NARROW, (2048, *_WIDE)),
    "gathered": Variant(gathered, _SMALL, _LARGE, _GROUPS),
    "scattered": Variant(scattered, _SMALL, _LARGE, _GROUPS),
}


@cache
def lowered_of(name: str) -> Lowered:
    with torch.device("meta"):
        call: Any = VARIANTS[name].call(4096, 4096, 4096)
    return compiled_of(call.func.lower(*call.args, **call.keywords)).lowered


def sizes_of(name: str, shape: Shape) -> Mapping[str, int]:
    return defaultdict(int, zip("lmnk", (VARIANTS[name].groups, *shape), strict=True))


def shapes_of(name: str, seed: int, count: int) -> list[Shape]:
    _, least, most, groups = VARIANTS[name]
    shapes = drawn_shapes(f"{name} {seed}", count, least, most)
    return [quantized.in_whole_blocks(m // groups * groups, n, k) for m, n, k in shapes]


def sweep(name: str, shapes: list[Shape]) -> list[dict[str, Any]]:
    lowered, variant, rows = lowered_of(name), VARIANTS[name], []
    ranked = {x: lowered.chooser.rank(sizes_of(name, x))[:_MOST_CONFIGS] for x in shapes}
    programs = {lowered.compile(x): None for configs in ranked.values() for x in configs}
    build_each(lambda program: program.launcher(0), list(programs), f"sweeping {name}")
    for (m, n, k), configs in ranked.items():
        count = min(-(-2 * ROTATED_BYTES // (variant.groups * n * k)), MAX_COPIES)
        with torch.device("cuda"):
            calls = [variant.call(m, n, k) for _ in range(count)]
        contenders = {repr(x): partial(_call, calls, x) for x in configs}
        times = zip(configs, compare(contenders, count, _ROUNDS).values(), strict=True)
        timed = [(config.given(), time) for config, time in times]
        rows.append({"workload": name, "shape": (m, n, k), "times": timed})
    return rows


def _call(calls: list[Any], config: evt.Config, copy: int) -> Any:
    return calls[copy].func.options(config=config)(*calls[copy].args, **calls[copy].keywords)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--count", type=int, default=20, help="shapes for each variant")
    options = parser.parse_args()
    swept = (sweep(x, shapes_of(x, options.seed, options.count)) for x in options.only)
    options.json.write_text(json.dumps([row for rows in swept for row in rows]))
