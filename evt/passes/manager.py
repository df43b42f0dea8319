"""Orders passes by what they declare, runs them, and checks the graph in between."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from evt.ir import Form, Graph, Target
from evt.ir.errors import PassError
from evt.ir.verify import verify

Transform = Callable[[Graph, Target], Graph]
Check = Callable[[Graph], bool]


@dataclass(frozen=True, eq=False)
class Pass:
    """A step from one valid graph to another."""

    name: str
    run: Transform
    after: tuple[str, ...] = ()
    before: tuple[str, ...] = ()
    requires: tuple[Check, ...] = ()
    ensures: tuple[Check, ...] = ()
    # What runs in place of `run`, by the name of a target or of its family.
    variants: Mapping[str, Transform] = field(default_factory=dict)
    # It runs where the graph has this form. None is any form.
    takes: Form | None = None
    gives: Form | None = None  # If that is another than it was given.

    def __post_init__(self) -> None:
        for attribute in ("after", "before", "requires", "ensures"):
            given = getattr(self, attribute)
            is_one = isinstance(given, str) or callable(given)
            object.__setattr__(self, attribute, (given,) if is_one else tuple(given))
        if not all(isinstance(form, Form | None) for form in (self.takes, self.gives)):
            raise PassError(f"`takes` and `gives` of pass '{self.name}' must be of evt.ir.Form")
        if self.gives and not self.takes:
            raise PassError(f"pass '{self.name}' has `gives`, so it needs `takes` too")
        # A pass that keeps its form need not say so.
        object.__setattr__(self, "gives", None if self.gives is self.takes else self.gives)

    def for_target(self, target: Target) -> Transform:
        return self.variants.get(target.name) or self.variants.get(target.family, self.run)


class PassManager:
    def __init__(self, passes: Iterable[Pass]) -> None:
        self.passes = _sort(tuple(passes))

    def run(
        self,
        graph: Graph,
        target: Target,
        dump: Callable[[str, Graph], None] | None = None,
        until: Form | None = None,
    ) -> Graph:
        """From the graph's own form on. `dump` is given each pass's name and what it returned."""
        starts = {step.gives: place + 1 for place, step in enumerate(self.passes)}
        for step in self.passes[starts.get(graph.form, 0) : starts[until] if until else None]:
            if step.takes not in (None, graph.form):
                raise PassError(f"pass '{step.name}' does not take the {graph.form.value} form")
            _check(step, "requires", step.requires, graph)
            result = step.for_target(target)(graph, target)
            if not isinstance(result, Graph):
                raise PassError(f"pass '{step.name}' returned {result!r}, not a graph")
            if dump is not None:
                dump(step.name, result)
            if result is not graph or step.gives:
                _verify_after(step, result, step.gives or graph.form)
            _check(step, "ensures", step.ensures, result)
            graph = result
        return graph


def _sort(passes: tuple[Pass, ...]) -> tuple[Pass, ...]:
    """Topologically, and otherwise in the order given."""
    import networkx  # Slow to import.

    for name, count in Counter(step.name for step in passes).items():
        if count > 1:
            raise PassError(f"{count} passes are named '{name}'")
    position = {step.name: index for index, step in enumerate(passes)}
    order = networkx.DiGraph()
    order.add_nodes_from(position)
    for step in passes:
        for other in (*step.after, *step.before):
            if other not in position:
                raise PassError(
                    f"pass '{step.name}' depends on '{other}', which is not among the passes: "
                    + ", ".join(position)
                )
        # Between the pass that gives its form and the one that leaves it.
        changers = [x for x in passes if x.gives and step.takes and x is not step]
        after = *step.after, *(x.name for x in changers if x.gives is step.takes)
        before = *step.before, *(x.name for x in changers if x.takes is step.takes)
        order.add_edges_from((other, step.name) for other in after)
        order.add_edges_from((step.name, other) for other in before)
    try:
        names = networkx.lexicographical_topological_sort(order, key=position.get)
        return tuple(passes[position[name]] for name in names)
    except networkx.NetworkXUnfeasible:
        cycle = [name for name, _ in networkx.find_cycle(order)]
        raise PassError(f"the passes form a cycle: {' -> '.join([*cycle, cycle[0]])}") from None


def _check(step: Pass, promise: str, checks: tuple[Check, ...], graph: Graph) -> None:
    for check in checks:
        if not check(graph):
            name = getattr(check, "__name__", check)
            raise PassError(f"pass '{step.name}' {promise} {name}, which does not hold")


def _verify_after(step: Pass, graph: Graph, form: Form) -> None:
    try:
        verify(graph, form)
    except PassError as error:
        message = f"pass '{step.name}' broke the graph: {error.message}"
        raise PassError(message, error.location) from None
