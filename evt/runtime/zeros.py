"""Which part of a new result has to be zeroed, because its kernel may not write all of it."""

from enum import Enum, auto

from evt.ir import Graph
from evt.ir.index import Index
from evt.ir.nodes import Store


class Zeros(Enum):
    NONE = auto()
    TAIL = auto()  # The rows past a grouped product's last offset. The launch clears them.
    ALL = auto()  # The framework fills it before the launch.


def find_zeros(graph: Graph) -> tuple[Zeros, ...]:
    """For each result of a graph in the element form."""
    product = graph.product
    row = Index.of(product.axes[1])
    stores = [store for _, store in graph.find(Store)]
    scattered = {store.result for node, store in graph.find(Store) if node.operands[1:]}

    def zeros_of(result: int) -> Zeros:
        if result in scattered:
            return Zeros.ALL
        own = [store for store in stores if store.result == result]
        if not product.grouped or not any("m" in product.axes_of(x.domain) for x in own):
            return Zeros.NONE
        return Zeros.TAIL if all(x.view.coordinates[:1] == (row,) for x in own) else Zeros.ALL

    return tuple(map(zeros_of, range(len(graph.results))))
