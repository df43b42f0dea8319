"""Which arguments a function has updated in place, and the results that hold their new values."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from evt.frontend.trace.value import Value
from evt.ir.errors import Location


class Update(NamedTuple):
    argument: int
    results: tuple[int, ...]  # Those that are the argument, or views of it.
    whole: int | None  # The first that is all of it, in its own order.
    location: Location


def find_updates(arguments: Sequence[Value], results: Sequence[object]) -> Iterator[Update]:
    for position, argument in enumerate(arguments):
        if (location := argument.storage.written_at) is not None:
            views = {
                j: x
                for j, x in enumerate(results)
                if isinstance(x, Value) and x.storage is argument.storage
            }
            whole = next((j for j, x in views.items() if x.is_whole), None)
            yield Update(position, tuple(views), whole, location)
