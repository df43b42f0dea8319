"""Divides a block's shared memory between the SM90 kernel's main loop and its epilogue."""

from collections.abc import Iterator, Sequence
from itertools import product, starmap
from typing import NamedTuple

from evt.backend import tma
from evt.backend.config import Config, MisfitError, require
from evt.backend.family import Workload, ceil_div
from evt.backend.sm90.tile import BAND, Tile, depths
from evt.backend.visitors.implementations import SharedNeed
from evt.ir.tiling import least_subtile_columns

_MAX_STAGES = 16
# Decoding weights for few rows was measured to be slower with more stages, by up to a fifth.
_LOW_ROWS, _LOW_STAGES = 32, 5
_ENOUGH_BYTES = 160 << 10  # In the main loop's stages, to hide the latency of memory.
_FRAGMENT_REGISTERS = 224  # How many of a thread's registers its sums and fragments may take.
_WAY_OUT = "take a smaller tile or fewer stages, or load and store fewer tiles"
WHOLE_LINE = 128  # Bytes. With shorter lines, TMA writes a result about a third more slowly.


class Buffers(NamedTuple):
    """Those of the epilogue."""

    epilogue_stages: int
    subtile_columns: int
    load_stages: int


def budget(workload: Workload, tile: Tile, stages: int, buffers: Buffers) -> dict[str, int]:
    main_loop = _padded(stages * tile.stage_bytes)
    return {"main loop": main_loop, **_epilogue_budget(workload, tile, buffers)}


def buffered(workload: Workload, tile: Tile) -> dict[str, SharedNeed]:
    """The needs that hold in this order of the operands."""
    return {x: need for x, need in workload.needs.items() if tile.is_swapped or not need.if_swapped}


def fit_buffers(workload: Workload, tile: Tile, given: Config) -> tuple[int, int, Buffers]:
    """The main loop's depth and stages, and the rest. What does not fit of `given` is lowered."""
    limit = workload.target.shared_memory
    require(given.stages != 1, given, "the main loop needs at least 2 stages")
    needed = (given.stages or 2) * tile.stage_bytes + 2 * tma.BUFFER_ALIGNMENT
    require(
        needed <= limit, given, f"it needs {needed} bytes of shared memory, of {limit}: {_WAY_OUT}"
    )

    asked = _preferences(workload, tile, given)
    best = _most_stages(workload, tile, asked, given.stages)
    if best and given.stages in (None, best[0]):
        return tile.depth, *best
    least = BAND if tile.is_swapped else least_subtile_columns(workload.graph)
    fewer = _down_from(asked[0][0]), [*asked[1], least], _down_from(asked[2][0])
    while tile.depth in depths(workload.graph):
        if best := _most_stages(workload, tile, fewer, given.stages):
            return tile.depth, *best
        tile = tile._replace(depth=tile.depth // 2)
    raise MisfitError(given, f"it needs more than {limit} bytes of shared memory: {_WAY_OUT}")


def _preferences(workload: Workload, tile: Tile, given: Config) -> list[Sequence[int]]:
    """For each field of `Buffers`, its values from the best on."""
    # Vectors come a whole tile at a time, and can do with one stage.
    loads_tiles = any(need.loaded for need in workload.needs.values())
    store_stages = [4, 2, 1] if _waits_for_stores(tile) else [2, 1]
    return [
        [given.epilogue_stages] if given.epilogue_stages else store_stages,
        [given.subtile_columns] if given.subtile_columns else [*_subtile_columns(workload, tile)],
        [given.load_stages] if given.load_stages else [4, 3, 2] if loads_tiles else [4, 3, 2, 1],
    ]


def _waits_for_stores(tile: Tile) -> bool:
    """Whether its tensor cores would, for a good share of the time: FP8's main loop is short."""
    return tile.promotes and tile.is_cooperative and tile.bands > 1 and not tile.is_swapped


def _subtile_columns(workload: Workload, tile: Tile) -> Iterator[int]:
    """From as many as make whole lines down to the least."""
    graph, least = workload.graph, least_subtile_columns(workload.graph)
    if tile.is_swapped:
        yield BAND
        return
    sizes = [need.loaded or need.stored for need in workload.needs.values()]
    # A thread holds each tile's fragment beside its sums.
    room = 4 * (_FRAGMENT_REGISTERS - tile.accumulators) / max(sum(sizes), 1)
    # With two 16-bit results, pingpong gains more from the stage that half lines leave room for.
    stores_two = sum(need.stored == 2 for need in workload.needs.values()) == 2
    line = WHOLE_LINE // 2 if stores_two and not tile.is_cooperative else WHOLE_LINE
    most = min(line / (max(sizes, default=0) or 4), room)
    wider = (x for x in (128, 64) if least < x <= most and tile.columns % x == 0)
    yield from (x for x in wider if tma.can_have_subtiles(graph, x))
    yield least


def _down_from(count: int) -> list[int]:
    return [count, *range(min(count - 1, _MAX_STAGES), 0, -1)]


def _useful_stages(tile: Tile) -> tuple[int, int]:
    """How many the main loop needs before the epilogue gets its wishes, and the most it takes."""
    is_low = tile.graph.product.decodes and tile.is_cooperative and tile.rows <= _LOW_ROWS
    limit = _LOW_STAGES if is_low else _MAX_STAGES
    enough = min(ceil_div(_ENOUGH_BYTES, tile.stage_bytes), limit)
    return enough - _waits_for_stores(tile), limit


def _most_stages(
    workload: Workload, tile: Tile, values: Sequence[Sequence[int]], wanted: int | None
) -> tuple[int, Buffers] | None:
    """The epilogue gives up buffers only where the main loop is short of them."""
    stage = tile.stage_bytes
    best, most = None, 1
    enough, limit = (wanted, wanted) if wanted else _useful_stages(tile)
    choices = list(starmap(Buffers, product(*values)))
    if tile.is_cooperative:  # Its epilogue is not hidden, and has a barrier for each subtile.
        choices.sort(key=lambda buffers: values[1].index(buffers.subtile_columns))
    for buffers in choices:
        used = sum(_epilogue_budget(workload, tile, buffers).values())
        stages = min((workload.target.shared_memory - used) // stage, limit)
        if stages > most:
            best, most = buffers, stages
        if best and stages >= enough:
            break
    return best and (most, best)


def _epilogue_budget(workload: Workload, tile: Tile, buffers: Buffers) -> dict[str, int]:
    subtile = tile.subtile_rows, buffers.subtile_columns
    stages = buffers.load_stages, buffers.epilogue_stages
    one_group = tma.node_budget(buffered(workload, tile), tile.part, subtile, *stages)
    # Each of the two warp groups has its own.
    both = {name: 2 * size for name, size in one_group.items()}
    used = sum(both.values())
    return both | {"barriers and padding": tma.BUFFER_ALIGNMENT + _padded(used) - used}


def _padded(size: int) -> int:
    return ceil_div(size, tma.BUFFER_ALIGNMENT) * tma.BUFFER_ALIGNMENT
