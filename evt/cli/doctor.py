"""`evt doctor`."""

import os
import platform
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from evt.backend.draw import find_graphviz
from evt.backend.targets import target_for_capability
from evt.ir.errors import BuildError, Error
from evt.runtime import cache, driver, toolchain

_BUILD = ("nvcc", "C++ compiler", "CUTLASS", "cache")
_NEEDS = {
    "emit, explain, .reference()": (),
    "draw, other than to .dot": ("Graphviz",),
    "build kernels": _BUILD,
    "launch kernels": (*_BUILD, "driver", "card"),
}


def doctor() -> None:
    """Show which tools are here, and what works without those that are missing."""
    probes: dict[str, Callable[[], str]] = {
        "Python": platform.python_version,
        "nvcc": _nvcc,
        "C++ compiler": _host_compiler,
        "CUTLASS": _cutlass,
        "driver": _driver,
        "card": _cards,
        "Graphviz": _graphviz,
        "cache": _cache,
    }
    table = Table("", "", Column(overflow="fold"), box=None, show_header=False, pad_edge=False)
    missing = set()
    for name, probe in probes.items():
        try:
            table.add_row(name, Text("ok", "green"), Text(probe()))
        except Error as error:
            missing.add(name)
            problem = str(error).removesuffix(f"; {driver.WITHOUT_A_GPU}")
            table.add_row(name, Text("no", "red"), Text(problem))
    console = Console(highlight=False)
    console.print(table)
    console.print()
    for task, needs in _NEEDS.items():
        lacking = ", ".join(name for name in needs if name in missing)
        console.print(f"{task}: {f'needs {lacking}' if lacking else 'works'}", markup=False)


def _nvcc() -> str:
    nvcc = toolchain.find_nvcc()
    if nvcc is None:
        raise BuildError("install evt-compiler[cuda], put nvcc on PATH, or point CUDACXX at it")
    release = re.search(r"release ([\d.]+)", nvcc.version)
    return f"{release[1] if release else 'unknown release'}, {nvcc.path}"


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
    major, minor = divmod(driver.call("cuDriverGetVersion"), 1000)
    return f"for CUDA {major}.{minor // 10}"


def _cards() -> str:
    return "\n".join(map(_card, range(driver.call("cuDeviceGetCount"))))


def _card(device: int) -> str:
    target = target_for_capability(driver.compute_capability(device))
    return f"{device}: {driver.device_name(device)}, target {target.name}"


def _graphviz() -> str:
    if program := find_graphviz():
        return program
    raise BuildError("`dot` is not on PATH; install Graphviz")


def _cache() -> str:
    return f"{len(cache.list_entries())} entries, {cache.cache_dir()}"
