"""Builds the kernels of all selected GPU tests at once, on all cores."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import evt
from evt.api.kernel import compiled_of
from evt.build.library import build


@pytest.fixture(scope="session", autouse=True)
def built_kernels(request):
    parameters = (
        getattr(item, "callspec", None)
        for item in request.session.items
        if item.get_closest_marker("gpu")
    )
    wanted = {
        (spec.params["case"], spec.params["target"]): None
        for spec in parameters
        if spec and {"case", "target"} <= spec.params.keys()
    }

    def build_one(case, target):
        # A failure shows in the case's own test.
        with suppress(evt.Error):
            program = compiled_of(case.kernel(target))
            build(program.sources, program.architecture(device=0))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda pair: build_one(*pair), wanted))
