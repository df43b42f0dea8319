"""Chooses a configuration: a pure function of the graph, the target and the sizes."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from operator import itemgetter

from evt.backend.config import Config, MisfitError
from evt.backend.families import FAMILIES
from evt.backend.family import Estimator, Family, GemmPlan, Problem, ceil_div
from evt.backend.plan.workload import workload_of
from evt.ir.errors import TargetError
from evt.ir.graph import Graph
from evt.ir.nodes import ReduceGroup
from evt.ir.target import Target
from evt.ir.tiling import least_subtile_columns

# What is assumed of sizes that are not known yet.
_USUAL_SIZES = {"l": 1, "m": 4096, "n": 4096, "k": 4096}
_ABOUT_AS_FAST = 1.02


def rank(
    graph: Graph, target: Target, overrides: Config, sizes: Mapping[str, int] | None
) -> list[Config]:
    """All complete ones that are worth trying and agree with `overrides`, the fastest first."""
    problem = _problem(graph, sizes or _USUAL_SIZES)
    return [plan.config for plan, _ in _estimates(graph, target, overrides, problem)]


def equals(
    graph: Graph, target: Target, overrides: Config, sizes: Mapping[str, int]
) -> tuple[Config, ...]:
    """The best, and then those that are about as fast and give the very same bits."""
    times = _estimates(graph, target, overrides, _problem(graph, sizes))
    best, least = times[0]
    close = takewhile(lambda entry: entry[1] <= least * _ABOUT_AS_FAST, times)
    return tuple(plan.config for plan, _ in close if plan.sum_order == best.sum_order)


@lru_cache(maxsize=64)
def _estimates(
    graph: Graph, target: Target, overrides: Config, problem: Problem
) -> list[tuple[GemmPlan, float]]:
    """From the shortest time on."""
    plans, estimate = _candidates(graph, target, overrides)
    return sorted(zip(plans, estimate(problem).tolist(), strict=True), key=itemgetter(1))


@lru_cache(maxsize=256)
def _candidates(
    graph: Graph, target: Target, overrides: Config
) -> tuple[Sequence[GemmPlan], Estimator]:
    family, workload = FAMILIES[target.family], workload_of(graph, target)
    # With a tile of the user's, the rest does not depend on the sizes: that is one kernel.
    candidates = [overrides] if overrides.tile else list(family.candidates(workload, overrides))
    completed = (_complete(graph, target, overrides, x) for x in candidates)
    plans = list({plan.config: plan for plan in completed if plan}.values())
    if not plans:
        _refuse(graph, target, overrides, candidates)
    return plans, family.estimator(plans)


def _refuse(graph: Graph, target: Target, overrides: Config, candidates: list[Config]) -> None:
    """Say why even the smallest cannot work, and blame only the fields that the user gave."""
    width = least_subtile_columns(graph)
    wide_enough = [x for x in candidates if x.tile and x.tile[1] % width == 0]
    smallest = (wide_enough or candidates)[-1]
    try:
        FAMILIES[target.family].complete(workload_of(graph, target), overrides.over(smallest))
    except MisfitError as error:
        if overrides.given():
            raise MisfitError(overrides, error.rule) from None
        groups = (node for node, group in graph.find(ReduceGroup) if group.width == width)
        group = next(groups, None)
        advice = "reduce over shorter groups of columns" if group else "load and store fewer tiles"
        if _complete(graph, target, Config(fast_accum=True), smallest):
            advice += ", or give up some accuracy of FP8 sums with `fast_accum`"
        raise TargetError(
            f"no tile of {target.name} fits this function: even in the smallest that is wide "
            f"enough, {error.rule.partition(':')[0]}; {advice}",
            group.location if group else None,
        ) from None


def _complete(graph: Graph, target: Target, given: Config, candidate: Config) -> GemmPlan | None:
    """None if it does not work here."""
    family: Family[GemmPlan] = FAMILIES[target.family]
    try:
        return family.complete(workload_of(graph, target), given.over(candidate))
    except TargetError:
        return None


def _problem(graph: Graph, sizes: Mapping[str, int]) -> Problem:
    product = graph.product
    l, m, n, k = (max(x.evaluate(sizes), 1) for x in (product.l, product.m, product.n, product.k))
    if product.grouped:
        m = max(m // l, 1)
    elif len(product.b.shape) == 2:
        # The launcher runs a batch against one matrix as a single product, where it can.
        l, m = 1, l * m
    # Every tile's height is a multiple of 8, so the sizes in between can share one choice.
    return Problem(l, ceil_div(m, 8) * 8, n, k)
