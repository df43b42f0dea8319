"""What a family of kernels provides."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from evt.backend.config import Config
from evt.backend.visitors.implementations import Implementations, SharedNeed
from evt.ir.graph import Graph
from evt.ir.target import Target

Size = TypeVar("Size")


class Workload(NamedTuple):
    """What a configuration has to suit."""

    graph: Graph
    target: Target
    needs: Mapping[str, SharedNeed]  # Those of the GEMM's nodes, by alias.
    instructions: int  # About how many the epilogue takes for each element of the product.


class Problem(NamedTuple):
    l: int
    m: Any  # A number, or a column of them.
    n: int
    k: int


# Guesses at the times of some configurations, good only for comparing them: a row for each m.
Estimator = Callable[[Problem], Any]


@dataclass(frozen=True)
class Family:
    name: str
    implementations: Implementations
    # The configurations worth trying beside the user's fields, each with at least a tile.
    candidates: Callable[[Workload, Config], Iterable[Config]]
    # Fills in a configuration, or raises a `TargetError` that says why it cannot work.
    complete: Callable[[Workload, Config], Config]
    # For complete configurations.
    estimator: Callable[[Workload, Sequence[Config]], Estimator]
    # Bytes of shared memory, by what they are for. Their sum is at least what the kernel takes.
    budget: Callable[[Workload, Config], dict[str, int]]
    # The C++ names and numbers that the family's template prints.
    describe: Callable[[Workload, Config], Mapping[str, object]]
    # Two configurations for which this is equal add in the same order, and so give the same bits.
    sum_order: Callable[[Workload, Config], Hashable] = lambda _, config: config


def one_by_one(
    estimate: Callable[[Config, Problem], Any],
) -> Callable[[Workload, Sequence[Config]], Estimator]:
    return lambda _, configs: lambda problem: np.hstack([estimate(x, problem) for x in configs])


def ceil_div(size: Size, unit: Any) -> Size:
    """Of numbers, or of arrays."""
    return -(-size // unit)  # type: ignore[operator, no-any-return]
