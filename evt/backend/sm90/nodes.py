"""The node implementations of SM90. All of them work under both of a tree's hosts."""

from evt.backend import cpp
from evt.backend.interface import Port
from evt.backend.visitors.implementations import (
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
    tensor,
)
from evt.ir import nodes
from evt.ir.nodes import Access, Node
from evt.ir.spec import VECTOR_BYTES
from evt.ir.tiling import box_of, plain_axes
from evt.ir.views import View

# CuTe's strides of a plain matrix, by the axis along which it is contiguous.
STRIDE_TYPES = {"n": "evt::sm90::RowMajor", "m": "evt::sm90::ColumnMajor"}
_VECTOR_AXES = {Access.SCALAR: "l", Access.COLUMN: "m", Access.ROW: "n"}


def tile_layout(port: Port, view: View) -> tuple[str, Braces]:
    """The axis along which a plain matrix is contiguous, and its strides as CuTe takes them."""
    m, n, l = (plain_stride(port, view, name) for name in "mnl")
    if (plain_axes(view) or {})["n"] == port.spec.unit_axis:
        return "n", (m, (), l)
    return "m", ((), n, l)


def tma_alignment(node: Node) -> Alignment:
    # A store may write all of the 16 bytes in which a row ends.
    is_store = isinstance(node.action, nodes.Store)
    return Alignment(VECTOR_BYTES // node.dtype.size, whole_runs=is_store, uses_tma=True)


def tile_buffers(node: Node, width: int = 1) -> SharedNeed:
    size = node.dtype.size / width
    return (
        SharedNeed(loaded=size) if isinstance(node.action, nodes.Load) else SharedNeed(stored=size)
    )


def _accumulator(context: Context, node: Node) -> Visitor:
    return Visitor("Accumulator", "typename Tiling::Sm90AccFetch")


def _vector(context: Context, node: Node) -> Visitor:
    action = memory_action(node)
    port = context.interface.port_of(action)
    assert action.access is not None
    axis, size = _VECTOR_AXES[action.access], max(node.dtype.size, 4)
    return Visitor(
        memory_name(node, port),
        f"evt::sm90::Vector<Tiling, {node.dtype.cpp}, {context.view(node, action.view)}, "
        f"/*kAxis=*/'{axis}'>",
        (tensor(port), absent(port)),
        {"l": SharedNeed(tile=size), "m": SharedNeed(row=size), "n": SharedNeed(column=size)}[axis],
        port,
    )


def _tile(context: Context, node: Node) -> Visitor:
    action = memory_action(node)
    port = context.interface.port_of(action)
    contiguous, _ = tile_layout(port, action.view)
    strides = tuple(plain_stride(port, action.view, name) for name in "lmn")
    extents = tuple(f"args.{x}" if x in context.interface.sizes else "1" for x in "lmn")
    return Visitor(
        memory_name(node, port),
        f"evt::sm90::Tile{type(action).__name__}<Tiling, {node.dtype.cpp}, "
        f"/*kContiguous=*/'{contiguous}'>",
        ((address(port), strides, "sizes"), extents),
        tile_buffers(node),
        port,
        tma_alignment(node),
    )


def _c_or_d(context: Context, node: Node) -> Visitor:
    """The host has the address, and buffers like any tile's. The node only hands values over."""
    action = memory_action(node)
    port = context.interface.port_of(action)
    is_d = action.access is Access.D
    return Visitor(
        memory_name(node, port),
        "evt::Convert<ElementD>" if is_d else "typename Tiling::template Sm90SrcFetch<ElementC>",
        shared=tile_buffers(node),
        port=port,
        alignment=tma_alignment(node),
        is_op=is_d,
    )


def _box(context: Context, node: Node) -> Visitor:
    action = memory_action(node)
    port = context.interface.port_of(action)
    box = box_of(context.graph, action)
    assert box is not None and port.spec.unit_axis is not None
    axes = long_axes(port)
    extents = (dim for axis, dim in enumerate(port.spec.shape) if axis in axes)
    return Visitor(
        memory_name(node, port),
        f"evt::sm90::Box{type(action).__name__}<Tiling, {node.dtype.cpp}, "
        f"{context.view(node, box.corner)}, /*kRowAxis=*/{axes.index(box.row_axis)}, "
        f"/*kColumnAxis=*/{axes.index(port.spec.unit_axis)}, /*kWidth=*/{box.width}>",
        (tensor(port), tuple(cpp.size(dim, "args") for dim in extents)),
        tile_buffers(node, box.width),
        port,
        tma_alignment(node),
    )


IMPLEMENTATIONS: Implementations = {
    **OPS,
    (nodes.Accumulator, None): _accumulator,
    (nodes.Load, Access.SCALAR): _vector,
    (nodes.Load, Access.ROW): _vector,
    (nodes.Load, Access.COLUMN): _vector,
    (nodes.Load, Access.TILE): _tile,
    (nodes.Load, Access.BOX): _box,
    (nodes.Load, Access.C): _c_or_d,
    (nodes.Store, Access.TILE): _tile,
    (nodes.Store, Access.BOX): _box,
    (nodes.Store, Access.D): _c_or_d,
}
