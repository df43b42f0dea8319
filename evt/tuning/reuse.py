"""Spares builds: among kernels as fast as each other and with the same bits, a built one wins."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from evt.api.stages import Lowered, Program
from evt.backend.config import Config


class Equals(NamedTuple):
    """What can serve one call, the best first."""

    lowered: Lowered
    configs: tuple[Config, ...]

    def programs(self) -> Iterator[Program]:
        return map(self.lowered.program_with, self.configs)

    def prefer_built(self, device: int | None) -> Program:
        best = next(self.programs())
        if len(self.configs) == 1:
            return best
        return next((program for program in self.programs() if program.is_built(device)), best)


def cover(calls: Iterable[Equals], device: int | None) -> dict[Equals, Program]:
    """Few programs for all the calls. Once they are built, each call prefers the one given here."""
    options = {call: list(call.programs()) for call in calls}
    taken = {x for programs in options.values() for x in programs if x.is_built(device)}
    taken |= {programs[0] for programs in options.values() if len(programs) == 1}
    while unserved := [programs for programs in options.values() if taken.isdisjoint(programs)]:
        ((most_wanted, _),) = Counter(x for programs in unserved for x in programs).most_common(1)
        taken.add(most_wanted)
    return {call: next(x for x in programs if x in taken) for call, programs in options.items()}
