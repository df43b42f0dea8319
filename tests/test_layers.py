"""Imports point one way."""

import ast
from pathlib import Path

import pytest

import evt

PACKAGE = Path(evt.__file__).parent
# What each layer may import beside itself. "" is the public API, `import evt`.
ALLOWED = {
    "ir": set(),
    "frontend": {"ir"},
    "passes": {"ir"},
    "backend": {"ir"},
    "autodiff": {"ir", "passes"},
    "build": {"ir", "backend"},
    "runtime": {"ir", "frontend", "backend", "build"},
    "tuning": {"ir", "frontend", "backend", "build", "runtime", "api"},
    "torch": {"ir", "frontend", "autodiff", "runtime", "api"},
    "api": {
        "ir",
        "frontend",
        "passes",
        "autodiff",
        "backend",
        "build",
        "runtime",
        "tuning",
        "torch",
    },
    "cli": {"", "ir", "backend", "build", "runtime", "api"},
    "recipes": {""},
}


def imported_layers(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        match node:
            case ast.Import(names=names):
                modules = [alias.name for alias in names]
            case ast.ImportFrom(module=module, names=names, level=level):
                assert level == 0, f"{file} has a relative import"
                modules = [f"{module}.{alias.name}" for alias in names]
            case _:
                continue
        for package, layer, *_ in (f"{name}.".split(".") for name in modules):
            if package == "evt":
                yield layer if layer in ALLOWED else ""


@pytest.mark.parametrize("layer", sorted(x.parent.name for x in PACKAGE.glob("*/__init__.py")))
def test_a_layer_imports_only_those_below_it(layer):
    for file in (PACKAGE / layer).rglob("*.py"):
        assert set(imported_layers(file)) <= {layer, *ALLOWED[layer]}, file
