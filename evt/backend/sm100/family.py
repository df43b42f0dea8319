"""CUTLASS's Blackwell kernels. Their nodes are SM90's; CUTLASS's builders choose the stages."""

from collections.abc import Iterator
from typing import Any

from evt.backend import tma
from evt.backend.config import Config, require
from evt.backend.family import Family, Problem, Workload, ceil_div, one_by_one
from evt.backend.sm100.nodes import IMPLEMENTATIONS
from evt.backend.targets import is_k_major
from evt.backend.visitors.implementations import SharedNeed
from evt.ir.nodes import Access
from evt.ir.tiling import SUBTILE_ROWS, least_subtile_columns

_MULTIPROCESSORS = 148  # A B200's.
# The most buffers that the builder gives the epilogue.
_LOAD_STAGES, _STORE_STAGES = 4, 2


def _candidates(workload: Workload, given: Config) -> Iterator[Config]:
    depth = 128 // workload.graph.product.a.dtype.size
    for rows, columns in ((256, 256), (256, 128), (128, 128), (128, 64)):
        yield Config(tile=(rows, columns, depth))


def _complete(workload: Workload, given: Config) -> Config:
    assert given.tile is not None
    rows, columns, depth = given.tile
    size = workload.graph.product.a.dtype.size
    pair = rows // SUBTILE_ROWS
    require(rows in (128, 256), given, "a tile has 128 rows, or 256 on a pair of multiprocessors")
    config = Config(
        tile=given.tile,
        cluster=given.cluster or (pair, 1),
        subtile_columns=given.subtile_columns or least_subtile_columns(workload.graph),
    )
    assert config.cluster is not None
    require(columns in (64, 128, 192, 256), given, "a tile has 64, 128, 192 or 256 columns")
    require(depth * size in (128, 256), given, f"a tile is {128 // size} or {256 // size} deep")
    require(
        set(config.cluster) <= {1, 2} and config.cluster[0] >= pair,
        given,
        "a cluster is 1 or 2 blocks each way, and 2 along m for a tile of 256 rows",
    )
    require(config.subtile_columns != 256, given, "a subtile has at most 128 columns")
    require(not given.stream_k, given, "sm100 has no stream-K")
    assert config.subtile_columns is not None
    tma.check_subtiles(workload.graph, config.subtile_columns, given)
    needed, limit = sum(_budget(workload, config).values()), workload.target.shared_memory
    require(needed <= limit, given, f"it needs {needed} bytes of shared memory, of {limit}")
    return config


def _budget(workload: Workload, config: Config) -> dict[str, int]:
    assert config.tile and config.subtile_columns
    rows, columns, depth = config.tile
    stage = (SUBTILE_ROWS + columns * SUBTILE_ROWS // rows) * depth
    tile, subtile = (SUBTILE_ROWS, columns), (SUBTILE_ROWS, config.subtile_columns)
    c, d = (tma.element_size(workload.graph, access) for access in (Access.C, Access.D))
    needs = dict(workload.needs)
    if c == d > 1:  # D is staged where C was.
        del needs[next(x for x, need in needs.items() if need == SharedNeed(stored=d))]
    elif not d:  # The collective still has a buffer of bytes.
        needs["D"] = SharedNeed(stored=1)
    return {
        "main loop, at least": 2 * stage * workload.graph.product.a.dtype.size,
        **tma.node_budget(needs, tile, subtile, _LOAD_STAGES, _STORE_STAGES),
        "barriers and padding": 4 * tma.BUFFER_ALIGNMENT,
    }


def _estimate(config: Config, problem: Problem) -> Any:
    assert config.tile is not None
    rows, columns, _ = config.tile
    pair = rows // SUBTILE_ROWS
    blocks = problem.l * ceil_div(problem.m, rows) * pair * ceil_div(problem.n, columns)
    # A smaller tile reads more for each product.
    reads = SUBTILE_ROWS + columns // pair
    return ceil_div(blocks, _MULTIPROCESSORS) * (SUBTILE_ROWS * columns + 32 * reads)


def _describe(workload: Workload, config: Config) -> dict[str, object]:
    product = workload.graph.product
    return {
        "stride_a": "KMajor" if is_k_major(product.a, -1) else "MNMajor",
        "stride_b": "KMajor" if is_k_major(product.b, -2) else "MNMajor",
        "subtile": (SUBTILE_ROWS, config.subtile_columns),
    }


FAMILY = Family(
    "sm100", IMPLEMENTATIONS, _candidates, _complete, one_by_one(_estimate), _budget, _describe
)
