"""Gives up some of a traced graph's generality, where its kernel needs that or gains by it."""

from collections.abc import Mapping
from contextlib import suppress

from evt.compiler.lowering import element_form
from evt.ir import Graph, Target
from evt.ir.errors import FusionError
from evt.ir.graph import tile_slices
from evt.ir.resize import fixed


def with_fixed_distances(graph: Graph, examples: Mapping[str, int], target: Target | None) -> Graph:
    """Columns meet only at a distance that the kernel knows, but a head's width may be a size."""
    bindings = dict(graph.bindings)
    starts = (start.substitute(bindings) for start, _ in tile_slices(graph))
    names = {name for start in starts for name in start.symbols} - {"l", "m"}
    if not names or not names <= examples.keys() or _fuses(graph, target):
        return graph
    special = fixed(graph, {name: examples[name] for name in names})
    return special if _fuses(special, target) else graph


def _fuses(graph: Graph, target: Target | None) -> bool:
    with suppress(FusionError):
        element_form(graph, target)
        return True
    return False
