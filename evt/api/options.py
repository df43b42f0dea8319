"""Checks the options that users give, and puts each in one spelling."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from evt.backend.config import Config
from evt.backend.targets import get_target
from evt.compiler.options import Options  # Pickles of epilogues name it here.
from evt.ir import Target
from evt.ir.dtypes import as_dtype
from evt.ir.errors import ArgumentError
from evt.passes.manager import Pass


def updated(options: Options, changes: Mapping[str, object]) -> Options:
    """None puts an option back to its default."""
    return replace(options, **{name: _parse(name, value) for name, value in changes.items()})


def as_given(options: Options) -> dict[str, Any]:
    """The keywords for which `updated` gives these."""
    return {name: getattr(options, name) for name in _EXPECTED}


def _parse(name: str, value: Any) -> Any:
    match name, value:
        case _, None if name in _EXPECTED:
            return getattr(Options(), name)
        case "target", _:
            return value if isinstance(value, Target) else get_target(value)
        case "out_dtype", _:
            return as_dtype(value)
        case "config", _:
            return Config.of(value)
        case ("name", str()) | ("fast_math" | "tf32" | "tune" | "recompute", bool()):
            return value
        case "dump", _ if callable(value):
            return value
        case "passes", Pass():
            return (value,)
        case "passes", Iterable():
            passes = tuple(value)
            if all(isinstance(item, Pass) for item in passes):
                return passes
    if name in _EXPECTED:
        raise ArgumentError(f"the option `{name}` must be {_EXPECTED[name]}, not {value!r}")
    if name in vars(Config()):
        raise ArgumentError(f"there is no option `{name}`; write config={{{name!r}: {value!r}}}")
    near = difflib.get_close_matches(name.lower(), _EXPECTED, n=1)
    advice = f"did you mean `{near[0]}`?" if near else f"the options are {', '.join(_EXPECTED)}"
    raise ArgumentError(f"there is no option `{name}`; {advice}")


_EXPECTED = {
    "target": "the name of a target",
    "name": "a string",
    "out_dtype": "a type",
    "config": "an evt.Config or a dict",
    "fast_math": "True or False",
    "tf32": "True or False",
    "tune": "True or False",
    "recompute": "True or False",
    "passes": "a list of evt.Pass objects",
    "dump": "a function of a pass's name and the graph",
}
