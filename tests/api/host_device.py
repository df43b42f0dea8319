"""A stand-in for a GPU, so that whole calls can be tested without one.

Tensors on the host pass for ones on device 0. In place of a built library, a launcher reads the
packed struct as C would, and evaluates the final graph on the memory that it points at.
"""

import ctypes
from dataclasses import dataclass, field
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import evt
from evt.call import saved
from evt.compiler import lowering
from evt.frontend.arguments import frameworks
from evt.frontend.arguments.tensors import Tensor
from evt.ir.binding import extents
from evt.ir.evaluate import evaluate, rows_in_groups
from evt.runtime import driver

STREAM = 0x5EED
WORKSPACE_SIZE = 1024

_C_TYPES = {"int64_t": ctypes.c_int64, "int32_t": ctypes.c_int32, "float": ctypes.c_float}


@dataclass
class Device:
    capability: int = 90
    cuda_release: tuple = (99, 0)  # The driver's, which suits any nvcc.
    status: int = 0  # What launches return.
    builds: list = field(default_factory=list)  # Plans and architectures.
    launches: list = field(default_factory=list)
    spills: dict = field(default_factory=dict)  # Bytes, by configuration.


class Launch(NamedTuple):
    workspace: int
    size: int
    stream: int


class HostLauncher:
    def __init__(self, device, plan):
        self.device, self.plan, self.interface = device, plan, plan.interface
        self.library = plan
        fields = [(m.name, _C_TYPES.get(m.c_type, ctypes.c_void_p)) for m in self.interface.members]
        self.struct = type("Arguments", (ctypes.Structure,), {"_fields_": fields})

    def workspace_size(self, packed):
        assert len(packed) == ctypes.sizeof(self.struct)
        return WORKSPACE_SIZE if len(self.plan.graph.roots) > 1 else 0

    def launch(self, packed, workspace, workspace_size, stream):
        interface = self.interface
        struct = self.struct.from_buffer_copy(packed)
        sizes = {"l": 1} | {name: getattr(struct, name) for name in interface.sizes}
        results = [_read(struct, port, sizes) for port in interface.results]
        self.device.launches.append(Launch(workspace, workspace_size, stream))
        inputs = [_read(struct, port, sizes) for port in interface.operands + interface.arguments]
        values = evaluate(self.plan.graph, inputs, sizes, results)
        for result, value in zip(results, values, strict=True):
            result[...] = value
        return self.device.status

    def clear_tail(self, packed, address, rows, row_bytes, stream):
        struct = self.struct.from_buffer_copy(packed)
        kept = rows_in_groups(_read(struct, self.interface.operands[-1], {"l": struct.l}))
        if kept < rows:
            ctypes.memset(address + kept * row_bytes, 0, (rows - kept) * row_bytes)
        return self.device.status


def _read(struct, port, sizes):
    value, spec = getattr(struct, port.member.name), port.spec
    if port.parameter.by_value:
        return value
    shape = extents(spec, sizes)
    if 0 in shape:
        return np.empty(shape, spec.dtype.numpy)
    if value is None:
        return None
    strides = [getattr(struct, member.name) if member else 1 for member in port.strides]
    interface = {
        "version": 3,
        "data": (value, False),
        "shape": shape,
        "strides": tuple(stride * spec.dtype.size for stride in strides),
        "typestr": f"|V{spec.dtype.size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(spec.dtype.numpy)


def install(monkeypatch):
    torch = pytest.importorskip("torch")
    device = Device()

    def tensor(dtype, shape, strides, address, _, framework, *rest):
        ordinal = None if framework == "numpy" else 0
        return Tensor(dtype, shape, strides, address, ordinal, framework, *rest)

    def build(plan, architecture):
        device.builds.append((plan, architecture))
        return plan

    def is_cached(plan, architecture):
        return any(x.config == plan.config and x.graph is plan.graph for x, _ in device.builds)

    def spill_bytes(library):
        return device.spills.get(getattr(library, "config", None), 0)

    # It runs while a function is traced, and must not pass for code of that function's.
    tensor = FunctionType(tensor.__code__, vars(frameworks) | {"Tensor": Tensor})
    monkeypatch.setattr(frameworks, "Tensor", tensor)
    monkeypatch.setattr(lowering, "render", lambda plan: plan)
    monkeypatch.setattr(lowering, "build", build)
    monkeypatch.setattr(lowering, "is_cached", is_cached)
    monkeypatch.setattr(lowering, "spill_bytes", spill_bytes)
    monkeypatch.setattr(lowering, "Launcher", lambda plan, _: HostLauncher(device, plan))
    monkeypatch.setattr(driver, "compute_capability", lambda _: device.capability)
    monkeypatch.setattr(driver, "cuda_release", lambda: device.cuda_release)
    monkeypatch.setattr(driver, "is_current", lambda _: True)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: STREAM, raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=STREAM))
    monkeypatch.setattr("evt.torch.sorting._launch", sort_slots)
    _forget_afterwards(monkeypatch)
    return device


def sort_slots(ids, experts, results):
    """What sort_slots.cu computes."""
    keys = ids.flatten().where((ids.flatten() >= 0) & (ids.flatten() < experts), experts)
    slots, ends = keys.argsort(stable=True), keys.bincount(minlength=experts).cumsum(0)[:experts]
    for result, value in zip(results, (slots, slots // ids.shape[1], ends), strict=True):
        result.copy_(value)


def _forget_afterwards(monkeypatch):
    """What outlives a test must keep none of its launchers, which a test on a card would find."""
    from evt.layers import experts
    from evt.torch import small_kernels

    monkeypatch.setattr(small_kernels, "scaling", cache(small_kernels.scaling.__wrapped__))
    monkeypatch.setattr(saved, "_executables", {})
    monkeypatch.setattr(saved, "_texts", {})
    for shared in (*vars(evt.recipes).values(), *vars(experts).values()):
        if isinstance(shared, evt.Epilogue):
            fresh = evt.Epilogue(shared._given, shared._function.options)
            for name in ("_function", "_shortcuts", "_variants"):
                monkeypatch.setattr(shared, name, getattr(fresh, name))
