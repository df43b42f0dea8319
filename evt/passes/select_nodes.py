"""Gives each load and store the fastest kind of access that fits its view and the target."""

from collections.abc import Iterator
from dataclasses import replace

from evt.ir import nodes
from evt.ir.graph import Graph, rewrite
from evt.ir.nodes import Access, Node
from evt.ir.spec import Spec
from evt.ir.target import Target
from evt.ir.tiling import as_box, least_subtile_columns, plain_axes
from evt.ir.views import View


def select_nodes(graph: Graph, target: Target) -> Graph:
    columns = least_subtile_columns(graph)

    def candidates(view: View, spec: Spec, is_store: bool) -> Iterator[Access]:
        yield from _plain_accesses(view, spec, target)
        grouped = graph.product.grouped
        if spec.dtype.size <= 4 and as_box(
            view, spec, columns, is_store=is_store, any_first_row=grouped
        ):
            yield Access.BOX

    def select(node: Node, in_gemm: bool) -> Node:
        match action := node.action:
            case nodes.Load(argument, view):
                fitting, offered = (
                    candidates(view, graph.arguments[argument].spec, False),
                    target.loads,
                )
            case nodes.Store(result, view, width):
                fitting = candidates(view, graph.results[result].spec, True)
                offered = target.stores if width <= 2 else frozenset()
            case _:
                return node
        access = next((x for x in fitting if x in offered), None) if in_gemm else None
        return node.derive(replace(action, access=access or Access.DIRECT), *node.operands)

    def select_stage(stage: Node) -> Node:
        in_gemm = stage.action == nodes.Stage(None)
        return rewrite((stage,), lambda node: select(node, in_gemm))[0]

    return graph.with_roots(map(select_stage, graph.roots))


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
