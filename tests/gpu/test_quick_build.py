"""Math that is spliced into a skeleton gives the bits of a whole compile, and NumPy's results."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from evt.api.kernel import program_of
from evt.runtime.build import build
from tests.cases import CASES
from tests.cases.case import leaves
from tests.gpu.device import to_device, to_host
from tests.runtime.random_math import inputs, random_math

pytestmark = pytest.mark.gpu

# Several outputs and pairs; integers; math before and after reductions.
COMPARED = [("swiglu_and_pre", "sm90"), ("zero_points", "sm90"), ("finished_reductions", "sm80")]
# Small tiles, since a kernel that spills would be compiled whole.
CONFIGS = {"sm80": {"tile": (64, 64, 32)}, "sm90": {"tile": (64, 128, 64), "schedule": "pingpong"}}
ROUTES = ("quick", "whole")
SEEDS = range(200)


def build_all(jobs):
    def build_one(job):
        kernel, route = job
        program = program_of(kernel)
        return build(program.sources, program.architecture(device=0), route)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(build_one, jobs))


def run(case, kernel, given, route, monkeypatch):
    monkeypatch.setenv("EVT_BUILD", route)
    if route == "quick":
        program = program_of(kernel)
        log = program.launcher(device=0).library.with_name("build.log").read_text()
        assert "Compiled whole" not in log
    tensors = {name: to_device(given[name], spec) for name, spec in case.specs.items()}
    return leaves(case.call(kernel, tensors))


@pytest.fixture(scope="module")
def kernels():
    """Built together with the skeleton of the random math."""
    made = {
        (name, target, route): replace(CASES[name], configs=CONFIGS).kernel(target)
        for name, target in COMPARED
        for route in ROUTES
    }
    first = random_math(SEEDS[0])[0].kernel("sm90")
    build_all([(first, "quick"), *((kernel, key[-1]) for key, kernel in made.items())])
    return made


@pytest.mark.parametrize(("name", "family"), COMPARED)
def test_both_routes_give_the_same_bits(kernels, name, family, monkeypatch):
    import torch

    case = CASES[name]
    for sizes in case.sizes[:3]:
        given = case.inputs(sizes)
        quick, whole = (
            run(case, kernels[name, family, route], given, route, monkeypatch) for route in ROUTES
        )
        for pair in zip(quick, whole, strict=True):
            assert torch.equal(*(x.contiguous().reshape(-1).view(torch.uint8) for x in pair))


def test_random_math_on_one_skeleton_matches_numpy(monkeypatch):
    drawn = [random_math(seed) for seed in SEEDS]
    lowered = [case.kernel("sm90") for case, _, _ in drawn]
    assert len({program_of(kernel).sources.skeleton().source for kernel in lowered}) == 1
    build_all([(kernel, "quick") for kernel in lowered])
    for seed, (case, expected, error), kernel in zip(SEEDS, drawn, lowered, strict=True):
        (result,) = run(case, kernel, inputs(), "quick", monkeypatch)
        actual = to_host(result, expected.astype(np.float32))
        np.testing.assert_allclose(actual, expected, rtol=error, err_msg=f"seed {seed}")
