"""Reads what nvcc and ptxas print."""

import re
from pathlib import Path

LOG = "build.log"
# ptxas parks a few values outside the loops of many kernels. Stack that a function uses by design,
# as `sin` does for large arguments, is no spill.
TRIVIAL_SPILL_BYTES = 64

_ERRORS_SHOWN = 5
_LINE_WIDTH = 240  # A template's name can fill pages.


def spill_bytes(library: Path) -> int:
    """For each thread of its most demanding kernel, by the log that its build has left."""
    report = library.with_name(LOG).read_text(encoding="utf-8")
    return max(map(int, re.findall(r"(\d+) bytes spill stores", report)), default=0)


def first_errors(output: str) -> str:
    lines = [line for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"\b(error|fatal)\b *(#[\w-]+)?:", line)]
    shown = errors[:_ERRORS_SHOWN] or lines[-_ERRORS_SHOWN:]
    return "\n".join(
        f"    {line[:_LINE_WIDTH]}{'...' if len(line) > _LINE_WIDTH else ''}" for line in shown
    )
