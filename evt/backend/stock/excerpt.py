"""The few definitions of `ops/math.hpp` that some C++ needs, so that it can do without the file."""

import re
from functools import cache
from typing import NamedTuple

from evt.backend import resources

_DEFINED = re.compile(r"(?:EVT_FUNCTION|constexpr) \S+ (\w+)")
_EMPTY_SCOPE = re.compile(r"^(namespace \w+ \{\n\}.*|#if.*\n#endif)\n", re.MULTILINE)


class _Part(NamedTuple):
    text: str
    # That of a definition, as in "fast::exp". None for a line that opens or closes a scope.
    name: str | None = None


def math_for(code: str) -> str:
    """In their order and their inner namespaces, without comments."""
    wanted = set(re.findall(r"\bevt::([\w:]+)", code))
    for text, name in reversed(_parts()):  # Each uses only earlier ones.
        if name and name in wanted:
            scope = name.rpartition("::")[0]
            used = re.findall(r"(?:evt::)?([\w:]+)", text)
            wanted.update(used, (f"{scope}::{x}" for x in used))
    kept = "".join(text for text, name in _parts() if name is None or name in wanted)
    return _EMPTY_SCOPE.sub("", kept)


@cache
def _parts() -> list[_Part]:
    header = resources.headers("ops/math.hpp")["evt/ops/math.hpp"]
    body = header.partition("namespace evt {\n")[2].rpartition("}  // namespace evt")[0]
    parts, scope, pending = [], "", ""
    for line in body.splitlines(keepends=True):
        if not pending and (not line.strip() or line.startswith("//")):
            continue
        if not pending and line.startswith(("#", "namespace", "}")):
            parts.append(_Part(line))
            if not line.startswith("#"):
                scope = f"{line.split()[1]}::" if line.startswith("namespace") else ""
            continue
        pending += line
        is_ended = line.partition("//")[0].rstrip().endswith((";", "}"))
        if is_ended and pending.count("{") == pending.count("}"):
            parts.append(_Part(pending, scope + _DEFINED.findall(pending)[0]))
            pending = ""
    return parts
