"""One generated kernel."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from evt.api.export import Export, bundle_of
from evt.api.files import encoded, write_files
from evt.api.front import Front
from evt.backend.config import Config
from evt.backend.emit.bundle import bundle_types
from evt.backend.emit.render import explain, render_header
from evt.backend.plan.planner import Plan, with_defaults
from evt.backend.targets import get_targets
from evt.build.library import build
from evt.build.nvcc_log import spill_bytes
from evt.call.function import Function, Snapshot
from evt.call.inputs import Inputs
from evt.call.trace import Trace
from evt.compiler.lowering import Compiled
from evt.tuning.spills import report_spill


class Kernel(Front):
    """What `Epilogue.lower` gives: one `.cu` file, for all sizes that fit its specs.

    It is a snapshot, which later changes to the function's globals do not reach.
    """

    def __init__(
        self,
        function: Function,
        trace: Trace,
        compiled: Compiled,
        inputs: Inputs,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(Snapshot(function, trace.pin(compiled)))
        self._compiled, self._device, self._sizes = compiled, inputs.device, sizes
        numbers = {i: x for i, x in enumerate(inputs.arguments) if isinstance(x, int | float)}
        self._plan = with_defaults(compiled.plan, numbers)

    @property
    def name(self) -> str:
        """The stem of its files, and the prefix of its C symbols."""
        return self._compiled.plan.interface.name

    @property
    def config(self) -> Config:
        """The complete configuration, ready for the option `config`."""
        return self._compiled.plan.config

    @property
    def source(self) -> str:
        """The `.cu` file."""
        return self._compiled.sources.source

    @property
    def header(self) -> str:
        """The plain C header."""
        return render_header(self._plan)

    @property
    def types_header(self) -> str:
        """A C++ header with just the functors and visitor types, for a kernel of your own."""
        bundle = bundle_types(plan_of(self))
        return bundle.files[bundle.header]

    def explain(self) -> str:
        """What is slow and why, the graph, the visitor tree, the tile and the shared memory."""
        return explain(self._compiled.plan)

    def save(
        self,
        directory: str | os.PathLike[str],
        *,
        types_only: bool = False,
        stock: bool = False,
        m: int | Iterable[int] | None = None,
        targets: str | Iterable[str] = (),
    ) -> Path:
        """Write the source, the header and the evt headers they need. Returns the source's path.

        With `types_only`, `NAME.hpp` takes the place of the first two. With `stock`, that is the
        only file, and has only CUTLASS's own nodes. A file that is already up to date keeps its
        timestamp.

        With `m`, as in `range(1, 8193)`, or with `targets`, it writes the function's kernels for
        those numbers of rows and those targets. If there are several, each is a `NAME_*.cu` to be
        compiled too, and the source picks among them.
        """
        folder, own = Path(directory).expanduser(), export_of(self)
        exports = [own.for_target(target) for target in get_targets(targets)] or [own]
        bundle = bundle_of(exports, m, types_only, stock)
        write_files(folder, encoded(bundle.files))
        return folder / next(iter(bundle.sources), bundle.header)

    def build(self) -> Path:
        """Compile into the cache, which needs nvcc but no GPU. Returns the shared library."""
        compiled = self._compiled
        library = build(compiled.sources, compiled.architecture(self._device))
        report_spill(compiled, spill_bytes(library))
        return library

    def __repr__(self) -> str:
        return f"<evt.Kernel {self.name} for {self._compiled.plan.target.name}>"

    def _repr_svg_(self) -> str | None:
        """What a notebook shows. Without Graphviz, it shows the `repr`."""
        from evt.backend.emit.draw import find_graphviz

        return picture_of(self, "svg").decode() if find_graphviz() else None


def compiled_of(kernel: Kernel) -> Compiled:
    return kernel._compiled


def plan_of(kernel: Kernel) -> Plan:
    return kernel._plan


def export_of(kernel: Kernel) -> Export:
    return Export(kernel._compiled.lowered, kernel._plan, kernel._sizes)


def picture_of(kernel: Kernel, file_format: str) -> bytes:
    from evt.backend.emit.draw import draw  # pydot is slow to import.

    return draw(kernel._compiled.lowered.traced.graph, plan_of(kernel), file_format)
