"""How the SM90 kernel's warp groups cover a tile, and what each order of the operands allows."""

from functools import lru_cache
from typing import NamedTuple, Self

from evt.backend import tma
from evt.backend.config import Config
from evt.backend.targets import is_k_major
from evt.ir import nodes
from evt.ir.dtypes import Kind
from evt.ir.graph import Graph
from evt.ir.nodes import Access
from evt.ir.tiling import plain_axes, repeat_width

BAND = 64  # The rows of the instruction's left operand.


class Part(NamedTuple):
    """A warp group's share of a tile: `bands` instructions, each `width` wide."""

    bands: int
    width: int
    is_swapped: bool

    @classmethod
    def of(cls, config: Config) -> Self:
        assert config.tile is not None
        left, right = config.tile[1::-1] if config.swap_operands else config.tile[:2]
        sharers = 2 if config.schedule == "cooperative" else 1
        return cls(left // sharers // BAND, right, bool(config.swap_operands))

    @property
    def shape(self) -> tuple[int, int]:
        """In rows and columns of the product."""
        left = self.bands * BAND
        return (self.width, left) if self.is_swapped else (left, self.width)


@lru_cache(maxsize=256)
def may_promote(graph: Graph) -> bool:
    dtype = graph.product.a.dtype
    return dtype.size == 1 and dtype.kind is Kind.FLOAT


def promotes(graph: Graph, config: Config) -> bool:
    """Whether FP8 sums are moved into full floats as they grow."""
    return may_promote(graph) and not config.fast_accum


def accumulators(graph: Graph, config: Config) -> int:
    """How many registers of each thread they take. Promotion adds those of one band."""
    part = Part.of(config)
    return (part.bands + promotes(graph, config)) * part.width // 2


@lru_cache(maxsize=256)
def why_not_swapped(graph: Graph) -> str | None:
    """With b on the left, a row of the product is spread over four warps."""
    if graph.find(nodes.ReduceGroup):
        return "the function reduces groups of columns"
    if not is_k_major(graph.product.a, -1):
        return "a is not contiguous along k"
    for action in tma.moves(graph, Access.TILE, Access.C, Access.D):
        if (plain_axes(action.view) or {})["n"] != graph.spec_of(action).unit_axis:
            return "a tile is contiguous along m"
    return None


@lru_cache(maxsize=256)
def needs_pairs(graph: Graph) -> bool:
    """Whether a thread must hold both columns of each pair."""
    return any(
        isinstance(x.action, nodes.Pick | nodes.Interleave) for x in graph.gemm_nodes
    ) or any(repeat_width(action.view) > 1 for action in tma.moves(graph, Access.BOX))


@lru_cache(maxsize=1024)
def swapped_subtile_rows(graph: Graph, rows: int) -> int | None:
    """Few, to keep buffers and fragments small, but enough to be worth a barrier."""
    divisors = [count for count in range(8, rows + 1, 8) if rows % count == 0]
    by_preference = sorted(divisors, key=lambda count: (count < 32, abs(count - 32)))
    return next((x for x in by_preference if tma.can_have_subtiles(graph, BAND, x)), None)


def subtile_rows(graph: Graph, config: Config) -> int:
    assert config.tile is not None
    rows = swapped_subtile_rows(graph, config.tile[0]) if config.swap_operands else BAND
    assert rows is not None
    return rows
