"""How the SM90 kernel loads a b that is in parts, or whose columns pair up: in runs of columns.

A run is one TMA box, so it has to lie in one part, and on one side of each pair.
"""

import math
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from evt.backend.fit import is_k_major
from evt.ir import Graph
from evt.ir.dims import Dim, Guard
from evt.ir.errors import TargetError
from evt.ir.product import LONGEST_RUN, Product
from evt.ir.spec import VECTOR_BYTES
from evt.ir.variants import scale_block

MAX_RUNS = 8  # In a tile. The thread that loads them has few registers.
_SHORTEST_RUN = 8  # The lines of one pattern of the swizzle.


class Runs(NamedTuple):
    length: int
    order: str  # Its type in sm90/run_loader.hpp.
    guards: tuple[Guard, ...]


def runs_of(product: Product) -> Runs | None:
    """None where b is loaded as it lies."""
    pairing, widths = product.pairing, [part.shape[-1] for part in product.parts]
    if not pairing and not widths:
        return None
    order, starts = "InOrder", list(accumulate(widths[:-1]))
    if pairing and pairing.distance * 2 == product.n:
        order, starts = "Halves", [*starts, pairing.distance]
        if len(set(starts)) == 1:
            # One cut may be anywhere: a run that reaches past it brings only padding.
            is_free = bool(widths) or is_k_major(product.b, -2)
            unit = 1 if is_free else VECTOR_BYTES // product.b.dtype.size
            if not widths and (scale_block(product.variants, "b") or (1,))[0] > 1:
                unit = LONGEST_RUN  # A run has one scale.
            return Runs(LONGEST_RUN, order, _multiples(starts, unit))
    elif pairing:
        order = f"Apart</*kDistance=*/{pairing.distance}, /*kPeriod=*/{pairing.period}>"
        starts += pairing.distance, pairing.rest

    length = math.gcd(LONGEST_RUN, *(start.constant or 0 for start in starts))
    shortest = _SHORTEST_RUN if is_k_major(product.b, -2) else LONGEST_RUN
    return Runs(length, order, _multiples(starts, max(length, shortest)))


def with_run_guards(graph: Graph) -> Graph:
    runs = runs_of(graph.product)
    return replace(graph, guards=(*dict.fromkeys(graph.guards + runs.guards),)) if runs else graph


def _multiples(starts: list[Dim], unit: int) -> tuple[Guard, ...]:
    reason = (
        f"the kernel loads b in runs, so each part of it and each side of a pair of columns must "
        f"start at a multiple of {unit} columns"
    )
    if unit > _SHORTEST_RUN:
        reason += f" ({_SHORTEST_RUN} will do for fixed sizes, if b is contiguous along k)"
    guards = [Guard(start, "%", Dim.of(unit), reason=reason) for start in starts if unit > 1]
    for guard in guards:
        if not guard.symbols and not guard.is_trivial:
            raise TargetError(
                f"{reason}, but one starts at {guard.left}; join or reorder the weights"
            )
    return tuple(guard for guard in guards if not guard.is_trivial)
