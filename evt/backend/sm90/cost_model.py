"""The cost model that picks a Hopper kernel. Times are in cycles of one multiprocessor.

It works on arrays, with an entry for each configuration, and for each size if there are several.

Its constants are fitted to an H100. `benchmarks/fit_model.py` says how to fit them again.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from evt.backend.family import Estimator, Problem, ceil_div
from evt.backend.sm90.buffers import WHOLE_LINE
from evt.backend.sm90.main_loop import weight_size
from evt.backend.sm90.plan import Sm90Plan
from evt.backend.sm90.tile import BAND, needs_pairs
from evt.ir import nodes

_MULTIPROCESSORS = 132
# A cluster must lie in one group of multiprocessors, and those groups are of uneven sizes.
_RESIDENT_CLUSTERS = {1: 132, 2: 66, 3: 39, 4: 30}
_TENSOR_RATE = 4096  # Multiply-adds in a cycle, times the bytes of an operand.
# Stream-K takes a workspace, and makes a row's last bits depend on m. It has to gain this much.
_WORTH_SPLITTING = 1.02
_SPREADS = -1.5, -0.5, 0.5, 1.5  # In standard deviations.


class Constants(NamedTuple):
    """A fit to an H100's times, by `benchmarks/fit_model.py`. Rates are for one cycle."""

    launch: float = 3620
    cluster_launch: float = 15.1  # For each doubling of a cluster.
    split_launch: float = 503  # For a kernel that can split k.
    late_launch: float = 343  # For one that leaves the next no room to get ready.
    first_stage: float = 0.00955  # For each of its bytes, before any work can start.
    step: float = 0.647  # From one stage to the next.
    tile: float = 370  # From one tile to the next.
    refill: float = 1200  # From a stage's release until it is full again. Set by hand.
    overlap: float = 9.99  # The power in the norm of times that run side by side.

    shared_rate: float = 118  # Bytes that the instructions read.
    intake_rate: float = 85.7  # Bytes that reach one multiprocessor.
    l2_rate: float = 4560  # Bytes for the whole card.
    coalescing: float = 0.164  # The share of their reads of a that neighbouring blocks can merge,
    lone_coalescing: float = 0.723  # and without clusters.
    far_rate: float = 8470  # Bytes that a wave needs for the first time.
    read_rate: float = 2200  # Bytes from memory,
    write_rate: float = 1700  # and to it.
    last_write_rate: float = 7140  # Those of the last wave need only reach L2.
    second_read: float = 0.325  # The share of b that few rows, in several clusters, read again.
    half_rate_blocks: float = 19  # This many busy blocks get half of the memory's rate.
    uneven_pairs: float = 0.283  # The share of idle multiprocessors whose bandwidth is then lost,
    uneven_clusters: float = 0.148  # and where the blocks are in clusters.
    memory_overlap: float = 5.56  # As `overlap`.

    # The clock falls as the card draws more power: for multiplying, and for each byte read.
    multiply_power: float = 0.266
    shared_power: float = 0.000632
    pingpong: float = 0.991  # Its main loop, against a cooperative one.
    splitting: float = 0.00897  # How much longer that of a kernel that can split k is,
    split_epilogue: float = 0.15  # and its epilogue, which has fewer registers.
    promotion: float = 23.7  # For each band of each stage whose sums are promoted.
    pingpong_promotion: float = 0.408  # More, as a share, where a lone warp group waits for them.

    instruction: float = 0.0074  # For each element of a tile, with both warp groups at it.
    element: float = 0.0211  # What any epilogue takes for each element,
    byte: float = 0.0199  # and for each byte of it that goes through shared memory.
    short_byte: float = 0.000326  # More for those that are stored in short lines.
    pair: float = 0.0205  # Swapped operands trade sums for pairs of columns,
    row_reduction: float = 0.382  # and reduce rows across more lanes.
    subtile: float = 239
    exposed: float = 0.83  # The share of a cooperative epilogue for which the tensor cores wait.
    lone: float = 1.41  # How much longer one warp group takes by itself,
    beside: float = 2.37  # and beside the other's main loop.

    handover: float = 1400  # Until the owner of a split tile has the first sums,
    helper: float = 1.1  # for each of its helpers,
    helper_sum: float = 0.0809  # for each sum of each,
    uneven_sum: float = 0.266  # and for each sum besides, where tiles are cut at different steps.

    # Those of variants, which are fitted apart.
    decoding: float = 0.0387  # For each weight that is widened, with both warp groups at it,
    lone_decoding: float = 0.0606  # with one,
    decoding_delay: float = 0.00953  # and on top of the multiplying.
    decoding_step: float = 21.1  # For each 64 steps along k, likewise.
    scaling: float = 38.7  # For each band of each stage whose sums are scaled,
    lone_scaling: float = 0.164  # as a share of the multiplying where a warp group has one band,
    swapped_scaling: float = 0.0104  # and for each sum whose scale lies in shared memory.
    gathering: float = 0.0549  # For each byte of a that is gathered, beside the multiplying,
    gathering_delay: float = 0.00195  # and on top of it.
    grouped_tile: float = 885  # More than `tile`.


class Kernels(NamedTuple):
    """What the model reads of configurations: a number, or an array, in each field."""

    rows: Any
    columns: Any
    depth: Any
    stages: Any
    down: Any
    across: Any
    turns: Any  # As in sm90/tile_order.hpp.
    is_grouped: Any
    gathers: Any
    clusters: Any
    is_pingpong: Any
    splits: Any
    promoted_bands: Any
    scales: Any
    is_swapped: Any
    operand_size: Any
    weight_size: Any  # Where b is narrower than a, it is decoded.
    shared_bytes: Any  # What the instructions read for a stage.
    subtiles: Any
    instructions: Any
    pairs: Any
    row_reductions: Any
    loaded: Any  # Bytes for each element,
    stored: Any
    stored_short: Any  # and those of them in short lines.

    @classmethod
    def of(cls, plans: Sequence[Sm90Plan]) -> Self:
        return cls(*map(np.array, zip(*map(cls._one, plans), strict=True)))

    @classmethod
    def _one(cls, plan: Sm90Plan) -> Self:
        (rows, columns, depth), (down, across), workload = plan.tile, plan.cluster, plan.workload
        graph, tile, needs = workload.graph, plan.layout, workload.needs.values()
        size, blocks = graph.product.a.dtype.size, down * across
        weight = weight_size(graph.product)  # A decoded b is on the left.
        over_columns = sum("n" in x.reduction.axes for _, x in graph.find(nodes.Partial))
        return cls(
            rows,
            columns,
            depth,
            plan.stages,
            down,
            across,
            turns=plan.cluster == (2, 1),
            is_grouped=graph.product.grouped,
            gathers=graph.product.gathers,
            clusters=_RESIDENT_CLUSTERS.get(blocks, 120 // blocks),
            is_pingpong=plan.schedule == "pingpong",
            splits=plan.stream_k,
            promoted_bands=tile.promotes * tile.bands * tile.width // tile.main_loop.width,
            scales=tile.promotes and graph.product.is_scaled,
            is_swapped=tile.is_swapped,
            operand_size=size,
            weight_size=weight,
            shared_bytes=rows
            * columns
            // (BAND * tile.width)
            * (BAND * weight + tile.width * size)
            * depth,
            subtiles=rows * columns // (tile.subtile_rows * plan.subtile_columns),
            instructions=workload.instructions,
            pairs=tile.is_swapped and needs_pairs(graph),
            row_reductions=tile.is_swapped * over_columns,
            loaded=sum(need.loaded for need in needs),
            stored=sum(need.stored for need in needs),
            stored_short=sum(
                x.stored for x in needs if x.stored * plan.subtile_columns < WHOLE_LINE
            ),
        )


def estimator(plans: Sequence[Sm90Plan]) -> Estimator:
    kernels = Kernels.of(plans)
    handicap = np.where(kernels.splits, _WORTH_SPLITTING, 1)
    return lambda problem: estimate(kernels, problem) * handicap


def estimate(kernels: Kernels, problem: Problem, c: Constants = Constants()) -> Any:  # noqa: B008
    x, (l, m, n, k) = kernels, problem
    (tile_rows, odd_row), tile_columns = _tile_rows(x, m), ceil_div(n, x.columns)
    upright = tile_rows - odd_row
    down = np.where(x.is_grouped, upright / x.down, ceil_div(upright, x.down))
    jobs = down * ceil_div(tile_columns, x.across) + odd_row * ceil_div(tile_columns, 2)
    jobs = np.int64(np.ceil(l * jobs))
    waves, steps, blocks = ceil_div(jobs, x.clusters), ceil_div(k, x.depth), x.down * x.across
    left = jobs - (waves - 1) * x.clusters
    sharers = x.splits * count_sharers(left, x.clusters, steps, *tile_cost(x))

    # The last wave may leave multiprocessors idle, and then the others have less to wait for.
    tiles = l * tile_rows * tile_columns
    reads_of_b = 1 + c.second_read * ((tile_rows > x.down) & (m < 256))
    operand_bytes = (m * x.operand_size + n * reads_of_b * x.weight_size) * k
    reading = l * (operand_bytes + x.loaded * m * n) / c.read_rate / tiles
    written = l * x.stored * m * n / tiles
    step = partial(_step, x, problem, c, turned=odd_row / tile_rows)
    all_blocks, last_blocks = x.clusters * blocks, np.maximum(left, sharers) * blocks
    last_steps = ceil_div(steps * left, np.maximum(left, sharers))

    def with_memory(cycles: Any, alone: Any, busy: Any) -> Any:
        return _overlapped(c.memory_overlap, cycles, alone * (busy + c.half_rate_blocks))

    whole = steps * step(all_blocks) + c.tile + c.grouped_tile * x.is_grouped
    epilogue = _epilogue(x, c)
    hidden = _overlapped(c.overlap, whole, (whole + epilogue * c.beside) / 2)
    period = np.where(x.is_pingpong, hidden, whole + epilogue * c.exposed)
    body = (waves - 1) * with_memory(period, reading + written / c.write_rate, all_blocks)
    # Where blocks take more than half of the card, some get less than their share of memory.
    lost = np.where(blocks == 1, c.uneven_pairs, c.uneven_clusters)
    idle = (2 * last_blocks > _MULTIPROCESSORS) * (_MULTIPROCESSORS - last_blocks)
    rivals = last_blocks + lost * idle
    last = with_memory(last_steps * step(last_blocks), reading * last_steps / steps, rivals)
    last_epilogue = epilogue * np.where(x.is_pingpong, c.lone, 1)
    end = with_memory(last_epilogue, written / c.last_write_rate, left * blocks)

    start = c.launch + c.cluster_launch * np.log2(blocks) + c.split_launch * x.splits
    # With half of the card free, the next kernel can get ready beside this one.
    start = start + c.late_launch * ((waves > 1) | (2 * last_blocks > _MULTIPROCESSORS))
    fill = c.first_stage * _stage_bytes(x, np.minimum(x.rows, m))
    return start + fill + body + last + _handover(x, c, left, sharers) + end


def _tile_rows(x: Kernels, m: Any) -> tuple[Any, Any]:
    """All of them, and those whose clusters turn.

    Of groups these are means, where their heights vary as if each row fell to any of them.
    """
    unit = np.where(x.is_grouped & ~x.turns, x.down, 1)
    heights = (np.maximum(m + x.is_grouped * spread * np.sqrt(m), 1) for spread in _SPREADS)
    counts = [ceil_div(height, x.rows * unit) * unit for height in heights]
    return sum(counts) / len(counts), sum(count % 2 for count in counts) / len(counts) * x.turns


def tile_cost(x: Kernels) -> tuple[Any, Any]:
    """sm90/gemm.hpp's rough figures: the cycles of a step, and the sums of a block."""
    line, sums = x.depth * x.operand_size, x.rows * x.columns
    return np.maximum(sums * line // _TENSOR_RATE, _stage_bytes(x, x.rows) // 50), sums


def _stage_bytes(x: Kernels, rows: Any) -> Any:
    return rows * x.depth * x.operand_size + np.int64(x.columns * x.depth * x.weight_size)


def count_sharers(tiles: Any, clusters: Any, depth: Any, step: Any, sums: Any) -> Any:
    """As in stream_k_split.hpp: the clusters that share a last wave of `tiles`, or 0 if none do."""
    first, helper, uneven = 3500, sums // 11 + 20, sums * 3 // 10 + 1000

    def time(sharers: Any) -> Any:
        handover = first + helper * (ceil_div(sharers, tiles) - 1) + (sharers % tiles > 0) * uneven
        return ceil_div(tiles * depth, sharers) * step + handover

    parts = np.minimum(np.sqrt(depth * step // helper).astype(int), depth)
    even = tiles * np.maximum(np.minimum(parts, clusters // tiles), 1)
    best = np.where((clusters <= tiles * parts) & (time(clusters) < time(even)), clusters, even)
    return best * (time(best) < depth * step)


def _step(x: Kernels, problem: Problem, c: Constants, blocks: Any, turned: Any) -> Any:
    """One stage, with so many blocks at work, and a share `turned` of their clusters turned."""
    _, m, n, _ = problem
    line, tile_columns = x.depth * x.operand_size, ceil_div(n, x.columns)
    a, b = m / ceil_div(m, x.rows) * line, n / tile_columns * x.depth * x.weight_size
    multiply = x.rows * x.columns * line / _TENSOR_RATE

    # What is not multicast is merged on its way from L2, if neighbouring blocks read it too.
    abreast, is_along_n = _panels(x, problem)
    coalescing = np.where(x.down > 1, c.coalescing, c.lone_coalescing) * (1 - 1 / abreast)
    merged = np.where(x.across > 1, 1 / x.across, 1 - coalescing * ~is_along_n)
    from_l2 = (1 - turned) * (a * merged + b / x.down) + turned * (a / (2 - x.gathers) + b)
    high = np.clip(blocks / abreast, 1, ceil_div(m, x.rows))
    far = a * high + b * blocks / high

    power = c.multiply_power * multiply + c.shared_power * x.shared_bytes
    waiting = (x.promoted_bands > 0) * x.is_pingpong * c.pingpong_promotion * multiply
    promotion = x.promoted_bands * c.promotion + waiting
    scaling = x.promoted_bands * c.scaling + (x.promoted_bands == 1) * c.lone_scaling * multiply
    scaling = scaling + x.is_swapped * c.swapped_scaling * x.rows * x.columns
    decodes, weights, gathered = x.weight_size < x.operand_size, x.columns * x.depth, x.gathers * a
    delay = decodes * (weights * c.decoding_delay + x.depth / 64 * c.decoding_step)
    delay = delay + x.scales * scaling * x.depth / 128 + gathered * c.gathering_delay
    longest = _overlapped(
        c.overlap,
        decodes * weights * np.where(x.is_pingpong, c.lone_decoding, c.decoding),
        gathered * c.gathering,
        multiply + promotion + delay + power * blocks / _MULTIPROCESSORS,
        x.shared_bytes / c.shared_rate,
        (a + b) / c.intake_rate,
        from_l2 * blocks / c.l2_rate,
        far / c.far_rate,
    )
    longest = np.maximum(longest, (c.refill + longest) / (x.stages - 1))
    return c.step + longest * np.where(x.is_pingpong, c.pingpong, 1) * (1 + c.splitting * x.splits)


def _panels(x: Kernels, problem: Problem) -> tuple[Any, Any]:
    """As in sm90/scheduler.hpp: the tiles abreast in a wave, and whether panels run along n."""
    _, m, n, _ = problem
    width = x.across * np.where(x.columns * x.across <= 160, 16, 8)
    return np.minimum(ceil_div(n, x.columns), width), (width * x.columns < n) & (n < m)


def _epilogue(x: Kernels, c: Constants) -> Any:
    """One tile's, with both warp groups at it."""
    own = c.instruction * x.instructions + c.element + c.byte * (x.loaded + x.stored)
    own = own + c.short_byte * x.stored_short
    swapped = c.pair * x.pairs + c.row_reduction * x.row_reductions
    cycles = x.rows * x.columns * (own + swapped) + c.subtile * x.subtiles / 2
    return cycles * (1 + c.split_epilogue * x.splits)


def _handover(x: Kernels, c: Constants, tiles: Any, sharers: Any) -> Any:
    sums, helpers = x.rows * x.columns, ceil_div(sharers, tiles) - 1
    adding = (
        helpers * (c.helper + c.helper_sum * sums) + (sharers % tiles > 0) * c.uneven_sum * sums
    )
    return (sharers > 0) * (c.handover + adding)


def _overlapped(power: float, *times: Any) -> Any:
    """The longest, and a little more where others come close to it."""
    return sum(time**power for time in times) ** (1 / power)
