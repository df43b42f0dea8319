"""The node implementations of SM90. All of them work under both of a tree's hosts."""

from dataclasses import replace
from typing import Any

from evt.backend import cpp
from evt.backend.ports import Braces, absent, address, long_axes, tensor
from evt.backend.visitors.implementations import (
    OPS,
    Alignment,
    Implementations,
    Move,
    SharedNeed,
    Visitor,
    of_move,
)
from evt.ir import nodes
from evt.ir.nodes import Access
from evt.ir.spec import VECTOR_BYTES
from evt.ir.tiling import box_of, plain_axes, stretch_of

_ROW_ADDRESS_BYTES = 16  # `Stretch` in sm90/rows.hpp.
# CuTe's strides of a plain matrix, by the axis along which it is contiguous.
STRIDE_TYPES = {"n": "evt::sm90::RowMajor", "m": "evt::sm90::ColumnMajor"}
# The axis along which each varies, and for what it has one element in shared memory.
_VECTORS: dict[Access | None, tuple[str, str]] = {
    Access.SCALAR: ("l", "tile"),
    Access.COLUMN: ("m", "row"),
    Access.ROW: ("n", "column"),
}


def tile_layout(move: Move) -> tuple[str, Braces]:
    """The axis along which a plain matrix is contiguous, and its strides as CuTe takes them."""
    m, n, l = map(move.stride, "mnl")
    if (plain_axes(move.action.view) or {})["n"] == move.port.spec.unit_axis:
        return "n", (m, (), l)
    return "m", ((), n, l)


def through_tma(move: Move, cpp_type: str, arguments: Braces = (), width: int = 1) -> Visitor:
    size = move.node.dtype.size
    buffers = SharedNeed(loaded=size / width) if move.is_load else SharedNeed(stored=size / width)
    # A store may write all of the 16 bytes in which a row ends.
    alignment = Alignment(VECTOR_BYTES // size, whole_runs=not move.is_load, uses_tma=True)
    return move.visitor(cpp_type, arguments, shared=buffers, alignment=alignment)


@of_move
def _vector(move: Move) -> Visitor:
    context, node, action, port = move
    (axis, unit), size = _VECTORS[action.access], max(node.dtype.size, 4)
    need: dict[str, Any] = {unit: size}
    return move.visitor(
        f"evt::sm90::Vector<Tiling, {move.element}, {context.view(move, action.view)}, "
        f"/*kAxis=*/'{axis}'>",
        (tensor(port), absent(port)),
        shared=SharedNeed(**need),
    )


@of_move
def _tile(move: Move) -> Visitor:
    extents = tuple(f"args.{x}" if x in move.context.interface.sizes else "1" for x in "lmn")
    return through_tma(
        move,
        f"evt::sm90::Tile{type(move.action).__name__}<Tiling, {move.element}, "
        f"/*kContiguous=*/'{tile_layout(move)[0]}'>",
        ((address(move.port), tuple(map(move.stride, "lmn")), "sizes"), extents),
    )


@of_move
def _c_or_d(move: Move) -> Visitor:
    """The host has the address, and buffers like any tile's. The node only hands values over."""
    if move.is_load:
        return through_tma(move, "typename Tiling::template Sm90SrcFetch<ElementC>")
    return replace(through_tma(move, "evt::Convert<ElementD>"), is_op=True)


@of_move
def _box(move: Move) -> Visitor:
    context, _, action, port = move
    box, axes = box_of(context.graph, action), long_axes(port)
    assert box is not None and port.spec.unit_axis is not None
    return through_tma(
        move,
        f"evt::sm90::Box{type(action).__name__}<Tiling, {move.element}, "
        f"{context.view(move, box.corner)}, /*kRowAxis=*/{axes.index(box.row_axis)}, "
        f"/*kColumnAxis=*/{axes.index(port.spec.unit_axis)}, /*kWidth=*/{box.width}>",
        (tensor(port), tuple(cpp.size(port.spec.shape[axis], "args") for axis in axes)),
        box.width,
    )


@of_move
def _rows(move: Move) -> Visitor:
    context, node, action, port = move
    stretch = stretch_of(context.graph, action)
    assert stretch is not None and port.spec.unit_axis is not None
    width, step, vector = stretch
    size, run = node.dtype.size, 4 if context.graph.product.pairing else 2
    trades = run * size == 4 * width and vector * size == VECTOR_BYTES  # As in sm90/rows.hpp.
    stored = SharedNeed(stored=size / width, stored_row=_ROW_ADDRESS_BYTES, if_swapped=trades)
    return move.visitor(
        f"evt::sm90::{'RowLoad<' if move.is_load else 'RowStore<Tiling, '}{move.element}, "
        f"{context.view(move, action.view)}, /*kVector=*/{vector}, /*kWidth=*/{width}, "
        f"/*kStep=*/{step}>",
        (tensor(port), cpp.size(port.spec.shape[port.spec.unit_axis], "args")),
        shared=SharedNeed() if move.is_load else stored,
        alignment=Alignment(vector, whole_runs=move.is_load),
        is_op=move.is_load,
    )


IMPLEMENTATIONS: Implementations = {
    **OPS,
    (nodes.Accumulator, None): lambda *_: Visitor("Accumulator", "typename Tiling::Sm90AccFetch"),
    (nodes.Load, Access.SCALAR): _vector,
    (nodes.Load, Access.ROW): _vector,
    (nodes.Load, Access.COLUMN): _vector,
    (nodes.Load, Access.TILE): _tile,
    (nodes.Load, Access.BOX): _box,
    (nodes.Load, Access.ROWS): _rows,
    (nodes.Load, Access.C): _c_or_d,
    (nodes.Store, Access.TILE): _tile,
    (nodes.Store, Access.BOX): _box,
    (nodes.Store, Access.ROWS): _rows,
    (nodes.Store, Access.D): _c_or_d,
}
