"""The generated files, byte for byte. `pytest --update-golden` rewrites them."""

from dataclasses import replace
from pathlib import Path

import pytest

from tests.cases import CASES

GOLDEN = Path(__file__).parents[1] / "golden"
# Pinned, so that a change to the cost model leaves the files alone. Packed weights pin their own.
CONFIGS = {
    "sm80": {"tile": (128, 128, 32)},
    "sm89": {"tile": (128, 128, 64)},
    "sm90": {"tile": (128, 128, 64), "schedule": "pingpong", "cluster": (1, 2)},
    "sm100": {"tile": (128, 128, 64), "cluster": (1, 1)},
}
CHOSEN = {
    "sm80": ("linear_gelu", "swiglu_and_pre"),
    "sm89": ("fp8_output",),
    "sm90": (
        "linear_gelu",
        "every_node",
        "finished_reductions",
        "qkv_to_cache",
        "experts",
        "scaled_experts",
        "int4_zeros",
    ),
    "sm100": ("linear_gelu", "block_fp8"),
}


@pytest.mark.parametrize(
    ("target", "name"), [(target, name) for target, names in CHOSEN.items() for name in names]
)
def test_the_files_are_as_recorded(target, name, request):
    case = CASES[name]
    kernel = (case if case.layout else replace(case, configs=CONFIGS)).kernel(target)
    for suffix, text in ((".cu", kernel.source), (".h", kernel.header)):
        path = GOLDEN / target / f"{name}{suffix}"
        if request.config.getoption("--update-golden"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
        assert text == path.read_text(encoding="utf-8"), "if that is meant, pass --update-golden"
