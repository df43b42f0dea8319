"""The cost model that picks a Hopper kernel. Times are in cycles of one multiprocessor.

The constants are a fit to an H100's times for these tiles, at 187 shapes from m = 1 to 32,768.
"""

from functools import cache

from evt.backend.config import Config
from evt.backend.families.family import Problem, Workload, ceil_div
from evt.backend.families.sm90_tile import may_promote, promotes
from evt.ir.tiling import least_subtile_columns

_MULTIPROCESSORS = 132
_TENSOR_RATE = 4096  # Multiply-adds in a cycle, times the bytes of an operand.
_INTAKE_RATE = 63.6  # Bytes in a cycle that reach one multiprocessor's shared memory.
_L2_RATE = 62.6  # Bytes in a cycle, when all multiprocessors read.
_L2_DRAG = 0.036  # Reading takes power, so this much of its time adds to that of multiplying,
_FAR_DRAG = 0.249  # and up to this much more as the operands outgrow L2,
_FAR_BYTES = 408e6  # which is when they are this large.
_POWER_DRAG = 0.108  # How much slower the clock is with all multiprocessors busy than with none.
_STAGE = 6  # Cycles to pass from one stage to the next.
_CLUSTER_START = 217  # Cycles for the blocks of a cluster to meet.
_MEMORY_RATE = 2028  # Bytes in a cycle, for the whole card.
_MEMORY_SCALING = 0.222  # That rate goes with this power of the share of busy multiprocessors.
_EPILOGUE_RATE = 64.4  # Instructions for single elements in a cycle, with both warp groups at it.
_EPILOGUE_OVERHEAD = 6.3  # Instructions for each element that any epilogue has.
_COOPERATIVE_EPILOGUE = 1.51  # Between two tiles, the pipeline also drains and fills.
_STREAM_K_DRAG = 1.011  # Of its main loop, even where nothing is split,
_PROMOTING_STREAM_K_DRAG = 1.06  # and where promotion leaves it hardly any registers.
_HANDOVER = 3450  # Cycles until the owner of a split tile has the first sums,
_ADD_SUM = 0.093  # for it to add one sum of one part,
_UNEVEN_SUM = 0.301  # and for each sum besides, where tiles are cut at different steps.
_PINGPONG_EPILOGUE = 1.37  # One warp group does it, beside the other's main loop,
_LAST_EPILOGUE = 1.274  # and the last one with nothing to hide it.
# A lone warp group leaves the tensor cores idle while it promotes its sums.
_PINGPONG_PROMOTION = 2.3
# With more instructions than this, an epilogue is apt to spill beside 160 accumulators or more.
_LIGHT_EPILOGUE = 24
_FEW_STAGES = {2: 1.4, 3: 1.08}


def candidates(workload: Workload, problem: Problem) -> tuple[Config, ...]:
    """Few, since each is a kernel that a server with changing sizes may have to build."""
    product = workload.graph.product
    return _candidates(
        depth=128 // product.a.dtype.size,
        grouped=product.grouped,
        may_promote=may_promote(workload.graph),
        is_light=workload.instructions <= _LIGHT_EPILOGUE,
        least_columns=least_subtile_columns(workload.graph),
    )


@cache
def _candidates(
    *, depth: int, grouped: bool, may_promote: bool, is_light: bool, least_columns: int
) -> tuple[Config, ...]:
    # Blocks side by side share their rows, and blocks one above the other their columns.
    alone, wide = (1, 1), (1, 2)
    tall = wide if grouped else (2, 1)
    whole = [((128, 256), tall)]
    split = [((128, 256), tall), ((128, 128), tall), ((128, 96), tall), ((128, 64), alone)]
    if may_promote:
        whole += [((256, 128), wide), ((128, 128), tall)]
        split += [((256, 128), wide)]
    else:
        split += [((128, 224), tall), ((128, 192), tall)]
    return (
        *(
            Config(tile=(*tile, depth), schedule="cooperative", cluster=cluster, stream_k=stream_k)
            for stream_k, tiles in ((False, whole), (True, split))
            for tile, cluster in tiles
        ),
        *(
            Config(tile=(128, columns, depth), schedule="pingpong", cluster=tall)
            for columns in ((192, 160, 128, 96) if is_light else (128, 96))
        ),
        Config(tile=(64, max(128, least_columns), depth), schedule="pingpong", cluster=tall),
        Config(tile=(64, 96, 2 * depth), schedule="pingpong", cluster=tall),
        Config(tile=(64, 64, 2 * depth), schedule="pingpong", cluster=tall),
        Config(tile=(64, 32, 2 * depth), schedule="pingpong", cluster=alone),
    )


def estimate(workload: Workload, config: Config, problem: Problem) -> float:
    assert config.tile and config.cluster and config.stages
    (rows, columns, depth), (down, across) = config.tile, config.cluster
    l, m, n, k = problem
    size, steps = workload.graph.product.a.dtype.size, ceil_div(k, depth)

    # As in tile_order.hpp, a cluster turns on an odd last row of tiles.
    tile_rows, tile_columns = ceil_div(m, rows), ceil_div(n, columns)
    odd_row = (
        tile_rows % 2 if config.cluster == (2, 1) and not workload.graph.product.grouped else 0
    )
    jobs = ceil_div(tile_rows - odd_row, down) * ceil_div(tile_columns, across)
    jobs = l * (jobs + odd_row * ceil_div(tile_columns, 2))
    clusters = _MULTIPROCESSORS // (down * across)
    waves, left = ceil_div(jobs, clusters), jobs % clusters
    sharers = count_sharers(left, clusters, steps) if config.stream_k else 0
    length = waves - 1 + (left / sharers if sharers else 1)  # In main loops.
    busy = jobs / clusters / length

    stage = depth * _step(workload, config, problem, odd_row / tile_rows, busy) + _STAGE
    main_loop = steps * stage * (1 + _POWER_DRAG * busy) / (1 + _POWER_DRAG)
    main_loop *= _FEW_STAGES.get(config.stages, 1)
    epilogue = rows * columns * (workload.instructions + _EPILOGUE_OVERHEAD) / _EPILOGUE_RATE
    if config.schedule == "cooperative":
        if config.stream_k:
            main_loop *= (
                _PROMOTING_STREAM_K_DRAG if promotes(workload.graph, config) else _STREAM_K_DRAG
            )
        body = length * main_loop + (waves - 1) * epilogue * _COOPERATIVE_EPILOGUE
        end = epilogue + (_handover(rows * columns, left, sharers) if sharers else 0)
    else:
        body = main_loop + (waves - 1) * max(main_loop, epilogue * _PINGPONG_EPILOGUE)
        end = epilogue * _LAST_EPILOGUE
    memory = l * ((m + n) * k * size + 2 * m * n) / _MEMORY_RATE / busy**_MEMORY_SCALING
    return _CLUSTER_START * (down * across > 1) + _overlapped(body, memory) + end


def count_sharers(tiles: int, clusters: int, steps: int) -> int:
    """How many clusters shares.hpp lets share a last wave of `tiles`, or 0 if it stays whole."""
    best, sharers, parts = steps, 0, 2
    while 0 < (parts - 1) * tiles < clusters and 4 * parts < best:
        count = min(parts * tiles, clusters)
        time = tiles * steps // count + 4 * parts + (12 if count % tiles else 0)
        if time < best:
            best, sharers = time, count
        parts += 1
    return sharers


def _handover(sums: int, tiles: int, sharers: int) -> float:
    helpers = ceil_div(sharers, tiles) - 1
    return _HANDOVER + sums * (_ADD_SUM * helpers + (_UNEVEN_SUM if sharers % tiles else 0))


def _step(
    workload: Workload, config: Config, problem: Problem, turned: float, busy: float
) -> float:
    """The main loop's time for one element of k, with a share `turned` of clusters turned."""
    assert config.tile and config.cluster
    (rows, columns, _), (down, across) = config.tile, config.cluster
    _, m, n, k = problem
    size = workload.graph.product.a.dtype.size
    multiply = rows * columns * size / _TENSOR_RATE
    if config.schedule == "pingpong" and promotes(workload.graph, config):
        multiply *= _PINGPONG_PROMOTION
    loaded = min(rows, m)
    intake = (loaded + columns) * size / _INTAKE_RATE
    lines = (1 - turned) * (loaded / across + columns / down) + turned * (loaded / 2 + columns)
    read = lines * size / _L2_RATE * busy
    drag = _L2_DRAG + _FAR_DRAG * min((m + n) * k * size / _FAR_BYTES, 1) ** 2
    return _overlapped(multiply, intake, read) + drag * read


def _overlapped(*times: float) -> float:
    """The longest, and a little more where others come close to it."""
    return float(sum(time**8 for time in times) ** (1 / 8))
