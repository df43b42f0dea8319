"""Finding nvcc and the CUTLASS headers, and telling their versions apart."""

import functools
import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from evt.build.cache import cached
from evt.ir.errors import BuildError, LaunchError

# Through these, nvcc takes options that are not on its command line.
_OPTION_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")
# With an older one, CUTLASS compiles SM89's FP8 instructions to a trap.
_OLDEST_RELEASE = (12, 4)

HOW_TO_GET_NVCC = (
    "install `evt-compiler[cuda]`, put a CUDA toolkit's nvcc on PATH, or point CUDACXX at it"
)


class Nvcc(NamedTuple):
    path: Path
    version: str

    @property
    def identity(self) -> str:
        """What decides its output besides the command line, wherever it is installed."""
        return repr([self.version, *(os.environ.get(name, "") for name in _OPTION_VARIABLES)])

    @property
    def release(self) -> tuple[int, int] | None:
        """As in (12, 4). A wrapper may not tell."""
        match = re.search(r"release (\d+)\.(\d+)", self.version)
        return (int(match[1]), int(match[2])) if match else None

    @property
    def is_too_old(self) -> bool:
        return self.release is not None and self.release < _OLDEST_RELEASE

    def __str__(self) -> str:
        return f"{_dotted(self.release) if self.release else 'unknown release'}, {self.path}"

    def check_release(self) -> None:
        if self.is_too_old:
            raise BuildError(
                f"evt needs nvcc {_dotted(_OLDEST_RELEASE)} or later, but found {self}; "
                f"{HOW_TO_GET_NVCC}"
            )

    def run(
        self, arguments: Sequence[str], folder: Path, include_dirs: Sequence[Path] = ()
    ) -> subprocess.CompletedProcess[str]:
        """Run in `folder`, with all that it prints in the result's `stdout`."""
        self.check_release()
        if re.search(r"`|\$[({]", str(folder.resolve())):
            raise BuildError(
                f"nvcc would let a shell run a part of the path {folder}; "
                "set EVT_CACHE_DIR to a path without `, $( or ${"
            )
        environment = dict(os.environ)
        # Paths travel in the environment, because nvcc splits its options at commas and passes
        # them through a shell. It looks for libraries in lib64, but its wheel has only lib.
        searched = {"CPATH": include_dirs, "LIBRARY_PATH": [self.path.parent.parent / "lib"]}
        for name, folders in searched.items():
            paths = [*map(str, folders), environment.get(name, "")]
            environment[name] = os.pathsep.join(filter(None, paths))
        return run([str(self.path), *arguments], folder, environment)


def find_nvcc() -> Nvcc | None:
    """The one that CUDACXX names; else from PATH; else from a wheel, conda or CUDA_HOME.

    One on PATH that is too old comes last, so that installing the wheel is a way out.
    """

    def at(path: str | None) -> Nvcc | None:
        return None if path is None else _describe(Path(path).absolute())

    chosen = os.environ.get("CUDACXX")
    nvcc = at(shutil.which(chosen or "nvcc"))
    if not chosen and (nvcc is None or nvcc.is_too_old):
        from cuda.pathfinder import find_nvidia_binary_utility

        return at(find_nvidia_binary_utility("nvcc")) or nvcc
    return nvcc


def check_driver(cuda: tuple[int, int]) -> None:
    """Whether a driver for this release of CUDA runs what nvcc builds.

    Kernels hold machine code and no PTX, so only the major release counts.
    """
    if cuda[0] < _OLDEST_RELEASE[0]:
        raise LaunchError(
            f"the driver is for CUDA {_dotted(cuda)}, and evt needs one for CUDA "
            f"{_OLDEST_RELEASE[0]} or later; update the driver"
        )
    nvcc = find_nvcc()
    if nvcc and nvcc.release and nvcc.release[0] > cuda[0]:
        raise LaunchError(
            f"the driver is for CUDA {_dotted(cuda)}, and cannot run the kernels of nvcc {nvcc}; "
            f"point CUDACXX at an nvcc of CUDA {cuda[0]}, or update the driver"
        )


def _dotted(release: tuple[int, int]) -> str:
    return ".".join(map(str, release))


@functools.cache
def _describe(path: Path) -> Nvcc:
    result = run([str(path), "--version"])
    if result.returncode != 0:
        raise BuildError(f"`{path} --version` failed, so it cannot be used:\n{result.stdout}")
    return Nvcc(path, result.stdout)


def run(
    command: Sequence[str], folder: Path | None = None, environment: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error}") from error


def host_platform() -> str:
    return f"{platform.system()} {platform.machine()}"


def build_material(
    flags: Sequence[str], files: Mapping[str, str], include_dirs: Mapping[Path, str]
) -> list[str]:
    """All that decides what nvcc makes, apart from its own version."""
    texts = (part for file in sorted(files.items()) for part in file)
    return [host_platform(), shlex.join(flags), *include_dirs.values(), *texts]


def cutlass_include_dir() -> Path:
    """The folder that holds `cutlass/` and `cute/`: under CUTLASS_PATH, else in NVIDIA's wheel."""
    if chosen := os.environ.get("CUTLASS_PATH"):
        root = Path(chosen).expanduser().absolute()
        candidates = [root / "include", root]
        problem = f"CUTLASS_PATH is {chosen}, which has no include/cutlass/cutlass.h"
    else:
        # Importing the package is slow. Without the wheel, this may find our folder of that name.
        spec = importlib.util.find_spec("cutlass_library")
        folders = (spec and spec.submodule_search_locations) or []
        candidates = [Path(folder).absolute() / "source" / "include" for folder in folders]
        problem = "the CUTLASS headers are missing; install nvidia-cutlass or set CUTLASS_PATH"
    for candidate in candidates:
        if (candidate / "cutlass" / "cutlass.h").is_file():
            return candidate
    raise BuildError(problem)


@functools.cache
def cutlass_digest(include_dir: Path) -> str:
    """A hash of the headers' contents. They are read again only once a file has changed."""
    names = sorted(
        f"{folder}/{file}"
        for library in ("cute", "cutlass")
        for folder, _, files in os.walk(include_dir / library)
        for file in files
    )
    files = [path for path in map(Path, names) if path.is_file()]

    def read() -> str:
        digest = hashlib.sha256()
        for file in files:
            digest.update(os.fsencode(file.relative_to(include_dir)) + b"\0")
            digest.update(hashlib.sha256(file.read_bytes()).digest())
        return digest.hexdigest()

    stamps = [f"{file} {(status := file.stat()).st_size} {status.st_ctime_ns}" for file in files]
    try:
        entry = cached("cutlass_digest", stamps, lambda new: (new / "digest").write_text(read()))
    except BuildError:  # The cache may be read-only.
        return read()
    return (entry / "digest").read_text()
