"""CUTLASS's 2.x multistage kernels: SM80, SM89, and any later card where TMA cannot be used."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from evt.backend.config import Config, require
from evt.backend.family import Family, Problem, Workload, ceil_div, one_by_one
from evt.backend.sm80.nodes import IMPLEMENTATIONS
from evt.backend.targets import is_k_major, operand_alignment
from evt.ir.dtypes import e4m3, e5m2
from evt.ir.tiling import least_subtile_columns

_MULTIPROCESSORS = 108  # An A100's.
_MAX_STAGES = 4


def _candidates(workload: Workload, given: Config) -> Iterator[Config]:
    depth = 64 // workload.graph.product.a.dtype.size
    for rows, columns in ((128, 128), (64, 128)):
        yield Config(tile=(rows, columns, depth))


def _can_copy_asynchronously(workload: Workload) -> bool:
    product = workload.graph.product
    return all(operand_alignment(x) * x.dtype.size >= 4 for x in (product.a, product.b))


def _is_fp8(workload: Workload) -> bool:
    return workload.graph.product.a.dtype in (e4m3, e5m2)


def _complete(workload: Workload, given: Config) -> Config:
    assert given.tile is not None
    rows, columns, depth = given.tile
    size = workload.graph.product.a.dtype.size
    # FP8 sums that are promoted take a second set of accumulators.
    promotes = _is_fp8(workload) and not given.fast_accum
    warp_rows = 32 if promotes and columns <= 128 and rows <= 128 else 64
    config = Config(
        tile=given.tile,
        stages=given.stages,
        epilogue_stages=given.epilogue_stages or 1,
        fast_accum=bool(given.fast_accum),
        warps=given.warps or (max(rows // warp_rows, 2), max(columns // 64, 2), 1),
        stream_k=bool(given.stream_k),
    )
    assert config.warps is not None
    down, across, deep = config.warps
    require({rows, columns} <= {64, 128, 256}, given, "a tile has 64, 128 or 256 rows and columns")
    require(depth * size in (64, 128), given, f"a tile is {64 // size} or {128 // size} deep")
    require(
        rows / down in (32, 64) and columns / across in (32, 64) and depth * size / deep >= 64,
        given,
        f"each warp takes 32 or 64 rows and columns, and a depth of at least {64 // size}",
    )
    require(
        4 <= down * across * deep <= 8 and across * deep <= 4,
        given,
        "a block has 4 or 8 warps, and at most 4 of them share a row",
    )
    require(columns >= least_subtile_columns(workload.graph), given, "a group must fit in a tile")
    require(config.epilogue_stages in (1, 2), given, "the epilogue has 1 or 2 stages")
    if not _can_copy_asynchronously(workload):
        require(
            config.stages in (None, 2), given, "operands aligned to under 4 bytes need 2 stages"
        )
        config = replace(config, stages=2)
    limit = workload.target.shared_memory
    fitting = min(limit // ((rows + columns) * depth * size), _MAX_STAGES)
    config = replace(config, stages=config.stages or max(fitting, 2))
    needed = sum(_budget(workload, config).values())
    require(config.stages != 1, given, "the main loop needs at least 2 stages")
    require(needed <= limit, given, f"it needs {needed} bytes of shared memory, of {limit}")
    return config


def _budget(workload: Workload, config: Config) -> dict[str, int]:
    assert config.tile and config.warps and config.stages and config.epilogue_stages
    rows, columns, depth = config.tile
    main_loop = config.stages * (rows + columns) * depth * workload.graph.product.a.dtype.size
    # Each step passes 8 padded rows for each warp along m, and for each along k.
    exchange = config.epilogue_stages * 8 * config.warps[0] * config.warps[2] * (columns + 16) * 4
    return {"main loop, and then the epilogue": max(main_loop, exchange)}


def _estimate(config: Config, problem: Problem) -> Any:
    assert config.tile is not None
    rows, columns, _ = config.tile
    tiles = problem.l * ceil_div(problem.m, rows) * ceil_div(problem.n, columns)
    # A smaller tile reads more for each product.
    return ceil_div(tiles, _MULTIPROCESSORS) * (rows * columns + 24 * (rows + columns))


def _describe(workload: Workload, config: Config) -> dict[str, object]:
    assert config.tile and config.warps
    product = workload.graph.product
    is_fp8 = _is_fp8(workload)
    operator = "OpMultiplyAdd"
    if product.a.dtype.size == 1:
        operator += "FastAccum" * bool(config.fast_accum) if is_fp8 else "Saturate"
    return {
        "warp_shape": [
            size // count for size, count in zip(config.tile, config.warps, strict=True)
        ],
        "layout_a": "RowMajor" if is_k_major(product.a, -1) else "ColumnMajor",
        "layout_b": "ColumnMajor" if is_k_major(product.b, -2) else "RowMajor",
        "align_a": operand_alignment(product.a),
        "align_b": operand_alignment(product.b),
        "architecture": "Sm89" if is_fp8 else "Sm80",
        "operator": operator,
    }


FAMILY = Family(
    "sm80", IMPLEMENTATIONS, _candidates, _complete, one_by_one(_estimate), _budget, _describe
)
