"""Chooses the kernels for a C++ project: for each target, one, or those for a range of m."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from evt.backend.emit.bundle import Bundle, Choice, bundle_dispatch, bundle_kernel, bundle_types
from evt.backend.plan.heuristics import assumed_sizes
from evt.backend.plan.planner import Plan
from evt.backend.plan.row_ranges import divide_rows
from evt.backend.stock.header import bundle_stock
from evt.call.prebuild import row_counts
from evt.compiler.lowering import Lowered
from evt.ir import Target
from evt.ir.errors import ArgumentError

# The cost model looks at each m, so planning takes some seconds for this many.
_MOST_COUNTS = 2**17


class Export(NamedTuple):
    """A kernel, with what it takes to choose others of the same function."""

    lowered: Lowered
    plan: Plan
    sizes: Mapping[str, int] | None  # Those of the arrays that it was lowered for.

    def for_target(self, target: Target) -> "Export":
        lowered = self.lowered.traced.lower(self.lowered.specs, target)
        return Export(lowered, self._with_defaults(lowered.best(self.sizes).plan), self.sizes)

    def choice(self, counts: Sequence[int] | None) -> Choice:
        if counts is None:
            return Choice({0: self.plan})
        product, lowered = self.plan.graph.product, self.lowered
        if not (rows := product.l * product.m if product.shares_b else product.m).symbols:
            raise ArgumentError(f"a always has {rows} rows; to choose by m, write m in its spec")
        ranges = divide_rows(lowered.chooser, self.sizes, counts)
        plans = {x: self._with_defaults(lowered.compile(x).plan) for x in set(ranges.values())}
        return Choice({rows: plans[config] for rows, config in ranges.items()}, self.assumed)

    @property
    def assumed(self) -> str:
        """The sizes besides m that a choice depends on, where the specs leave them open."""
        product, sizes = self.plan.graph.product, assumed_sizes(self.sizes)
        dims = {"n": product.n, "k": product.k} | ({} if product.shares_b else {"l": product.l})
        return ", ".join(f"{name} = {x.evaluate(sizes)}" for name, x in dims.items() if x.symbols)

    def _with_defaults(self, plan: Plan) -> Plan:
        return replace(plan, defaults=self.plan.defaults)


def bundle_of(
    exports: Sequence[Export], m: int | Iterable[int] | None, types_only: bool, stock: bool = False
) -> Bundle:
    """`exports` has one for each target."""
    if types_only or stock:
        if len(exports) > 1:
            raise ArgumentError("the types are those of one target; emit each under its own name")
        if m is not None:
            raise ArgumentError("the types leave the tile to your own kernel, so they take no m")
        lowered, plan, _ = exports[0]
        if stock:
            return bundle_stock(plan, lowered.last_element_form(), lowered.traced.options.fast_math)
        return bundle_types(plan)
    counts = None if m is None else row_counts(m, _MOST_COUNTS)
    choices = [export.choice(counts) for export in exports]
    only, *others = (plan for choice in choices for plan in choice.plans.values())
    return bundle_dispatch(choices) if others else bundle_kernel(only)
