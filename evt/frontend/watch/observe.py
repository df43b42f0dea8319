"""Runs a function that is being traced, and finds out what a `Watch` has to compare."""

from collections.abc import Callable, Iterable
from typing import Any

from evt.frontend.trace.captures import Captures
from evt.frontend.watch.probes import Search
from evt.frontend.watch.recorder import Recorder
from evt.frontend.watch.staleness import NEVER, Probe, Watch


def observe(
    thunk: Callable[[], Any], function: object, constants: Iterable[object], captures: Captures
) -> tuple[Any, Watch]:
    """Call `thunk`, which applies `function` to `constants` and to traced values."""
    watch, roots = Watch(), [function, *constants]
    # What each piece of the user's code could read as it began.
    before: list[Probe] = []

    def look_ahead() -> None:
        with captures.paused():
            before.extend(Search(recorder, roots).probes)

    recorder = Recorder(look_ahead)
    with captures.following():
        returned = recorder.run(thunk)

    after = Search(recorder, [*roots, *recorder.user_receivers.values()], captures.unread)
    watch.probes += [NEVER] * captures.is_volatile
    # A function that changes what it reads, as with `queue.pop()`, may do otherwise next time.
    if not (recorder.is_complete and after.has_found_all_code) or Watch(before).is_stale():
        watch.probes.append(NEVER)
    watch.probes += after.doubts + after.probes
    files = (code.co_filename for code in recorder.library_code.values())
    watch.switches_grad_mode = any(file.endswith("grad_mode.py") for file in files)
    return returned, watch
