"""What the kernels of SM90 and SM100 have in common: subtiles, C and D, and their buffers."""

from evt.backend.config import Config, require
from evt.backend.families.family import Workload, ceil_div
from evt.backend.targets import is_k_major
from evt.ir import nodes
from evt.ir.graph import Graph
from evt.ir.nodes import Access
from evt.ir.tiling import box_of, least_subtile_columns

# A swizzled buffer starts at a multiple of this.
BUFFER_ALIGNMENT = 1024


def element_size(graph: Graph, access: Access) -> int:
    """That of the first tensor with this access, and 0 where there is none."""
    sizes = (x.dtype.size for x in graph.nodes if getattr(x.action, "access", None) is access)
    return next(sizes, 0)


def shares_buffers(graph: Graph) -> bool:
    """Whether D is staged where C was. For 8-bit types, waiting for the buffer costs more."""
    return element_size(graph, Access.C) == element_size(graph, Access.D) > 1


def can_have_subtiles(graph: Graph, columns: int) -> bool:
    actions = (node.action for node in graph.nodes)
    boxes = (
        x for x in actions if isinstance(x, nodes.Load | nodes.Store) and x.access is Access.BOX
    )
    return columns % least_subtile_columns(graph) == 0 and all(
        box_of(graph, action, columns) for action in boxes
    )


def check_subtiles(graph: Graph, config: Config, given: Config) -> None:
    assert config.tile and config.subtile_columns
    columns, least = config.subtile_columns, least_subtile_columns(graph)
    require(
        columns in (32, 64, 128, 256) and can_have_subtiles(graph, columns),
        given,
        f"this function's views and groups work with subtiles of {least} columns, not {columns}",
    )
    require(
        config.tile[1] % columns == 0, given, f"a tile's columns must be a multiple of {columns}"
    )


def epilogue_budget(
    workload: Workload,
    tile: tuple[int, int],
    subtile: tuple[int, int],
    load_stages: int,
    store_stages: int,
) -> dict[str, int]:
    elements = subtile[0] * subtile[1]
    # A vector is loaded for a whole tile, as soon as its first subtile has a load stage.
    vector_buffers = 1 + ceil_div(load_stages - 1, tile[0] * tile[1] // elements)
    graph = workload.graph
    c = element_size(graph, Access.C) * load_stages
    # Where no result is D, the collective still has a buffer of bytes for it.
    d = 0 if shares_buffers(graph) else (element_size(graph, Access.D) or 1) * store_stages
    budget = {"C and D": (c + d) * elements}
    for alias, need in workload.needs.items():
        buffers = int((need.loaded * load_stages + need.stored * store_stages) * elements)
        if size := buffers + (need.row * tile[0] + need.column * tile[1]) * vector_buffers:
            budget[alias] = size
    # Small buffers are padded where they come before an aligned one, or last.
    is_padded = any(need.loaded or need.stored for need in workload.needs.values())
    unit = BUFFER_ALIGNMENT if is_padded else 16
    return {name: ceil_div(size, unit) * unit for name, size in budget.items()}


def describe_operands(graph: Graph) -> dict[str, object]:
    product = graph.product
    return {
        "stride_a": "KMajor" if is_k_major(product.a, -1) else "MNMajor",
        "stride_b": "KMajor" if is_k_major(product.b, -2) else "MNMajor",
    }
