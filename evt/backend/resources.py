"""Where the templates and the C++ headers are."""

import posixpath
import re
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has them inside the package, and a checkout beside it.
_ROOT = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent


def templates_dir() -> Path:
    return _ROOT / "templates"


def library_dir() -> Path:
    """The folder that holds the folder `evt` of headers."""
    return _ROOT / "cutlass_library"


def headers(*names: str) -> dict[str, str]:
    """The text of these headers of ours, and of those that they include, by path."""
    found: dict[str, str] = {}
    pending = list(names)
    while pending:
        name = pending.pop()
        if f"evt/{name}" not in found:
            text = found[f"evt/{name}"] = (library_dir() / "evt" / name).read_text(encoding="utf-8")
            for path in re.findall(r'^#include "(.+)"', text, re.MULTILINE):
                pending.append(posixpath.normpath(posixpath.join(name, "..", path)))
    return dict(sorted(found.items()))
