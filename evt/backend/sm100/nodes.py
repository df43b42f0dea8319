"""The node implementations in which SM100 differs from SM90.

Its epilogue runs beside the next tile's main loop, so CUTLASS's own loads cost it nothing.
"""

from evt.backend import cpp
from evt.backend.ports import Braces, absent_element, address
from evt.backend.sm90 import nodes as sm90_nodes
from evt.backend.sm90.nodes import STRIDE_TYPES, through_tma, tile_layout
from evt.backend.visitors.implementations import (
    Implementations,
    Move,
    SharedNeed,
    Visitor,
    of_move,
    scalar_broadcasts,
)
from evt.ir import nodes
from evt.ir.nodes import Access


@of_move
def _broadcast(move: Move) -> Visitor:
    _, node, action, port = move
    is_row = action.access is Access.ROW
    # A `bool` stride tells a vector from a single value at launch.
    is_flexible = port.spec.unit_axis in port.spec.flexible
    kinds, order = ["_0", "bool" if is_flexible else "_1"], 1 if is_row else -1
    values: Braces = (), f"{move.stride('n' if is_row else 'm')} != 0" if is_flexible else ()
    return move.visitor(
        f"fusion::Sm90{'Row' if is_row else 'Col'}Broadcast</*Stages=*/0, TileShape, "
        f"{move.element}, {cpp.fragment_type(node.dtype)}, "
        f"cute::Stride<{', '.join(kinds[::order])}, int64_t>, /*Alignment=*/1, "
        f"/*EnableNullptr=*/{str(port.spec.default is not None).lower()}>",
        (address(port), absent_element(port), (*values[::order], move.stride("l"))),
        shared=SharedNeed(column=node.dtype.size * is_row),
    )


@of_move
def _auxiliary(move: Move) -> Visitor:
    (contiguous, strides), kind = tile_layout(move), type(move.action).__name__
    return through_tma(
        move,
        f"evt::sm100::Aux{kind}<Tiling, {move.element}, {STRIDE_TYPES[contiguous]}>",
        (address(move.port), (), strides) if move.is_load else (address(move.port), strides),
    )


IMPLEMENTATIONS: Implementations = {
    **{key: x for key, x in sm90_nodes.IMPLEMENTATIONS.items() if key[1] is not Access.ROWS},
    **scalar_broadcasts("fusion::Sm90ScalarBroadcast"),
    (nodes.Load, Access.ROW): _broadcast,
    (nodes.Load, Access.COLUMN): _broadcast,
    (nodes.Load, Access.TILE): _auxiliary,
    (nodes.Store, Access.TILE): _auxiliary,
}
