"""CUTLASS's Blackwell kernels. Their nodes are SM90's; CUTLASS's builders choose the stages."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from evt.backend import tma
from evt.backend.config import Config, require
from evt.backend.family import Family, GemmPlan, Problem, Workload, ceil_div, one_by_one
from evt.backend.sm100.nodes import IMPLEMENTATIONS
from evt.backend.visitors.implementations import SharedNeed
from evt.ir.nodes import Access
from evt.ir.tiling import SUBTILE_ROWS, least_subtile_columns

_MULTIPROCESSORS = 148  # A B200's.
# The most buffers that the builder gives the epilogue.
_LOAD_STAGES, _STORE_STAGES = 4, 2


@dataclass(frozen=True, eq=False)
class Sm100Plan(GemmPlan):
    cluster: tuple[int, int]
    subtile_columns: int

    @classmethod
    def of(cls, workload: Workload, tile: tuple[int, int, int], given: Config) -> Self:
        (rows, columns, depth), graph = tile, workload.graph
        size, pair = graph.product.a.dtype.size, rows // SUBTILE_ROWS
        cluster = given.cluster or (pair, 1)
        subtile_columns = given.subtile_columns or least_subtile_columns(graph)
        rule = "a tile has 128 rows, or 256 on a pair of multiprocessors"
        require(rows in (128, 256), given, rule)
        require(columns in (64, 128, 192, 256), given, "a tile has 64, 128, 192 or 256 columns")
        require(depth * size in (128, 256), given, f"a tile is {128 // size} or {256 // size} deep")
        require(
            set(cluster) <= {1, 2} and cluster[0] >= pair,
            given,
            "a cluster is 1 or 2 blocks each way, and 2 along m for a tile of 256 rows",
        )
        require(subtile_columns != 256, given, "a subtile has at most 128 columns")
        require(not given.stream_k, given, "sm100 has no stream-K")
        tma.check_subtiles(graph, columns, subtile_columns, given)
        plan = cls(workload, tile, cluster, subtile_columns)
        needed, limit = sum(plan.shared_memory.values()), workload.target.shared_memory
        require(needed <= limit, given, f"it needs {needed} bytes of shared memory, of {limit}")
        return plan

    @property
    def shared_memory(self) -> dict[str, int]:
        (rows, columns, depth), needs = self.tile, dict(self.workload.needs)
        stage = (SUBTILE_ROWS + columns * SUBTILE_ROWS // rows) * depth
        c, d = (tma.element_size(self.workload.graph, access) for access in (Access.C, Access.D))
        if c == d > 1:  # D is staged where C was.
            del needs[next(x for x, need in needs.items() if need == SharedNeed(stored=d))]
        elif not d:  # The collective still has a buffer of bytes.
            needs["D"] = SharedNeed(stored=1)
        tile = SUBTILE_ROWS, columns
        return {
            "main loop, at least": 2 * stage * self.product.a.dtype.size,
            **tma.node_budget(needs, tile, self.subtile, _LOAD_STAGES, _STORE_STAGES),
            "barriers and padding": 4 * tma.BUFFER_ALIGNMENT,
        }

    @property
    def subtile(self) -> tuple[int, int]:
        return SUBTILE_ROWS, self.subtile_columns

    @property
    def majors(self) -> tuple[str, ...]:
        return tma.majors(self.product)


def _candidates(workload: Workload, given: Config) -> Iterator[Config]:
    depth = 128 // workload.graph.product.a.dtype.size
    for rows, columns in ((256, 256), (256, 128), (128, 128), (128, 64)):
        yield Config(tile=(rows, columns, depth))


def _estimate(plan: Sm100Plan, problem: Problem) -> Any:
    rows, columns, _ = plan.tile
    pair = rows // SUBTILE_ROWS
    blocks = problem.l * ceil_div(problem.m, rows) * pair * ceil_div(problem.n, columns)
    # A smaller tile reads more for each product.
    reads = SUBTILE_ROWS + columns // pair
    return ceil_div(blocks, _MULTIPROCESSORS) * (SUBTILE_ROWS * columns + 32 * reads)


FAMILY = Family(Sm100Plan, IMPLEMENTATIONS, _candidates, one_by_one(_estimate), "sm100/tiling.hpp")
