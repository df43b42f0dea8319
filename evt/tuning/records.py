"""What tuning has found: one small JSON file for each kernel, card and size class."""

import json
import uuid
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from evt.build.cache import cache_dir, key_of

VERSION = 1


def record_path(name: str, material: Sequence[str]) -> Path:
    """`material` is everything that the record holds for."""
    return cache_dir() / "tuning" / f"{key_of(name, material)}.json"


def read_record(path: Path) -> dict[str, Any]:
    """Empty if it is missing, damaged or of another version."""
    record = _load(path)
    return record if record.get("version") == VERSION else {}


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    """Readers see all of it or none. A record of a later version stays as it is."""
    version = _load(path).get("version")
    if isinstance(version, int) and version > VERSION:
        return
    scratch = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.write_text(json.dumps({"version": VERSION, **record}, indent=2), encoding="utf-8")
        scratch.replace(path)
    except OSError as error:
        with suppress(OSError):
            scratch.unlink()
        message = f"evt cannot keep what it has tuned, so the next process tunes again: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _load(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}
