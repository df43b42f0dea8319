"""Imports point one way, between files and between folders."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import evt

PACKAGE = Path(evt.__file__).parent
FILES = {".".join(x.relative_to(PACKAGE).with_suffix("").parts): x for x in PACKAGE.rglob("*.py")}
# Each may import only those before it, and of those, not the ones that it is listed with.
LAYERS = {
    "version": (),
    "ir": (),
    "frontend": (),
    "passes": ("frontend",),
    "autodiff": ("frontend",),
    "backend": ("frontend", "passes", "autodiff"),
    "build": ("frontend", "passes", "autodiff"),
    "runtime": ("passes", "autodiff"),
    "compiler": ("frontend",),
    "tuning": (),
    "call": (),
    "torch": (),
    "api": (),
    "__init__": (),
    "inductor": (),
    "recipes": (),
    "layers": ("inductor",),
    "cli": ("torch", "inductor", "layers"),
    "__main__": (),
}


def imports(name):
    """The files that one imports, also inside functions."""
    for node in ast.walk(ast.parse(FILES[name].read_bytes())):
        match node:
            case ast.Import(names=names):
                modules = [alias.name for alias in names]
            case ast.ImportFrom(module=module, names=names, level=level):
                assert level == 0, f"{name} has a relative import"
                modules = [f"{module}.{alias.name}" for alias in names]
            case _:
                continue
        for package, *path in (module.split(".") for module in modules):
            choices = (path, [*path, "__init__"], path[:-1], [*path[:-1], "__init__"])
            if package == "evt":
                yield next(x for x in map(".".join, choices) if x in FILES)


IMPORTS = {name: set(imports(name)) for name in FILES}
IMPORTS["__init__"].discard("recipes.__init__")  # Only for type checkers.


@pytest.mark.parametrize("name", FILES)
def test_a_layer_imports_only_those_below_it(name):
    layer, order = name.partition(".")[0], list(LAYERS)
    allowed = set(order[: order.index(layer) + 1]).difference(LAYERS[layer])
    allowed = {"__init__", layer} if layer == "recipes" else allowed  # They are users' code.
    assert {other.partition(".")[0] for other in IMPORTS[name]} <= allowed


@pytest.mark.parametrize("depth", [2, 3])
def test_no_files_or_folders_import_each_other(depth):
    graph = {}
    for name, others in IMPORTS.items():
        own, *rest = (tuple(x.split(".")[:depth]) for x in (name, *others))
        graph.setdefault(own, set()).update(set(rest) - {own})
    assert set(TopologicalSorter(graph).static_order()) >= set(graph)


def test_one_file_knows_pytorchs_private_names():
    private = re.compile(
        r"\b(torch|forward_ad)(\.\w+)*\._(?!_)|from torch\S* import _|\.node\.hint|tensor\._(?!_)"
    )
    users = [name for name, file in FILES.items() if private.search(file.read_text("utf-8"))]
    assert users == ["torch.internals"]
