"""CUTLASS's warp-specialised Hopper kernels."""

from dataclasses import replace

from evt.backend.config import Config, require
from evt.backend.families import sm90_model, tma
from evt.backend.families.family import Family, Workload, ceil_div
from evt.backend.families.sm90_nodes import IMPLEMENTATIONS
from evt.ir.nodes import Access
from evt.ir.tiling import least_subtile_columns

_COLUMNS = (32, 64, 96, 128, 192, 256)
_COLUMNS_FOR_16_BITS = (32, 64, 96, 128, 160, 192, 224, 256)
_MAX_STAGES = 16
# More accumulators than this leave a thread too few of its registers.
_MAX_ACCUMULATORS = 192


def _complete(workload: Workload, given: Config) -> Config:
    assert given.tile is not None
    graph = workload.graph
    rows, columns, depth = given.tile
    size = graph.product.a.dtype.size
    is_cooperative = rows % 128 == 0 and (rows * columns > 128 * 192 or given.stream_k)
    schedule = given.schedule or ("cooperative" if is_cooperative else "pingpong")
    config = Config(
        tile=given.tile,
        stages=given.stages,
        fast_accum=bool(given.fast_accum),
        cluster=given.cluster or (1, 1),
        subtile_columns=given.subtile_columns or _subtile_columns(workload, given.tile, schedule),
        schedule=schedule,
        raster=given.raster,
        panel=given.panel,
        stream_k=bool(given.stream_k),
    )
    assert config.cluster and config.subtile_columns
    subtile_rows = _subtile_rows(config)
    require(rows in (64, 128, 256), given, "a tile has 64, 128 or 256 rows")
    require(rows >= subtile_rows, given, "a cooperative tile has 128 or 256 rows")
    widths = _COLUMNS_FOR_16_BITS if size == 2 else _COLUMNS
    require(columns in widths, given, f"a tile's columns are one of {widths}")
    depths = [line // size for line in (64, 128, 256, 512) if line // size <= 256]
    require(depth in depths, given, f"a tile's depth is one of {depths}")
    require(
        sm90_model.accumulators(workload, config) <= _MAX_ACCUMULATORS,
        given,
        "its accumulators do not fit in registers: take a smaller tile",
    )
    require(
        config.cluster in ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4)),
        given,
        "a cluster has 1, 2 or 4 blocks",
    )
    require(columns % (16 * config.cluster[0]) == 0, given, "the cluster cannot share the columns")
    require((config.panel or 0) <= 64, given, "a panel is at most 64 clusters wide")
    if config.stream_k:
        require(not graph.product.grouped, given, "a grouped product cannot be split along k")
        require(config.schedule == "cooperative", given, "stream-K needs a cooperative tile")
    tma.check_subtiles(graph, config, given)

    subtiles = rows // subtile_rows * (columns // config.subtile_columns)
    options = [
        _with_most_stages(workload, replace(config, load_stages=loads, epilogue_stages=stores))
        for stores in ([given.epilogue_stages] if given.epilogue_stages else (min(subtiles, 2), 1))
        for loads in ([given.load_stages] if given.load_stages else (4, 3, 2))
        if loads > stores or not tma.shares_buffers(graph)
    ]
    require(options, given, "D is staged where C was, so load_stages must exceed epilogue_stages")
    limit = workload.target.shared_memory
    sizes = {option: sum(_budget(workload, option).values()) for option in options}
    fitting = [option for option in options if sizes[option] <= limit]
    require(
        fitting,
        given,
        f"it needs {min(sizes.values())} bytes of shared memory, of {limit}: "
        "take a smaller tile or fewer stages, or load and store fewer tiles",
    )
    require(given.stages != 1, given, "the main loop needs at least 2 stages")
    # The epilogue gives up buffers only where the main loop is short of them.
    return max(fitting, key=lambda option: min(option.stages or 0, 4))


def _subtile_rows(config: Config) -> int:
    return 128 if config.schedule == "cooperative" else 64


def _subtile_columns(workload: Workload, tile: tuple[int, int, int], schedule: str) -> int:
    """Wider where little passes through shared memory, to keep TMA's rows long."""
    graph = workload.graph
    sizes = [max(need.loaded, need.stored) for need in workload.needs.values()]
    sizes += [tma.element_size(graph, Access.C), tma.element_size(graph, Access.D)]
    # For one 16-bit tensor, that pays only in the largest ping-pong tile.
    is_large = schedule == "pingpong" and tile[:2] == (128, 192)
    is_narrow = max(sizes) <= 1 or (is_large and sum(sizes) <= 2)
    is_wide = is_narrow and tile[1] % 64 == 0 and tma.can_have_subtiles(graph, 64)
    return 64 if is_wide else least_subtile_columns(graph)


def _stage_bytes(workload: Workload, config: Config) -> int:
    assert config.tile is not None
    rows, columns, depth = config.tile
    return (rows + columns) * depth * workload.graph.product.a.dtype.size


def _with_most_stages(workload: Workload, config: Config) -> Config:
    rest = sum(_budget(workload, replace(config, stages=None)).values())
    most = (workload.target.shared_memory - rest) // _stage_bytes(workload, config)
    return replace(config, stages=config.stages or min(max(most, 2), _MAX_STAGES))


def _budget(workload: Workload, config: Config) -> dict[str, int]:
    assert config.tile and config.subtile_columns and config.load_stages and config.epilogue_stages
    epilogue = tma.epilogue_budget(
        workload,
        config.tile[:2],
        (_subtile_rows(config), config.subtile_columns),
        config.load_stages,
        config.epilogue_stages,
    )
    used = sum(epilogue.values())
    padding = ceil_div(used + 1, tma.BUFFER_ALIGNMENT) * tma.BUFFER_ALIGNMENT - used
    return {
        "main loop": (config.stages or 0) * _stage_bytes(workload, config),
        **epilogue,
        "barriers and padding": tma.BUFFER_ALIGNMENT + padding,
    }


def _describe(workload: Workload, config: Config) -> dict[str, object]:
    return {
        **tma.describe_operands(workload.graph),
        "subtile": (_subtile_rows(config), config.subtile_columns),
        "loads_scalars": tma.element_size(workload.graph, Access.SCALAR) > 0,
        "promotes": sm90_model.promotes(workload, config),
        "shares_buffers": tma.shares_buffers(workload.graph),
    }


FAMILY = Family(
    "sm90",
    IMPLEMENTATIONS,
    sm90_model.candidates,
    _complete,
    sm90_model.estimate,
    _budget,
    _describe,
)
