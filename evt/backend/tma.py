"""What the kernels of SM90 and SM100 have in common: subtiles, and their buffers."""

from collections.abc import Iterator, Mapping

from evt.backend.config import Config, require
from evt.backend.family import ceil_div
from evt.backend.fit import is_k_major
from evt.backend.visitors.implementations import SharedNeed
from evt.ir import Graph, nodes
from evt.ir.nodes import Access
from evt.ir.product import Product
from evt.ir.tiling import SUBTILE_ROWS, box_of, least_subtile_columns, stretch_of

# A swizzled buffer starts at a multiple of this.
BUFFER_ALIGNMENT = 1024


def element_size(graph: Graph, access: Access) -> int:
    """That of the first tensor with this access, and 0 where there is none."""
    sizes = (x.dtype.size for x in graph.nodes if getattr(x.action, "access", None) is access)
    return next(sizes, 0)


def moves(graph: Graph, *accesses: Access) -> Iterator[nodes.Load | nodes.Store]:
    actions = (node.action for node in graph.nodes)
    return (x for x in actions if isinstance(x, nodes.Load | nodes.Store) and x.access in accesses)


def can_have_subtiles(graph: Graph, columns: int, rows: int = SUBTILE_ROWS) -> bool:
    return (
        columns % least_subtile_columns(graph) == 0
        and all(box_of(graph, action, columns, rows) for action in moves(graph, Access.BOX))
        and all(stretch_of(graph, action, columns) for action in moves(graph, Access.ROWS))
    )


def majors(product: Product) -> tuple[str, ...]:
    """Along which axis a and b are contiguous, as the headers name it."""
    return tuple("K" if is_k_major(*x) else "MN" for x in ((product.a, -1), (product.b, -2)))


def check_subtiles(graph: Graph, tile_columns: int, columns: int, given: Config) -> None:
    least = least_subtile_columns(graph)
    require(
        columns in (32, 64, 128, 256) and can_have_subtiles(graph, columns),
        given,
        f"this function's views and groups work with subtiles of {least} columns, not {columns}",
    )
    require(tile_columns % columns == 0, given, f"a tile's columns must be a multiple of {columns}")


def node_budget(
    needs: Mapping[str, SharedNeed],
    tile: tuple[int, int],
    subtile: tuple[int, int],
    load_stages: int,
    store_stages: int,
) -> dict[str, int]:
    """The bytes of each node that has buffers."""
    elements = subtile[0] * subtile[1]
    # A vector is loaded for a whole tile, as soon as its first subtile has a load stage. It is
    # read until the stage after its last is released.
    vector_buffers = 1 + ceil_div(load_stages, tile[0] * tile[1] // elements)
    # Small buffers are padded where they come before an aligned one, or last.
    is_padded = any(need.loaded or need.stored for need in needs.values())
    unit = BUFFER_ALIGNMENT if is_padded else 16
    budget = {}
    for alias, need in needs.items():
        tiles = int((need.loaded * load_stages + need.stored * store_stages) * elements)
        tiles += need.stored_row * store_stages * subtile[0]
        vectors = (need.row * tile[0] + need.column * tile[1] + need.tile) * vector_buffers
        if tiles or vectors:
            budget[alias] = ceil_div(tiles + vectors, unit) * unit
    return budget
