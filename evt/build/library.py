"""Compiling sources into shared libraries, through the cache."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from evt.backend.emit.render import Sources
from evt.build import cache, toolchain
from evt.build.nvcc_log import LOG, first_errors
from evt.ir.errors import BuildError

# The host's code only fills in arguments. The device's is fully optimised at any level.
_HOST_FLAGS = ("-std=c++17", "-O1", "-DNDEBUG", "-Xcompiler=-fPIC,-fvisibility=hidden", "-shared")
_DEVICE_FLAGS = ("-fmad=false", "--expt-relaxed-constexpr", "-cudart=static", "-Xptxas=-v")


@dataclass(frozen=True)
class Library:
    """`NAME.so`, which one run of nvcc with `arguments` makes in a folder that holds `files`."""

    name: str
    files: Mapping[str, str]
    arguments: Sequence[str]
    include_dirs: Mapping[Path, str]  # Each with a text that changes whenever its headers do.
    message: str  # What is shown while it builds.

    def find(self) -> Path | None:
        """Where it is, if `build` would have nothing to do."""
        nvcc = toolchain.find_nvcc()
        entry = cache.find(self.name, self._material, tool=None if nvcc is None else nvcc.identity)
        return None if entry is None else entry / self._file

    def build(self) -> Path:
        if nvcc := toolchain.find_nvcc():
            make, tool = partial(self._compile, nvcc), nvcc.identity
            entry = cache.cached(self.name, self._material, make, tool=tool, message=self.message)
            return entry / self._file
        if found := self.find():
            return found
        raise BuildError(
            f"{self.name} is not in the cache at {cache.cache_dir()}, and nvcc was not found to "
            f"build it; {toolchain.HOW_TO_GET_NVCC}. "
            "Without nvcc, .lower(), .source, .save() and .reference() still work."
        )

    @property
    def _file(self) -> str:
        return f"{self.name}.so"

    @cached_property
    def _material(self) -> list[str]:
        flags = [*_HOST_FLAGS, *self.arguments]
        return toolchain.build_material(flags, self.files, self.include_dirs)

    def _compile(self, nvcc: toolchain.Nvcc, folder: Path) -> None:
        for path, text in self.files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")
        arguments = [*_HOST_FLAGS, *self.arguments, "-o", self._file]
        result = nvcc.run(arguments, folder, list(self.include_dirs))
        command = shlex.join(result.args)
        (folder / LOG).write_text(f"{command}\n{result.stdout}", encoding="utf-8")
        if result.returncode != 0 or not (folder / self._file).is_file():
            raise BuildError(
                f"nvcc could not build {self.name} (exit status {result.returncode}):\n"
                f"{first_errors(result.stdout)}\n"
                f"The command was: {command}\n"
                f"The sources and the whole {LOG} are in {folder}"
            )


def kernel_library(sources: Sources, architecture: str) -> Library:
    """For an architecture such as "80" or "90a"."""
    name, cutlass = sources.name, toolchain.cutlass_include_dir()
    # Only `include` is searched for <...>, so a kernel called `math` does not hide <math.h>.
    files = {f"include/{path}": text for path, text in sources.includes.items()}
    gencode = f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
    return Library(
        name,
        files | {f"{name}.cu": sources.source, f"{name}.h": sources.header},
        [*_DEVICE_FLAGS, gencode, "-Iinclude", f"{name}.cu"],
        {cutlass: toolchain.cutlass_digest(cutlass)},
        f"building {name} for sm_{architecture}",
    )


def build(sources: Sources, architecture: str) -> Path:
    return kernel_library(sources, architecture).build()


def is_cached(sources: Sources, architecture: str) -> bool:
    return kernel_library(sources, architecture).find() is not None
