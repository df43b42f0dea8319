"""Reads arguments, result layouts and configurations from the words of a command line."""

import ast
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import evt
from evt.backend.targets import get_target
from evt.ir import Target
from evt.ir.errors import ArgumentError
from evt.ir.spec import Spec

_NAMED = re.compile(r"\s*(?P<name>[^\W\d]\w*)\s*=(?P<value>.*)", re.DOTALL)
_SPEC_START = re.compile(r"\s*[\w.]+\s*\[")
_ALIGNED = re.compile(r"(?P<spec>.*?)[\s,]*align[\s=]*(?P<align>\d+)\s*", re.I | re.DOTALL)
_WORDS = {"none": None, "true": True, "false": False}


def read_spec(text: str) -> Spec:
    """As `evt.spec` takes it, and `align=N` may follow."""
    match = _ALIGNED.fullmatch(text)
    return evt.spec(match["spec"], int(match["align"])) if match else evt.spec(text)


def read_value(text: str) -> Any:
    """A spec, a Python literal, one of evt's names such as `evt.relu`, or a plain word."""
    text = text.strip()
    if _SPEC_START.match(text):
        return read_spec(text)
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    with suppress(ValueError, SyntaxError, TypeError):
        return _with_specs(ast.literal_eval(text))
    with suppress(ValueError):
        return float(text)  # inf, -inf and nan.
    if text.startswith("evt.") and text[4:] in evt.__all__:
        return getattr(evt, text[4:])
    if re.fullmatch(r"[^\W\d][\w-]*", text):
        return text
    raise ArgumentError(
        f"cannot read {text!r}; give a spec such as 'bf16[n]', a number, None, a word, or a "
        """Python literal such as '("f32[m,1]", "f32[n]")'"""
    )


def read_call(words: Sequence[str]) -> tuple[Spec, list[Spec], list[Any], dict[str, Any]]:
    """a, the parts of b, and the function's own positional and named arguments."""
    positional, named = _split(words)
    operands = []
    for name in "ab":
        if not positional and name not in named:
            raise ArgumentError(
                f"the spec of `{name}` is missing; the function is followed by those of a and b, "
                "as in 'bf16[m,k]' 'bf16[n,k].T'"
            )
        operands.append(positional.pop(0) if positional else named.pop(name))
    parts = operands[1].split(";")
    return read_spec(operands[0]), list(map(read_spec, parts)), *_read_values(positional, named)


def read_out(words: Sequence[str]) -> Any:
    """One word stands for all that is returned; several for a tuple, and named ones for a dict."""
    for word in words:
        if "[" not in word and "none" not in word.lower():
            raise ArgumentError(
                f"--out takes a result's spec, not {word!r}; -o says where to write"
            )
    positional, named = _read_values(*_split(words))
    if positional and named:
        raise ArgumentError("give every --out a name, for a dict of results, or none of them")
    return named or (positional[0] if len(positional) == 1 else tuple(positional))


def read_config(words: Sequence[str]) -> list[tuple[Target | None, dict[str, Any]]]:
    """For each word, the target that it names before a colon, if any, and its fields."""
    configs = []
    for word in words:
        prefix, _, text = word.rpartition(":")
        # `evt explain` prints it as a call.
        text = re.sub(r"^\s*(?:evt\.)?Config\((.*)\)\s*$", r"\1", text, flags=re.DOTALL)
        before, *parts = re.split(r"([a-zA-Z_][\w-]*)\s*=", text)
        if before.strip() or "{" in prefix:
            raise ArgumentError(
                f"cannot read --config {word!r}; write it like tile=128x256x64,schedule=cooperative"
            )
        fields = {
            name.lower().replace("-", "_"): read_value(
                re.sub(r"(?<=\d)\s*[xX×*]\s*(?=\d)", ",", value.strip(", "))
            )
            for name, value in zip(parts[::2], parts[1::2], strict=True)
        }
        configs.append((get_target(prefix) if prefix else None, fields))
    return configs


def read_rows(text: str) -> Iterator[int]:
    """`1:8192`, with both ends, or one number, or several of either with commas between."""
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+)\s*(?:(?::|-|\.\.)\s*(\d+)\s*)?", part)
        if not match or not (counts := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ArgumentError(
                f"cannot read --m {text!r}; give the fewest and the most rows, as in 1:8192, "
                "or a list, as in 1:16,32,4096"
            )
        ranges.append(counts)
    return chain(*ranges)


def _split(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    positional: list[str] = []
    named: dict[str, str] = {}
    for word in words:
        if (match := _NAMED.fullmatch(word)) is None:
            positional.append(word)
        elif match["name"] in named:
            raise ArgumentError(f"`{match['name']}` is given twice")
        else:
            named[match["name"]] = match["value"]
    return positional, named


def _read_values(positional: list[str], named: dict[str, str]) -> tuple[list[Any], dict[str, Any]]:
    return list(map(read_value, positional)), {name: read_value(x) for name, x in named.items()}


def _with_specs(value: Any) -> Any:
    match value:
        case str() if _SPEC_START.match(value):
            return read_spec(value)
        case tuple() | list():
            return type(value)(map(_with_specs, value))
        case dict():
            return {key: _with_specs(item) for key, item in value.items()}
    return value
