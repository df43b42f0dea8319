"""Runs a manual's Python samples, with the host standing in for the device."""

import re

import pytest

from evt.backend.emit.render import render
from evt.compiler import lowering
from tests.api import host_device, host_driver


def samples(blocks):
    """A block that imports evt starts a sample. Any other continues the one before on its page."""
    last_page, sample = None, []
    for page, line, code in blocks:
        if page != last_page or re.search(r"^import evt\b", code, re.MULTILINE):
            last_page, sample = page, []
        sample = [*sample, "\n" * line + code]  # Tracebacks give the page's own lines.
        yield pytest.param(page, sample, id=f"{page}:{line}")


def run_sample(page, blocks, monkeypatch, folder):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("EVT_CACHE_DIR", str(folder / "cache"))
    if any('"cuda"' in block or "import torch" in block for block in blocks):
        pytest.importorskip("torch").manual_seed(0)
    if any('"cuda"' in block for block in blocks):
        _stand_in_for_the_device(monkeypatch)
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(compile(block.replace('"cuda"', '"cpu"'), page, "exec"), namespace)


def _stand_in_for_the_device(monkeypatch):
    """As in the tests of calls, but kernels keep their sources, which samples may read."""
    host_device.install(monkeypatch)
    host_driver.install(monkeypatch)
    plans = {}

    def render_and_remember(plan):
        sources = render(plan)
        plans[sources.source] = plan
        return sources

    monkeypatch.setattr(lowering, "render", render_and_remember)
    monkeypatch.setattr(lowering, "build", lambda sources, _: plans[sources.source])
