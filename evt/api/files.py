"""Writes a set of generated files: all of them, or none."""

import uuid
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from evt.ir.errors import BuildError


def outdated(folder: Path, files: Mapping[str, bytes]) -> dict[str, bytes | None]:
    """What `folder` holds in the place of each file that differs; None where it is missing."""
    found: dict[str, bytes | None] = {}
    for name, content in files.items():
        path = folder / name
        try:
            old = path.read_bytes()
        except FileNotFoundError:
            old = None
        except OSError as error:
            raise BuildError(f"cannot save {path}: {error.strerror}") from None
        # Git may check a file out with CRLF.
        if old is None or content not in (old, old.replace(b"\r\n", b"\n")):
            found[name] = old
    return found


def write_files(folder: Path, files: Mapping[str, bytes]) -> list[str]:
    """Gives the names of those that changed. The others keep their timestamps."""
    changes = outdated(folder, files)
    scratches = {name: (folder / name).with_name(f".{uuid.uuid4().hex}.tmp") for name in changes}
    try:
        with ExitStack() as undo:
            for name, scratch in scratches.items():
                _make_folder(scratch.parent, undo)
                undo.callback(_restore, scratch, None)
                scratch.write_bytes(files[name])
            for name, scratch in scratches.items():
                scratch.replace(folder / name)
                undo.callback(_restore, folder / name, changes[name])
            undo.pop_all()
    except OSError as error:
        raise BuildError(f"cannot save {folder / name}: {error.strerror}") from None
    return list(changes)


def names_a_source(folder: Path) -> bool:
    """Whether what was given as a folder was meant as the file itself."""
    suffixes = (".cu", ".cuh", ".cpp", ".cc", ".h", ".hpp")
    return folder.suffix.lower() in suffixes and not folder.is_dir()


def encoded(files: Mapping[str, str]) -> dict[str, bytes]:
    return {name: text.encode() for name, text in files.items()}


def _make_folder(folder: Path, undo: ExitStack) -> None:
    for path in reversed((folder, *folder.parents)):
        if not path.exists():
            path.mkdir(exist_ok=True)
            undo.callback(_remove_if_empty, path)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _restore(path: Path, content: bytes | None) -> None:
    with suppress(OSError):  # The error that led here is the one to report.
        if content is None:
            path.unlink()
        else:
            path.write_bytes(content)
