"""One generated tree, under evt's SM90 kernel and under CUTLASS's collective epilogue."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from evt.api.kernel import compiled_of, plan_of
from evt.backend.emit.bundle import bundle_types
from evt.build.library import build
from evt.compiler import lowering
from tests.cases import CASES
from tests.gpu.device import check_on_device

EVERY_NODE = CASES["every_node"]
# CUTLASS takes no empty product.
HOSTED = replace(
    EVERY_NODE, name="hosted", sizes=tuple(x for x in EVERY_NODE.sizes if 0 not in x.values())
)


def build_under_cutlass(kernel):
    source = Path(__file__).with_name("collective_host.cu").read_text(encoding="utf-8")
    files = bundle_types(plan_of(kernel)).files
    return build(replace(compiled_of(kernel).sources, source=source, includes=files), "90a")


def test_both_files_hold_the_same_tree():
    kernel = HOSTED.kernel("sm90")
    whole, types = (
        re.search(r"using Node = .*?using Callbacks = .*?;", text, re.DOTALL)[0]
        for text in (kernel.source, kernel.types_header)
    )
    assert "Sm90EVT<Compute" in whole and types == whole


@pytest.mark.gpu
@pytest.mark.parametrize("host", ["evt", "cutlass"])
def test_the_tree_gives_the_reference(host, monkeypatch):
    kernel = HOSTED.kernel("sm90")
    if host == "cutlass":
        library = build_under_cutlass(kernel)
        monkeypatch.setattr(lowering, "build", lambda *_: library)
    for sizes in HOSTED.sizes:
        check_on_device(HOSTED, kernel, sizes)
