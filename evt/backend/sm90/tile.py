"""How the SM90 kernel's warp groups cover a tile, and what each order of the operands allows."""

from functools import lru_cache
from typing import Any, NamedTuple

import pycute

from evt.backend import tma
from evt.backend.fit import is_k_major
from evt.backend.sm90.main_loop import MainLoop
from evt.ir import Graph, nodes
from evt.ir.dtypes import Kind
from evt.ir.nodes import Access
from evt.ir.tiling import plain_axes, repeat_width

BAND = 64  # The rows of the instruction's left operand.
_DECODED_REGISTERS = 32  # For each band, in sm90/decode_and_multiply.hpp.


class Tile(NamedTuple):
    """A block's tile. A warp group's *part* of it is `bands` instructions, each `width` wide."""

    graph: Graph
    rows: int
    columns: int
    depth: int
    is_cooperative: bool
    is_swapped: bool
    fast_accum: bool

    @property
    def part(self) -> Any:
        """In rows and columns of the product. Cooperating warp groups halve the left operand."""
        sharers = (1 + self.is_cooperative, 1)[:: -1 if self.is_swapped else 1]
        return pycute.shape_div((self.rows, self.columns), sharers)

    @property
    def bands(self) -> int:
        return int(self.part[self.is_swapped]) // BAND

    @property
    def width(self) -> int:
        return self.rows if self.is_swapped else self.columns

    @property
    def promotes(self) -> bool:
        """Whether FP8 sums are moved into full floats as they grow."""
        return promotes(self.graph, self.fast_accum)

    @property
    def accumulators(self) -> int:
        """How many registers of each thread they take. Promotion and decoding add theirs."""
        decoded = _DECODED_REGISTERS * self.bands * self.graph.product.decodes
        return (self.bands * self.width + self.promotes * self.main_loop.width) // 2 + decoded

    @property
    def subtile_rows(self) -> int:
        return (swapped_subtile_rows(self.graph, self.rows) or 0) if self.is_swapped else BAND

    @property
    def main_loop(self) -> MainLoop:
        shape = self.rows, self.columns, self.depth
        return MainLoop(self.graph.product, *shape, self.is_swapped, self.promotes)

    @property
    def stage_bytes(self) -> int:
        return self.main_loop.stage_bytes


def may_promote(graph: Graph) -> bool:
    dtype = graph.product.a.dtype
    return dtype.size == 1 and dtype.kind is Kind.FLOAT


def promotes(graph: Graph, fast_accum: bool | None) -> bool:
    """Block scales are applied as the sums move, so with those they always do."""
    return may_promote(graph) and (graph.product.is_scaled or not fast_accum)


def depths(graph: Graph) -> list[int]:
    """Those that a stage can have."""
    size = graph.product.a.dtype.size
    # The decoder takes turns on two halves, and a line of packed weights needs 64 bytes.
    shortest = 256 if graph.product.decodes else 64
    return [line // size for line in (64, 128, 256, 512) if shortest <= line <= 256 * size]


@lru_cache(maxsize=256)
def why_not_swapped(graph: Graph) -> str | None:
    """With b on the left, a row of the product is spread over four warps."""
    if graph.find(nodes.ReduceGroup):
        return "the function reduces groups of columns"
    if graph.product.pairing and not graph.product.decodes:  # A decoder picks its own columns.
        return "columns that lie apart meet in the function"
    if not is_k_major(graph.product.a, -1):
        return "a is not contiguous along k"
    for action in tma.moves(graph, Access.TILE, Access.C, Access.D):
        if (plain_axes(action.view) or {})["n"] != graph.spec_of(action).unit_axis:
            return "a tile is contiguous along m"
    return None


@lru_cache(maxsize=256)
def needs_pairs(graph: Graph) -> bool:
    """Whether a thread must hold both columns of each pair."""
    return (
        bool(graph.product.pairing)
        or any(isinstance(x.action, nodes.Pick | nodes.Interleave) for x in graph.gemm_nodes)
        or any(repeat_width(x.view) > 1 for x in tma.moves(graph, Access.BOX, Access.ROWS))
    )


@lru_cache(maxsize=1024)
def swapped_subtile_rows(graph: Graph, rows: int) -> int | None:
    """Few, to keep buffers and fragments small, but enough to be worth a barrier."""
    divisors = [count for count in range(8, rows + 1, 8) if rows % count == 0]
    by_preference = sorted(divisors, key=lambda count: (count < 32, abs(count - 32)))
    return next((x for x in by_preference if tma.can_have_subtiles(graph, BAND, x)), None)
