"""Reads what nvcc and ptxas print."""

import re
from pathlib import Path
from typing import NamedTuple

LOG = "build.log"
# ptxas parks a few values outside the loops of many kernels.
TRIVIAL_SPILL_BYTES = 64

_ERRORS_SHOWN = 5
_LINE_WIDTH = 240  # A template's name can fill pages.


class Usage(NamedTuple):
    """What ptxas reports for each thread of a library's most demanding kernel."""

    registers: int
    spill_bytes: int


def resource_usage(library: Path) -> Usage:
    """Read from the log that a build keeps beside the library."""
    report = library.with_name(LOG).read_text(encoding="utf-8")

    def largest(pattern: str) -> int:
        return max(map(int, re.findall(pattern, report)), default=0)

    return Usage(largest(r"Used (\d+) registers"), largest(r"(\d+) bytes spill stores"))


def first_errors(output: str) -> str:
    lines = [line for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"\b(error|fatal)\b *(#[\w-]+)?:", line)]
    shown = errors[:_ERRORS_SHOWN] or lines[-_ERRORS_SHOWN:]
    return "\n".join(
        f"    {line[:_LINE_WIDTH]}{'...' if len(line) > _LINE_WIDTH else ''}" for line in shown
    )
