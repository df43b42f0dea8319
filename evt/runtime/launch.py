"""A launch, prepared up to its addresses and numbers so that repeating it costs little."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from evt.backend.interface import Port
from evt.runtime import driver
from evt.runtime.launcher import Launcher
from evt.runtime.layout import Layout
from evt.runtime.overlap import Aliasing, OverlapCheck, Region
from evt.runtime.zeros import Zeros

_FORMATS = {"float": "f", "int32_t": "i", "int64_t": "q", "void*": "P", "const void*": "P"}


class Result(NamedTuple):
    name: str
    layout: Layout
    is_given: bool  # By `out=`. Otherwise each call allocates it.
    zeros: Zeros = Zeros.NONE


class Launch:
    """Its *operands* are an address or a number for each port of the kernel's interface."""

    def __init__(
        self,
        launcher: Launcher,
        aliasing: Aliasing,
        sizes: Mapping[str, int],
        inputs: Sequence[Layout | None],
        results: Sequence[Result],
        device: int,
    ) -> None:
        """`inputs` has None for a number, and for a tensor that is left out."""
        interface = launcher.interface
        self.launcher = launcher
        self.inputs = tuple(inputs)
        self.results = tuple(results)
        self.allocates = not all(result.is_given for result in results)
        self.device = device
        layouts = (*inputs, *(result.layout for result in results))

        # The struct alternates between bytes that never change and one operand.
        self._fields: list[Any] = [_int64s([sizes[name] for name in interface.sizes])]
        self.offsets: list[int] = []  # Of each operand in the struct.
        fields = f"{len(self._fields[0])}s"
        for port, layout in zip(interface.ports, layouts, strict=True):
            operand, strides = _FORMATS[port.member.c_type], _strides(port, layout)
            self.offsets.append(struct.calcsize(f"{fields}0{operand}"))
            self._fields += [0, strides]
            fields += f"{operand}{len(strides)}s"
        self._pack = struct.Struct(f"{fields}0q").pack

        self.workspace_size: int = launcher.workspace_size(self._pack(*self._fields))
        self._overlaps = self._overlap_check(aliasing)
        # A port, its rows, and the bytes in each.
        self._tails = [
            (port, layout.shape[0], math.prod(layout.shape[1:]) * layout.dtype.size)
            for port, (_, layout, _, zeros) in enumerate(results, len(inputs))
            if zeros is Zeros.TAIL
        ]

    def pack(self, operands: Sequence[Any]) -> bytes:
        fields = self._fields.copy()
        fields[1::2] = operands
        return self._pack(*fields)

    def start(self, operands: Sequence[Any], workspace: int, stream: int) -> None:
        self._overlaps.check(operands)
        if driver.is_current(self.device):
            status = self._enqueue(operands, workspace, stream)
        else:
            with driver.on_device(self.device):
                status = self._enqueue(operands, workspace, stream)
        if status:
            raise self.launcher.error(status)

    def _enqueue(self, operands: Sequence[Any], workspace: int, stream: int) -> int:
        launcher, packed = self.launcher, self.pack(operands)
        status: int = launcher.launch(packed, workspace, self.workspace_size, stream)
        for port, rows, row_bytes in self._tails:
            status = status or launcher.clear_tail(packed, operands[port], rows, row_bytes, stream)
        return status

    def _overlap_check(self, aliasing: Aliasing) -> OverlapCheck:
        interface = self.launcher.interface
        names = [port.parameter.name for port in interface.ports]
        first_result = len(self.inputs)
        first_argument = first_result - len(interface.arguments)
        reads = [
            Region(port, names[port], layout)
            for port, layout in enumerate(self.inputs)
            if layout and (port < first_argument or port - first_argument in aliasing.loaded)
        ]
        writes = [
            Region(port, result.name, result.layout)
            for port, result in enumerate(self.results, first_result)
            if result.is_given
        ]
        in_place = ((first_result + r, first_argument + a) for r, a in aliasing.in_place)
        return OverlapCheck(reads, writes, frozenset(in_place))


def _strides(port: Port, layout: Layout | None) -> bytes:
    steps = layout.steps if layout else ()
    steps = (0,) * (len(port.strides) - len(steps)) + steps  # Left-out axes broadcast.
    return _int64s([step for step, member in zip(steps, port.strides, strict=True) if member])


def _int64s(values: Sequence[int]) -> bytes:
    return struct.pack(f"{len(values)}q", *values)
