"""Gives up some of a traced graph's generality, where its kernel needs that or gains by it."""

from collections.abc import Mapping
from contextlib import suppress

from evt.backend.targets import SM90
from evt.ir import Form, Graph, Target, nodes
from evt.ir.dims import volume
from evt.ir.errors import FusionError
from evt.ir.graph import tile_values
from evt.ir.resize import fixed
from evt.passes.manager import PassManager
from evt.passes.pipeline import PASSES


def with_fixed_distances(graph: Graph, examples: Mapping[str, int], target: Target | None) -> Graph:
    """Columns meet only at a distance that the kernel knows, but a head's width may be a size."""
    tiles, bindings = tile_values(graph.nodes), dict(graph.bindings)
    slices = ((node.operands[0].shape, x) for node, x in graph.find(nodes.Slice) if node in tiles)
    starts = (x.start * volume(shape[x.axis + 1 :]) for shape, x in slices)
    names = {name for x in starts for name in x.substitute(bindings).symbols} - {"l", "m"}
    if not names or not names <= examples.keys() or _fuses(graph, target):
        return graph
    special = fixed(graph, {name: examples[name] for name in names})
    return special if _fuses(special, target) else graph


def _fuses(graph: Graph, target: Target | None) -> bool:
    with suppress(FusionError):
        PassManager(PASSES).run(graph, target or SM90, until=Form.ELEMENT)
        return True
    return False
