"""How a view looks from inside a tile: as a plain matrix, as TMA boxes, as rows or as runs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from evt.ir import nodes
from evt.ir.dims import ONE, Dim
from evt.ir.graph import Graph
from evt.ir.index import Index, Var
from evt.ir.spec import Spec
from evt.ir.views import Bound, View

# An epilogue works through its tile in subtiles. Unless a plan checks, their rows divide this.
SUBTILE_ROWS = 128
TMA_MAX_RANK = 5

# Where a subtile or a run starts, and a point's place in it. No size is known to bound the start.
_ROW_BLOCK, _COLUMN_BLOCK = (Index.of(Var(name, Dim.of("#"))) for name in ("#m", "#n"))
ROW, COLUMN = "#row", "#column"


def least_subtile_columns(graph: Graph) -> int:
    """A group of columns that is reduced in place has to lie in one subtile."""
    return max([32, *(action.width for _, action in graph.find(nodes.ReduceGroup))])


def plain_axes(view: View) -> dict[str, int] | None:
    """Which tensor axis each of l, m and n indexes, if the view does no more than that."""
    axes: dict[str, int] = {}
    for axis, coordinate in enumerate(view.coordinates):
        atom = coordinate.atom
        if isinstance(atom, Var) and atom in view.axes and atom.name not in axes:
            axes[atom.name] = axis
        elif coordinate != Index():
            return None
    return None if view.bounds else axes


def column_in_run(length: int) -> Index:
    return Index.of(Var(COLUMN, Dim.of(length)))


def in_runs(view: View, length: int, n_factor: int = 1) -> View:
    """The view with n cut into aligned runs, so that `COLUMN` is a point's place in its run.

    The product's width is taken to be a multiple of `n_factor`.
    """
    sizes = {"n": Dim.of("n") * n_factor} if n_factor > 1 else {}
    return view.substitute({"n": _COLUMN_BLOCK * length + column_in_run(length)}, sizes)


def _cuts_runs(bounds: Iterable[Bound], length: int) -> bool:
    """Whether these bounds of `in_runs` may hold in one part of a run and not in another."""
    return any(
        COLUMN in (index // length if Dim.of(length).divides(limit) else index).variables
        for index, limit in bounds
    )


def varies_in_runs(runs: View, length: int) -> bool:
    """Whether a view of `in_runs` may tell the columns of a run apart."""
    return any(COLUMN in x.variables for x in runs.coordinates) or _cuts_runs(runs.bounds, length)


def are_row_blocks(kept: View, reduced: View, rows: int) -> bool:
    """Whether each aligned block of rows gives one element of `kept`, if m is whole blocks."""
    row = _ROW_BLOCK * rows + Index.of(Var(ROW, Dim.of(rows)))
    outer, inner = (x.substitute({"m": row}, {"m": Dim.of("m") * rows}) for x in (kept, reduced))
    outer = View(kept.axes, outer.coordinates, tuple(bound.coarsest for bound in outer.bounds))
    return inner.variables == {ROW} and ROW not in outer.variables


def first_of_block(view: View, rows: int) -> Bound:
    return Bound(Index.of(view.axes[1]) % rows, ONE)


def steady_run(view: View, longest: int) -> int:
    """The longest aligned run, up to `longest` columns, that has a single source element."""
    length = min(longest, view.lookup_run)
    while length > 1 and "n" in view.variables and varies_in_runs(in_runs(view, length), length):
        length //= 2
    return length


def repeat_width(view: View) -> int:
    """2 if both columns of every pair have the same source element, and otherwise 1."""
    return steady_run(view, 2)


def direct_width(action: nodes.Load | nodes.Store) -> int:
    """How many aligned columns share each element of a direct access."""
    if isinstance(action, nodes.Store):
        return action.width
    return steady_run(action.view, action.view.lookup_run)


def vector_length(view: View, spec: Spec) -> int:
    """How many neighbouring columns are one aligned run in memory, in or out of bounds as one."""
    length = min(spec.alignment, view.lookup_run)
    while length > 1 and spec.unit_axis is not None:
        runs = in_runs(view, length)
        start = runs.along(spec.unit_axis, runs.coordinates[spec.unit_axis] - column_in_run(length))
        is_aligned = start.coordinates[spec.unit_axis] % length == Index()
        # The tensor's own edges cut no aligned run, as its unit axis is whole runs long.
        bounds = tuple(set(runs.bounds) - _edges(runs, spec))
        if is_aligned and not varies_in_runs(View(view.axes, start.coordinates, bounds), length):
            return length
        length //= 2
    return 1


@dataclass(frozen=True)
class Box:
    """A view in TMA's terms: each subtile is one rectangle of the tensor."""

    row_axis: int
    width: int  # Columns of the product for each element along the unit axis.
    # Gives the rectangle's corner, in flat signed coordinates, for a subtile's first point.
    # Where its bounds fail, none of the subtile is in the tensor. TMA clips the other boxes.
    corner: View


# Each configuration that is weighed asks again.
@lru_cache(maxsize=1024)
def box_of(
    graph: Graph,
    action: nodes.Load | nodes.Store,
    columns: int | None = None,
    rows: int = SUBTILE_ROWS,
) -> Box | None:
    """None where TMA cannot move subtiles of this size, by default the narrowest possible."""
    columns = columns or least_subtile_columns(graph)
    view, spec, is_store = action.view, graph.spec_of(action), isinstance(action, nodes.Store)
    any_first_row = graph.product.grouped
    rank = sum(extent != ONE for extent in spec.shape)
    is_fixed = not spec.flexible and spec.default is None and view.variables <= set("lmn")
    if spec.unit_axis is None or not spec.is_vector_aligned or rank > TMA_MAX_RANK or not is_fixed:
        return None

    row, column = Index.of(Var(ROW, Dim.of(rows))), column_in_run(columns)
    rows_apart = 1 if any_first_row else rows
    local = view.substitute(
        {"m": _ROW_BLOCK * rows_apart + row, "n": _COLUMN_BLOCK * columns + column}
    )
    row_axes = [axis for axis, index in enumerate(local.coordinates) if ROW in index.variables]
    width = repeat_width(view)
    if len(row_axes) != 1 or row_axes == [spec.unit_axis] or columns // width < spec.alignment:
        return None
    corner = list(local.coordinates)
    corner[row_axes[0]] -= row
    corner[spec.unit_axis] -= column // width
    if not View(view.axes, tuple(corner)).variables.isdisjoint((ROW, COLUMN)):
        return None

    # A load may start anywhere that is 16-byte aligned. Stored boxes must not overlap where the
    # product ends, so they have to tile the tensor.
    steps = (rows_apart, columns // width) if is_store else (1, spec.alignment)
    starts = (corner[row_axes[0]], corner[spec.unit_axis])
    if any(start % step != Index() for start, step in zip(starts, steps, strict=True)):
        return None
    if any_first_row and is_store and starts[0] != _ROW_BLOCK:
        return None
    whole_n = {"n": Dim.of("n") * graph.n_factor}
    for index, limit in set(local.bounds) - _edges(local, spec):
        bound = Bound(index.substitute({}, whole_n), limit.substitute(whole_n)).coarsest
        if not bound.coordinate.variables.isdisjoint((ROW, COLUMN)):
            return None
    bounds = tuple(bound for bound in view.bounds if is_store or bound not in _edges(view, spec))
    return Box(row_axes[0], width, View(view.axes, view.coordinates, bounds))


class Stretch(NamedTuple):
    """How a row of a subtile lies along a tensor's unit axis."""

    width: int  # Columns of the product for each element.
    step: int  # From one element to the next.
    vector: int  # How many are an aligned run.


@lru_cache(maxsize=1024)
def stretch_of(
    graph: Graph, action: nodes.Load | nodes.Store, columns: int | None = None
) -> Stretch | None:
    """None unless a row's first address, and where the tensor and the product end, say it all."""
    columns = columns or least_subtile_columns(graph)
    view, spec, width = action.view, graph.spec_of(action), repeat_width(action.view)
    is_fixed = not spec.flexible and spec.default is None
    if spec.unit_axis is None or not is_fixed or view.lookup_run < columns:
        return None
    if isinstance(action, nodes.Store) and action.width != width:
        return None

    length, place = columns // width, column_in_run(columns) // width
    inner = tuple(bound for bound in view.bounds if not _is_last_column(graph, bound))
    runs = in_runs(replace(view, bounds=inner), columns, graph.n_factor)
    for step in (1, 2):
        start = runs.coordinates[spec.unit_axis] - place * step
        bounds = set(runs.bounds)
        # A row that starts outside the tensor must not enter it further on.
        if start.is_nonnegative or start % (length * step) == Index():
            bounds -= _edges(runs, spec)
        starts = View(view.axes, runs.along(spec.unit_axis, start).coordinates, tuple(bounds))
        if not varies_in_runs(starts, columns):
            vectors = (x for x in (16, 8, 4, 2) if step == 1 and x <= min(spec.alignment, length))
            return Stretch(width, step, next((x for x in vectors if start % x == Index()), 1))
    return None


def _is_last_column(graph: Graph, bound: Bound) -> bool:
    """Whether it holds just as far as the product reaches."""
    n = Index.of(graph.product.axes[2])
    return any(bound.coordinate == n // x and bound.limit * x == graph.product.n for x in (1, 2))


def _edges(view: View, spec: Spec) -> set[Bound]:
    """The bounds that say no more than that a coordinate lies inside the tensor."""
    return set(map(Bound, view.coordinates, spec.shape))
