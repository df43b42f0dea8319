"""The option `tune`: measures the most promising configurations, once for each size class."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from evt.backend.config import Config
from evt.backend.emit.render import render
from evt.build.parallel import build_each
from evt.compiler.lowering import Compiled, Lowered
from evt.ir.errors import LaunchError, TargetError
from evt.runtime.frameworks import Input
from evt.runtime.launch import Launch
from evt.tuning.agreement import find_disagreement
from evt.tuning.records import read_record, record_path, write_record
from evt.tuning.trial import Trial, describe_card, find_obstacle, open_trial

MAX_CANDIDATES = 5

# By card and size class.
_winners: WeakKeyDictionary[Lowered, dict[tuple[str, str], Config]] = WeakKeyDictionary()
# Two trials at once would slow each other.
_tuning = threading.Lock()


def candidates(lowered: Lowered, sizes: Mapping[str, int]) -> list[Config]:
    return lowered.chooser.rank(sizes)[:MAX_CANDIDATES]


def size_class(sizes: Mapping[str, int]) -> str:
    """Coarse in l and m, which change from call to call, and fine in n and k.

    From a few tiles' height on, the best tile depends on how many rows of them m makes.
    """

    def round_up(size: int, significant_bits: int) -> int:
        unit = 1 << max(size.bit_length() - significant_bits, 0)
        return -(-size // unit) * unit

    bits = {"l": 1, "m": 1 if sizes["m"] <= 128 else 3, "n": 4, "k": 4}
    return " ".join(f"{name}={round_up(sizes[name], count)}" for name, count in bits.items())


def tuned(
    default: Compiled,
    sizes: Mapping[str, int],
    inputs: Sequence[Input],
    device: int,
    make_launch: Callable[[Compiled], Launch],
) -> Compiled:
    """The fastest kernel for calls of this one's size class."""
    lowered = default.lowered
    configs = candidates(lowered, sizes)
    if len(configs) == 1 or 0 in (sizes["l"], sizes["m"], sizes["n"]):
        return default
    key = card, size = describe_card(device), size_class(sizes)
    winners = _winners.setdefault(lowered, {})
    if key not in winners:
        with _tuning:
            path = _record_path(lowered, card, size)
            winner = winners.get(key) or _recorded_winner(lowered, path)
            if winner is None:
                times = _measure(lowered, configs, size, inputs, device, make_launch)
                winner = min(times, key=times.__getitem__)
                write_record(path, _record(card, size, winner, times))
            winners[key] = winner
    return lowered.compile(winners[key])


def _measure(
    lowered: Lowered,
    configs: Sequence[Config],
    size: str,
    inputs: Sequence[Input],
    device: int,
    make_launch: Callable[[Compiled], Launch],
) -> dict[Config, float]:
    name = lowered.traced.name
    if obstacle := find_obstacle(inputs, device):
        raise LaunchError(
            f"`{name}` has not been tuned for {size}, and cannot be {obstacle}; first make one "
            "ordinary call with arrays like these, or leave the option `tune` out"
        )
    kernels = list(map(lowered.compile, configs))
    build_each(lambda kernel: kernel.launcher(device), kernels, f"tuning {name} for {size}")
    launches = list(map(make_launch, kernels))
    with open_trial(launches, inputs) as trial:
        _check_agreement(name, trial, dict(zip(configs, launches, strict=True)))
        return dict(zip(configs, trial.microseconds(), strict=True))


def _check_agreement(name: str, trial: Trial, launches: Mapping[Config, Launch]) -> None:
    first, *others = launches
    expected = trial.results(launches[first])
    for other in others:
        launch = launches[other]
        for result, x, y in zip(launch.results, expected, trial.results(launch), strict=True):
            if difference := find_disagreement(x, y, result.layout.dtype):
                raise LaunchError(
                    f"two kernels for `{name}` disagree on `{result.name}` {difference}. They have "
                    f"{first} and {other}. Either these inputs make the function magnify rounding, "
                    "or one kernel is wrong: pin each with the option `config`, and compare it "
                    "with `.reference(...)`"
                )


def _record_path(lowered: Lowered, card: str, size: str) -> Path:
    """The source of a kernel for no sizes in particular says what is computed, on what layouts."""
    sources = render(replace(lowered.best(None).plan, python_source=""))
    code = [sources.source, sources.header, *(text for _, text in sorted(sources.includes.items()))]
    return record_path(sources.name, [*code, repr(lowered.chooser.given), card, size])


def _record(card: str, size: str, winner: Config, times: Mapping[Config, float]) -> dict[str, Any]:
    measured = {repr(config): round(time, 2) for config, time in times.items()}
    return {"card": card, "sizes": size, "config": winner.given(), "microseconds": measured}


def _recorded_winner(lowered: Lowered, path: Path) -> Config | None:
    with suppress(TargetError):
        config = Config.of(read_record(path).get("config"))
        # Only a complete configuration that works here comes back unchanged.
        if (plan := lowered.chooser.complete(config)) and plan.config == config:
            return config
    return None
