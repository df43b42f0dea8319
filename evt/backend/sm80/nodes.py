"""The node implementations of SM80 and SM89.

CUTLASS's three reductions are not among them. They use atomics, so their sums differ from run to
run, and its scalar sum is 32 times too large. evt's `Partial` serves here as on SM90.
"""

from evt.backend.visitors.implementations import (
    OPS,
    Alignment,
    Context,
    Implementations,
    Visitor,
    address,
    memory_action,
    memory_name,
    plain_stride,
    scalar_broadcasts,
)
from evt.ir import nodes
from evt.ir.nodes import Access, Node
from evt.ir.spec import VECTOR_BYTES

_RUN = 8  # The columns of a fragment.


def _in_runs(node: Node) -> Alignment:
    return Alignment(min(_RUN, VECTOR_BYTES // node.dtype.size), whole_runs=True)


def _accumulator(context: Context, node: Node) -> Visitor:
    return Visitor("Accumulator", "visitor::VisitorAccFetch")


def _vector(context: Context, node: Node) -> Visitor:
    action = memory_action(node)
    port = context.interface.port_of(action)
    is_row = action.access is Access.ROW
    return Visitor(
        memory_name(node, port),
        f"visitor::Visitor{'Row' if is_row else 'Col'}Broadcast<ThreadMap, {node.dtype.cpp}, "
        f"cute::Stride<{'_0, _1' if is_row else '_1, _0'}, int64_t>, /*EnableNullptr=*/false>",
        (address(port), (), ((), (), plain_stride(port, action.view, "l"))),
        port=port,
        alignment=_in_runs(node) if is_row else Alignment(),
    )


def _auxiliary(context: Context, node: Node) -> Visitor:
    action = memory_action(node)
    port = context.interface.port_of(action)
    element, layout = node.dtype.cpp, "cute::Stride<int64_t, _1, int64_t>"
    strides = plain_stride(port, action.view, "m"), (), plain_stride(port, action.view, "l")
    if isinstance(action, nodes.Load):
        kind = f"visitor::VisitorAuxLoad<ThreadMap, {element}, {layout}>"
        # The node only reads, but its pointer is not const.
        arguments = (f"const_cast<{element}*>({address(port)})", (), strides)
        return Visitor(
            memory_name(node, port), kind, arguments, port=port, alignment=_in_runs(node)
        )
    rounding = "cutlass::FloatRoundStyle::round_to_nearest"
    kind = f"visitor::VisitorAuxStore<ThreadMap, {element}, {rounding}, {layout}>"
    return Visitor(
        memory_name(node, port), kind, (address(port), strides), port=port, alignment=_in_runs(node)
    )


IMPLEMENTATIONS: Implementations = {
    **OPS,
    (nodes.Accumulator, None): _accumulator,
    **scalar_broadcasts("visitor::VisitorScalarBroadcast"),
    (nodes.Load, Access.ROW): _vector,
    (nodes.Load, Access.COLUMN): _vector,
    (nodes.Load, Access.TILE): _auxiliary,
    (nodes.Store, Access.TILE): _auxiliary,
}
