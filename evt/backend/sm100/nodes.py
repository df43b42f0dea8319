"""The node implementations in which SM100 differs from SM90.

Its epilogue runs beside the next tile's main loop, so CUTLASS's own loads cost it nothing.
"""

from evt.backend import cpp
from evt.backend.sm90 import nodes as sm90_nodes
from evt.backend.sm90.nodes import STRIDE_TYPES, tile_buffers, tile_layout, tma_alignment
from evt.backend.visitors.implementations import (
    Braces,
    Context,
    Implementations,
    SharedNeed,
    Visitor,
    absent_element,
    address,
    memory_action,
    memory_name,
    plain_stride,
    scalar_broadcasts,
)
from evt.ir import nodes
from evt.ir.nodes import Access, Node


def _broadcast(context: Context, node: Node) -> Visitor:
    action = memory_action(node)
    port = context.interface.port_of(action)
    is_row = action.access is Access.ROW
    # A `bool` stride tells a vector from a single value at launch.
    is_flexible = port.spec.unit_axis in port.spec.flexible
    own_stride = plain_stride(port, action.view, "n" if is_row else "m")
    kinds = ["_0", "bool" if is_flexible else "_1"]
    values: list[str | Braces] = [(), f"{own_stride} != 0" if is_flexible else ()]
    order = 1 if is_row else -1
    return Visitor(
        memory_name(node, port),
        f"fusion::Sm90{'Row' if is_row else 'Col'}Broadcast</*Stages=*/0, TileShape, "
        f"{node.dtype.cpp}, {cpp.fragment_type(node.dtype)}, "
        f"cute::Stride<{', '.join(kinds[::order])}, int64_t>, /*Alignment=*/1, "
        f"/*EnableNullptr=*/{str(port.spec.default is not None).lower()}>",
        (
            address(port),
            absent_element(port),
            (*values[::order], plain_stride(port, action.view, "l")),
        ),
        SharedNeed(column=node.dtype.size * is_row),
        port,
    )


def _auxiliary(context: Context, node: Node) -> Visitor:
    action = memory_action(node)
    port = context.interface.port_of(action)
    contiguous, strides = tile_layout(port, action.view)
    layout = STRIDE_TYPES[contiguous]
    is_load = isinstance(action, nodes.Load)
    return Visitor(
        memory_name(node, port),
        f"evt::sm100::Aux{'Load' if is_load else 'Store'}<Tiling, {node.dtype.cpp}, {layout}>",
        (address(port), (), strides) if is_load else (address(port), strides),
        tile_buffers(node),
        port,
        tma_alignment(node),
    )


IMPLEMENTATIONS: Implementations = {
    **sm90_nodes.IMPLEMENTATIONS,
    **scalar_broadcasts("fusion::Sm90ScalarBroadcast"),
    (nodes.Load, Access.ROW): _broadcast,
    (nodes.Load, Access.COLUMN): _broadcast,
    (nodes.Load, Access.TILE): _auxiliary,
    (nodes.Store, Access.TILE): _auxiliary,
}
