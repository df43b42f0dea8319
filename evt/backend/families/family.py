"""What a family of kernels provides."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from evt.backend.config import Config
from evt.backend.visitors import Implementations, SharedNeed
from evt.ir.graph import Graph
from evt.ir.target import Target


class Workload(NamedTuple):
    """What a configuration has to suit."""

    graph: Graph
    target: Target
    needs: Mapping[str, SharedNeed]  # Those of the GEMM's nodes, by alias.
    instructions: int  # About how many the epilogue takes for each element of the product.


class Problem(NamedTuple):
    l: int
    m: int
    n: int
    k: int


@dataclass(frozen=True)
class Family:
    name: str
    implementations: Implementations
    # The configurations worth trying, with at least their tiles given.
    candidates: Callable[[Workload, Problem], Iterable[Config]]
    # Fills in a configuration, or raises a `TargetError` that says why it cannot work.
    complete: Callable[[Workload, Config], Config]
    # A guess at the kernel's time, good only for comparing complete configurations.
    estimate: Callable[[Workload, Config, Problem], float]
    # Bytes of shared memory, by what they are for. Their sum is at least what the kernel takes.
    budget: Callable[[Workload, Config], dict[str, int]]
    # The C++ names and numbers that the family's template prints.
    describe: Callable[[Workload, Config], Mapping[str, object]]
    # Two configurations for which this is equal add in the same order, and so give the same bits.
    sum_order: Callable[[Workload, Config], Hashable] = lambda _, config: config


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)
