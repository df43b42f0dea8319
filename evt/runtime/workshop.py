"""Running the tools in the folder of a cache entry, and reading what they report."""

import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from evt.ir.errors import BuildError
from evt.runtime import toolchain

if TYPE_CHECKING:
    from evt.backend.render import Sources

LOG = "build.log"

_ERRORS_SHOWN = 5
_LINE_WIDTH = 240  # A template's name can fill pages.
# ptxas parks a few values outside the loops of many kernels.
TRIVIAL_SPILL_BYTES = 64


class Usage(NamedTuple):
    """What ptxas reports for each thread of a library's most demanding kernel."""

    registers: int
    spill_bytes: int

    @classmethod
    def from_report(cls, report: str) -> "Usage":
        def largest(pattern: str) -> int:
            return max(map(int, re.findall(pattern, report)), default=0)

        return cls(largest(r"Used (\d+) registers"), largest(r"(\d+) bytes spill stores"))


@dataclass(frozen=True)
class Workshop:
    name: str
    folder: Path
    compiler: toolchain.Nvcc
    flags: Sequence[str]  # For every run of nvcc.
    include_dirs: Mapping[Path, str]  # Each with a text that changes whenever its headers do.

    def write(self, files: Mapping[str, str]) -> None:
        for path, text in files.items():
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / path).write_text(text, encoding="utf-8")

    def read(self, path: str) -> str:
        return (self.folder / path).read_text(encoding="utf-8")

    def log(self, text: str) -> None:
        with (self.folder / LOG).open("a", encoding="utf-8") as log:
            log.write(text)

    def nvcc(self, *arguments: str, output: str) -> str:
        """Make the file `output`, and return what nvcc printed."""
        command = [*self.flags, *arguments, "-o", output]
        result = self.compiler.run(command, self.folder, list(self.include_dirs))
        return self._checked("nvcc", result, output)

    def objcopy(self, *arguments: str, output: str) -> None:
        command = [os.environ.get("OBJCOPY") or "objcopy", *arguments, output]
        self._checked("objcopy", toolchain.run(command, self.folder), output)

    def _checked(self, tool: str, result: subprocess.CompletedProcess[str], output: str) -> str:
        command = shlex.join(result.args)
        self.log(f"{command}\n{result.stdout}")
        if result.returncode != 0 or not (self.folder / output).is_file():
            raise BuildError(
                f"{tool} could not build {self.name} (exit status {result.returncode}):\n"
                f"{_first_errors(result.stdout)}\n"
                f"The command was: {command}\n"
                f"The sources and the whole {LOG} are in {self.folder}"
            )
        return result.stdout


def kernel_files(sources: "Sources") -> dict[str, str]:
    # Only `include` is searched for <...>, so a kernel called `math` does not hide <math.h>.
    files = {f"include/{path}": text for path, text in sources.includes.items()}
    return files | {f"{sources.name}.cu": sources.source, f"{sources.name}.h": sources.header}


def _first_errors(output: str) -> str:
    lines = [line for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"\b(error|fatal)\b *(#[\w-]+)?:", line)]
    shown = errors[:_ERRORS_SHOWN] or lines[-_ERRORS_SHOWN:]
    return "\n".join(
        f"    {line[:_LINE_WIDTH]}{'...' if len(line) > _LINE_WIDTH else ''}" for line in shown
    )
