"""Describes what programs can depend on. To record a release, run this in a checkout of it:

PYTHONPATH=. python THIS_FOLDER/surface.py > THIS_FOLDER/COMMIT.json
"""

import base64
import inspect
import json
import pickle
import re
import tempfile
from pathlib import Path

import typer

import evt
from evt.cli.main import app

FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
# Programs get these from evt, and never make one.
NOT_CONSTRUCTED = (evt.Epilogue, evt.Kernel)


def mixed(acc, bias, scales, rows, cache, alpha=0.5, shift=3, flag=True):
    y = evt.where(flag, acc * scales["column"] * alpha, acc) + bias + shift
    return {"y": y, "sums": (y.sum(-1), y.sum()), "cache": evt.scatter(y, rows, cache.shape[0])}


def biased(acc, bias):
    return acc + bias


def kernels():
    """Between them they have every kind of member of a C struct."""
    spec = evt.spec
    a, b, bias = spec("bf16[m,k]"), spec("bf16[n,k].T"), spec("bf16[n]")
    others = {"column": spec("f32[m,1]")}, spec("i32[m]"), spec("bf16[slots,n]")
    yield "mixed", evt.epilogue(mixed).lower(a, b, bias, *others)
    for target in ("sm80", "sm90", "sm100"):
        lower = evt.epilogue(biased, target=target).lower
        yield target, lower(a, b, bias)
        yield f"{target} batch", lower(spec("f16[l,m,k]"), spec("f16[k,n]"), spec("f32[l,m,n]"))
    lower = evt.epilogue(biased).lower
    yield "grouped", lower(a, evt.grouped(spec("bf16[l,k,n]"), spec("i32[l]")), bias)
    yield "flexible", lower(a, b, spec("f32[m|1,n|1]"))
    yield "column-major", lower(a, b, bias, out=spec("bf16[n,m].T"))


def declarations(header):
    """Those of the struct's members, in their order, and of the functions."""
    code = re.sub(r"/\*.*?\*/|//[^\n]*|^#[^\n]*", "", header, flags=re.DOTALL | re.MULTILINE)
    return [" ".join(x.split()) for x in re.findall(r"[^;{}]*\w[^;{}]*(?=;)", code)]


def parameters(function):
    """The name, kind and default of each."""
    return [
        [x.name, x.kind.name, None if x.default is x.empty else repr(x.default).split(" at 0x")[0]]
        for x in inspect.signature(function).parameters.values()
    ]


def names():
    """Each public name, with its parameters if it is a function."""
    found = {}
    for module in (evt, evt.recipes):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = value
            if inspect.isclass(value) and not issubclass(value, Exception):
                members = (x for x in dir(value) if x == "__call__" or not x.startswith("_"))
                found |= {f"{path}.{member}": getattr(value, member) for member in members}
    return {path: parameters(x) if _is_called(x) else None for path, x in found.items()}


def _is_called(value):
    if inspect.isclass(value):
        return value not in NOT_CONSTRUCTED and inspect.isfunction(value.__init__)
    return inspect.isfunction(value) or isinstance(value, evt.Epilogue)


def flags(command=None, path="evt"):
    """Each spelling of each command's options, and whether it takes a value."""
    command = command or typer.main.get_command(app)
    options = (x for x in command.params if x.param_type_name == "option")
    found = {path: {word: not x.is_flag for x in options for word in x.opts + x.secondary_opts}}
    for name, below in getattr(command, "commands", {}).items():
        found |= flags(below, f"{path} {name}")
    return found


def blocks(root, language):
    """The manual's blocks of code, each with its page and line."""
    for page in (root / "README.md", *sorted((root / "docs").glob("*.md"))):
        text = page.read_text("utf-8")
        for match in FENCED.finditer(text):
            if match[1] == language:
                line = text.count("\n", 0, match.start(2))
                yield page.relative_to(root).as_posix(), line, match[2]


def vendored(folder):
    """The files that it takes to build all of the kernels."""
    for _, kernel in kernels():
        kernel.save(folder)
    return sorted(x.relative_to(folder).as_posix() for x in Path(folder).rglob("*.*"))


def commands(root):
    pages = "docs/command-line.md", "docs/cpp.md"
    shell = "".join(code for page, _, code in blocks(root, "sh") if page in pages)
    return re.findall(r"^evt (.*)", shell, re.MULTILINE)


if __name__ == "__main__":
    options = {"target": "sm80", "out_dtype": evt.f32, "config": {"tile": (128, 128, 32)}}
    public = {name: getattr(evt, name) for name in evt.__all__}
    stored = (
        public,
        evt.grouped(1, 2),
        evt.recipes.linear_gelu,
        evt.epilogue(evt.relu, **options),
        evt.spec("i8[m]"),
    )
    with tempfile.TemporaryDirectory() as folder:
        files = vendored(folder)
    release = {
        "names": names(),
        "flags": flags(),
        "c": {name: declarations(kernel.header) for name, kernel in kernels()},
        "files": files,
        "samples": list(blocks(Path.cwd(), "python")),
        "commands": commands(Path.cwd()),
        "pickle": base64.b64encode(pickle.dumps(stored)).decode(),
    }
    # A line for each entry.
    print(re.sub(r"\n {3,}|\n  (?=[]}])", "", json.dumps(release, indent=1)))
