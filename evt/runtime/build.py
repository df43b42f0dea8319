"""Compiling sources into shared libraries, through the cache."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from evt.ir.errors import BuildError
from evt.runtime import cache, toolchain

if TYPE_CHECKING:
    from evt.backend.render import Sources

LOG = "build.log"

_LIBRARY_FLAGS = (
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "-shared",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
)
_DEVICE_FLAGS = ("-fmad=false", "--expt-relaxed-constexpr", "-cudart=static", "-Xptxas=-v")

_ERRORS_SHOWN = 5
_LINE_WIDTH = 240  # A template's name can fill pages.


class Usage(NamedTuple):
    """What ptxas reports for each thread of a library's most demanding kernel."""

    registers: int
    spill_bytes: int


def build(sources: "Sources", architecture: str) -> Path:
    """The kernel's shared library, for an architecture such as "80" or "90a"."""
    name = sources.name
    # Only `include` is searched for <...>, so a kernel called `math` does not hide <math.h>.
    files = {f"include/{path}": text for path, text in sources.includes.items()}
    files |= {f"{name}.cu": sources.source, f"{name}.h": sources.header}
    gencode = f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
    cutlass = toolchain.cutlass_include_dir()
    return build_library(
        name,
        files,
        [*_DEVICE_FLAGS, gencode, "-Iinclude", f"{name}.cu"],
        include_dirs={cutlass: toolchain.cutlass_digest(cutlass)},
        message=f"building {name} for sm_{architecture}",
    )


def build_library(
    name: str,
    files: Mapping[str, str],
    arguments: Sequence[str],
    *,
    include_dirs: Mapping[Path, str],
    message: str,
) -> Path:
    """Write `files` into a cache entry, and run nvcc there with `arguments` to make `NAME.so`.

    Each of `include_dirs` comes with a text that changes whenever its headers do.
    """
    library = f"{name}.so"
    arguments = [*_LIBRARY_FLAGS, *arguments, "-o", library]
    material = [
        toolchain.host_platform(),
        shlex.join(arguments),
        *include_dirs.values(),
        *(part for file in sorted(files.items()) for part in file),
    ]
    nvcc = toolchain.find_nvcc()
    if nvcc is None:
        if entry := cache.find_by_any_tool(name, material):
            return entry / library
        raise BuildError(
            f"{name} is not in the cache at {cache.cache_dir()}, and nvcc was not found to build "
            "it. Install `evt-compiler[cuda]`, put the CUDA toolkit's nvcc on PATH, or point "
            "CUDACXX at it. Without nvcc, .lower(), .source, .save() and .reference() still work."
        )

    def make(folder: Path) -> None:
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")
        result = nvcc.run(arguments, folder, list(include_dirs))
        command = shlex.join(result.args)
        (folder / LOG).write_text(f"{command}\n{result.stdout}", encoding="utf-8")
        if result.returncode != 0 or not (folder / library).is_file():
            raise BuildError(
                f"nvcc could not build {name} (exit status {result.returncode}):\n"
                f"{_first_errors(result.stdout)}\n"
                f"The command was: {command}\n"
                f"The sources and the whole {LOG} are in {folder}"
            )

    return cache.cached(name, material, make, tool=nvcc.identity, message=message) / library


def resource_usage(library: Path) -> Usage:
    """Read from the log that `build` keeps beside the library."""
    log = library.with_name(LOG).read_text(encoding="utf-8")

    def largest(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    return Usage(largest(r"Used (\d+) registers"), largest(r"(\d+) bytes spill stores"))


def _first_errors(output: str) -> str:
    lines = [line for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"\b(error|fatal)\b *(#[\w-]+)?:", line)]
    shown = errors[:_ERRORS_SHOWN] or lines[-_ERRORS_SHOWN:]
    return "\n".join(
        f"    {line[:_LINE_WIDTH]}{'...' if len(line) > _LINE_WIDTH else ''}" for line in shown
    )
