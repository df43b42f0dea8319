"""Spares builds: among kernels as fast as each other and with the same bits, a built one wins."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from evt.backend.config import Config
from evt.backend.plan.row_ranges import fewest
from evt.compiler.lowering import Compiled, Lowered


class Equals(NamedTuple):
    """What can serve one call, the best first."""

    lowered: Lowered
    configs: tuple[Config, ...]

    def kernels(self) -> Iterator[Compiled]:
        return map(self.lowered.compile, self.configs)

    def prefer_built(self, device: int | None) -> Compiled:
        best = next(self.kernels())
        if len(self.configs) == 1:
            return best
        return next((kernel for kernel in self.kernels() if kernel.is_built(device)), best)


def cover(calls: Iterable[Equals], device: int | None) -> dict[Equals, Compiled]:
    """Few kernels for all the calls. Once they are built, each call prefers the one given here."""
    options = {call: list(call.kernels()) for call in calls}
    built = (x for kernels in options.values() for x in kernels if x.is_built(device))
    taken = fewest(options.values(), built)
    return {call: next(x for x in kernels if x in taken) for call, kernels in options.items()}
