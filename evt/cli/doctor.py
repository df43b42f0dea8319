"""`evt doctor`."""

import os
import platform
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.console import Console
from rich.text import Text

from evt.backend.emit.draw import find_graphviz
from evt.backend.targets import SM80, target_for_capability
from evt.build import cache, toolchain
from evt.build.nvcc_log import first_errors
from evt.ir.errors import BuildError, Error
from evt.runtime import driver
from evt.version import VERSION

# It takes every step of nvcc, the headers of CUDA, CCCL and CUTLASS, and the static runtime.
_TRIAL = """
#include <cutlass/bfloat16.h>
__global__ void trial(cutlass::bfloat16_t* x) { *x = *x + *x; }
"""
_TOOLS = ("nvcc", "C++ compiler", "CUTLASS")
_BUILD = (*_TOOLS, "trial build", "cache")
_NEEDS = {
    "emit, explain, .reference()": (),
    "draw, other than to .dot": ("Graphviz",),
    "build kernels": _BUILD,
    "launch kernels": (*_BUILD, "driver", "card"),
}


def doctor() -> None:
    """Show which tools are here, and what works without those that are missing."""
    probes: dict[str, Callable[[], str]] = {
        "evt": lambda: VERSION,
        "Python": platform.python_version,
        "nvcc": _nvcc,
        "C++ compiler": _host_compiler,
        "CUTLASS": _cutlass,
        "trial build": _trial_build,
        "driver": _driver,
        "card": _cards,
        "Graphviz": _graphviz,
        "cache": _cache,
    }
    console = Console(highlight=False, soft_wrap=True)  # A path stays whole, to be pasted.
    missing: set[str] = set()
    for name, probe in probes.items():
        if probe is _trial_build and missing.intersection(_TOOLS):
            continue
        try:
            verdict, detail = Text("ok", "green"), probe()
        except Error as error:
            missing.add(name)
            verdict, detail = (
                Text("no", "red"),
                str(error).removesuffix(f"; {driver.WITHOUT_A_GPU}"),
            )
        console.print(name.ljust(max(map(len, probes))), verdict, Text(detail), sep="  ")
    console.print()
    for task, needs in _NEEDS.items():
        lacking = ", ".join(name for name in needs if name in missing)
        console.print(f"{task}: {f'needs {lacking}' if lacking else 'works'}", markup=False)


def _nvcc() -> str:
    nvcc = toolchain.find_nvcc()
    if nvcc is None:
        raise BuildError(toolchain.HOW_TO_GET_NVCC)
    nvcc.check_release()
    return str(nvcc)


def _trial_build() -> str:
    """Outside the cache, which would hide a tool that has broken since."""
    nvcc = toolchain.find_nvcc()
    assert nvcc is not None
    codes = _architectures()
    flags = [f"-gencode=arch=compute_{code},code=sm_{code}" for code in codes]
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "trial.cu").write_text(_TRIAL, encoding="utf-8")
        arguments = ["-std=c++17", "-Xcompiler=-fPIC", "-shared", *flags, "trial.cu"]
        result = nvcc.run(arguments, folder, [toolchain.cutlass_include_dir()])
    if result.returncode != 0:
        raise BuildError(f"nvcc cannot build a small kernel:\n{first_errors(result.stdout)}")
    return f"a small kernel, for {', '.join(f'sm_{code}' for code in codes)}"


def _architectures() -> list[str]:
    """nvcc's names for the cards that are here, or for the oldest that evt serves."""
    try:
        cards = set(map(driver.compute_capability, _devices()))
        codes = [dict(target_for_capability(card).architectures)[card] for card in sorted(cards)]
    except Error:  # The line on the cards says why.
        codes = []
    return codes or [SM80.architectures[0][1]]


def _host_compiler() -> str:
    chosen = os.environ.get("NVCC_CCBIN", "g++")
    if Path(chosen).is_dir() or shutil.which(chosen):
        return shutil.which(chosen) or chosen
    raise BuildError(f"{chosen} was not found; install g++, or point NVCC_CCBIN at a compiler")


def _cutlass() -> str:
    folder = toolchain.cutlass_include_dir()
    header = folder / "cutlass" / "version.h"
    text = header.read_text(encoding="utf-8") if header.is_file() else ""
    numbers = re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", text)
    return f"{'.'.join(numbers) or 'unknown release'}, {folder}"


def _driver() -> str:
    major, minor = release = driver.cuda_release()
    with suppress(BuildError):  # The line on nvcc says why.
        toolchain.check_driver(release)
    return f"for CUDA {major}.{minor}"


def _devices() -> range:
    return range(driver.call("cuDeviceGetCount"))


def _cards() -> str:
    return "\n".join(map(_card, _devices()))


def _card(device: int) -> str:
    target = target_for_capability(driver.compute_capability(device))
    return f"{device}: {driver.device_name(device)}, target {target.name}"


def _graphviz() -> str:
    if program := find_graphviz():
        return program
    raise BuildError("`dot` is not on PATH; install Graphviz")


def _cache() -> str:
    return f"{len(cache.list_entries())} entries, {cache.cache_dir()}"
