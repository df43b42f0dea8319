"""Joins the visitors: into one tree if that can be, or else into a topological visitor."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from evt.backend.names import Scope
from evt.backend.stock.visitor import Visitor, refusal
from evt.ir import Node
from evt.ir.dtypes import DType, Kind, f32, i32

# With fewer operands, SM90's visitors lay out the workspace in one way and clear it in another.
_SAFE_STEPS = 5
# With two, a topological visitor does not compile: `cute::repeat<1>` makes no tuple.
_LEAST_STEPS = 3


class Step(NamedTuple):
    """A tree if it has no edges. Otherwise a lone node, whose operands are these earlier steps."""

    visitor: Visitor
    edges: tuple[int, ...] = ()


class Tree:
    def __init__(
        self,
        sinks: Sequence[Visitor],
        blamed: Node,
        make_filler: Callable[[], Visitor],
        shares_workspace: bool,
    ) -> None:
        """A filler does nothing."""
        self.visitors = _in_order(sinks)
        self.steps = _steps(self.visitors, sinks)
        least = _SAFE_STEPS if shares_workspace else _LEAST_STEPS
        if 1 < len(self.steps) < least:
            filler = make_filler()
            self.steps[-1:-1] = [Step(filler)] * (least - len(self.steps))
            self.visitors.append(filler)
        self.shared_type = _shared_type(self.steps, blamed)

        types, variables = Scope(separator=""), Scope()
        # Visitors that are alike in every way share a name.
        alike: dict[tuple[str, str, str], Visitor] = {}
        first = {x: alike.setdefault((x.name, x.type, repr(x.arguments)), x) for x in self.visitors}
        aliases = {x: types.claim(x.name) for x in alike.values()}
        self.declared = list(alike.values())
        self.aliases = {x: aliases[first[x]] for x in self.visitors}
        names = {x: variables.claim(_variable_name(name)) for x, name in aliases.items()}
        self.variables = {x: names[first[x]] for x in self.visitors}

    def type_of(self, step: Step, template: str) -> str:
        visitor, alias = step.visitor, self.aliases[step.visitor]
        if step.edges or not visitor.operands:
            return alias
        operands = (self.type_of(Step(x), template) for x in visitor.operands)
        return f"{template}<{alias}, {', '.join(operands)}>"

    def arguments_of(self, step: Step) -> str:
        """A tree takes its operands' first, and then its root's."""
        visitor = step.visitor
        own = self.variables[visitor] if visitor.arguments else f"/*{self.aliases[visitor]}*/ {{}}"
        if step.edges or not visitor.operands:
            return own
        return f"{{{', '.join(self.arguments_of(Step(x)) for x in visitor.operands)}, {own}}}"


def _in_order(roots: Iterable[Visitor], found: dict[Visitor, None] | None = None) -> list[Visitor]:
    """Each after its operands."""
    found = {} if found is None else found
    for visitor in roots:
        if visitor not in found:
            _in_order(visitor.operands, found)
            found[visitor] = None
    return list(found)


def _steps(visitors: Sequence[Visitor], sinks: Sequence[Visitor]) -> list[Step]:
    """A tree takes no edges. So what follows a shared value is a step, and so are its operands."""
    uses = Counter(operand for visitor in visitors for operand in visitor.operands)
    steps: list[Step] = []
    places: dict[Visitor, int] = {}
    joined: set[Visitor] = set()  # Those that only an edge can reach.

    def place(step: Step) -> int:
        if step.visitor not in places:
            places[step.visitor] = len(steps)
            steps.append(step)
        return places[step.visitor]

    for visitor in visitors:
        has_edges = not joined.isdisjoint(visitor.operands)
        if has_edges or visitor in sinks or (uses[visitor] > 1 and not visitor.is_cheap):
            place(Step(visitor, tuple(place(Step(x)) for x in visitor.operands if has_edges)))
            joined.add(visitor)
    return steps


def _shared_type(steps: Sequence[Step], blamed: Node) -> DType:
    """A topological visitor converts whatever goes along an edge to one type."""
    edges = [(steps[x].visitor, step.visitor) for step in steps for x in step.edges]
    # An integer that comes from a float, or is about to become one, loses nothing.
    if not any(x.gives is i32 and f32 not in (x.takes, user.takes) for x, user in edges):
        return f32
    if any(x.gives and x.gives.kind is Kind.FLOAT for x, _ in edges):
        raise refusal(
            blamed,
            "a value is used twice, which takes a topological visitor, and that would hold 32-bit "
            "integers as floats",
        )
    return i32


def _variable_name(alias: str) -> str:
    return re.sub(r"(?<=.)([A-Z])", r"_\1", alias).lower()
