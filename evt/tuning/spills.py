"""Reports a kernel that spills registers, and replaces it where the tile is evt's to choose."""

import math
import warnings
from collections.abc import Mapping, Sequence
from weakref import WeakSet

from evt.backend.config import Config
from evt.build.nvcc_log import TRIVIAL_SPILL_BYTES
from evt.compiler.lowering import Compiled
from evt.ir.errors import BuildError

# The first choice, and those that may take its place.
MAX_TRIED = 3

_reported: WeakSet[Compiled] = WeakSet()


def replace_if_spilling(kernel: Compiled, sizes: Mapping[str, int], device: int) -> Compiled:
    if kernel.spill_bytes(device) <= TRIVIAL_SPILL_BYTES:
        return kernel
    return least_spilling(kernel, next_choices(kernel.lowered.chooser.rank(sizes), kernel), device)


def shortlist(ranked: Sequence[Config]) -> tuple[Config, ...]:
    """The best few. Tiles of one size tend to spill alike, so one is much smaller."""
    most = _area(ranked[0]) * 2 // 3
    best, others = ranked[: MAX_TRIED - 1], ranked[MAX_TRIED - 1 :]
    smaller = [] if any(_area(x) <= most for x in best) else [x for x in others if _area(x) <= most]
    return *best, *(smaller or others)[:1]


def next_choices(ranked: Sequence[Config], kernel: Compiled) -> tuple[Config, ...]:
    """Those that may take its place."""
    return tuple(x for x in shortlist(ranked) if x != kernel.plan.config)[1 - MAX_TRIED :]


def _area(config: Config) -> int:
    return math.prod((config.tile or ())[:2])


def least_spilling(first: Compiled, others: Sequence[Config], device: int | None) -> Compiled:
    """Builds `others` one by one, until one spills next to nothing."""
    best = first
    for config in others:
        if best.spill_bytes(device) <= TRIVIAL_SPILL_BYTES:
            break
        other = first.lowered.compile(config)
        try:
            best = min(best, other, key=lambda kernel: kernel.spill_bytes(device))
        except BuildError:  # As where the first came from a cache, and there is no nvcc.
            break
    report_spill(first, first.spill_bytes(device), None if best is first else best)
    return best


def report_spill(kernel: Compiled, spill_bytes: int, replacement: Compiled | None = None) -> None:
    """Warns once for each kernel."""
    if spill_bytes <= TRIVIAL_SPILL_BYTES or kernel in _reported:
        return
    _reported.add(kernel)
    outcome = (
        "which slows it; a smaller tile, or an epilogue that holds fewer values at once, may fit"
        if replacement is None
        else f"so evt takes {replacement.plan.config} in its place"
    )
    warnings.warn(
        f"`{kernel.name}` spills {spill_bytes} bytes of each thread's registers "
        f"with {kernel.plan.config}, {outcome}",
        RuntimeWarning,
        stacklevel=1,
    )
