"""For `fold_views`: the element of a tensor that does not come from the product, at any view.

Such a tensor can be read anywhere, so the view is carried back through its operations until it
arrives at the arguments, and becomes the view of their loads.
"""

from collections.abc import Generator
from dataclasses import replace

from evt.ir import Node, nodes
from evt.ir.dims import ONE, ZERO, Dim
from evt.ir.dtypes import boolean, i32, i64
from evt.ir.errors import FusionError
from evt.ir.graph import MAX_NODES, walk
from evt.ir.index import Index, Var
from evt.ir.tiling import steady_run
from evt.ir.views import Bound, View
from evt.passes.arithmetic import Formula, apply, constant, select
from evt.passes.propagate import cast

# Asks for elements of operands, and is sent them, so that long chains need no recursion.
_Steps = Generator[tuple[Node, View], Node, Node]
_MAX_ATOMS = 200

REDUCED_ARGUMENT = (
    "a reduction of an argument cannot be used inside a tile: "
    "compute it beforehand, and pass it as an argument"
)


def element(like: Node, action: nodes.Action, *operands: Node, name: str | None = None) -> Node:
    """An element-form node that stands for `like`. `name` serves if the user gave it none."""
    return Node(action, operands, like.dtype, (), like.name or name, like.location)


def check_size(node: Node, view: View) -> None:
    """Each reshape that follows a permutation can double the size of a view."""
    indices = (*view.coordinates, *(bound.coordinate for bound in view.bounds))
    if sum(index.size for index in indices) > _MAX_ATOMS:
        raise FusionError(
            "these views are too intricate to fold into an address; do some of them outside",
            node.location,
        )


class Elements:
    def __init__(self) -> None:
        self._known: dict[tuple[Node, View], Node] = {}
        self._lookups: dict[Node, Var] = {}
        self._unchecked: set[Node] = set()  # Loads whose own views do not keep them in bounds.
        self._is_safe: dict[Node, bool] = {}

    def at(self, node: Node, view: View) -> Node:
        """The element of `node` at the view's coordinates. Out of bounds, it is arbitrary."""
        stack = [((node, view), self._steps(node, view))]
        answer = self._known.get((node, view))
        if answer is not None:
            return answer
        while stack:
            request, steps = stack[-1]
            try:
                needed = next(steps) if answer is None else steps.send(answer)
            except StopIteration as finished:
                answer = self._known[request] = finished.value
                stack.pop()
                continue
            check_size(*needed)
            answer = self._known.get(needed)
            if answer is None:
                stack.append((needed, self._steps(*needed)))
            if len(self._known) > 2 * MAX_NODES:
                raise FusionError(f"the views unfold to over {MAX_NODES} nodes", node.location)
        assert answer is not None
        return answer

    def anywhere(self, node: Node, view: View) -> Node | None:
        """As `at`, if its loads can do without the view's bounds. Then pieces can share them."""
        if not view.bounds:
            return None
        value = self.at(node, View(view.axes, view.coordinates))
        for each in walk([value], enter=lambda x: x not in self._is_safe):
            if each not in self._is_safe:
                is_safe = each not in self._unchecked
                self._is_safe[each] = is_safe and all(map(self._is_safe.get, each.operands))
        return value if self._is_safe[value] else None

    def repeated(self, node: Node, view: View) -> Node | None:
        """As `anywhere`, if the bounds would cut it along a new axis, and make a vector a tile."""
        is_widened = view.variables > View(view.axes, view.coordinates).variables
        return self.anywhere(node, view) if is_widened else None

    def lookup(self, index: Node) -> Index:
        """A coordinate that is given by the value of an element."""
        return Index.of(self._lookups.setdefault(index, Var(f"@{len(self._lookups)}", None)))

    def bind_lookups(self, view: View) -> tuple[View, tuple[Node, ...]]:
        """The view with its lookups as `i0`, `i1`, ..., and the operands that those stand for."""
        variables = view.variables
        used = {var.name: node for node, var in self._lookups.items() if var.name in variables}
        if not used:
            return view, ()
        renamed = {name: Index.of(Var(f"i{j}", None)) for j, name in enumerate(used)}
        run = view.lookup_run
        for source in walk(used.values(), enter=lambda x: not isinstance(x.action, nodes.Load)):
            if isinstance(source.action, nodes.Load):
                run = steady_run(source.action.view, run)
            elif source.action == nodes.Coordinate("n"):
                run = 1
        return replace(view.substitute(renamed), lookup_run=run), tuple(used.values())

    def value(self, index: Index) -> Node:
        """An integer expression as nodes."""
        is_small = index.variables <= set("lmn") and not _multiplies(index)
        dtype = i32 if is_small else i64

        def variable(var: Var) -> Formula:
            sources = (node for node, lookup in self._lookups.items() if lookup == var)
            own = Node(nodes.Coordinate(var.name), (), i32, name=var.name)
            return Formula(cast(next(sources, own), dtype))

        def size(dim: Dim) -> Formula:
            number = dim.constant
            return Formula(
                Node(nodes.SizeOf(dim) if number is None else nodes.Constant(number), (), dtype)
            )

        result: Formula = index.compute(variable, size)
        return result.node

    def inside(self, bounds: tuple[Bound, ...]) -> Node:
        """Whether all of `bounds` hold."""
        holds = constant(True, boolean)
        for index, limit in bounds:
            position = self.value(index)
            holds = apply("and", holds, apply("lt", position, self.value(Index.of(limit))))
            if not index.is_nonnegative:
                holds = apply("and", holds, apply("ge", position, constant(0, i32)))
        return holds

    def _steps(self, node: Node, view: View) -> _Steps:
        source = node.operands[0] if node.operands else node
        match action := node.action:
            case nodes.Argument(argument):
                bound, lookups = self.bind_lookups(view.broadcasting(node.shape))
                load = element(node, nodes.Load(argument, bound), *lookups)
                if bound.where(*map(Bound, bound.coordinates, node.shape)).bounds != bound.bounds:
                    self._unchecked.add(load)
                return load
            case nodes.Constant() | nodes.Scalar():
                return element(node, action)
            case nodes.SizeOf():
                return element(node, action, name="size")
            case nodes.Pointwise() | nodes.Cast():
                operands = []
                for operand in node.operands:
                    own = view.broadcasting(operand.shape)
                    operands.append(self.repeated(operand, own) or (yield operand, own))
                return element(node, action, *operands)
            case nodes.Iota(axis):
                return cast(self.value(view.coordinates[axis]), node.dtype)
            case nodes.GroupOf() if view.coordinates == (Index.of(view.axes[1]),):
                return element(node, nodes.Coordinate("l"))
            case nodes.Reshape():
                return (yield source, view.then(View.reshape(node.shape, source.shape)))
            case nodes.Expand():
                return (yield source, view.broadcasting(source.shape))
            case nodes.Permute(order):
                return (yield source, view.then(View.permute(node.shape, order)))
            case nodes.Slice(axis, start, step):
                return (yield source, view.then(View.window(node.shape, axis, start, step)))
            case nodes.Pad(axis, before):
                moved = view.then(View.window(node.shape, axis, -before, 1))
                fill = yield node.operands[1], view.at(())
                return (yield from self._bounded(source, moved, axis, fill))
            case nodes.Gather():
                rank = len(node.operands[1].shape)
                index = yield node.operands[1], view.at(view.coordinates[:rank])
                row = self.lookup(index)
                if isinstance(index.action, nodes.Coordinate):
                    row = Index.of(view.axes["lmn".index(index.action.axis)])
                moved = view.at((row, *view.coordinates[rank:]))
                return (yield from self._bounded(source, moved, 0, constant(0, node.dtype)))
            case nodes.Stack(axis):
                position = self.value(view.coordinates[axis])
                rest = view.at(view.coordinates[:axis] + view.coordinates[axis + 1 :])
                stacked = yield source, rest
                for j, operand in enumerate(node.operands[1:], start=1):
                    is_here = apply("eq", position, constant(j, i32))
                    stacked = select(is_here, (yield operand, rest), stacked)
                return stacked
            case nodes.Concatenate(axis):
                joined, start = constant(0, node.dtype), ZERO
                for part in node.operands:
                    moved = view.then(View.window(node.shape, axis, -start, 1))
                    inside = Bound(moved.coordinates[axis], part.shape[axis])
                    found = yield part, moved.where(inside)
                    joined = (
                        select(self.inside((inside,)), found, joined) if start != ZERO else found
                    )
                    start += part.shape[axis]
                return joined
            case nodes.Reduce():
                raise FusionError(REDUCED_ARGUMENT, node.location)
        raise FusionError(
            "this value is needed for rows or columns other than the tile's own", node.location
        )

    def _bounded(self, source: Node, view: View, axis: int, fill: Node) -> _Steps:
        """The element of `source`, or `fill` where the coordinate along `axis` is outside it."""
        bound = Bound(view.coordinates[axis], source.shape[axis])
        found = yield source, view.where(bound)
        loads_zero = isinstance(found.action, nodes.Load) and str(fill.action) in _ZEROS
        if loads_zero or bound.coordinate.is_below(bound.limit):
            return found
        return select(self.inside((bound,)), found, fill)


_ZEROS = {str(nodes.Constant(zero)) for zero in (False, 0, 0.0)}


def _multiplies(index: Index) -> bool:
    """Whether some part of the expression may outgrow the sizes that it is made of."""
    return any(
        coefficient != ONE or (not isinstance(atom, Var) and _multiplies(atom.dividend))
        for atom, coefficient in index.terms
    )
