"""What a family of kernels provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from statistics import mode
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from evt.backend.config import Config
from evt.backend.visitors.implementations import Implementations, SharedNeed
from evt.ir import Graph, Target
from evt.ir.product import Product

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


@dataclass(frozen=True, eq=False)
class GemmPlan(ABC):
    """How a kernel is tiled. A family's subclass has its own choices, none of them left open."""

    workload: Workload
    tile: tuple[int, int, int]

    @classmethod
    @abstractmethod
    def of(cls, workload: Workload, tile: tuple[int, int, int], given: Config) -> Self:
        """Chooses what `given` does not say, or raises a `MisfitError` with the broken rule."""

    @property
    @abstractmethod
    def shared_memory(self) -> dict[str, int]:
        """Bytes, by what they are for. Their sum is at least what the kernel takes."""

    @cached_property
    def config(self) -> Config:
        """The choices as users see them. `of` gives the same plan for it."""
        return Config(**{x.name: getattr(self, x.name) for x in fields(self)[1:]})

    @property
    def sum_order(self) -> Hashable:
        """Two plans for which this is equal add in the same order, and so give the same bits."""
        return self.config

    @property
    def may_merge_batch(self) -> bool:
        """Whether the launcher may run a batch as one taller product."""
        return True

    @property
    def product(self) -> Product:
        return self.workload.graph.product


P = TypeVar("P", bound=GemmPlan)


@dataclass(frozen=True)
class Family(Generic[P]):
    plan: type[P]
    implementations: Implementations
    # The configurations worth trying beside the user's fields, each with at least a tile.
    candidates: Callable[[Workload, Config], Iterable[Config]]
    estimator: Callable[[Sequence[P]], Estimator]
    tiling_header: str  # Has the `Tiling` for a kernel of the user's own.

    def complete(self, workload: Workload, given: Config) -> P:
        assert given.tile is not None
        rows, columns, *depths = given.tile
        if not depths:
            depths = [x.tile[2] for x in self.candidates(workload, Config()) if x.tile]
        return self.plan.of(workload, (rows, columns, mode(depths)), given)


def one_by_one(estimate: Callable[[P, Problem], Any]) -> Callable[[Sequence[P]], Estimator]:
    return lambda plans: lambda problem: np.hstack([estimate(x, problem) for x in plans])


def ceil_div(size: Size, unit: Any) -> Size:
    """Of numbers, or of arrays."""
    return -(-size // unit)  # type: ignore[operator, no-any-return]
