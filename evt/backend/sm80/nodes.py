"""The node implementations of SM80 and SM89.

CUTLASS's three reductions are not among them. They use atomics, so their sums differ from run to
run, and its scalar sum is 32 times too large. evt's `Partial` serves here as on SM90.
"""

from evt.backend.ports import address
from evt.backend.visitors.implementations import (
    OPS,
    Alignment,
    Implementations,
    Move,
    Visitor,
    of_move,
    scalar_broadcasts,
)
from evt.ir import nodes
from evt.ir.nodes import Access
from evt.ir.spec import VECTOR_BYTES

_RUN = 8  # The columns of a fragment.


def _in_runs(move: Move) -> Alignment:
    return Alignment(min(_RUN, VECTOR_BYTES // move.node.dtype.size), whole_runs=True)


@of_move
def _vector(move: Move) -> Visitor:
    is_row = move.action.access is Access.ROW
    return move.visitor(
        f"visitor::Visitor{'Row' if is_row else 'Col'}Broadcast<ThreadMap, {move.element}, "
        f"cute::Stride<{'_0, _1' if is_row else '_1, _0'}, int64_t>, /*EnableNullptr=*/false>",
        (address(move.port), (), ((), (), move.stride("l"))),
        alignment=_in_runs(move) if is_row else Alignment(),
    )


@of_move
def _auxiliary(move: Move) -> Visitor:
    element, layout = move.element, "cute::Stride<int64_t, _1, int64_t>"
    strides = move.stride("m"), (), move.stride("l")
    if move.is_load:
        kind = f"visitor::VisitorAuxLoad<ThreadMap, {element}, {layout}>"
        # The node only reads, but its pointer is not const.
        arguments = (f"const_cast<{element}*>({address(move.port)})", (), strides)
        return move.visitor(kind, arguments, alignment=_in_runs(move))
    rounding = "cutlass::FloatRoundStyle::round_to_nearest"
    kind = f"visitor::VisitorAuxStore<ThreadMap, {element}, {rounding}, {layout}>"
    return move.visitor(kind, (address(move.port), strides), alignment=_in_runs(move))


IMPLEMENTATIONS: Implementations = {
    **OPS,
    (nodes.Accumulator, None): lambda *_: Visitor("Accumulator", "visitor::VisitorAccFetch"),
    **scalar_broadcasts("visitor::VisitorScalarBroadcast"),
    (nodes.Load, Access.ROW): _vector,
    (nodes.Load, Access.COLUMN): _vector,
    (nodes.Load, Access.TILE): _auxiliary,
    (nodes.Store, Access.TILE): _auxiliary,
}
