"""The quick route to a kernel's library: new math in a skeleton that was compiled before.

nvcc's work is taken in two halves, the device's PTX and the host's object file. Only the first
holds the math, and turning it into machine code and linking takes under a second.
"""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from evt.ir.errors import BuildError
from evt.runtime import cache, toolchain
from evt.runtime.splice import CannotSplice, read_fillings, splice
from evt.runtime.workshop import LOG, TRIVIAL_SPILL_BYTES, Usage, Workshop, kernel_files

if TYPE_CHECKING:
    from evt.backend.render import Sources

_DEVICE, _HOST, _FATBIN = "device.ptx", "host.o", "device.fatbin"
_HOST_ONLY = "EVT_HOST_ONLY"  # Leaves out the body of the GEMM's kernel.

# Compiling the halves side by side takes less time but more work, so of several builds that
# already share the cores, only one does it.
_side_by_side = threading.Lock()


def make_library(shop: Workshop, sources: "Sources") -> None:
    """Make `NAME.so` in a folder that holds the kernel's files."""
    try:
        host = _assemble_from_skeleton(shop, sources)
    except CannotSplice as reason:
        # The log's registers and spills must be those of the kernel that runs.
        shop.write({LOG: f"Compiled whole, because {reason}.\n"})
        host = shop.folder / _HOST
        _compile_halves(shop, sources)
        _assemble(shop)
    # The host's object registers the kernels by name, from whatever this section holds.
    shop.objcopy(f"--update-section=.nv_fatbin={_FATBIN}", str(host), output="linked.o")
    shop.nvcc("-shared", "linked.o", output=f"{shop.name}.so")
    for scrap in (_DEVICE, _HOST, _FATBIN, "linked.o"):
        (shop.folder / scrap).unlink(missing_ok=True)


def _assemble_from_skeleton(shop: Workshop, sources: "Sources") -> Path:
    """Returns the host's object that goes with the device's code."""
    skeleton = sources.skeleton()
    # In a folder of its own, since the kernel may have any name.
    shop.write({"math/math.cu": skeleton.math})
    try:
        shop.nvcc("-ptx", "math/math.cu", output="math/math.ptx")
    except BuildError:
        raise CannotSplice("the math does not compile without CUTLASS") from None
    fillings = read_fillings(shop.read("math/math.ptx"))

    kept = _kept_halves(shop, replace(sources, source=skeleton.source, header=skeleton.header))
    shop.write({_DEVICE: splice((kept / _DEVICE).read_text(encoding="utf-8"), fillings)})
    try:
        report = _assemble(shop)
    except BuildError:
        raise CannotSplice("ptxas refused the spliced PTX") from None
    if Usage.from_report(report).spill_bytes > TRIVIAL_SPILL_BYTES:
        raise CannotSplice("the spliced kernel spills registers")
    if "Performance Loss" in report:
        raise CannotSplice("ptxas foresees a loss of speed in the spliced kernel")
    return kept / _HOST


def _kept_halves(shop: Workshop, skeleton: "Sources") -> Path:
    files = kernel_files(skeleton)

    def make(folder: Path) -> None:
        own = replace(shop, folder=folder)
        own.write(files)
        _compile_halves(own, skeleton)

    material = toolchain.build_material(shop.flags, files, shop.include_dirs)
    return cache.cached(f"{shop.name}_skeleton", material, make, tool=shop.compiler.identity)


def _compile_halves(shop: Workshop, sources: "Sources") -> None:
    source = f"{shop.name}.cu"
    can_split = any(_HOST_ONLY in header for header in sources.includes.values())
    if can_split and _side_by_side.acquire(blocking=False):
        try:
            with ThreadPoolExecutor(1) as pool:
                host = pool.submit(shop.nvcc, "-c", f"-D{_HOST_ONLY}", source, output=_HOST)
                shop.nvcc("-ptx", source, output=_DEVICE)
                host.result()
        finally:
            _side_by_side.release()
        return

    steps = shop.folder / "steps"
    steps.mkdir()
    try:
        shop.nvcc("-c", "--keep", f"--keep-dir={steps.name}", source, output=_HOST)
        (steps / f"{shop.name}.ptx").rename(shop.folder / _DEVICE)
    finally:
        shutil.rmtree(steps)


def _assemble(shop: Workshop) -> str:
    """Returns ptxas's report."""
    return shop.nvcc("-fatbin", _DEVICE, output=_FATBIN)
