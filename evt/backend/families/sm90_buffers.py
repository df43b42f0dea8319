"""Divides a block's shared memory between the SM90 kernel's main loop and its epilogue."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from evt.backend.config import Config, MisfitError, require
from evt.backend.families import tma
from evt.backend.families.family import Workload, ceil_div
from evt.backend.families.sm90_tile import BAND, Part, accumulators, subtile_shape
from evt.backend.visitors import SharedNeed
from evt.ir.nodes import Access
from evt.ir.tiling import least_subtile_columns

_MAX_STAGES = 16
_FRAGMENT_REGISTERS = 224
_ENOUGH_BYTES = 160 << 10  # In the main loop's stages, to hide the latency of memory.
_WHOLE_LINE = 128  # Bytes. With shorter lines, TMA writes a result about a third more slowly.


def needs_of(workload: Workload) -> dict[str, SharedNeed]:
    c, d = (tma.element_size(workload.graph, access) for access in (Access.C, Access.D))
    return {**workload.needs, "C": SharedNeed(loaded=c), "D": SharedNeed(stored=d)}


def budget(workload: Workload, config: Config) -> dict[str, int]:
    assert config.tile and config.load_stages and config.epilogue_stages
    graph, (rows, columns, depth) = workload.graph, config.tile
    line = (config.stages or 0) * depth * graph.product.a.dtype.size
    epilogue = tma.node_budget(
        needs_of(workload),
        Part.of(config).shape,
        subtile_shape(graph, config),
        config.load_stages,
        config.epilogue_stages,
    )
    return {
        "main loop": _padded(rows * line) + _padded(columns * line),
        # Each of the two warp groups has its own.
        **{name: 2 * size for name, size in epilogue.items()},
        "barriers and padding": tma.BUFFER_ALIGNMENT + -2 * sum(epilogue.values()) % 1024,
    }


def with_buffers(workload: Workload, config: Config, given: Config) -> Config:
    """`config` with all its stages and its subtiles. Those of `given` are upper limits."""
    assert config.tile is not None
    limit = workload.target.shared_memory
    require(given.stages != 1, given, "the main loop needs at least 2 stages")
    needed = (given.stages or 2) * _stage_bytes(workload, config) + 2 * tma.BUFFER_ALIGNMENT
    way_out = "take a smaller tile or fewer stages, or load and store fewer tiles"
    require(
        needed <= limit, given, f"it needs {needed} bytes of shared memory, of {limit}: {way_out}"
    )

    for options in _options(workload, config, given):
        filled = (_with_most_stages(workload, option, given.stages) for option in options)
        if fitting := [option for option in filled if (option.stages or 0) >= 2]:
            # The epilogue gives up buffers only where the main loop is short of them.
            enough = given.stages or ceil_div(_ENOUGH_BYTES, _stage_bytes(workload, config))
            best = max(fitting, key=lambda option: min(option.stages or 0, enough))
            if best.stages == given.stages or not given.stages or len(options) > 1:
                return best
    raise MisfitError(
        given, f"its epilogue needs too much of the {limit} bytes of shared memory: {way_out}"
    )


def _options(workload: Workload, config: Config, given: Config) -> Iterator[Sequence[Config]]:
    """Sets of them, each with the best first. A later set is further from what was asked for."""
    assert config.tile is not None
    rows, columns, depth = config.tile

    def combinations(
        stores: Sequence[int], widths: Sequence[int], loads: Sequence[int], depth: int = depth
    ) -> list[Config]:
        tile = rows, columns, depth
        return [
            replace(config, tile=tile, epilogue_stages=x, subtile_columns=y, load_stages=z)
            for x, y, z in product(stores, widths, loads)
        ]

    stores = [given.epilogue_stages] if given.epilogue_stages else [2, 1]
    widths = (
        [given.subtile_columns] if given.subtile_columns else _subtile_columns(workload, config)
    )
    # Vectors come a whole tile at a time, and can do with one stage.
    fewest = 2 if any(need.loaded for need in needs_of(workload).values()) else 1
    loads = [given.load_stages] if given.load_stages else range(4, fewest - 1, -1)
    yield combinations(stores, widths, loads)

    least = BAND if config.swap_operands else least_subtile_columns(workload.graph)
    fewer = _up_to(stores[0]), [*widths, least], _up_to(loads[0])
    while depth * workload.graph.product.a.dtype.size >= 64:
        yield combinations(*fewer, depth)
        depth //= 2


def _up_to(count: int) -> list[int]:
    return [count, *range(min(count - 1, _MAX_STAGES), 0, -1)]


def _subtile_columns(workload: Workload, config: Config) -> list[int]:
    """From as many as make whole lines down to the least."""
    assert config.tile is not None
    graph, least = workload.graph, least_subtile_columns(workload.graph)
    if config.swap_operands:
        return [BAND]
    sizes = [need.loaded or need.stored for need in needs_of(workload).values()]
    wanted = _WHOLE_LINE / (max(sizes) or 4)
    # A thread holds each tile's fragment beside its sums.
    room = 4 * (_FRAGMENT_REGISTERS - accumulators(graph, config)) / max(sum(sizes), 1)
    wider = (x for x in (128, 64) if least < x <= min(wanted, room) and config.tile[1] % x == 0)
    return [*(x for x in wider if tma.can_have_subtiles(graph, x)), least]


def _with_most_stages(workload: Workload, config: Config, most: int | None) -> Config:
    room = workload.target.shared_memory - sum(
        budget(workload, replace(config, stages=None)).values()
    )
    stages = min(room // _stage_bytes(workload, config), most or _MAX_STAGES)
    # An odd number of the lowest tiles is padded.
    if stages > 0 and budget(workload, replace(config, stages=stages))["main loop"] > room:
        stages -= 1
    return replace(config, stages=stages if stages > 0 else None)


def _stage_bytes(workload: Workload, config: Config) -> int:
    assert config.tile is not None
    rows, columns, depth = config.tile
    return (rows + columns) * depth * workload.graph.product.a.dtype.size


def _padded(size: int) -> int:
    return ceil_div(size, tma.BUFFER_ALIGNMENT) * tma.BUFFER_ALIGNMENT
