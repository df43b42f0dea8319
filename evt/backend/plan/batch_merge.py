"""When a batch of products against one matrix can run as a single, taller product.

A batch of short matrices would leave most of each tile empty. Whether the rows of all entries lie
evenly spaced is known only at launch, so the launcher decides, by the conditions given here.
"""

from typing import NamedTuple

from evt.backend.interface import Interface, Port
from evt.backend.ports import stride
from evt.ir import Graph, nodes
from evt.ir.dims import ONE, Dim
from evt.ir.tiling import plain_axes
from evt.ir.variants import Scaled

_ROW_AXES = {"l", "m"}


class RowStrides(NamedTuple):
    """A tensor's strides along l and along m, as C++."""

    batch: str
    row: str


def mergeable_strides(graph: Graph, interface: Interface) -> list[RowStrides] | None:
    """The strides of every tensor that has rows. None if the function tells l from m."""
    product = graph.product
    a = interface.a
    if product.a.shape[:-1] != (Dim.of("l"), Dim.of("m")) or product.a.unit_axis != 2:
        return None
    if product.b.shape[:-2] not in ((), (ONE,)):
        return None
    found: dict[Port, RowStrides] = {a: RowStrides(stride(a, 0), stride(a, 1))}
    for port in (x for x in interface.operands if x.parameter.name == "a.scales"):
        if Scaled("a", lines=1) not in product.variants:
            return None
        found[port] = RowStrides(stride(port, 0), stride(port, 1))
    for node in graph.nodes:
        match action := node.action:
            case nodes.Load() | nodes.Store():
                port, axes = interface.port_of(action), plain_axes(action.view)
                if action.view.symbols & _ROW_AXES:
                    return None
                if action.view.variables.isdisjoint(_ROW_AXES):
                    continue
                if axes is None or not axes.keys() >= _ROW_AXES:
                    return None
                strides = RowStrides(stride(port, axes["l"]), stride(port, axes["m"]))
                if found.setdefault(port, strides) != strides or port.spec.flexible:
                    return None
            case nodes.Partial(_, reduction) if len(_ROW_AXES.intersection(reduction.axes)) == 1:
                return None
            case nodes.Phase(domain) if domain and len(_ROW_AXES.intersection(domain)) == 1:
                return None
            case nodes.Coordinate(axis) if axis in _ROW_AXES:
                return None
            case nodes.SizeOf(size) if size.symbols & _ROW_AXES:
                return None
    return list(found.values())
