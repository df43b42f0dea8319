"""Tells when something that a traced function read from outside may have changed."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from evt.frontend.probes import NEVER, Probe, Search
from evt.frontend.recorder import Recorder


class Watch:
    __slots__ = ("_probes", "switches_grad_mode")

    def __init__(self, probes: Iterable[Probe] = ()) -> None:
        self._probes = list(probes)
        self.switches_grad_mode = False  # As `torch.no_grad` does.

    def is_stale(self) -> bool:
        """Always true of a function that used something that cannot be watched."""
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
    roots = [function, *constants]
    # What each piece of the user's code could read as it began.
    before: list[Probe] = []
    recorder: Recorder = Recorder(lambda: before.extend(Search(recorder, roots).probes))
    returned = recorder.run(thunk)

    after = Search(recorder, [*roots, *recorder.user_receivers.values()])
    # A function that changes what it reads, as with `queue.pop()`, may do otherwise next time.
    if not (recorder.is_complete and after.has_found_all_code) or Watch(before).is_stale():
        watch._probes.append(NEVER)
    watch._probes += after.doubts + after.probes
    files = (code.co_filename for code in recorder.library_code.values())
    watch.switches_grad_mode = any(file.endswith("grad_mode.py") for file in files)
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
