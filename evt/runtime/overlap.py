"""Refuses results whose memory is also read, or written twice, in a way that would race."""

from collections import defaultdict
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from evt.ir.dtypes import Array
from evt.ir.errors import ArgumentError
from evt.ir.graph import Graph, walk
from evt.ir.nodes import Access, Load, Store
from evt.runtime.layout import Layout

# Whether two strided tensors meet is NP-complete. Slices of one buffer take a few steps.
_MAX_WORK: Any = 100_000  # NumPy's annotation allows only 0 and -1.
_MAX_REMEMBERED = 1024


class Aliasing(NamedTuple):
    """What a lowered graph allows, by the positions of arguments and results."""

    loaded: frozenset[int]
    in_place: frozenset[tuple[int, int]]  # A result, and an argument that it may overwrite.


class _Use(NamedTuple):
    phase: int
    position: int  # In the phase's order of execution.
    is_indexed: bool  # Whether data decides its address.
    action: Load | Store


def find_aliasing(graph: Graph) -> Aliasing:
    loads: defaultdict[int, list[_Use]] = defaultdict(list)
    stores: defaultdict[int, list[_Use]] = defaultdict(list)
    for phase, root in enumerate(graph.roots):
        for position, node in enumerate(walk([root])):
            match node.action:
                case Load(argument=argument) as load:
                    loads[argument].append(_Use(phase, position, bool(node.operands), load))
                case Store(result=result) as store:
                    stores[result].append(_Use(phase, position, len(node.operands) > 1, store))
    in_place = (
        (result, argument)
        for result, writes in stores.items()
        for argument, reads in loads.items()
        if len(writes) == 1 and all(_reads_first(read, writes[0]) for read in reads)
    )
    return Aliasing(frozenset(loads), frozenset(in_place))


def _reads_first(read: _Use, write: _Use) -> bool:
    """Whether each element is read only by the warp that writes it, and before that."""
    load, store = read.action, write.action
    assert isinstance(store, Store)
    return (
        read.phase == write.phase
        and load.view == store.view
        and store.width == 1
        and not (read.is_indexed or write.is_indexed)
        # The collective epilogue loads C before it visits the tree, and stores D afterwards.
        and (read.position < write.position or load.access is Access.C or store.access is Access.D)
    )


class Region(NamedTuple):
    """A tensor that a launch reads or writes."""

    port: int
    name: str
    layout: Layout


class OverlapCheck:
    """For fixed layouts, a check of addresses that is cheap enough for every launch."""

    def __init__(
        self,
        reads: Sequence[Region],
        writes: Sequence[Region],
        in_place: frozenset[tuple[int, int]],
    ) -> None:
        """`in_place` holds pairs of ports, the result's first."""
        reads = [region for region in reads if not region.layout.is_empty]
        writes = [region for region in writes if not region.layout.is_empty]
        self._regions = {region.port: region for region in (*reads, *writes)}
        self._in_place = in_place
        self._cleared: set[tuple[int, int, int]] = set()
        # Two ports, and the distances between their addresses at which their spans would meet.
        self._pairs: list[tuple[int, int, int, int]] = []
        spans = {port: region.layout.span for port, region in self._regions.items()}
        for count, result in enumerate(writes):
            _check_distinct_elements(result)
            for other in (*reads, *writes[:count]):
                (low, high), (other_low, other_high) = spans[result.port], spans[other.port]
                self._pairs.append((result.port, other.port, other_low - high, other_high - low))

    def check(self, addresses: Sequence[int]) -> None:
        for result, other, below, above in self._pairs:
            distance = addresses[result] - addresses[other]
            if below < distance < above and (result, other, distance) not in self._cleared:
                self._look_closer(self._regions[result], self._regions[other], distance)

    def _look_closer(self, result: Region, other: Region, distance: int) -> None:
        mine, theirs = result.layout, other.layout
        is_same = distance == 0 and (
            (mine.dtype, mine.shape, mine.steps) == (theirs.dtype, theirs.shape, theirs.steps)
        )
        is_in_place = is_same and (result.port, other.port) in self._in_place
        if not is_in_place and _share_memory(mine, theirs, distance):
            raise ArgumentError(
                f"`{result.name}` overlaps `{other.name}`, so one thread could overwrite what "
                "another needs. A result may replace only an argument of exactly the same memory, "
                "type and layout, each element of which is used only for the result's element at "
                f"the same place. Give `{result.name}` memory of its own"
            )
        if len(self._cleared) >= _MAX_REMEMBERED:
            self._cleared.clear()
        self._cleared.add((result.port, other.port, distance))


def _check_distinct_elements(result: Region) -> None:
    layout = result.layout
    covered = 1
    for step, size in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if size > 1 and step < covered:
            raise ArgumentError(
                f"`{result.name}` has shape {layout.shape} and strides {layout.strides}, under "
                "which its elements can share memory; pass a tensor that is not expanded"
            )
        covered += (size - 1) * step


def _share_memory(first: Layout, second: Layout, distance: int) -> bool:
    origin = 1 << 60
    try:
        return np.shares_memory(
            _phantom(first, origin + distance), _phantom(second, origin), max_work=_MAX_WORK
        )
    except np.exceptions.TooHardError:
        return True


def _phantom(layout: Layout, address: int) -> Array:
    """An array with no memory behind it, which is good for address arithmetic only."""
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": layout.shape,
        "strides": tuple(step * layout.dtype.size for step in layout.steps),
        "typestr": f"|V{layout.dtype.size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
