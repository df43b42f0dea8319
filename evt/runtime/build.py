"""Compiling sources into shared libraries, through the cache."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from evt.ir.errors import BuildError
from evt.runtime import cache, quick, toolchain
from evt.runtime.workshop import LOG, Usage, Workshop, kernel_files

if TYPE_CHECKING:
    from evt.backend.render import Sources

DEFAULT_ROUTE = "quick"

_HOST_FLAGS = ("-std=c++17", "-O3", "-DNDEBUG", "-Xcompiler=-fPIC,-fvisibility=hidden")
_DEVICE_FLAGS = ("-fmad=false", "--expt-relaxed-constexpr", "-cudart=static", "-Xptxas=-v")


def build(sources: "Sources", architecture: str, route: str | None = None) -> Path:
    """The kernel's shared library, for an architecture such as "80" or "90a".

    The `route` is "whole", one plain run of nvcc, or "quick". By default EVT_BUILD chooses.
    """
    name = sources.name
    routes: dict[str, Callable[[Workshop], object]] = {
        "whole": lambda shop: shop.nvcc("-shared", f"{name}.cu", output=f"{name}.so"),
        "quick": lambda shop: quick.make_library(shop, sources),
    }
    route = route or os.environ.get("EVT_BUILD", "").strip().lower() or DEFAULT_ROUTE
    if route not in routes:
        raise BuildError(f"EVT_BUILD must be quick or whole, not {route!r}")
    gencode = f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
    cutlass = toolchain.cutlass_include_dir()
    return _cached_library(
        name,
        kernel_files(sources),
        [*_DEVICE_FLAGS, gencode, "-Iinclude"],
        {cutlass: toolchain.cutlass_digest(cutlass)},
        routes[route],
        route=route,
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

    def link(shop: Workshop) -> None:
        shop.nvcc("-shared", output=f"{name}.so")

    return _cached_library(name, files, arguments, include_dirs, link, "whole", message)


def resource_usage(library: Path) -> Usage:
    """Read from the log that `build` keeps beside the library."""
    return Usage.from_report(library.with_name(LOG).read_text(encoding="utf-8"))


def _cached_library(
    name: str,
    files: Mapping[str, str],
    flags: Sequence[str],
    include_dirs: Mapping[Path, str],
    make_library: Callable[[Workshop], object],
    route: str,
    message: str,
) -> Path:
    library, flags = f"{name}.so", [*_HOST_FLAGS, *flags]
    material = toolchain.build_material(flags, files, include_dirs)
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
        shop = Workshop(name, folder, nvcc, flags, include_dirs)
        shop.write(files)
        make_library(shop)

    tool = f"{route} {nvcc.identity}"
    return cache.cached(name, material, make, tool=tool, message=message) / library
