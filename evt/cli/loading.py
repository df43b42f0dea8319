"""Runs the user's Python: finds `FILE.py:NAME` or `module:NAME`, and reports what goes wrong."""

import difflib
import importlib
import inspect
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import evt
from evt.ir.errors import ArgumentError, Error, Location

# Not `__main__`, so that a script's own main part stays idle, and no name that an import may want.
_FILE_MODULE = "__evt_file__"
_PACKAGE = Path(evt.__file__).parent
_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")))


def load(reference: str) -> Any:
    place, _, name = (part.strip() for part in reference.rpartition(":"))
    if not place:
        place, name = name, ""
    is_file = place.lower().endswith(".py") or not all(map(str.isidentifier, place.split(".")))
    found: Any = _run_file(Path(place).expanduser()) if is_file else _import(place)
    if not name:
        raise ArgumentError(f"name the function, as in {place}:NAME{_advice(found, name)}")
    for part in name.split("."):
        if not hasattr(found, part):
            raise ArgumentError(f"{place} has no `{name}`{_advice(found, part)}")
        found = getattr(found, part)
    return found


@contextmanager
def running_users_code() -> Iterator[None]:
    """Keeps its prints out of our output, and makes its exceptions errors at its own line."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        location = _users_line(error)
        if isinstance(error, Error):
            error.location = error.location or location
            raise
        if location is None and not isinstance(error, SyntaxError):
            raise  # A fault of evt's own.
        text = error.msg if isinstance(error, SyntaxError) else str(error)
        raise Error(f"{type(error).__name__}: {text}".removesuffix(": "), location) from None


def dependencies() -> list[Path]:
    """The Python files that have been run, with one file standing for all installed ones."""
    modules = (module for module in list(sys.modules.values()) if isinstance(module, ModuleType))
    files = filter(None, (vars(module).get("__file__") for module in modules))
    own = {Path(file).absolute() for file in files if _is_users(file)}
    return sorted({*own, _PACKAGE / "__init__.py"})


def _run_file(path: Path) -> ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    try:
        code = compile(source, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        if getattr(error, "lineno", None):
            raise
        raise ArgumentError(f"cannot read {path} as Python: {error}") from None
    module = sys.modules[_FILE_MODULE] = ModuleType(_FILE_MODULE)
    module.__file__ = str(path.absolute())
    _search_first(path.resolve().parent)
    exec(code, vars(module))
    return module


def _import(name: str) -> ModuleType:
    _search_first(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        module, _, last = name.rpartition(".")
        if last in evt.recipes.__all__ and module in ("", "recipes", "evt"):
            module = "evt.recipes"
        form = f"{module}:{last}" if module in sys.modules else "module:NAME"
        raise ArgumentError(f"there is no module {name}; write {form}, or FILE.py:NAME") from None


def _search_first(folder: Path) -> None:
    sys.path.insert(0, str(folder))
    # Cached bytecode would litter the sources, and miss an edit made within the same second.
    sys.dont_write_bytecode = True


def _advice(namespace: object, name: str) -> str:
    names = [
        key
        for key, value in getattr(namespace, "__dict__", {}).items()
        if isinstance(value, evt.Epilogue | evt.Kernel) or inspect.isfunction(value)
    ]
    if near := difflib.get_close_matches(name, names, n=1):
        return f"; did you mean `{near[0]}`?"
    return f"; it has {', '.join(names)}" if names else ""


def _users_line(error: BaseException) -> Location | None:
    if isinstance(error, SyntaxError) and error.lineno and _is_users(error.filename or ""):
        return Location(str(error.filename), error.lineno)
    frames = traceback.extract_tb(error.__traceback__)
    lines = [Location(frame.filename, frame.lineno or 0) for frame in frames]
    own = [line for line in lines if _is_users(line.file)]
    return own[-1] if own else None


def _is_users(file: str) -> bool:
    path = Path(file).absolute()
    if path.is_relative_to(_PACKAGE):
        return path.is_relative_to(_PACKAGE / "recipes")
    return path.is_file() and not any(map(path.is_relative_to, _LIBRARIES))
