"""Divides the numbers of rows among few configurations, for a launcher that picks one by m."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from evt.backend.config import Config
from evt.backend.plan.heuristics import Chooser

T = TypeVar("T", bound=Hashable)


def divide_rows(
    chooser: Chooser, sizes: Mapping[str, int] | None, counts: Sequence[int]
) -> dict[int, Config]:
    """Each configuration by the most rows that it serves. `counts` ascend, and so do the keys.

    Each count gets one that a call from Python would accept for it.
    """
    options = {count: chooser.equals(sizes, max(count, 1)) for count in counts}
    taken = fewest(dict.fromkeys(options.values()))
    ranges: dict[int, Config] = {}
    # A range goes on for as long as one configuration suits all of it.
    suiting: list[Config] = []
    last = 0
    for count, configs in options.items():
        if suiting := [config for config in suiting if config in configs]:
            del ranges[last]
        else:
            suiting = [config for config in configs if config in taken]
        ranges[last := count] = suiting[0]
    return ranges


def fewest(wishes: Collection[Sequence[T]], free: Iterable[T] = ()) -> set[T]:
    """All of `free`, and few others, so that each wish has one of its options."""
    taken = {*free, *(options[0] for options in wishes if len(options) == 1)}
    while unserved := [options for options in wishes if taken.isdisjoint(options)]:
        ((most_wanted, _),) = Counter(x for options in unserved for x in options).most_common(1)
        taken.add(most_wanted)
    return taken
