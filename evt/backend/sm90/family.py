"""evt's own warp-specialised Hopper kernel: which configurations it takes, and its C++ names."""

import math
from collections.abc import Hashable

from evt.backend import tma
from evt.backend.config import Config, require
from evt.backend.family import Family, Workload
from evt.backend.sm90 import buffers, cost_model
from evt.backend.sm90.candidates import candidates
from evt.backend.sm90.nodes import IMPLEMENTATIONS
from evt.backend.sm90.tile import (
    BAND,
    Part,
    accumulators,
    needs_pairs,
    promotes,
    subtile_rows,
    swapped_subtile_rows,
    why_not_swapped,
)
from evt.backend.targets import is_k_major
from evt.ir import nodes
from evt.ir.dtypes import f32, i8
from evt.ir.graph import Graph
from evt.ir.product import Product
from evt.ir.tiling import least_subtile_columns

_LEFT_SIZES = (64, 128, 192, 256)
# More accumulators than this leave a thread too few of its registers.
_MAX_ACCUMULATORS = 192
_WGMMA_TYPES = {f32: "tf32", i8: "s8"}


def _complete(workload: Workload, given: Config) -> Config:
    assert given.tile is not None
    graph = workload.graph
    rows, columns, depth = given.tile
    is_swapped = rows not in _LEFT_SIZES if given.swap_operands is None else given.swap_operands
    left = columns if is_swapped else rows
    is_cooperative = left % 128 == 0 and (rows * columns > 128 * 192 or given.stream_k)
    config = Config(
        tile=given.tile,
        fast_accum=bool(given.fast_accum),
        cluster=given.cluster or (1, 1),
        schedule=given.schedule or ("cooperative" if is_cooperative else "pingpong"),
        raster=given.raster,
        panel=given.panel,
        stream_k=bool(given.stream_k),
        swap_operands=is_swapped,
    )
    (_check_swapped if is_swapped else _check_straight)(graph, given)
    require(
        left % (2 * BAND) == 0 or config.schedule == "pingpong",
        given,
        f"a cooperative tile has 128 or 256 {'columns' if is_swapped else 'rows'}",
    )
    size = graph.product.a.dtype.size
    depths = [line // size for line in (64, 128, 256, 512) if line // size <= 256]
    require(depth in depths, given, f"a tile's depth is one of {depths}")
    require(
        accumulators(graph, config) <= _MAX_ACCUMULATORS,
        given,
        "its accumulators do not fit in registers: take a smaller tile",
    )
    require(math.prod(config.cluster or ()) <= 8, given, "a cluster has at most 8 blocks")
    require((config.panel or 0) <= 64, given, "a panel is at most 64 clusters wide")
    require(
        not (config.stream_k and graph.product.grouped),
        given,
        "a grouped product cannot be split along k",
    )
    return buffers.with_buffers(workload, config, given)


def _check_straight(graph: Graph, given: Config) -> None:
    assert given.tile is not None
    rows, columns, _ = given.tile
    require(
        rows in _LEFT_SIZES, given, "without swap_operands, a tile has 64, 128, 192 or 256 rows"
    )
    require(columns <= 256, given, "a tile has at most 256 columns")
    tma.check_subtiles(graph, given.subtile_columns or least_subtile_columns(graph), given)


def _check_swapped(graph: Graph, given: Config) -> None:
    assert given.tile is not None
    rows, columns, _ = given.tile
    # wgmma takes integers in coarser steps.
    step = 16 if graph.product.a.dtype is i8 and rows > 32 else 8
    require(
        rows % step == 0 and rows <= 256 and columns in _LEFT_SIZES,
        given,
        f"a tile has 64, 128, 192 or 256 rows, or with swap_operands that many columns and a "
        f"multiple of {step} rows, up to 256",
    )
    obstacle = why_not_swapped(graph)
    if obstacle is None and swapped_subtile_rows(graph, rows) is None:
        obstacle = "the function's views do not suit such subtiles"
    require(not obstacle, given, f"the operands cannot be swapped, since {obstacle}")
    require(given.subtile_columns in (None, BAND), given, "swapped, a subtile has 64 columns")


def _describe(workload: Workload, config: Config) -> dict[str, object]:
    graph, needs = workload.graph, workload.needs.values()
    product, part = graph.product, Part.of(config)
    order = "SwappedInPairs" if needs_pairs(graph) else "Swapped"
    return {
        "order": order if part.is_swapped else "Straight",
        "width": part.width,
        "subtile_width": subtile_rows(graph, config) if part.is_swapped else config.subtile_columns,
        "load_stages": config.load_stages if any(need.is_loaded for need in needs) else 0,
        "store_stages": config.epilogue_stages if any(need.stored for need in needs) else 0,
        "major_a": "K" if is_k_major(product.a, -1) else "MN",
        "major_b": "K" if is_k_major(product.b, -2) else "MN",
        "multiplier": "MultiplyAndPromote" if promotes(graph, config) else "Multiply",
        **_describe_instruction(product, part.is_swapped),
    }


def _describe_instruction(product: Product, is_swapped: bool) -> dict[str, str]:
    """The end of wgmma's opcode, and its immediate operands."""
    operands = [(product.a, -1), (product.b, -2)][:: -1 if is_swapped else 1]
    types = ".".join(_WGMMA_TYPES.get(spec.dtype, spec.dtype.name) for spec, _ in operands)
    dtype = product.a.dtype
    signs = [] if dtype is i8 else [1, 1]
    transposed = [int(not is_k_major(*operand)) for operand in operands] if dtype.size == 2 else []
    return {
        "types": f"k{32 // dtype.size}.{'s32' if dtype is i8 else 'f32'}.{types}",
        "flags": "".join(f", {flag}" for flag in signs + transposed),
    }


def _sum_order(workload: Workload, config: Config) -> Hashable:
    assert config.tile is not None
    if config.stream_k or workload.graph.find(nodes.Partial):
        return config
    return config.tile[2] if promotes(workload.graph, config) else None


FAMILY = Family(
    "sm90",
    IMPLEMENTATIONS,
    candidates,
    _complete,
    cost_model.estimator,
    buffers.budget,
    _describe,
    _sum_order,
)
