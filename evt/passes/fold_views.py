"""Turns the tensor form into the element form, folding all views into those of loads and stores.

What comes from the product is followed forwards (`fold_placement`), and what it meets is fetched
at the matching coordinates (`fold_loads`). Two values of the product can meet only where one thread
holds both, which is what decides whether a function can be fused.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, permutations
from operator import itemgetter

from evt.ir import Node, Target, nodes
from evt.ir.dims import ONE, Dim, Guard, Shape, format_shape, volume
from evt.ir.dtypes import Kind, i32
from evt.ir.errors import OTHER_TILE, FusionError
from evt.ir.graph import Graph, tile_slices, tile_values, uses_l, walk
from evt.ir.index import Index
from evt.ir.pairing import Pairing
from evt.ir.reducers import AMAX
from evt.ir.sizes import PRODUCT_SIZES
from evt.ir.views import Bound, View
from evt.passes.fold_loads import REDUCED_ARGUMENT, Elements, check_size, element
from evt.passes.fold_placement import Piece, Placer
from evt.passes.propagate import cast

_MAX_PIECES = 128
_MAX_PAIRINGS = 16

_FEEDBACK = (
    "a reduction over rows, or over all columns, cannot feed back into the tile, since other tiles "
    "hold the rest of them. Return the reduction beside the tile, and apply it in the next kernel "
    "(a row's scale passes through a GEMM), or reduce over short groups of columns, as in "
    "`acc.unflatten(-1, (-1, 128))`. A row of up to 128 columns, or 256 on sm90, is one such "
    "group, once a spec or `int(acc.shape[-1])` has fixed its length"
)
_REPEATED = (
    "this would repeat the product's elements along a new axis, but each is computed once. "
    "Give a or b that axis, or return the smaller value and broadcast it afterwards"
)


def fold_views(graph: Graph, target: Target) -> Graph:
    """With b's columns as they are if that works, and else with the first pairing that does."""
    failures: list[tuple[int, FusionError]] = []
    for pairing in chain([None], _pairings(graph) if target.loads_runs else ()):
        paired = replace(graph, product=replace(graph.product, pairing=pairing))
        folder = _Folder(paired, target)
        try:
            for node in graph.nodes:
                folder.visit(node)
        except FusionError as error:
            if pairing is None and error.message != OTHER_TILE:
                raise
            failures.append((graph.nodes.index(node), error))
            continue
        added = (guard for guard in folder.placer.guards if not guard.is_trivial)
        guards = tuple(dict.fromkeys((*graph.guards, *added)))
        return replace(paired, roots=tuple(folder.stores), guards=guards)
    raise max(failures, key=itemgetter(0))[1]


def _pairings(graph: Graph) -> Iterator[Pairing]:
    """Those that the function's slices suggest. The innermost slices are the last."""
    slices, n = tile_slices(graph), graph.product.n
    starts = [start for start, _ in slices[::-1]]
    widths = {width.constant or 0 for _, width in slices} | {n.constant or 0}
    found = [Pairing(n / 2, n)] * (n / 2 in starts)
    for distance in dict.fromkeys(x.constant for x in starts if x.constant):
        periods = sorted(x for x in {2 * distance, *widths} if x >= 2 * distance and x % 2 == 0)
        found += (Pairing(Dim.of(distance), Dim.of(period)) for period in periods)
    yield from list(dict.fromkeys(found))[:_MAX_PAIRINGS]


class _Folder:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.product, self.arguments = graph.product, graph.arguments
        self.elements, self.zeros = Elements(), graph.zeros
        self.placer = Placer(graph, self.elements, target.widest_group)
        self.pieces: dict[Node, list[Piece]] = {}
        self.stores: list[Node] = []
        self.needed_in_tile = set(walk([*tile_values(graph.nodes), *_repeated_values(graph)]))

    def visit(self, node: Node) -> None:
        match node.action:
            case nodes.Accumulator():
                self.pieces[node] = self.placer.product_pieces(node)
            case nodes.Output(result):
                self._store(node, result)
            case nodes.Scatter():
                pass  # Its output stores it.
            case _ if isinstance(node.action, nodes.Reduce) or self._placed_operands(node):
                pieces = list(self._place(node))
                self.pieces[node] = [x for x in pieces if not x.view.is_empty] or pieces[:1]
                if len(self.pieces[node]) > _MAX_PIECES:
                    raise FusionError(
                        f"joining and padding have cut this value into over {_MAX_PIECES} parts, "
                        "and each would need a store of its own",
                        node.location,
                    )
                for piece in self.pieces[node]:
                    check_size(node, piece.view)

    def _placed_operands(self, node: Node) -> list[Node]:
        return [operand for operand in node.operands if operand in self.pieces]

    def _place(self, node: Node) -> Iterator[Piece]:
        source = node.operands[0]
        match action := node.action:
            case nodes.Pointwise() | nodes.Cast():
                yield from self._pointwise(node)
            case nodes.Stack(axis):
                placed = self.pieces[self._placed_operands(node)[0]]
                layers = [self.pieces.get(x) or self._beside(x, placed) for x in node.operands]
                yield from self.placer.stack(layers, node, axis)
            case nodes.Concatenate(axis):
                parts = [self._pieces_of(x, node) for x in node.operands]
                yield from self.placer.concatenate(parts, node, axis)
            case nodes.Reduce():
                first, *others = self.placer.whole_pairs(self._pieces_of(source, node))
                if others:
                    raise FusionError(
                        "reduce the parts of a joined or padded value one by one", node.location
                    )
                if action.by_group:
                    yield self.placer.reduce_by_group(first, node, action)
                else:
                    yield self.placer.reduce(first, node, action, node in self.needed_in_tile)
            case nodes.Expand() if _is_repeated(source, node):
                yield from self._pointwise(node.derive(nodes.Cast(), source))
            case nodes.Reshape() | nodes.Expand():
                inverse = View.reshape(source.shape, node.shape)
                yield from (x.moved(x.view.then(inverse), node.shape) for x in self.pieces[source])
            case nodes.Permute(order):
                for piece in self.pieces[source]:
                    view = piece.view.at(piece.view.coordinates[axis] for axis in order)
                    yield piece.moved(view, node.shape)
            case nodes.Slice():
                yield from (self.placer.slice(x, node, action) for x in self.pieces[source])
            case nodes.Pad() if node.operands[1] not in self.pieces:
                for piece in self.pieces[source]:
                    yield from self.placer.pad(piece, node, action)
            case _:
                raise FusionError(
                    "only arguments can be gathered from, by indices that are arguments too. "
                    "To reorder the product's rows, store them with `evt.scatter`",
                    node.location,
                )

    def _pointwise(self, node: Node) -> list[Piece]:
        """One operand's pieces decide where the result is; the others have to be there too."""
        placed = self._placed_operands(node)
        if len({piece.domain is None for x in placed for piece in self.pieces[x]}) > 1:
            reduced = walk(x for x in placed if self.pieces[x][0].domain is not None)
            is_own = any(isinstance(x.action, nodes.Accumulator) for x in reduced)
            raise FusionError(_FEEDBACK if is_own else REDUCED_ARGUMENT, node.location)
        leaders = [x for x in placed if not _is_repeated(x, node)]
        # A group's reduction is in all of its columns, so it may go where the group itself is.
        for leader in leaders or [x for x in self.pieces if self._is_tile_like(x, node)]:
            joined = [self._join(node, leader, piece) for piece in self.pieces[leader]]
            if all(joined):
                return list(filter(None, joined))
        is_finished = self.pieces[placed[0]][0].domain is not None
        problem = OTHER_TILE if leaders else _FEEDBACK if is_finished else _REPEATED
        raise FusionError(problem, node.location)

    def _is_tile_like(self, other: Node, node: Node) -> bool:
        in_tile = (self.pieces[x][0].domain is None for x in (other, *self._placed_operands(node)))
        return self._have_one_shape(other, node) and all(in_tile)

    def _join(self, node: Node, leader: Node, lead: Piece) -> Piece | None:
        padding = (Index(),) * (len(node.shape) - len(leader.shape))
        view = lead.view.at(padding + lead.view.coordinates) if padding else lead.view
        operands = []
        for operand in node.operands:
            if operand is leader:
                operands.append(lead.value)
            elif operand not in self.pieces:
                operands.append(self._fetch(operand, lead, view.broadcasting(operand.shape)))
            elif found := self._held_at(operand, view.broadcasting(operand.shape)):
                operands.append(found.value if found.domain == lead.domain else _finished(found))
            else:
                return None
        return Piece(element(node, node.action, *operands), view, lead.width, lead.domain)

    def _held_at(self, node: Node, view: View) -> Piece | None:
        for piece in self.pieces[node]:
            if (
                piece.view.coordinates == view.coordinates
                and view.where(*piece.view.bounds) == view
            ):
                return piece
        return None

    def _fetch(self, node: Node, piece: Piece, view: View) -> Node:
        # Pairing doubles the loads, so it is worth reading more to have fewer of them.
        loosely = self.elements.anywhere if self.product.pairing else self.elements.repeated
        value = loosely(node, view) or self.elements.at(node, view)
        if self.product.lacks_group(piece.domain) and uses_l([value]):
            raise FusionError(
                "a row's group is not known after a reduction: apply this before it", node.location
            )
        return value

    def _beside(self, node: Node, pieces: list[Piece]) -> list[Piece]:
        return [replace(piece, value=self._fetch(node, piece, piece.view)) for piece in pieces]

    def _pieces_of(self, node: Node, user: Node) -> list[Piece]:
        """Where `node` is held. One that ignores the product is given a place by its shape."""
        if node in self.pieces:
            return self.pieces[node]
        all_axes, extents_of = self.product.axes_of(None), self.product.extents
        orders = [x for count in range(4) for x in permutations(all_axes[::-1], count)]
        extents = tuple(extent for extent in node.shape if extent != ONE)
        exact = (order[::-1] for order in orders if extents_of(order[::-1]) == extents)
        fitting = (x[::-1] for x in orders if volume(extents_of(x)) == volume(extents))
        axes = next(exact, None) or next(fitting, None)
        if axes is None:
            axes = self._broadcast_axes(node.shape, user)
        if axes is None:
            if twins := [x for x in self.pieces if self._have_one_shape(x, node)]:
                return self._beside(node, self.pieces[twins[-1]])
            raise FusionError(
                f"a value of shape {format_shape(node.shape)} has no place in a product of shape "
                f"{format_shape(self.product.shape)}: compute it outside the epilogue",
                user.location,
            )
        lengths = extents_of(axes) if volume(extents_of(axes)) == volume(extents) else extents
        view = self.product.plain_view(axes).then(View.reshape(lengths, node.shape))
        domain = None if len(axes) == len(all_axes) else "".join(sorted(axes))
        return self._beside(node, [Piece(node, view, domain=domain)])

    def _have_one_shape(self, first: Node, second: Node) -> bool:
        pairs = zip(first.shape, second.shape, strict=False)
        return len(first.shape) == len(second.shape) and all(x - y in self.zeros for x, y in pairs)

    def _broadcast_axes(self, shape: Shape, user: Node) -> tuple[str, ...] | None:
        """Sizes that nothing has tied to the product's are guarded to broadcast against it."""
        all_axes = self.product.axes_of(None)
        pairs = zip(all_axes[::-1], shape[::-1], strict=False)
        sizes = {axis: size for axis, size in pairs if size != ONE}
        axes = tuple(sorted(sizes))
        extents = zip(axes, self.product.extents(axes), strict=True)
        guards = [
            Guard(sizes[axis], "==", extent, user.location, self._why_equal(sizes[axis], axis))
            for axis, extent in extents
        ]
        are_free = (x.is_trivial or x.left.symbol not in (None, *PRODUCT_SIZES) for x in guards)
        if volume(sizes.values()) != volume(shape) or not all(are_free):
            return None
        self.placer.guards += guards
        return axes

    def _why_equal(self, size: Dim, axis: str) -> str:
        owners = (
            f"axis {x.spec.shape.index(size)} of `{x.name}`"
            for x in self.arguments
            if size in x.spec.shape
        )
        return (
            "this value does not come from the product, so compute it outside the epilogue. "
            f"Inside, {next(owners, size)} would have to be as long as the product's {axis}"
        )

    def _store(self, output: Node, result: int) -> None:
        (stored,) = output.operands
        is_scatter = isinstance(stored.action, nodes.Scatter)
        pieces = self._pieces_of(stored.operands[0] if is_scatter else stored, stored)
        reach = _reach_into_each_other(pieces)
        for piece in pieces:
            view = self._scattered(stored, piece) if is_scatter else piece.view
            view, lookups = self.elements.bind_lookups(view)
            if piece.domain is None:
                view = view.within(reach, piece.width)
            action = nodes.Store(result, view, piece.width, piece.domain)
            self.stores.append(element(output, action, piece.value, *lookups))

    def _scattered(self, scatter: Node, piece: Piece) -> View:
        indices = scatter.operands[1]
        if indices in self.pieces:
            raise FusionError("a scatter's indices cannot come from the product", scatter.location)
        view, rank = piece.view, len(indices.shape)
        row = self.elements.lookup(self._fetch(indices, piece, view.at(view.coordinates[:rank])))
        return view.at((row, *view.coordinates[rank:])).where(Bound(row, scatter.shape[0]))


def _is_repeated(operand: Node, node: Node) -> bool:
    """Whether broadcasting to the node's shape adds elements."""
    return sum(size != ONE for size in operand.shape) < sum(size != ONE for size in node.shape)


def _repeated_values(graph: Graph) -> Iterator[Node]:
    """Those that are broadcast along a new axis."""
    for node in graph.nodes:
        if isinstance(node.action, nodes.Pointwise | nodes.Expand):
            yield from (x for x in node.operands if _is_repeated(x, node))


def _are_slabs(pieces: list[Piece]) -> bool:
    """Whether no two pieces share a line of the tensor, but along an axis that tells them apart."""
    return len(pieces) == 1 or any(
        len(set(positions)) == len(pieces) and not any(x.terms for x in positions)
        for positions in zip(*(piece.view.coordinates for piece in pieces), strict=True)
    )


def _reach_into_each_other(pieces: list[Piece]) -> str:
    """The axes along which a run or a box past the product's edge could meet another piece."""
    if _are_slabs(pieces):
        return ""
    along_m = {
        tuple(x if "m" in x.variables else None for x in piece.view.coordinates) for piece in pieces
    }
    has_own_axes = not any(x and "n" in x.variables for indices in along_m for x in indices)
    return "n" if len(along_m) == 1 and has_own_axes else "mn"


def _finished(piece: Piece) -> Node:
    """The value, kept in the workspace, so that a larger phase does not redo it at each point."""
    dtype = piece.value.dtype
    wide = cast(piece.value, i32 if dtype.kind is Kind.BOOL else dtype.wide)
    return cast(element(wide, nodes.ReduceAxes(AMAX, "", piece.domain), wide), dtype)
