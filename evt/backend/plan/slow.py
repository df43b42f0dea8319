"""Names what is slow in a kernel, and why, for `explain`."""

from collections.abc import Iterator

from evt.backend.interface import Interface
from evt.backend.plan.batch_merge import mergeable_strides
from evt.backend.sm90.runs import MAX_RUNS, runs_of
from evt.backend.sm90.tile import BAND
from evt.ir import Graph, Target, nodes
from evt.ir.product import LONGEST_RUN
from evt.ir.spec import VECTOR_BYTES
from evt.ir.tiling import box_of, stretch_of, vector_length
from evt.ir.views import View


def slow_parts(graph: Graph, target: Target, interface: Interface) -> list[str]:
    moves = (sentence for _, sentence in slow_moves(graph, target))
    return list(dict.fromkeys((*slow_main_loop(graph, target), *_batch(graph, interface), *moves)))


def slow_main_loop(graph: Graph, target: Target) -> Iterator[str]:
    runs = runs_of(graph.product)
    if target.family == "sm80" and target.name not in ("sm80", "sm89"):
        yield "The kernel is SM80's, since TMA cannot read a or b as they lie in memory."
    if runs and runs.length < LONGEST_RUN:
        yield (
            f"b comes in runs of {runs.length} columns, so a tile has at most "
            f"{MAX_RUNS * runs.length}. Its parts and pairs lie no multiple of {LONGEST_RUN} apart."
        )
    for _, partial in graph.find(nodes.Partial):
        rows, unit = partial.reduction.block, BAND if target.family == "sm90" else 128
        if rows % unit and partial.reduction.domain is None:
            yield (
                f"Each element goes through the workspace, since blocks of {rows} rows are not "
                f"whole tiles. A multiple of {unit} would be."
            )


def _batch(graph: Graph, interface: Interface) -> Iterator[str]:
    is_shared = graph.product.is_batched and graph.product.shares_b
    if is_shared and mergeable_strides(graph, interface) is None:
        yield (
            "Each batch entry has tiles of its own, since the function tells entries from rows. "
            "For few rows each, call the epilogue itself, or lower it for a two-axis `a`."
        )


def slow_moves(graph: Graph, target: Target) -> Iterator[tuple[nodes.Load | nodes.Store, str]]:
    """Only those with an element for each row and each column count."""
    for node in graph.nodes:
        action = node.action
        if node not in graph.gemm_nodes or not isinstance(action, nodes.Load | nodes.Store):
            continue
        view, spec = action.view, graph.spec_of(action)
        varies = View(view.axes, view.coordinates).variables
        has_lookups = not varies <= set("lmn")
        is_tile = len(varies - {"l"}) > 1 and ("n" in varies or view.lookup_run == 1)
        is_scale = isinstance(action, nodes.Store) and action.width > 2
        stretch = stretch_of(graph, action) if nodes.Access.ROWS in target.loads else None
        has_no_runs = action.access is nodes.Access.ROWS and stretch and stretch.vector == 1
        if not (action.access is nodes.Access.DIRECT or has_no_runs) or not is_tile or is_scale:
            continue
        if spec.dtype.size > 4:
            cause = "its elements have 64 bits"
        elif action.access is nodes.Access.DIRECT and stretch:
            cause = "the other tiles leave it no room in shared memory"
        elif not spec.is_vector_aligned:
            cause = f"it is not aligned to {VECTOR_BYTES} bytes, or may broadcast"
        elif has_lookups:
            cause = "a tensor of indices says where"
        elif target.staged_row_bytes is None:
            cause = "this kernel has a faster way only for plain, row-major matrices"
        elif box_of(graph, action):
            cause = "the other tiles leave it no room in shared memory"
        else:
            cause = "under its view, neighbours in a tile are not neighbours in it"
        if isinstance(action, nodes.Load):
            name, verb = graph.arguments[action.argument].name, "read"
        else:
            name, verb = graph.results[action.result].name, "written"
        unit = "in short runs" if vector_length(view, spec) > 1 else "element by element"
        yield action, f"`{name}` is {verb} {unit}, because {cause}."
