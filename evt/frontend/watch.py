"""Tells when something that a traced function read from outside has changed."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from evt.frontend.probes import Probe, find_probes
from evt.frontend.recorder import Recorder


class Watch:
    __slots__ = ("_probes", "switches_grad_mode")

    def __init__(self) -> None:
        self._probes: list[Probe] = []
        self.switches_grad_mode = False  # As `torch.no_grad` does.

    def is_stale(self) -> bool:
        for read, then in self._probes:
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


def run(thunk: Callable[[], Any], function: object, constants: Iterable[object]) -> Any:
    """Call `thunk`, which applies `function` to `constants` and to traced values."""
    watch = _active.get()
    if watch is None:
        return thunk()
    recorder = Recorder()
    returned = recorder.run(thunk)
    # Taken afterwards, so that what the function itself has changed does not count.
    watch._probes += find_probes(recorder, [function, *constants])
    files = (code.co_filename for code in recorder.library_code.values())
    watch.switches_grad_mode = any(file.endswith("grad_mode.py") for file in files)
    if not recorder.is_complete:
        watch._probes.append((lambda: False, True))  # Always stale.
    return returned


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
