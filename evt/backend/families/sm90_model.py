"""The cost model that picks a Hopper kernel. Times are in cycles of one multiprocessor.

The constants are a fit to an H100's times for a dozen tiles, at 17 shapes from m = 1 to 32,768.
"""

from collections.abc import Iterator
from functools import partial

from evt.backend.config import Config
from evt.backend.families.family import Problem, Workload, ceil_div
from evt.ir.dtypes import Kind

_MULTIPROCESSORS = 132
_TENSOR_RATE = 4096  # Multiply-adds in a cycle, times the bytes of an operand.
_L2_RATE = 75  # Bytes in a cycle, when all multiprocessors read.
_L2_DRAG = 0.6  # Reading takes power, so this much of its time adds to that of multiplying.
_FILL_RATE = 17  # Bytes in a cycle that TMA zero-fills past the last row, on a half-busy card.
_MEMORY_RATE = 1265  # Bytes in a cycle, for the whole card.
_EPILOGUE_RATE = 146  # Instructions for single elements in a cycle, with both warp groups at it.
_EPILOGUE_OVERHEAD = 6  # Instructions for each element that any epilogue has.
_COOPERATIVE_DRAG = 1.16  # Both warp groups stall together.
_PINGPONG_EPILOGUE = 2.85  # One warp group does it, beside the other's main loop.
# A lone warp group leaves the tensor cores idle while it promotes its sums.
_PINGPONG_PROMOTION = 1.6
# With more instructions than this, an epilogue is apt to spill beside 192 accumulators.
_LIGHT_EPILOGUE = 24
_FEW_STAGES = {2: 1.4, 3: 1.08}


def candidates(workload: Workload, problem: Problem) -> Iterator[Config]:
    """Few, since each is a kernel that a server with changing sizes may have to build."""
    depth = 128 // workload.graph.product.a.dtype.size
    # Blocks side by side share their rows, and blocks one above the other their columns.
    wide = (1, 2)
    tall = wide if workload.graph.product.grouped else (2, 1)
    for stream_k in (False, True):
        cooperative = partial(Config, schedule="cooperative", stream_k=stream_k)
        if _may_promote(workload):
            yield cooperative(tile=(256, 128, depth), cluster=wide)
            yield cooperative(tile=(128, 128, depth), cluster=tall)
        yield cooperative(tile=(128, 256, depth), cluster=tall)
    if workload.instructions <= _LIGHT_EPILOGUE:
        yield Config(tile=(128, 192, depth), schedule="pingpong", cluster=tall)
    yield Config(tile=(128, 128, depth), schedule="pingpong", cluster=tall)
    yield Config(tile=(64, 256, depth), schedule="pingpong", cluster=wide)
    yield Config(tile=(64, 128, depth), schedule="pingpong", cluster=wide)
    yield Config(tile=(64, 64, 2 * depth), schedule="pingpong", cluster=wide)
    yield Config(tile=(64, 32, 2 * depth), schedule="pingpong", cluster=wide)


def _may_promote(workload: Workload) -> bool:
    dtype = workload.graph.product.a.dtype
    return dtype.size == 1 and dtype.kind is Kind.FLOAT


def promotes(workload: Workload, config: Config) -> bool:
    """Whether FP8 sums are moved into full floats as they grow."""
    return _may_promote(workload) and not config.fast_accum


def accumulators(workload: Workload, config: Config) -> int:
    """How many registers of each thread they take. Promotion adds those of 64 rows."""
    assert config.tile is not None
    rows = config.tile[0] // (2 if config.schedule == "cooperative" else 1)
    return (rows + 64 * promotes(workload, config)) * config.tile[1] // 128


def estimate(workload: Workload, config: Config, problem: Problem) -> float:
    assert config.tile and config.cluster and config.stages
    (rows, columns, depth), (down, across) = config.tile, config.cluster
    l, m, n, k = problem
    size = workload.graph.product.a.dtype.size
    tiles = l * ceil_div(m, rows * down) * down * ceil_div(n, columns * across) * across
    waves = ceil_div(tiles, _MULTIPROCESSORS)

    multiply = rows * columns * size / _TENSOR_RATE
    busy = tiles / waves / _MULTIPROCESSORS
    read = (rows / across + columns / down) * size / _L2_RATE * busy
    # A box of a's own height has no rows to fill, but the cluster's other boxes have.
    filled = m * (across - 1) if m < rows // across else max(rows - m, 0)
    fill = filled * size / _FILL_RATE * (0.5 + busy)
    step = _overlapped(multiply, read, fill) + _L2_DRAG * read
    main_loop = ceil_div(k, depth) * depth * step * _FEW_STAGES.get(config.stages, 1)
    epilogue = rows * columns * (workload.instructions + _EPILOGUE_OVERHEAD) / _EPILOGUE_RATE

    if config.stream_k:
        share = max(tiles / _MULTIPROCESSORS - waves + 1, (3 * depth / k) ** 0.5)
        handover = (1 + 1 / share) * 3 * depth * step
        compute = (waves - 1 + share) * main_loop * _COOPERATIVE_DRAG + waves * epilogue + handover
    elif config.schedule == "cooperative":
        compute = waves * (main_loop * _COOPERATIVE_DRAG + epilogue)
    else:
        main_loop *= _PINGPONG_PROMOTION if promotes(workload, config) else 1
        epilogue *= _PINGPONG_EPILOGUE
        compute = waves * max(main_loop, epilogue) + epilogue
    return _overlapped(compute, l * ((m + n) * k * size + 2 * m * n) / _MEMORY_RATE)


def _overlapped(*times: float) -> float:
    """The longest, and a little more where others come close to it."""
    return float(sum(time**4 for time in times) ** 0.25)
