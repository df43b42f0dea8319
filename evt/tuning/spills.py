"""Reports a kernel that spills registers, and replaces it where the tile is evt's to choose."""

import warnings
from collections.abc import Mapping, Sequence
from weakref import WeakSet

from evt.api.stages import Program
from evt.backend.config import Config
from evt.build.nvcc_log import TRIVIAL_SPILL_BYTES
from evt.ir.errors import BuildError

# The first choice, and those that may take its place.
MAX_TRIED = 3

_reported: WeakSet[Program] = WeakSet()


def replace_if_spilling(program: Program, sizes: Mapping[str, int], device: int) -> Program:
    if program.spill_bytes(device) <= TRIVIAL_SPILL_BYTES:
        return program
    return least_spilling(program, next_choices(program.lowered.rank(sizes), program), device)


def next_choices(ranked: Sequence[Config], program: Program) -> tuple[Config, ...]:
    """Those that may take its place."""
    return tuple(x for x in ranked[:MAX_TRIED] if x != program.plan.config)[: MAX_TRIED - 1]


def least_spilling(first: Program, others: Sequence[Config], device: int | None) -> Program:
    """Builds `others` one by one, until one spills next to nothing."""
    best = first
    for config in others:
        if best.spill_bytes(device) <= TRIVIAL_SPILL_BYTES:
            break
        other = first.lowered.program_with(config)
        try:
            best = min(best, other, key=lambda program: program.spill_bytes(device))
        except BuildError:  # As where the first came from a cache, and there is no nvcc.
            break
    report_spill(first, first.spill_bytes(device), None if best is first else best)
    return best


def report_spill(program: Program, spill_bytes: int, replacement: Program | None = None) -> None:
    """Warns once for each program."""
    if spill_bytes <= TRIVIAL_SPILL_BYTES or program in _reported:
        return
    _reported.add(program)
    outcome = (
        "which slows it; a smaller tile, or an epilogue that holds fewer values at once, may fit"
        if replacement is None
        else f"so evt takes {replacement.plan.config} in its place"
    )
    warnings.warn(
        f"`{program.lowered.trace.name}` spills {spill_bytes} bytes of each thread's registers "
        f"with {program.plan.config}, {outcome}",
        RuntimeWarning,
        stacklevel=1,
    )
