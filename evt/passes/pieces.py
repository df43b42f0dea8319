"""For `fold_views`: where the elements of a tensor that comes from the product are held.

Such an element exists only in the thread that computed it. So a view moves no data: it changes
which element of the tensor each point (l, m, n) is said to hold.
"""

from dataclasses import dataclass, replace

from evt.ir import nodes
from evt.ir.dims import ONE, ZERO, Dim, Guard, Shape, volume
from evt.ir.dtypes import i32
from evt.ir.errors import FusionError
from evt.ir.graph import Product
from evt.ir.index import Index
from evt.ir.nodes import Node
from evt.ir.reducers import AMAX, AMIN, ARGMAX, NOWHERE
from evt.ir.tiling import COLUMN, column_in_run, in_runs
from evt.ir.views import Bound, View
from evt.passes.elements import Elements, constant, element, select
from evt.passes.propagate import cast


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


class Placer:
    """Carries pieces through each operation that is not pointwise."""

    def __init__(self, product: Product, elements: Elements, widest_group: int) -> None:
        self.product, self.elements, self.widest_group = product, elements, widest_group
        self.column = Index.of(product.axes[2])
        self.guards: list[Guard] = []

    def domain_axes(self, domain: str | None) -> str:
        return ("lmn" if self.product.is_batched else "mn") if domain is None else domain

    def slice(self, piece: Piece, node: Node, action: nodes.Slice) -> Piece:
        axis, start, step = action.axis, action.start, action.step
        position, length = piece.view.coordinates[axis], node.shape[axis]
        takes_half = step == 2 or (length == 1 and node.operands[0].shape[axis] == 2)
        if takes_half and start.constant is not None and self._pairs_up(piece, axis):
            pair, parity = divmod(start.constant, 2)
            half = element(node, nodes.Pick(parity), piece.value, name=("even", "odd")[parity])
            piece = replace(piece, value=half, width=2)
            position = position // 2 - pair
            bounds = [Bound(position, length)]
        else:
            position -= start
            bounds = [Bound(position, length * step), Bound(position % step, ONE)]
            position //= step
        return piece.moved(piece.view.along(axis, position).where(*bounds), node.shape)

    def pad(self, piece: Piece, node: Node, action: nodes.Pad) -> list[Piece]:
        """The first few points along the axis also take on the padding."""
        axis, position = action.axis, piece.view.coordinates[action.axis]
        extent = node.operands[0].shape[axis]
        fill = replace(piece, value=self.elements.at(node.operands[1], piece.view.at(())))
        pieces = [piece.moved(piece.view.along(axis, position + action.before), node.shape)]
        end = action.before + extent
        for start, length in ((ZERO, action.before), (end, node.shape[axis] - end)):
            if length != ZERO:
                self._require(Guard(extent, ">=", length), node, "the padding must be the shorter")
                view = piece.view.along(axis, position + start).where(Bound(position, length))
                pieces.append(fill.moved(view, node.shape))
        return pieces

    def stack(self, layers: list[list[Piece]], node: Node, axis: int) -> list[Piece]:
        def layered(piece: Piece, layer: Index) -> Piece:
            old = piece.view.coordinates
            return piece.moved(piece.view.at((*old[:axis], layer, *old[axis:])), node.shape)

        match layers:
            case [[even], [odd]] if even.width == 2 and even == replace(odd, value=even.value):
                both = element(node, nodes.Interleave(), even.value, odd.value)
                return [layered(Piece(both, even.view), self.column % 2)]
        return [layered(x, Index.of(j)) for j, pieces in enumerate(layers) for x in pieces]

    def reduce(self, piece: Piece, node: Node, action: nodes.Reduce) -> Piece:
        view, shape = piece.view, node.operands[0].shape
        reduced = View(view.axes, tuple(view.coordinates[axis] for axis in action.axes))
        extents = tuple(shape[axis] for axis in action.axes)
        kept = View(view.axes, view.broadcasting(node.shape).coordinates)

        mask = [x for x in view.bounds if x.coordinate.variables & reduced.variables]
        masked = View(view.axes, reduced.coordinates, tuple(mask)).variables
        is_whole = masked == reduced.variables and masked.isdisjoint(kept.variables)
        if not is_whole:
            mask = []
        kept = kept.where(*(bound for bound in view.bounds if bound not in mask))
        if "n" in reduced.variables and action.reducer not in (AMAX, AMIN, ARGMAX):
            mask.append(Bound(self.column % piece.width, ONE))  # Count each element once.
        operands = self._reduction_operands(piece, action, reduced.where(*mask), extents)

        if not is_whole:
            width = self._group_width(piece, node, kept, reduced, extents)
            group = nodes.ReduceGroup(action.reducer, width)
            return Piece(element(node, group, *operands, name=action.reducer.name), kept, width)
        if self.product.grouped and "m" in reduced.variables:
            raise FusionError(
                "a grouped product cannot be reduced over its rows: "
                "return the per-row values, and reduce those",
                node.location,
            )
        axes = self.domain_axes(piece.domain)
        over = "".join(axis for axis in axes if axis in reduced.variables)
        whole = nodes.ReduceAxes(action.reducer, over, piece.domain)
        value = element(node, whole, *operands, name=action.reducer.name)
        left = "".join(axis for axis in axes if axis not in over)
        return Piece(value, kept, 1 if "n" in over else piece.width, left)

    def _reduction_operands(
        self, piece: Piece, action: nodes.Reduce, reduced: View, extents: Shape
    ) -> list[Node]:
        dtype = piece.value.dtype
        operands = [(piece.value, constant(action.reducer.identity_of(dtype), dtype))]
        if action.reducer is ARGMAX:
            (flat,) = reduced.then(View.reshape(extents, (volume(extents),))).coordinates
            operands.append((cast(self.elements.value(flat), i32), constant(NOWHERE, i32)))
        inside = self.elements.inside(reduced.bounds)
        return [select(inside, x, other) if reduced.bounds else x for x, other in operands]

    def _group_width(
        self, piece: Piece, node: Node, kept: View, reduced: View, extents: Shape
    ) -> int:
        widths = [2**power for power in range(1, self.widest_group.bit_length())]
        width = (volume(extents).constant or 0) * piece.width
        if piece.domain is None and "n" in reduced.variables and width not in widths:
            usable = ", ".join(str(w // piece.width) for w in widths if w > piece.width)
            raise FusionError(
                f"no tile holds groups of {volume(extents)} columns; "
                f"the widths that work here are {usable}",
                node.location,
            )
        if piece.domain is None and "n" in reduced.variables:
            for n_is_multiple in (False, True):
                outer, inner = (
                    in_runs(x, width, n_is_multiple=n_is_multiple) for x in (kept, reduced)
                )
                if COLUMN not in outer.variables and inner.variables <= {COLUMN}:
                    return self._assume_multiple(width) if n_is_multiple else width
        raise FusionError(
            "this reduction spans parts of several tiles; reduce over whole axes of the product, "
            "or over aligned groups of columns, as in `acc.unflatten(-1, (-1, 128)).amax(-1)`",
            node.location,
        )

    def _pairs_up(self, piece: Piece, axis: int) -> bool:
        """Whether neighbours along `axis` are the two columns of a pair, which one thread holds."""
        if piece.domain is not None or piece.width != 1:
            return False
        for n_is_multiple in (False, True):
            pairs = in_runs(piece.view, 2, n_is_multiple=n_is_multiple)
            even = pairs.coordinates[axis] - column_in_run(2)
            # A bound with an even limit cuts no pair in two.
            bounds = (
                Bound(index // 2, limit) if self._is_even(limit) else Bound(index, limit)
                for index, limit in pairs.bounds
            )
            rest = View(pairs.axes, pairs.along(axis, even).coordinates, tuple(bounds))
            if even % 2 == Index() and COLUMN not in rest.variables:
                return bool(self._assume_multiple(2)) if n_is_multiple else True
        return False

    @staticmethod
    def _is_even(size: Dim) -> bool:
        return Dim.of(2).divides(size)

    def _assume_multiple(self, width: int) -> int:
        self.guards.append(Guard(self.product.n, "%", Dim.of(width)))
        return width

    def _require(self, guard: Guard, node: Node, rule: str) -> None:
        if not guard.symbols and not guard.holds({}):
            raise FusionError(f"{rule}: {guard}", node.location)
        self.guards.append(guard)
