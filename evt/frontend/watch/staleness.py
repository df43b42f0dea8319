"""Tells when something that a traced function read from outside may have changed."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

# Reads one place, and what it gave when tracing ended.
Probe = tuple[Callable[[], Any], Any]
NEVER: Probe = bool, True


class Watch:
    __slots__ = ("probes", "switches_grad_mode")

    def __init__(self, probes: Iterable[Probe] = (), *, switches_grad_mode: bool = False) -> None:
        self.probes = list(probes)
        self.switches_grad_mode = switches_grad_mode  # As `torch.no_grad` does.

    def is_stale(self) -> bool:
        """Always true of a function that used something that cannot be watched."""
        for read, then in self.probes:
            if (now := read()) is not then and not _is_same(now, then):
                return True
        return False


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
