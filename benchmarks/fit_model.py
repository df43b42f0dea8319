"""Fits the SM90 cost model's constants to the times of `benchmarks.sweep`. It needs no GPU.

    python -m benchmarks.sweep sweep.json --seed 7 --count 140  # On the card.
    python -m benchmarks.fit_model sweep.json

Then, for the constants of quantised and grouped products alone:

    python -m benchmarks.sweep_variants variants.json --seed 2 --count 20  # On the card.
    python -m benchmarks.fit_model variants.json

It prints the constants for `evt/backend/sm90/cost_model.py`, and how well they choose.

The sweep times the model's twelve best choices at drawn shapes, for six epilogues. The fit leaves
every fifth shape out, and reports on those. Afterwards, give the drawn shapes of `workloads.py` a
new seed, so that the benchmark still has shapes that the model has never seen.
"""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

import evt
from benchmarks import sweep, sweep_variants
from evt.backend.family import Problem
from evt.backend.plan.heuristics import problem_of
from evt.backend.sm90.cost_model import Constants, Kernels, estimate

_CYCLES_PER_MICROSECOND = 1755
_FIRST_OF_VARIANTS = Constants._fields.index("decoding")
_LONG = 50 * _CYCLES_PER_MICROSECOND


class Samples(NamedTuple):
    """An entry for each configuration at each shape."""

    kernels: Kernels
    problem: Problem
    cycles: Any
    shape: Any  # Its number. Those of one shape are neighbours.


def read_samples(rows: list[dict[str, Any]]) -> Samples:
    parts, sizes, cycles, numbers = [], [], [], []
    for number, row in enumerate(rows):
        name, shape = row["workload"], row["shape"]
        if name in sweep_variants.VARIANTS:
            lowered = sweep_variants.lowered_of(name)
            problem = problem_of(lowered.graph, sweep_variants.sizes_of(name, shape))
        else:
            lowered, problem = sweep.lowered_of(name), Problem(1, *shape)
        configs = [evt.Config(**config) for config, _ in row["times"]]
        parts.append(Kernels.of([lowered.chooser.complete(config) for config in configs]))
        sizes += [problem] * len(configs)
        cycles += [time * _CYCLES_PER_MICROSECOND for _, time in row["times"]]
        numbers += [number] * len(configs)
    kernels = Kernels(*map(np.concatenate, zip(*parts, strict=True)))
    return Samples(kernels, Problem(*np.array(sizes).T), np.array(cycles), np.array(numbers))


def least_of_each_shape(samples: Samples, values: Any) -> Any:
    starts = np.flatnonzero(np.diff(samples.shape, prepend=-1))
    return np.minimum.reduceat(values, starts)[samples.shape]


def fit(samples: Samples, fitted: slice) -> Constants:
    """Only the order within a shape decides anything, and most of all that of the fastest."""
    fastest = least_of_each_shape(samples, samples.cycles)
    weights = (fastest / samples.cycles) ** 4
    # Long kernels are timed more exactly, and are where a model spends its time.
    weights *= np.where(fastest > _LONG, 4, 1)
    start = np.log(Constants()[fitted])

    def with_values(values: Any) -> Constants:
        return Constants()._replace(**dict(zip(Constants._fields[fitted], values, strict=True)))

    def residuals(logs: Any) -> Any:
        guesses = estimate(samples.kernels, samples.problem, with_values(np.exp(logs)))
        errors = np.log(guesses / samples.cycles)
        common = np.bincount(samples.shape, errors * weights) / np.bincount(samples.shape, weights)
        within = (errors - common[samples.shape]) * np.sqrt(weights)
        return np.concatenate([within, common / 2, (logs - start) / 10])

    found = least_squares(residuals, start, loss="soft_l1", f_scale=0.03, max_nfev=60)
    return with_values([float(f"{value:.3g}") for value in np.exp(found.x)])


def regrets(samples: Samples, constants: Constants) -> Any:
    """For each shape, the time of the model's choice over that of the fastest."""
    guesses = estimate(samples.kernels, samples.problem, constants)
    chosen = np.flatnonzero(guesses == least_of_each_shape(samples, guesses))
    _, first = np.unique(samples.shape[chosen], return_index=True)
    return (samples.cycles / least_of_each_shape(samples, samples.cycles))[chosen[first]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, nargs="+")
    rows = [row for path in parser.parse_args().json for row in json.loads(path.read_text())]
    held_out = rows[::5]
    of_variants = rows[0]["workload"] in sweep_variants.VARIANTS
    fitted = slice(_FIRST_OF_VARIANTS, None) if of_variants else slice(_FIRST_OF_VARIANTS)
    constants = fit(read_samples([row for i, row in enumerate(rows) if i % 5]), fitted)
    print(constants)
    for name in dict.fromkeys(row["workload"] for row in rows):
        own = regrets(read_samples([x for x in held_out if x["workload"] == name]), constants)
        mean = np.exp(np.log(own).mean())
        print(f"{name}, {len(own)} other shapes: {mean:.3f} of the best, {own.max():.2f} at worst")


if __name__ == "__main__":
    main()
