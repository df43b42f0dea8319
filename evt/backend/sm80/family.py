"""CUTLASS's 2.x multistage kernels: SM80, SM89, and any later card where TMA cannot be used."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import pycute

from evt.backend.config import Config, require
from evt.backend.family import Family, GemmPlan, Problem, Workload, ceil_div, one_by_one
from evt.backend.fit import is_k_major, operand_alignment
from evt.backend.sm80.nodes import IMPLEMENTATIONS
from evt.ir.dtypes import e4m3, e5m2
from evt.ir.tiling import least_subtile_columns

_MULTIPROCESSORS = 108  # An A100's.
_MAX_STAGES = 4


@dataclass(frozen=True, eq=False)
class Sm80Plan(GemmPlan):
    stages: int
    epilogue_stages: int
    fast_accum: bool
    warps: tuple[int, int, int]
    stream_k: bool

    @classmethod
    def of(cls, workload: Workload, tile: tuple[int, int, int], given: Config) -> Self:
        (rows, columns, depth), product = tile, workload.graph.product
        size, limit = product.a.dtype.size, workload.target.shared_memory
        # FP8 sums that are promoted take a second set of accumulators.
        promotes = product.a.dtype in (e4m3, e5m2) and not given.fast_accum
        warp_rows = 32 if promotes and columns <= 128 and rows <= 128 else 64
        warps = given.warps or (max(rows // warp_rows, 2), max(columns // 64, 2), 1)
        down, across, deep = warps
        require(
            {rows, columns} <= {64, 128, 256}, given, "a tile has 64, 128 or 256 rows and columns"
        )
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
        least = least_subtile_columns(workload.graph)
        require(columns >= least, given, "a group must fit in a tile")
        require(given.epilogue_stages in (None, 1, 2), given, "the epilogue has 1 or 2 stages")
        stages = given.stages or max(
            min(limit // ((rows + columns) * depth * size), _MAX_STAGES), 2
        )
        if any(operand_alignment(x) * size < 4 for x in (product.a, product.b)):
            rule = "operands aligned to under 4 bytes need 2 stages"
            require(given.stages in (None, 2), given, rule)
            stages = 2
        require(stages != 1, given, "the main loop needs at least 2 stages")
        fast_accum, stream_k = bool(given.fast_accum), bool(given.stream_k)
        plan = cls(workload, tile, stages, given.epilogue_stages or 1, fast_accum, warps, stream_k)
        needed = sum(plan.shared_memory.values())
        require(needed <= limit, given, f"it needs {needed} bytes of shared memory, of {limit}")
        return plan

    @property
    def shared_memory(self) -> dict[str, int]:
        (rows, columns, depth), (down, _, deep) = self.tile, self.warps
        main_loop = self.stages * (rows + columns) * depth * self.product.a.dtype.size
        # Each step passes 8 padded rows for each warp along m, and for each along k.
        exchange = self.epilogue_stages * 8 * down * deep * (columns + 16) * 4
        return {"main loop, and then the epilogue": max(main_loop, exchange)}

    @property
    def may_merge_batch(self) -> bool:
        # Stream-K's workspace depends on the shape, and is asked for before strides are known.
        return not self.stream_k

    @property
    def warp_shape(self) -> Any:
        return pycute.shape_div(self.tile, self.warps)

    @property
    def operands(self) -> Iterator[tuple[str, str, int]]:
        """CUTLASS's element, layout and alignment for a and b."""
        for spec, k_axis in ((self.product.a, -1), (self.product.b, -2)):
            layout = "RowMajor" if is_k_major(spec, k_axis) == (k_axis == -1) else "ColumnMajor"
            yield spec.dtype.cpp, layout, operand_alignment(spec)

    @property
    def instruction(self) -> tuple[str, str]:
        """CUTLASS's tags for the architecture and the operator."""
        if self.product.a.dtype in (e4m3, e5m2):
            return "Sm89", "OpMultiplyAdd" + "FastAccum" * self.fast_accum
        return "Sm80", "OpMultiplyAdd" + "Saturate" * (self.product.a.dtype.size == 1)


def _candidates(workload: Workload, given: Config) -> Iterator[Config]:
    depth = 64 // workload.graph.product.a.dtype.size
    return (Config(tile=(rows, 128, depth)) for rows in (128, 64))


def _estimate(plan: Sm80Plan, problem: Problem) -> Any:
    rows, columns, _ = plan.tile
    tiles = problem.l * ceil_div(problem.m, rows) * ceil_div(problem.n, columns)
    # A smaller tile reads more for each product.
    return ceil_div(tiles, _MULTIPROCESSORS) * (rows * columns + 24 * (rows + columns))


FAMILY = Family(Sm80Plan, IMPLEMENTATIONS, _candidates, one_by_one(_estimate), "sm80/visitor.hpp")
