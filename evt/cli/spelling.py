"""Tells the right spelling of an option that was misspelt, or typed as an argument."""

import difflib
import inspect
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields
from typing import Any

from evt.backend.config import Config
from evt.ir.errors import ArgumentError

# What other compilers call them.
_SYNONYMS = {
    **dict.fromkeys(("arch", "cc", "device", "gencode", "gpu", "sm"), "--target"),
    **dict.fromkeys(("dir", "out-dir", "outdir", "output-dir"), "--output"),
    "dtype": "--out-dtype",
    "rows": "--m",
}
_TYPED_AS_ARGUMENTS = (
    "--config",
    "--fast-math",
    "--m",
    "--name",
    "--out-dtype",
    "--output",
    "--packed",
    "--scaled",
    "--target",
    "--tf32",
)


def check_options(words: Sequence[str], takes_value: Mapping[str, bool]) -> None:
    """The parser cannot, since it must let `-1.5` through. It would take `-arch` for `-h`."""
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            return
        if not re.match(r"--|-(?!inf)[a-z]", word, re.IGNORECASE):
            continue
        flag, has_value, value = word.partition("=")
        if flag in takes_value:
            if takes_value[flag] and not has_value:
                next(remaining, None)
        elif not takes_value.get(word[:2]) or f"-{flag}" in takes_value:  # Not as in `-t90`.
            value = value if has_value else next(remaining, "...")
            advice = _advice(flag, value, takes_value) or _nearest(flag, takes_value)
            raise ArgumentError(f"there is no option {flag}; {advice}")


def check_arguments(words: Sequence[str], function: Callable[..., Any]) -> None:
    """For a call that has failed: a word that was meant as something else explains it best."""
    parameters = inspect.signature(function).parameters
    takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    for word in words:
        name, has_value, value = word.partition("=")
        if re.fullmatch(r"sm_?\d+[af]?", word, re.IGNORECASE):
            raise ArgumentError(f"{word} is a target; write -t {word}, once for each target")
        if word.count("[") > word.count("]") and word.endswith(","):
            raise ArgumentError(f"the spec {word!r} ends at a space; put it in quotes")
        is_unknown = has_value and not takes_any and name.strip() not in parameters
        if is_unknown and (advice := _advice(name, value, _TYPED_AS_ARGUMENTS)):
            raise ArgumentError(f"the function has no argument `{name}`; {advice}")


def _advice(name: str, value: str, options: Collection[str]) -> str | None:
    option = _long(name)
    option = _SYNONYMS.get(option[2:], option)
    if option in options:
        return f"the option is {option}"
    if option in ("--l", "--m", "--n", "--k"):
        return "write a fixed size in the specs, as in 'bf16[m,4096]'"
    if (field := option[2:].replace("-", "_")) in {x.name for x in fields(Config)}:
        return f"write --config {shlex.quote(f'{field}={value}')}"
    return None


def _nearest(flag: str, options: Collection[str]) -> str:
    near = difflib.get_close_matches(_long(flag), options, n=1, cutoff=0.7)
    return f"did you mean {near[0]}?" if near else "--help lists them"


def _long(name: str) -> str:
    return "--" + name.strip("- ").lower().replace("_", "-")
