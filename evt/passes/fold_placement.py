"""For `fold_views`: where the elements of a tensor that comes from the product are held.

Such an element exists only in the thread that computed it. So a view moves no data: it changes
which element of the tensor each point (l, m, n) is said to hold.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from evt.ir import Graph, Node, nodes
from evt.ir.dims import ONE, ZERO, Dim, Guard, Shape, volume
from evt.ir.dtypes import i32, i64
from evt.ir.errors import FusionError
from evt.ir.index import Index
from evt.ir.ops import DETACH
from evt.ir.reducers import (
    AMAX,
    AMIN,
    ARGMAX,
    ENTROPY,
    LOGSUMEXP,
    NOWHERE,
    PROD,
    SHIFTED_LOGSUMEXP,
    SPREAD,
    SUM,
)
from evt.ir.tiling import are_row_blocks, column_in_run, first_of_block, in_runs, varies_in_runs
from evt.ir.views import Bound, View
from evt.passes.arithmetic import apply, constant, select
from evt.passes.fold_loads import Elements, element
from evt.passes.propagate import cast

_WHOLE_PAIRS = "to take one column of each pair, the last pair has to be whole"
_WHOLE_BLOCKS = "to reduce blocks of rows, each matrix has to be whole blocks"
# These can reduce their own results.
_BY_PARTS = SUM, PROD, AMAX, AMIN, LOGSUMEXP
_SHORT_PADDING = (
    "the threads that hold a value also write its padding, so the padding must be the shorter; "
    "pad the result outside the epilogue"
)


@dataclass(frozen=True)
class Piece:
    """Some of a tensor's elements. Between them, its pieces hold each element once."""

    value: Node
    # For each point, the coordinates of the element that it holds, if it is in bounds.
    view: View
    # This many neighbouring columns hold the same element.
    width: int = 1
    # After a reduction over whole axes, those that are left. None while still in the GEMM.
    domain: str | None = None

    def moved(self, view: View, shape: Shape) -> "Piece":
        return replace(self, view=view.broadcasting(shape))


def _is_half(piece: Piece) -> bool:
    """Whether one thread holds each element twice, as the two columns of a pair."""
    return piece.width == 2 and piece.domain is None


class Placer:
    """Carries pieces through each operation that is not pointwise."""

    def __init__(self, graph: Graph, elements: Elements, widest_group: int) -> None:
        self.product, self.elements = graph.product, elements
        self.group_widths = [2**power for power in range(1, widest_group.bit_length())]
        self.column = Index.of(self.product.axes[2])
        self.n_factor = graph.n_factor
        self.guards: list[Guard] = []
        # That of the group that holds a whole row, if one does, and whether it is in use yet.
        columns = self.product.n.constant
        self.row_width = next((x for x in self.group_widths if columns and x >= columns), None)
        self.holds_rows = False

    def product_pieces(self, node: Node) -> list[Piece]:
        product, sums = self.product, element(node, node.action)
        plain = product.plain_view(product.axes_of(None))
        if product.pairing is None:
            return [Piece(sums, plain)]
        period = Dim.of(2) if product.pairing.period == product.n else product.pairing.period
        self._require(Guard(product.n, "%", period, node.location))
        self.n_factor = math.lcm(self.n_factor, period.constant or 1)
        halves = [element(node, nodes.Pick(parity), sums) for parity in (0, 1)]
        return [Piece(halves[parity], x, 2) for parity, x in product.pairing.sources(plain)]

    def whole_pairs(self, pieces: list[Piece]) -> list[Piece]:
        """Two halves that lie a fixed distance apart, as the two columns of one piece."""
        if len(pieces) != 2 or not all(map(_is_half, pieces)):
            return pieces
        (first, second), parity = pieces, self.column % 2
        gaps = list(map(Index.__sub__, second.view.coordinates, first.view.coordinates))
        if first.view.bounds != second.view.bounds or any(gap.terms for gap in gaps):
            return pieces
        pairs = zip(first.view.coordinates, gaps, strict=True)
        view = first.view.at(start + parity * gap.offset for start, gap in pairs)
        return [Piece(first.value.derive(nodes.Interleave(), first.value, second.value), view)]

    def slice(self, piece: Piece, node: Node, action: nodes.Slice) -> Piece:
        axis, start, step = action.axis, action.start, action.step
        position, length = piece.view.coordinates[axis], node.shape[axis]
        extent = node.operands[0].shape[axis]
        pair, parity = divmod(start.constant or 0, 2)
        # Both columns of a pair hold what is picked from it, so both have to exist.
        has_partners = Guard(extent, ">=", (length + pair) * 2, node.location, _WHOLE_PAIRS)
        takes_half = (
            (step == 2 or (length == 1 and extent == 2))
            and start.constant is not None
            and not (has_partners.right - extent).is_positive
        )
        if takes_half and self._pairs_up(piece, node, axis):
            self.guards += [has_partners] * (parity == 0)
            half = element(node, nodes.Pick(parity), piece.value, name=("even", "odd")[parity])
            piece = replace(piece, value=half, width=2)
            position = position // 2 - pair
            bounds = [Bound(position, length)]
        else:
            position -= start
            bounds = [Bound(position, length * step), Bound(position % step, ONE)]
            position //= step
        view = piece.view.along(axis, position).where(*(bound.coarsest for bound in bounds))
        return piece.moved(view, node.shape)

    def pad(self, piece: Piece, node: Node, action: nodes.Pad) -> list[Piece]:
        """The first few points along the axis also take on the padding."""
        axis, position = action.axis, piece.view.coordinates[action.axis]
        extent = node.operands[0].shape[axis]
        fill = replace(piece, value=self.elements.at(node.operands[1], piece.view.at(())))
        pieces = [piece.moved(piece.view.along(axis, position + action.before), node.shape)]
        end = action.before + extent
        for start, length in ((ZERO, action.before), (end, node.shape[axis] - end)):
            if length != ZERO:
                self._require(Guard(extent, ">=", length, node.location, _SHORT_PADDING))
                view = piece.view.along(axis, position + start).where(Bound(position, length))
                pieces.append(fill.moved(view, node.shape))
        return pieces

    def stack(self, layers: list[list[Piece]], node: Node, axis: int) -> list[Piece]:
        def layered(piece: Piece, layer: Index) -> Piece:
            old = piece.view.coordinates
            return piece.moved(piece.view.at((*old[:axis], layer, *old[axis:])), node.shape)

        match layers:
            case [[even], [odd]] if _is_half(even) and even == replace(odd, value=even.value):
                both = element(node, nodes.Interleave(), even.value, odd.value)
                return [layered(Piece(both, even.view), self.column % 2)]
        return [layered(x, Index.of(j)) for j, pieces in enumerate(layers) for x in pieces]

    def concatenate(self, parts: list[list[Piece]], node: Node, axis: int) -> list[Piece]:
        if len({piece.domain is None for pieces in parts for piece in pieces}) > 1:
            raise FusionError(
                "one kernel stores a tile, and another what lacks an axis of the product, so they "
                "cannot be joined; return both, with two slices of one tensor as their `out=`",
                node.location,
            )
        joined, start = [], ZERO
        for operand, pieces in zip(node.operands, parts, strict=True):
            for piece in pieces:
                view = piece.view.along(axis, piece.view.coordinates[axis] + start)
                joined.append(replace(piece, view=view))
            start += operand.shape[axis]
        return joined

    def reduce(self, piece: Piece, node: Node, action: nodes.Reduce, feeds_back: bool) -> Piece:
        view, shape = piece.view, node.operands[0].shape
        extents = tuple(shape[axis] for axis in action.axes)
        if volume(extents) == ONE:
            if action.reducer in (ENTROPY, SPREAD):  # Zero, or NaN.
                return replace(piece, value=apply("sub", piece.value, piece.value))
            if action.reducer is SHIFTED_LOGSUMEXP:
                peak = element(node, nodes.Pointwise(DETACH), piece.value)
                return replace(piece, value=apply("sub", piece.value, peak))
            return replace(piece, value=constant(0, i64)) if action.reducer is ARGMAX else piece
        reduced = View(view.axes, tuple(view.coordinates[axis] for axis in action.axes))
        kept = view.broadcasting(node.shape)

        mask = [x for x in view.bounds if x.coordinate.variables & reduced.variables]
        if ZERO not in node.shape:
            # An axis of size 1 has no variable. Sliced to nothing, it still leaves a result.
            mask += [x for x in view.bounds if x.limit == ZERO and not x.coordinate.terms]
        masked = View(view.axes, reduced.coordinates, tuple(mask)).variables
        is_whole = masked == reduced.variables and masked.isdisjoint(
            View(view.axes, kept.coordinates).variables
        )
        if "n" in reduced.variables and action.reducer not in (AMAX, AMIN, ARGMAX):
            reduced = reduced.where(Bound(self.column % piece.width, ONE))  # Count each once.

        unmasked = replace(kept, bounds=tuple(bound for bound in view.bounds if bound not in mask))

        def in_groups(width: int, counted: View, result: View) -> Piece:
            self.holds_rows |= width == self.row_width
            operands = self._reduction_operands(piece, action, counted, extents)
            group = nodes.ReduceGroup(action.reducer, width)
            return Piece(element(node, group, *operands, name=action.reducer.name), result, width)

        if piece.domain is None and (feeds_back or not is_whole):
            # Whole rows are a group too, if they are short and their length is fixed. A narrower
            # group asks less of the tile, but only its own columns get the result.
            row_width = self.row_width if is_whole and reduced.variables == {"n"} else None
            width = (volume(extents).constant or 0) * piece.width
            if not (row_width and self.holds_rows) and self._are_groups(node, kept, reduced, width):
                return in_groups(width, reduced, kept)
            if row_width:
                return in_groups(row_width, reduced.where(*mask), unmasked)

        if self.product.grouped and "m" in reduced.variables:
            raise FusionError(
                "a grouped product's rows are reduced only group by group: write "
                "`zeros.index_add(0, evt.group(acc), x)`, and reduce that over the groups",
                node.location,
            )
        if not is_whole:
            return self._reduce_blocks(piece, node, action, reduced)
        axes = self.product.axes_of(piece.domain)
        over = "".join(axis for axis in axes if axis in reduced.variables)
        whole = nodes.ReduceAxes(action.reducer, over, piece.domain)
        operands = self._reduction_operands(piece, action, reduced.where(*mask), extents)
        value = element(node, whole, *operands, name=action.reducer.name)
        return Piece(value, unmasked, 1 if "n" in over else piece.width, whole.kept(axes))

    def reduce_by_group(self, piece: Piece, node: Node, action: nodes.Reduce) -> Piece:
        (axis,), view = action.axes, piece.view
        group, row, _ = map(Index.of, self.product.axes)
        rest = view.along(axis, Index())
        if view.coordinates[axis] != row or "m" in rest.variables or "l" in (piece.domain or ""):
            raise FusionError(
                "to be reduced by group, a value must have the product's rows, in their order, "
                f"along axis {axis}",
                node.location,
            )
        # A single row is no axis to a value that ignores the product.
        domain = None if piece.domain is None else "m" + piece.domain.removeprefix("m")
        rows = nodes.ReduceAxes(action.reducer, "m", domain, by_group=True)
        value = element(node, rows, piece.value, name=action.reducer.name)
        kept = rows.kept(self.product.axes_of(domain))
        return Piece(value, view.along(axis, group), piece.width, kept)

    def _reduce_blocks(
        self, piece: Piece, node: Node, action: nodes.Reduce, reduced: View
    ) -> Piece:
        """Over aligned blocks of rows. Where they have columns too, those go first."""
        source, view = node.operands[0], piece.view
        across = tuple(x for x in action.axes if "m" not in view.coordinates[x].variables)
        down = tuple(x for x in action.axes if x not in across)
        if down and volume(source.shape[x] for x in across) != ONE and action.reducer in _BY_PARTS:
            shape = tuple(ONE if j in across else x for j, x in enumerate(source.shape))
            first, second = replace(action, axes=across), replace(action, axes=down)
            inner = replace(node, action=first, shape=shape)
            piece = self.reduce(piece, inner, first, feeds_back=False)
            return self.reduce(piece, node.derive(second, inner), second, feeds_back=False)

        extents = tuple(source.shape[axis] for axis in action.axes)
        rows, kept = volume(extents).constant, view.broadcasting(node.shape)
        if not rows or not are_row_blocks(kept, reduced, rows):
            raise FusionError(self._why_no_groups(piece, reduced, extents), node.location)
        self._require(Guard(self.product.m, "%", Dim.of(rows), node.location, _WHOLE_BLOCKS))
        blocks = nodes.ReduceAxes(action.reducer, "m", piece.domain, rows)
        operands = self._reduction_operands(piece, action, reduced, extents)
        value = element(node, blocks, *operands, name=action.reducer.name)
        kept = kept.where(first_of_block(view, rows))
        return Piece(value, kept, piece.width, self.product.axes_of(piece.domain))

    def _reduction_operands(
        self, piece: Piece, action: nodes.Reduce, reduced: View, extents: Shape
    ) -> list[Node]:
        dtype = piece.value.dtype
        operands = [(piece.value, constant(action.reducer.identity_of(dtype), dtype))]
        if action.reducer.with_positions:
            (flat,) = reduced.then(View.reshape(extents, (volume(extents),))).coordinates
            flat = Index() if action.reducer is SPREAD else flat  # It asks only if there is one.
            operands.append((cast(self.elements.value(flat), i32), constant(NOWHERE, i32)))
        inside = self.elements.inside(reduced.bounds)
        return [select(inside, x, other) if reduced.bounds else x for x, other in operands]

    def _are_groups(self, node: Node, kept: View, reduced: View, width: int) -> bool:
        """Whether each aligned run of `width` columns gives one element of the result."""

        def holds(n_factor: int) -> bool:
            outer, inner = (in_runs(x, width, n_factor) for x in (kept, reduced))
            return inner.variables.isdisjoint("lm") and not varies_in_runs(outer, width)

        return width in self.group_widths and self._holds_for_runs(node, holds, width)

    def _why_no_groups(self, piece: Piece, reduced: View, extents: Shape) -> str:
        usable = [width // piece.width for width in self.group_widths if width > piece.width]
        if piece.domain is None and "n" in reduced.variables and volume(extents) not in usable:
            return (
                f"no tile holds groups of {volume(extents)} columns; "
                f"the widths that work here are {', '.join(map(str, usable))}"
            )
        return (
            "this reduction spans parts of several tiles; reduce over whole axes of the product, "
            "over aligned blocks of rows, or over aligned groups of columns, as in "
            "`acc.unflatten(-1, (-1, 128)).amax(-1)`"
        )

    def _pairs_up(self, piece: Piece, node: Node, axis: int) -> bool:
        """Whether neighbours along `axis` are the two columns of a pair, which one thread holds."""

        def holds(n_factor: int) -> bool:
            pairs = in_runs(piece.view, 2, n_factor)
            even = pairs.coordinates[axis] - column_in_run(2)
            return even % 2 == Index() and not varies_in_runs(pairs.along(axis, even), 2)

        return piece.domain is None and piece.width == 1 and self._holds_for_runs(node, holds, 2)

    def _holds_for_runs(self, node: Node, holds: Callable[[int], bool], width: int) -> bool:
        """Given a known factor of n, or else given a new guard that n is whole runs long."""
        if holds(self.n_factor):
            return True
        factor = math.lcm(self.n_factor, width)
        if factor == self.n_factor or not holds(factor):
            return False
        self.guards.append(Guard(self.product.n, "%", Dim.of(factor), node.location))
        return True

    def _require(self, guard: Guard) -> None:
        if not guard.symbols and not guard.holds({}):
            raise FusionError(f"{guard.reason} ({guard})", guard.location)
        self.guards.append(guard)
