"""Tells when something that a traced function read from outside may have changed."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from evt.frontend.trace.source_lines import find_location
from evt.ir.errors import Location

# Reads one place, and what it gave when tracing ended.
Probe = tuple[Callable[[], Any], Any]
NEVER: Probe = bool, True


class Watch:
    __slots__ = ("learned", "probes", "switches_grad_mode")

    def __init__(self, probes: Iterable[Probe] = ()) -> None:
        self.probes = list(probes)
        self.switches_grad_mode = False  # As `torch.no_grad` does.
        # The constants that require grad, each with a line that uses it.
        self.learned: list[tuple[Any, Location | None]] = []

    def is_stale(self) -> bool:
        """Always true of a function that used something that cannot be watched."""
        for read, then in self.probes:
            if (now := read()) is not then and not _is_same(now, then):
                return True
        return False


_active: ContextVar[Watch | None] = ContextVar("watch", default=None)


@contextmanager
def watching() -> Iterator[Watch]:
    """Watch what the functions that `Call.invoke` calls inside this block can read."""
    watch = Watch()
    token = _active.set(watch)
    try:
        yield watch
    finally:
        _active.reset(token)


def active() -> Watch | None:
    return _active.get()


def note_constant(array: object) -> None:
    """The function has used a 0-d array that it was not passed, and its value is now fixed."""
    if getattr(array, "requires_grad", False) and (watch := active()):
        watch.learned.append((array, find_location()))


def _is_same(now: Any, then: Any) -> bool:
    cls = type(now)
    if cls is not type(then):
        return False
    if cls is tuple:
        return len(now) == len(then) and (
            all(map(operator.is_, now, then))
            or all(x is y or _is_same(x, y) for x, y in zip(now, then, strict=True))
        )
    if cls is float:
        return bool(now.hex() == then.hex())
    return cls in (int, str, bytes) and bool(now == then)
