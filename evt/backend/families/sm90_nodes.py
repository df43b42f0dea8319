"""The node implementations of SM90, and those in which SM100 differs."""

from evt.backend import cpp
from evt.backend.interface import Port
from evt.backend.visitors import (
    OPS,
    Alignment,
    Braces,
    Context,
    Implementations,
    SharedNeed,
    Visitor,
    absent,
    address,
    long_axes,
    memory_action,
    memory_name,
    plain_stride,
    scalar_broadcasts,
    tensor,
)
from evt.ir import nodes
from evt.ir.nodes import Access, Node
from evt.ir.spec import VECTOR_BYTES
from evt.ir.tiling import box_of, plain_axes
from evt.ir.views import View


def tile_layout(port: Port, view: View) -> tuple[str, Braces]:
    """A plain matrix's type of stride, and its value."""
    m, n, l = (plain_stride(port, view, name) for name in "mnl")
    if (plain_axes(view) or {})["n"] == port.spec.unit_axis:
        return "evt::sm90::RowMajor", (m, (), l)
    return "evt::sm90::ColumnMajor", ((), n, l)


def _for_tma(node: Node) -> Alignment:
    # A store may write all of the 16 bytes in which a row ends.
    is_store = isinstance(node.action, nodes.Store)
    return Alignment(VECTOR_BYTES // node.dtype.size, whole_runs=is_store, uses_tma=True)


def _buffers(node: Node, width: int = 1) -> SharedNeed:
    size = node.dtype.size / width
    return (
        SharedNeed(loaded=size) if isinstance(node.action, nodes.Load) else SharedNeed(stored=size)
    )


def _accumulator(context: Context, node: Node) -> Visitor:
    return Visitor("Accumulator", "fusion::Sm90AccFetch")


def _vector(context: Context, node: Node) -> Visitor:
    action = memory_action(node)
    port = context.interface.port_of(action)
    is_row, size = action.access is Access.ROW, max(node.dtype.size, 4)
    return Visitor(
        memory_name(node, port),
        f"evt::sm90::Vector<Tiling, {node.dtype.cpp}, {context.view(port, action.view)}, "
        f"/*kAxis=*/'{'n' if is_row else 'm'}'>",
        (tensor(port), absent(port)),
        SharedNeed(column=size) if is_row else SharedNeed(row=size),
        port,
    )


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
        (address(port), absent(port), (*values[::order], plain_stride(port, action.view, "l"))),
        SharedNeed(column=node.dtype.size * is_row),
        port,
    )


def _auxiliary(context: Context, node: Node) -> Visitor:
    action = memory_action(node)
    port = context.interface.port_of(action)
    layout, strides = tile_layout(port, action.view)
    is_load = isinstance(action, nodes.Load)
    return Visitor(
        memory_name(node, port),
        f"evt::sm90::Aux{'Load' if is_load else 'Store'}<Tiling, {node.dtype.cpp}, {layout}>",
        (address(port), (), strides) if is_load else (address(port), strides),
        _buffers(node),
        port,
        _for_tma(node),
    )


def _c_or_d(context: Context, node: Node) -> Visitor:
    """The collective has the address and the buffers. The node only hands values over."""
    action = memory_action(node)
    port = context.interface.port_of(action)
    is_d = action.access is Access.D
    return Visitor(
        memory_name(node, port),
        "evt::Convert<ElementD>" if is_d else "fusion::Sm90SrcFetch<ElementC>",
        port=port,
        alignment=_for_tma(node),
        is_op=is_d,
    )


def _box(context: Context, node: Node) -> Visitor:
    action = memory_action(node)
    port = context.interface.port_of(action)
    box = box_of(context.graph, action)
    assert box is not None
    axes = long_axes(port)
    extents = (dim for axis, dim in enumerate(port.spec.shape) if axis in axes)
    return Visitor(
        memory_name(node, port),
        f"evt::sm90::Box{type(action).__name__}<Tiling, {node.dtype.cpp}, "
        f"{context.view(port, box.corner)}, /*kRowAxis=*/{axes.index(box.row_axis)}, "
        f"/*kWidth=*/{box.width}>",
        (tensor(port), tuple(cpp.size(dim, "args") for dim in extents)),
        _buffers(node, box.width),
        port,
        _for_tma(node),
    )


IMPLEMENTATIONS: Implementations = {
    **OPS,
    (nodes.Accumulator, None): _accumulator,
    **scalar_broadcasts("fusion::Sm90ScalarBroadcast"),
    (nodes.Load, Access.ROW): _vector,
    (nodes.Load, Access.COLUMN): _vector,
    (nodes.Load, Access.TILE): _auxiliary,
    (nodes.Load, Access.BOX): _box,
    (nodes.Load, Access.C): _c_or_d,
    (nodes.Store, Access.TILE): _auxiliary,
    (nodes.Store, Access.BOX): _box,
    (nodes.Store, Access.D): _c_or_d,
}

# SM100's epilogue runs beside the next tile's main loop, so CUTLASS's broadcasts cost it nothing.
SM100_IMPLEMENTATIONS: Implementations = {
    **IMPLEMENTATIONS,
    (nodes.Load, Access.ROW): _broadcast,
    (nodes.Load, Access.COLUMN): _broadcast,
}
