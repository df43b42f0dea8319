"""Times whole steps, with the host's share, and finds their peak of memory."""

import math
import statistics
import time
from collections.abc import Callable, Mapping

import torch

from benchmarks.timing import order_of

Step = Callable[[], object]
WARM_CALLS, ROUNDS, CALLS = 3, 9, 10  # CUDA graphs are replayed from the third call on.
_TURN_SECONDS = 0.1  # A long step needs fewer calls.


def seconds(step: Step, calls: int = 1) -> float:
    """For each call."""
    device = torch.get_device_module()
    device.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        torch.compiler.cudagraph_mark_step_begin()
        step()
    device.synchronize()
    return (time.perf_counter() - start) / calls


def compare_steps(contenders: Mapping[str, Step]) -> dict[str, float]:
    """Each one's median milliseconds. They take turns, so all of them see the same clocks."""
    for step in contenders.values():
        seconds(step, WARM_CALLS)
    calls = {x: min(math.ceil(_TURN_SECONDS / seconds(y)), CALLS) for x, y in contenders.items()}
    names, times = list(contenders), {name: [] for name in contenders}
    for turn in range(ROUNDS):
        for name in order_of(names, turn):
            times[name].append(seconds(contenders[name], calls[name]) * 1000)
    return {name: statistics.median(samples) for name, samples in times.items()}


def peak_gib(step: Step) -> float:
    """Beyond what is allocated before the step."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def print_row(*cells: object) -> None:
    print(
        "|",
        " | ".join(f"{x:.2f}" if isinstance(x, float) else str(x) for x in cells),
        "|",
        flush=True,
    )


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row("---", *["--:"] * (len(cells) - 1))


def print_summary(against: str, ratios: list[float]) -> None:
    mean = statistics.geometric_mean(ratios)
    print(f"\nAgainst {against}: a geometric mean of {mean:.2f}, and at most {max(ratios):.2f}.")
