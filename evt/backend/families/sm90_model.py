"""The cost model that picks a Hopper kernel. Times are in cycles of one multiprocessor.

The constants are a fit to an H100's times for a dozen tiles, at 37 shapes from m = 1 to 32,768.
"""

from collections.abc import Iterator
from functools import partial
from math import sqrt

from evt.backend.config import Config
from evt.backend.families.family import Problem, Workload, ceil_div
from evt.ir.dtypes import Kind

_MULTIPROCESSORS = 132
_TENSOR_RATE = 4096  # Multiply-adds in a cycle, times the bytes of an operand.
_INTAKE_RATE = 62  # Bytes in a cycle that reach one multiprocessor's shared memory.
_L2_RATE = 103  # Bytes in a cycle, when all multiprocessors read.
_L2_DRAG = 0.146  # Reading takes power, so this much of its time adds to that of multiplying.
_FILL_RATE = 35  # Bytes in a cycle that TMA zero-fills past the last row, on a half-busy card.
_MEMORY_RATE = 1746  # Bytes in a cycle, for the whole card.
_MEMORY_SCALING = 0.19  # That rate goes with this power of the share of busy multiprocessors.
_EPILOGUE_RATE = 109  # Instructions for single elements in a cycle, with both warp groups at it.
_EPILOGUE_OVERHEAD = 6  # Instructions for each element that any epilogue has.
_COOPERATIVE_DRAG = 1.086  # Both warp groups stall together.
_STREAM_K_DRAG = 1.046  # Besides that.
_GIVE_SUM = 0.042  # Cycles to hand over one sum of a split tile,
_ADD_SUM = 0.125  # and for its owner to add it, in each part.
_PINGPONG_EPILOGUE = 2.47  # One warp group does it, beside the other's main loop.
# A lone warp group leaves the tensor cores idle while it promotes its sums.
_PINGPONG_PROMOTION = 1.56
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
        if _may_promote(workload) or stream_k:
            yield cooperative(tile=(128, 128, depth), cluster=tall)
        yield cooperative(tile=(128, 256, depth), cluster=tall)
    if workload.instructions <= _LIGHT_EPILOGUE:
        yield Config(tile=(128, 192, depth), schedule="pingpong", cluster=tall)
    yield Config(tile=(128, 128, depth), schedule="pingpong", cluster=tall)
    yield Config(tile=(64, 256, depth), schedule="pingpong", cluster=wide)
    yield Config(tile=(64, 128, depth), schedule="pingpong", cluster=wide)
    yield Config(tile=(64, 64, 2 * depth), schedule="pingpong", cluster=wide)
    yield Config(tile=(64, 32, 2 * depth), schedule="pingpong", cluster=(1, 1))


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
    # How much of k a block takes in the last wave. shares.hpp makes at most √(steps / 3) parts.
    share = 1.0
    if config.stream_k:
        share = max(tiles / _MULTIPROCESSORS - waves + 1, min(sqrt(3 * depth / k), 1))
    length = waves - 1 + share
    busy = tiles / length / _MULTIPROCESSORS

    step = _step(config, size, m, waves, busy)
    main_loop = ceil_div(k, depth) * depth * step * _FEW_STAGES.get(config.stages, 1)
    epilogue = rows * columns * (workload.instructions + _EPILOGUE_OVERHEAD) / _EPILOGUE_RATE
    if config.schedule == "cooperative":
        main_loop *= _COOPERATIVE_DRAG * (_STREAM_K_DRAG if config.stream_k else 1)
        handover = rows * columns * (_GIVE_SUM + _ADD_SUM / share) if config.stream_k else 0
        compute = length * main_loop + waves * epilogue + handover
    else:
        main_loop *= _PINGPONG_PROMOTION if promotes(workload, config) else 1
        epilogue *= _PINGPONG_EPILOGUE
        compute = waves * max(main_loop, epilogue) + epilogue
    memory = l * ((m + n) * k * size + 2 * m * n) / _MEMORY_RATE / busy**_MEMORY_SCALING
    return _overlapped(compute, memory, sharpness=4)


def _step(config: Config, size: int, m: int, waves: int, busy: float) -> float:
    """The main loop's time for one element of k."""
    assert config.tile and config.cluster
    (rows, columns, _), (down, across) = config.tile, config.cluster
    multiply = rows * columns * size / _TENSOR_RATE
    intake = (min(rows, m) + columns) * size / _INTAKE_RATE
    read = (min(rows, m) / across + columns / down) * size / _L2_RATE * busy
    if m < rows // across:
        # A box of a's own height has no rows to fill, but the cluster's other boxes have.
        filled: float = m * (across - 1)
    else:
        # Only the last row of clusters has any, and further waves even its delay out.
        filled = min(-m % (rows * down), rows) / min(waves, ceil_div(m, rows * down))
    fill = filled * size / _FILL_RATE * (0.5 + busy)
    return _overlapped(multiply, intake, read, fill, sharpness=8) + _L2_DRAG * read


def _overlapped(*times: float, sharpness: int) -> float:
    """The longest, and a little more where others come close to it."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))
