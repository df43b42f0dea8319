"""The choices of evt's Hopper kernel: which it takes, and their names in C++."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from evt.backend import tma
from evt.backend.config import Config, require
from evt.backend.family import GemmPlan, Workload
from evt.backend.sm90.buffers import Buffers, budget, buffered, fit_buffers
from evt.backend.sm90.runs import MAX_RUNS, Runs, runs_of
from evt.backend.sm90.tile import BAND, Tile, depths, needs_pairs, why_not_swapped
from evt.ir import nodes
from evt.ir.dtypes import i8
from evt.ir.tiling import least_subtile_columns

_LEFT_SIZES = (64, 128, 192, 256)
# More accumulators than this leave a thread too few of its registers.
_MAX_ACCUMULATORS = 192
_LONGEST_UNROLLED = 4500  # Instructions. With 16 bytes each, these fill half of their cache.


@dataclass(frozen=True, eq=False)
class Sm90Plan(GemmPlan):
    stages: int
    epilogue_stages: int
    subtile_columns: int
    load_stages: int
    fast_accum: bool
    cluster: tuple[int, int]
    schedule: str
    stream_k: bool
    swap_operands: bool
    # Where these are None, the launcher chooses by the sizes.
    raster: str | None
    panel: int | None

    @classmethod
    def of(cls, workload: Workload, tile: tuple[int, int, int], given: Config) -> Self:
        (rows, columns, depth), graph = tile, workload.graph
        swaps = rows not in _LEFT_SIZES or graph.product.decodes
        swaps = swaps if given.swap_operands is None else given.swap_operands
        left = columns if swaps else rows
        is_large = left % 128 == 0 and (rows * columns > 128 * 192 or given.stream_k)
        schedule = given.schedule or ("cooperative" if is_large else "pingpong")
        layout = Tile(graph, *tile, schedule == "cooperative", swaps, bool(given.fast_accum))
        (_check_swapped if swaps else _check_straight)(layout, given)
        require(
            left % (2 * BAND) == 0 or schedule == "pingpong",
            given,
            f"a cooperative tile has 128 or 256 {'columns' if swaps else 'rows'}",
        )
        if runs := runs_of(graph.product):
            step, most = runs.length * (2 if graph.product.pairing else 1), MAX_RUNS * runs.length
            require(
                columns % step == 0 and columns <= most,
                given,
                f"b comes in runs, so a tile's columns are a multiple of {step}, up to {most}",
            )
        require(depth in depths(graph), given, f"a tile's depth is one of {depths(graph)}")
        require(
            layout.accumulators <= _MAX_ACCUMULATORS,
            given,
            "its accumulators do not fit in registers: take a smaller tile",
        )
        require(math.prod(given.cluster or ()) <= 8, given, "a cluster has at most 8 blocks")
        require((given.panel or 0) <= 64, given, "a panel is at most 64 clusters wide")
        require(
            not (given.stream_k and graph.product.grouped),
            given,
            "a grouped product cannot be split along k",
        )
        depth, stages, buffers = fit_buffers(workload, layout, given)
        return cls(
            workload,
            (rows, columns, depth),
            stages,
            *buffers,
            fast_accum=layout.fast_accum,
            cluster=given.cluster or (1, 1),
            schedule=schedule,
            stream_k=bool(given.stream_k),
            swap_operands=swaps,
            raster=given.raster,
            panel=given.panel,
        )

    @cached_property
    def layout(self) -> Tile:
        graph, is_cooperative = self.workload.graph, self.schedule == "cooperative"
        return Tile(graph, *self.tile, is_cooperative, self.swap_operands, self.fast_accum)

    @property
    def shared_memory(self) -> dict[str, int]:
        buffers = Buffers(self.epilogue_stages, self.subtile_columns, self.load_stages)
        return budget(self.workload, self.layout, self.stages, buffers)

    @property
    def sum_order(self) -> Hashable:
        if self.stream_k or self.workload.graph.find(nodes.Partial):
            return self.config
        return self.layout.depth if self.layout.promotes else None

    @property
    def order(self) -> str:
        if self.product.pairing and not self.swap_operands:
            return "PairedRuns"
        swapped = "SwappedInPairs" if needs_pairs(self.workload.graph) else "Swapped"
        return swapped if self.swap_operands else "Straight"

    @property
    def runs(self) -> Runs | None:
        return runs_of(self.product)

    @property
    def is_rolled(self) -> bool:
        """Whether the epilogue loops over its subtiles, and does not repeat its code for each."""
        rows, columns = self.layout.part
        length = self.workload.instructions * rows * columns // 128
        return bool(length > _LONGEST_UNROLLED and columns > self.subtile_columns)

    @property
    def used_stages(self) -> tuple[int, int]:
        """Of loads and of stores. An epilogue has none for what it does not do."""
        needs = buffered(self.workload, self.layout).values()
        loads, stores = any(x.is_loaded for x in needs), any(x.stored for x in needs)
        return self.load_stages * loads, self.epilogue_stages * stores


def _check_straight(tile: Tile, given: Config) -> None:
    rule = "weights that are narrower than a need swap_operands"
    require(not tile.graph.product.decodes, given, rule)
    rule = "without swap_operands, a tile has 64, 128, 192 or 256 rows"
    require(tile.rows in _LEFT_SIZES, given, rule)
    require(tile.columns <= 256, given, "a tile has at most 256 columns")
    subtile_columns = given.subtile_columns or least_subtile_columns(tile.graph)
    tma.check_subtiles(tile.graph, tile.columns, subtile_columns, given)


def _check_swapped(tile: Tile, given: Config) -> None:
    # wgmma takes integers in coarser steps.
    step = 16 if tile.graph.product.a.dtype is i8 and tile.rows > 32 else 8
    require(
        tile.rows % step == 0 and tile.rows <= 256 and tile.columns in _LEFT_SIZES,
        given,
        f"a tile has 64, 128, 192 or 256 rows, or with swap_operands that many columns and a "
        f"multiple of {step} rows, up to 256",
    )
    obstacle = why_not_swapped(tile.graph)
    if obstacle is None and not tile.subtile_rows:
        obstacle = "the function's views do not suit such subtiles"
    require(not obstacle, given, f"the operands cannot be swapped, since {obstacle}")
    require(given.subtile_columns in (None, BAND), given, "swapped, a subtile has 64 columns")
