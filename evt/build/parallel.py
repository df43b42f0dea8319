"""Runs several builds at once, as far as the cores and the memory allow."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from evt.build.progress import progress

T = TypeVar("T")

_BYTES_PER_BUILD = 3_500_000_000  # For a kernel that stands on CUTLASS's collectives.


def build_each(build: Callable[[T], object], items: Sequence[T], purpose: str) -> None:
    """After a failure, no more builds start."""
    pool = ThreadPoolExecutor(count_workers())
    try:
        with progress(f"{purpose}: {len(items)} to build, or to find in the cache"):
            builds = [pool.submit(build, item) for item in items]
            for count, done in enumerate(as_completed(builds), 1):
                done.result()
                line = f"evt: {purpose}: {count} of {len(items)} ready\n"
                print(line, end="", file=sys.stderr, flush=True)
    finally:
        pool.shutdown(cancel_futures=True)


def count_workers() -> int:
    return max(min(len(os.sched_getaffinity(0)), _available_memory() // _BYTES_PER_BUILD), 1)


def _available_memory() -> int:
    (kilobytes,) = re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
    available = int(kilobytes) * 1024
    with suppress(OSError, ValueError):  # Only a container has a number here.
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available
