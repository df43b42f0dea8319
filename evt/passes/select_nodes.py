"""Gives each load and store the fastest kind of access that fits its view and the target."""

import math
from collections.abc import Iterator
from dataclasses import replace

from evt.ir import Target, nodes
from evt.ir.graph import Graph, rewrite
from evt.ir.nodes import Access, Node
from evt.ir.spec import Spec
from evt.ir.tiling import box_of, least_subtile_columns, plain_axes, repeat_width, stretch_of
from evt.ir.views import View


def select_nodes(graph: Graph, target: Target) -> Graph:
    columns = least_subtile_columns(graph)

    def fitting(action: nodes.Load | nodes.Store) -> Iterator[Access]:
        spec = graph.spec_of(action)
        offered = target.loads if isinstance(action, nodes.Load) else target.stores
        yield from (x for x in _plain_accesses(action.view, spec, target) if x in offered)
        if target.viewed_vectors:
            vectors = {Access.ROW: {"l", "n"}, Access.COLUMN: {"l", "m"}}
            variables = action.view.variables
            yield from (x for x, axes in vectors.items() if x in offered and variables <= axes)
        if Access.BOX in offered and spec.dtype.size <= 4 and box_of(graph, action, columns):
            yield Access.BOX
        if Access.ROWS in offered and spec.dtype.size <= 4 and stretch_of(graph, action, columns):
            yield Access.ROWS

    # Tiles that go through shared memory need buffers there. Past the target's room for them, the
    # rest go directly, loads before stores, since those gain less.
    room = target.staged_row_bytes or math.inf
    chosen: dict[Node, nodes.Action] = {}
    moves: list[tuple[Node, nodes.Load | nodes.Store]] = [*graph.find(nodes.Store)]
    moves += graph.find(nodes.Load)
    for node, action in moves:
        row_bytes = columns * node.dtype.size // repeat_width(action.view)
        staged = {Access.TILE, Access.BOX, *[Access.ROWS] * isinstance(action, nodes.Store)}
        accesses = fitting(action) if node in graph.gemm_nodes else ()
        access = next((x for x in accesses if x not in staged or row_bytes <= room), Access.DIRECT)
        room -= row_bytes * (access in staged)
        chosen[node] = replace(action, access=access)

    def rule(node: Node, old: Node) -> Node:
        return node.derive(chosen[old], *node.operands) if old in chosen else node

    return graph.with_roots(rewrite(graph.roots, rule))


def is_selected(graph: Graph) -> bool:
    actions = (node.action for node in graph.nodes)
    return all(x.access for x in actions if isinstance(x, nodes.Load | nodes.Store))


def _plain_accesses(view: View, spec: Spec, target: Target) -> Iterator[Access]:
    """Those of CUTLASS's own nodes, which know a tensor by its strides along l, m and n."""
    axes = plain_axes(view)
    if axes is None:
        return
    contiguous = next((name for name, axis in axes.items() if axis == spec.unit_axis), None)
    is_fixed = not spec.flexible and spec.default is None
    match sorted(axes.keys() - {"l"}):
        case [] if not spec.flexible and (not axes or contiguous):
            yield Access.SCALAR
        case ["m"] if contiguous == "m" and (is_fixed or target.flexible_vectors):
            yield Access.COLUMN
        case ["n"] if contiguous == "n":
            if target.flexible_vectors or (is_fixed and spec.is_vector_aligned):
                yield Access.ROW
        case ["m", "n"] if is_fixed and spec.is_vector_aligned and spec.dtype.size <= 4:
            if contiguous == "n" or (contiguous == "m" and target.column_major_tiles):
                yield Access.TILE
