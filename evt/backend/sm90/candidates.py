"""The configurations among which the SM90 cost model chooses.

Each is a kernel that a server may have to build. So the list is kept short, and
`benchmarks/sweep.py` shows what each gains.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from evt.backend.config import Config
from evt.backend.family import Workload
from evt.backend.sm90.tile import BAND, Tile, may_promote, promotes, why_not_swapped
from evt.ir.nodes import Partial
from evt.ir.product import Product
from evt.ir.tiling import least_subtile_columns

# With more instructions than this, an epilogue is apt to spill beside more than 128 accumulators.
_LIGHT_EPILOGUE = 24
# Blocks one above the other share their columns. Blocks side by side need no cluster to share their
# rows: the card merges the reads of neighbours, unless they are multicast.
_ALONE, _TWO, _FOUR, _PAIR = (1, 1), (2, 1), (4, 1), (1, 2)


class _Row(NamedTuple):
    schedule: str
    cluster: tuple[int, int]
    tiles: str  # Rows×columns. Those with a * split k where that pays.
    swaps: bool = False
    line: int = 128  # The bytes of a stage's depth.


_FOR_ALL = (
    _Row("pingpong", _ALONE, "8×64 8×64* 16×64* 48×64", swaps=True, line=256),
    _Row("pingpong", _TWO, "80×64 96×64", swaps=True, line=256),
    _Row("cooperative", _TWO, "80×128 96×128* 120×128 144×128* 192×128", swaps=True),
    _Row("cooperative", _TWO, "216×128 240×128 176×256", swaps=True),
    _Row("pingpong", _TWO, "112×128 144×128 160×128 176×128 112×192", swaps=True),
    _Row("cooperative", _TWO, "128×96 128×160 128×224 128×256* 256×160"),
    _Row("pingpong", _TWO, "64×128* 128×64 128×128 128×128* 128×160 128×192 192×96"),
    _Row("pingpong", _FOUR, "64×64", line=256),
    _Row("pingpong", _FOUR, "80×64", swaps=True, line=256),
    _Row("cooperative", _FOUR, "80×128", swaps=True),
    _Row("pingpong", _TWO, "64×64* 64×96", line=256),
    _Row("pingpong", _ALONE, "64×32* 64×32", line=256),
)
# Promotion keeps the tensor cores busy only if two warp groups take turns on each stage.
_FOR_PROMOTION = (
    _Row("pingpong", _ALONE, "8×64 8×64* 32×64", swaps=True, line=256),
    _Row("pingpong", _TWO, "48×64", swaps=True, line=256),
    _Row("cooperative", _TWO, "80×128 112×128 144×128 160×128 176×128", swaps=True),
    _Row("cooperative", _TWO, "128×64 128×64* 128×96 128×128 128×128* 128×160 128×192"),
    _Row("cooperative", _PAIR, "256×128"),
    _Row("pingpong", _TWO, "64×64", line=256),
    _Row("pingpong", _ALONE, "64×32*", line=256),
)
# Decoding takes both warp groups to keep up with memory, and a tall tile shares it among many rows.
_FOR_DECODING = (
    _Row("cooperative", _ALONE, "8×128 8×128* 16×128 16×128* 32×128 32×128*", True, line=512),
    _Row("cooperative", _ALONE, "64×128 64×128* 96×128 128×128", True, line=256),
    _Row("cooperative", _PAIR, "128×256 192×128 256×128", True, line=256),
    _Row("pingpong", _ALONE, "64×64 16×64", True, line=256),
)
# Few rows mostly swap the operands. These are for functions that cannot.
_FOR_STRAIGHT = _Row("pingpong", _ALONE, "64×64", line=256), _Row("pingpong", _ALONE, "64×128")
_FEW_ROWS = 32


def candidates(workload: Workload, given: Config) -> Iterator[Config]:
    graph, product = workload.graph, workload.graph.product
    is_promoted, least = promotes(graph, given.fast_accum), least_subtile_columns(graph)
    # A warp group can reduce its rows only if they lie in one block.
    blocks = (x.reduction.block for _, x in graph.find(Partial) if x.reduction.domain is None)
    block = math.gcd(*(rows for rows in blocks if rows % BAND == 0))
    table = _FOR_DECODING if product.decodes else _FOR_PROMOTION if is_promoted else _FOR_ALL
    extra = [_Row("pingpong", _TWO, f"64×{least} 64×{least}*")] if least > 64 else []
    if is_promoted and least == 256:
        extra.insert(0, _Row("cooperative", _TWO, "128×256"))
    if not is_promoted and why_not_swapped(graph):
        extra += _FOR_STRAIGHT
    # What moves no tile holds no fragments beside its sums.
    moves_tiles = any(need.loaded or need.stored for need in workload.needs.values())
    for row in (*table, *extra * (not product.decodes)):
        for tile in row.tiles.split():
            rows, columns = map(int, tile.rstrip("*").split("×"))
            # Groups differ in height, so only a very short tile gains by a swap.
            if product.grouped and row.swaps and rows > _FEW_ROWS and not product.decodes:
                continue
            shape = rows, columns, row.line // product.a.dtype.size
            layout = Tile(graph, *shape, row.schedule == "cooperative", row.swaps, True)
            if block % layout.part[0]:
                continue
            if (
                is_promoted
                or workload.instructions <= _LIGHT_EPILOGUE
                or layout.accumulators <= (128 if moves_tiles else 160)
            ):
                yield Config(
                    tile=shape,
                    fast_accum=not is_promoted and may_promote(graph),
                    cluster=_cluster(product, row.cluster),
                    schedule=row.schedule,
                    stream_k=tile.endswith("*") and not product.grouped,
                    swap_operands=row.swaps,
                )


def _cluster(product: Product, wanted: tuple[int, int]) -> tuple[int, int]:
    """Only two blocks can turn to fit a group's height. Gathered rows are not shared."""
    cluster = _TWO if product.grouped and wanted == _FOUR else wanted
    return _ALONE if product.gathers and cluster == _PAIR else cluster
