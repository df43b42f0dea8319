"""The on-disk cache: folders that are made once, published whole and checked before each use.

An entry is `entries/NAME-KEY/TOOL/` under the cache's folder. The tool that made it is a level of
its own, so that a machine without that tool can still find it.
"""

import hashlib
import json
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from evt.build.progress import progress
from evt.ir.errors import BuildError

_CHECKSUMS = "checksums.json"
_UNFINISHED = "unfinished-"


class Entry(NamedTuple):
    name: str
    path: Path
    size: int  # In bytes.


def cache_dir() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("EVT_CACHE_DIR") or user_cache_path("evt")).expanduser().absolute()


def key_of(name: str, material: Sequence[str]) -> str:
    """`NAME-HASH`, fit for the name of a file."""
    label = re.sub(r"\W", "_", name, flags=re.ASCII)[:64]
    return f"{label}-{_digest([name, *material])}"


def cached(
    name: str,
    material: Sequence[str],
    make: Callable[[Path], object],
    *,
    tool: str = "",
    message: str | None = None,
) -> Path:
    """The folder that `make` fills, made once for each `material` and `tool` by all processes.

    `material` is everything that decides the contents, apart from the version of the `tool` that
    makes them. `message` is shown while waiting. If `make` raises a BuildError, what it wrote stays
    until the next attempt, so that the error can point at it.
    """
    with _reporting_disk_errors():
        family = _family(name, material)
        entry = family / _digest([tool])
        if _is_intact(entry):
            return entry
        with progress(message) if message else nullcontext(), _lock(family):
            if not _is_intact(entry):
                _publish(entry, make)
        return entry


def find(name: str, material: Sequence[str], *, tool: str | None) -> Path | None:
    """The entry for `material`, if it is there. With no `tool`, the newest, whichever made it."""
    with _reporting_disk_errors():
        pattern = "*" if tool is None else _digest([tool])
        intact = filter(_is_intact, _family(name, material).glob(pattern))
        return max(intact, key=lambda entry: entry.stat().st_mtime, default=None)


def list_entries() -> list[Entry]:
    """The entries that would load."""
    with _reporting_disk_errors():
        return [
            Entry(
                entry.parent.name.rpartition("-")[0],
                entry,
                sum(file.stat().st_size for file in _files(entry)),
            )
            for entry in sorted(_store().glob("*/*"))
            if _is_intact(entry)
        ]


def clear() -> None:
    """Remove every entry, after any build of it has ended. Other files in the folder stay."""
    with _reporting_disk_errors():
        for family in _store().glob("*-*"):
            with _lock(family):
                _remove(family)


def _store() -> Path:
    """The folder of all entries. They hold code that we load, so nobody else may write there."""
    store = cache_dir() / "entries"
    if store.exists():
        status = store.stat()
        if status.st_uid not in (os.geteuid(), 0):
            raise BuildError(
                f"the cache at {store} belongs to another user, so its code is not loaded; "
                "set EVT_CACHE_DIR to a folder of your own"
            )
        if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise BuildError(
                f"other users can write to the cache at {store}, so its code is not loaded; "
                "if you trust what is there, take that right away with `chmod go-w`"
            )
    return store


def _family(name: str, material: Sequence[str]) -> Path:
    return _store() / key_of(name, material)


def _digest(parts: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _lock(family: Path) -> AbstractContextManager[object]:
    """A lock that the system releases when its holder dies."""
    from filelock import FileLock

    cache_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
    family.parent.mkdir(mode=0o700, exist_ok=True)
    return FileLock(_store() / "locks" / family.name)


def _publish(entry: Path, make: Callable[[Path], object]) -> None:
    family = entry.parent
    family.mkdir(exist_ok=True)
    for leftover in family.glob(f"{_UNFINISHED}*"):
        shutil.rmtree(leftover, ignore_errors=True)
    # A fresh name, since the compiler of a killed build may still be writing to the old one.
    scratch = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=family))
    try:
        make(scratch)
        (scratch / _CHECKSUMS).write_text(json.dumps(_checksums(scratch), indent=2))
        _remove(entry)
        scratch.rename(entry)
    except BaseException as error:
        if not isinstance(error, BuildError):
            shutil.rmtree(scratch, ignore_errors=True)
        raise


def _is_intact(entry: Path) -> bool:
    if entry.name.startswith(_UNFINISHED):
        return False
    try:
        recorded = json.loads((entry / _CHECKSUMS).read_bytes())
        return bool(recorded) and recorded == _checksums(entry)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError):
        return False


def _checksums(folder: Path) -> dict[str, str]:
    files = (file for file in _files(folder) if file != folder / _CHECKSUMS)
    return {file.relative_to(folder).as_posix(): _checksum(file) for file in files}


def _checksum(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


@contextmanager
def _reporting_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(
            f"cannot use the cache at {cache_dir()}: {error}. "
            "Set EVT_CACHE_DIR to a folder that you can write to and that has room."
        ) from error
