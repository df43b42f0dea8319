"""The cost model that picks a Hopper kernel. Times are in cycles of one multiprocessor."""

from collections.abc import Iterator

from evt.backend.config import Config
from evt.backend.families.family import Problem, Workload, ceil_div
from evt.ir.dtypes import Kind

_MULTIPROCESSORS = 132
# Multiply-adds in a cycle, times the bytes of an operand.
_TENSOR_RATE = 4096
# Bytes from L2 in a cycle, when all multiprocessors read.
_FEED_RATE = 40


def candidates(workload: Workload, problem: Problem) -> Iterator[Config]:
    depth = 128 // workload.graph.product.a.dtype.size
    is_one_row = problem.m <= 128 or workload.graph.product.grouped
    cluster = (1, 2) if is_one_row else (2, 1)
    yield Config(tile=(128, 256, depth), schedule="cooperative", cluster=cluster)
    yield Config(tile=(128, 192, depth), schedule="pingpong", cluster=cluster)
    yield Config(tile=(128, 128, depth), schedule="pingpong", cluster=cluster)
    yield Config(tile=(128, 128, depth), schedule="cooperative", cluster=cluster)
    yield Config(tile=(64, 128, depth), schedule="pingpong", cluster=(1, 2))
    yield Config(tile=(64, 32, 2 * depth), schedule="pingpong", cluster=(1, 2))


def promotes(workload: Workload, config: Config) -> bool:
    """Whether FP8 sums are moved into a second, full accumulator as they grow."""
    dtype = workload.graph.product.a.dtype
    return dtype.size == 1 and dtype.kind is Kind.FLOAT and not config.fast_accum


def accumulators(workload: Workload, config: Config) -> int:
    """How many registers of each thread they take."""
    assert config.tile is not None
    threads = 256 if config.schedule == "cooperative" else 128
    return config.tile[0] * config.tile[1] // threads * (1 + promotes(workload, config))


def estimate(workload: Workload, config: Config, problem: Problem) -> float:
    assert config.tile and config.cluster and config.stages
    (rows, columns, depth), (down, across) = config.tile, config.cluster
    size = workload.graph.product.a.dtype.size
    tiles = ceil_div(problem.m, rows * down) * ceil_div(problem.n, columns * across) * down * across
    waves = ceil_div(problem.l * tiles, _MULTIPROCESSORS)

    multiply = rows * columns * size / _TENSOR_RATE
    feed = (rows / across + columns / down) * size / _FEED_RATE
    step = max(multiply, feed) + 0.25 * feed
    main_loop = ceil_div(problem.k, depth) * depth * step * (1 if config.stages > 3 else 1.1)
    epilogue = rows * columns * (workload.instructions + 3) / 128 + 1000
    if config.schedule == "cooperative":
        return waves * (main_loop + epilogue)
    if accumulators(workload, config) > 128 and workload.instructions > 12:
        epilogue *= 3
    return waves * max(main_loop, 1.5 * epilogue) + 1.5 * epilogue
