"""One generated kernel."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from evt.api.files import encoded, write_files
from evt.api.inputs import Inputs, Leaf, dtype_of, layout_of
from evt.api.launchable import Launchable, Match
from evt.api.layouts import check_result
from evt.api.stages import Program, Trace
from evt.backend.config import Config
from evt.backend.emit.bundle import bundle_kernel, bundle_types
from evt.backend.emit.draw import draw, find_graphviz
from evt.backend.emit.explain import explain
from evt.backend.emit.render import render_header
from evt.backend.plan.planner import Plan, with_defaults
from evt.build.library import build
from evt.build.nvcc_log import resource_usage
from evt.frontend.arguments.call import Signature
from evt.frontend.arguments.tensors import Tensor
from evt.ir.binding import extents
from evt.ir.dtypes import Kind, i32, i64
from evt.ir.errors import ArgumentError
from evt.ir.spec import Parameter
from evt.runtime.layout import Layout
from evt.tuning.spills import report_spill


class Kernel(Launchable):
    """What `Epilogue.lower` gives: one `.cu` file, for all sizes that fit its specs.

    It is a snapshot, which later changes to the function's globals do not reach.
    """

    def __init__(
        self, program: Program, signature: Signature, device: int | None, arguments: Sequence[Leaf]
    ) -> None:
        super().__init__(signature)
        self._lone_program = program
        self._trace = program.lowered.trace
        self._device = device
        numbers = {i: x for i, x in enumerate(arguments) if isinstance(x, int | float)}
        self._plan = with_defaults(program.plan, numbers)

    @property
    def name(self) -> str:
        """The stem of its files, and the prefix of its C symbols."""
        return self._lone_program.plan.interface.name

    @property
    def config(self) -> Config:
        """The complete configuration, ready for the option `config`."""
        return self._lone_program.plan.config

    @property
    def source(self) -> str:
        """The `.cu` file."""
        return self._lone_program.sources.source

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
        """The graph, the visitor tree, the tile and the shared memory."""
        return explain(self._lone_program.plan)

    def save(self, directory: str | os.PathLike[str], *, types_only: bool = False) -> Path:
        """Write the source, the header and the evt headers they need. Returns the source's path.

        With `types_only`, `NAME.hpp` takes the place of the first two. A file that is already up
        to date keeps its timestamp.
        """
        folder = Path(directory).expanduser()
        bundle = (bundle_types if types_only else bundle_kernel)(plan_of(self))
        write_files(folder, encoded(bundle.files))
        return folder / next(iter(bundle.sources), bundle.header)

    def build(self) -> Path:
        """Compile into the cache, which needs nvcc but no GPU. Returns the shared library."""
        program = self._lone_program
        library = build(program.sources, program.architecture(self._device))
        report_spill(program, resource_usage(library).spill_bytes)
        return library

    def __repr__(self) -> str:
        return f"<evt.Kernel {self.name} for {self._lone_program.plan.target.name}>"

    def _repr_svg_(self) -> str | None:
        """What a notebook shows. Without Graphviz, it shows the `repr`."""
        return picture_of(self, "svg").decode() if find_graphviz() else None

    def _inputs(self, a: Any, b: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Inputs:
        structure, product = self._trace.arguments, self._lone_program.plan.graph.product
        inputs = Inputs.of(a, b, self._signature.bind_like(structure, args, kwargs), structure)
        if (inputs.offsets is not None) != product.grouped:
            wanted = "a plain `b`" if inputs.offsets else "`evt.grouped(weights, offsets)` as `b`"
            raise ArgumentError(f"{self.name} was lowered for {wanted}")
        is_k_major = product.b.unit_axis == len(product.b.shape) - 2
        return inputs.with_k_major_b_if_free() if is_k_major else inputs

    def _matches(self, inputs: Inputs) -> Iterator[Match]:
        for parameter, leaf in self._with_parameters(inputs):
            _check_type(parameter, leaf)
        graph = self._lone_program.plan.graph
        yield Match(self._trace, graph, inputs.bind(graph))

    def _program(self, match: Match, inputs: Inputs, out: Sequence[Leaf], device: int) -> Program:
        for parameter, leaf in self._with_parameters(inputs):
            if isinstance(leaf, Tensor):
                _check_unit_axis(parameter, layout_of(leaf))
        for result, path, leaf in zip(
            match.graph.results, self._trace.results.paths, out, strict=True
        ):
            parameter = Parameter(path, result.spec)
            if leaf is not None:
                check_result(parameter, leaf, match.sizes, may_narrow=False)
            dense = Layout.dense(parameter.spec.dtype, extents(parameter.spec, match.sizes))
            _check_unit_axis(parameter, layout_of(leaf) if isinstance(leaf, Tensor) else dense)
        return self._lone_program

    def _settle(
        self, program: Program, match: Match, inputs: Inputs, out: Sequence[Leaf], device: int
    ) -> Program:
        report_spill(program, program.spill_bytes(device))
        return program

    def _is_current(self, trace: Trace) -> bool:
        return True

    def _with_parameters(self, inputs: Inputs) -> Iterator[tuple[Parameter, Leaf]]:
        ports = self._lone_program.plan.interface.ports
        return zip((port.parameter for port in ports), inputs.leaves, strict=False)


def program_of(kernel: Kernel) -> Program:
    return kernel._lone_program


def plan_of(kernel: Kernel) -> Plan:
    return kernel._plan


def picture_of(kernel: Kernel, file_format: str) -> bytes:
    return draw(kernel._trace.graph, plan_of(kernel), file_format)


def _check_type(parameter: Parameter, leaf: Leaf) -> None:
    name, spec = parameter.name, parameter.spec
    if leaf is None:
        if spec.default is None:
            raise ArgumentError(
                f"`{name}` is None, but the kernel was lowered for {spec}; a tensor that may be "
                'left out has a spec like "f32[n] or 0"'
            )
        return
    given = dtype_of(leaf)
    if not parameter.by_value:
        if not isinstance(leaf, Tensor):
            raise ArgumentError(f"`{name}` must be a tensor, {spec}, not the number {leaf}")
        if given is not spec.dtype:
            raise ArgumentError(f"`{name}` is {given}, but the kernel was lowered for {spec}")
    elif isinstance(leaf, Tensor):
        raise ArgumentError(
            f"`{name}` must be a Python number, not a tensor; for a scalar in device memory, "
            f'lower with evt.spec("{spec.dtype}[]")'
        )
    elif given.kind > spec.dtype.kind or (given, spec.dtype) == (i64, i32):
        example = "a float" if given.kind is Kind.FLOAT else "such a number"
        raise ArgumentError(
            f"`{name}` is {leaf}, which is not {spec.dtype}; lower with {example} in its place"
        )


def _check_unit_axis(parameter: Parameter, layout: Layout) -> None:
    spec = parameter.spec
    if spec.unit_axis is None:
        return
    axis = spec.unit_axis - (len(spec.shape) - len(layout.shape))  # Flexible axes may be left out.
    if axis >= 0 and not layout.is_contiguous_along(axis):
        raise ArgumentError(
            f"`{parameter.name}` has strides {layout.strides}, but the kernel was lowered for "
            f"{spec}, whose axis {spec.unit_axis} has stride 1; pass a tensor of that layout, or "
            "call the epilogue itself, which takes any"
        )
