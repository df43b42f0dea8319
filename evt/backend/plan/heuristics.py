"""Chooses a configuration: a pure function of the graph, the target and the sizes."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from operator import itemgetter
from typing import NoReturn

from evt.backend.config import Config, MisfitError
from evt.backend.families import FAMILIES
from evt.backend.family import Family, GemmPlan, Problem, Workload, ceil_div
from evt.ir import Graph
from evt.ir.errors import TargetError
from evt.ir.nodes import ReduceGroup
from evt.ir.tiling import least_subtile_columns

# What is assumed of sizes that are not known yet.
_USUAL_SIZES = defaultdict(lambda: 1, m=4096, n=4096, k=4096)
_ABOUT_AS_FAST = 1.02


class Chooser:
    """Among the complete configurations that are worth trying and agree with the user's."""

    def __init__(self, workload: Workload, given: Config) -> None:
        self.workload, self.given = workload, given
        self.family: Family[GemmPlan] = FAMILIES[workload.target.family]
        # With a tile of the user's, the rest does not depend on the sizes: that is one kernel.
        candidates = [given] if given.tile else list(self.family.candidates(workload, given))
        completed = (self.complete(given.over(candidate)) for candidate in candidates)
        plans = {plan.config: plan for plan in completed if plan}
        if not plans:
            self._refuse(candidates)
        # A family may lower what does not fit. Such a plan is only for want of one that fits.
        fewest = min(map(self._conflicts, plans))
        self._plans = [plan for config, plan in plans.items() if self._conflicts(config) == fewest]
        self._estimate = lru_cache(64)(self.family.estimator(self._plans))

    def rank(self, sizes: Mapping[str, int] | None) -> list[Config]:
        """The best for these sizes first. Each runs at any others too."""
        return [plan.config for plan, _ in self._times(sizes)]

    def equals(self, sizes: Mapping[str, int] | None, rows: int = 0) -> tuple[Config, ...]:
        """The best, and then those that are about as fast and give the very same bits.

        Any `rows` take the place of m, or of l * m where a batch shares b.
        """
        (best, least), *_ = times = self._times(sizes, rows)
        close = (plan for plan, time in times if time <= least * _ABOUT_AS_FAST)
        return tuple(plan.config for plan in close if plan.sum_order == best.sum_order)

    def complete(self, config: Config) -> GemmPlan | None:
        """None if it does not work here."""
        with suppress(TargetError):
            return self.family.complete(self.workload, config) if config.tile else None
        return None

    def _times(
        self, sizes: Mapping[str, int] | None, rows: int = 0
    ) -> list[tuple[GemmPlan, float]]:
        times = self._estimate(problem_of(self.workload.graph, assumed_sizes(sizes), rows)).tolist()
        return sorted(zip(self._plans, times, strict=True), key=itemgetter(1))

    def _conflicts(self, config: Config) -> int:
        """How many of the user's fields have another value there."""
        values = config.given()
        return sum(values.get(name, value) != value for name, value in self.given.given().items())

    def _refuse(self, candidates: list[Config]) -> NoReturn:
        """Say why even the smallest cannot work, and blame only the fields that the user gave."""
        graph, target, *_ = self.workload
        width = least_subtile_columns(graph)

        def own_faults(candidate: Config) -> tuple[bool, int, bool]:
            is_wide = candidate.tile and candidate.tile[1] % width == 0
            return not is_wide, self._conflicts(candidate), not self.complete(candidate)

        smallest = min(reversed(candidates), key=own_faults)
        try:
            self.family.complete(self.workload, self.given.over(smallest))
        except MisfitError as error:
            rule = error.rule
        if self.given.given():
            raise MisfitError(self.given, rule)
        if graph.product.decodes:
            raise TargetError(
                f"this function cannot run on weights that are narrower than a: {rule}"
            )
        group = next((node for node, x in graph.find(ReduceGroup) if x.width == width), None)
        advice = "reduce over shorter groups of columns" if group else "load and store fewer tiles"
        raise TargetError(
            f"no tile of {target.name} fits this function: even in the smallest that is wide "
            f"enough, {rule.partition(':')[0]}; {advice}",
            group.location if group else None,
        )


def assumed_sizes(sizes: Mapping[str, int] | None) -> Mapping[str, int]:
    return sizes or _USUAL_SIZES


def problem_of(graph: Graph, sizes: Mapping[str, int], rows: int = 0) -> Problem:
    product = graph.product
    l, m, n, k = (max(x.evaluate(sizes), 1) for x in (product.l, product.m, product.n, product.k))
    if product.shares_b:
        # The launcher runs a batch against one matrix as a single product, where it can.
        l, m = 1, l * m
    m = rows or m
    if product.grouped:
        l = min(l, m)  # The weights of an empty group are not read.
        m //= l
    # Every tile's height is a multiple of 8, so the sizes in between can share one choice.
    return Problem(l, ceil_div(m, 8) * 8, n, k)
