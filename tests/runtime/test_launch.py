"""The prepared launch, against a small C library that has a kernel's interface."""

import ctypes
from contextlib import contextmanager

import pytest

import evt
from evt.backend.interface import make_interface
from evt.build.library import Library
from evt.ir.dims import as_shape
from evt.ir.errors import ArgumentError, LaunchError, TargetError
from evt.ir.graph import Graph
from evt.ir.product import Product
from evt.ir.spec import Parameter, Spec
from evt.runtime import driver
from evt.runtime.launch import Launch, Result
from evt.runtime.launcher import Launcher
from evt.runtime.layout import Layout
from evt.runtime.overlap import Aliasing

pytestmark = pytest.mark.nvcc


def number(name, dtype):
    return Parameter(name, Spec(dtype, as_shape(()), None, 1), by_value=True)


# Four-byte members before, between and after eight-byte ones, so that padding matters.
ARGUMENTS = (
    number("alpha", evt.f32),
    Parameter("scale", evt.spec("f32[m|1,1]")),
    number("status", evt.i32),
    number("big", evt.i64),
    number("flag", evt.bool),
)
PRODUCT = Product(evt.spec("f16[m,k]"), evt.spec("f16[n,k].T"))
GRAPH = Graph(PRODUCT, ARGUMENTS, (Parameter("y", evt.spec("f16[m,n]")),), ())
INTERFACE = make_interface(GRAPH, "probe")
SOURCE = f"""
#include <cstdint>
#include <cstdio>
struct Arguments {{ {" ".join(f"{c_type} {name};" for c_type, name in INTERFACE.members)} }};
static char text[200];
#pragma GCC visibility push(default)
extern "C" {{
size_t probe_workspace_size(Arguments const* x) {{ return x->m * x->n; }}
char const* probe_error() {{ return text; }}
int probe_launch(Arguments const* x, void* workspace, size_t size, void* stream) {{
  snprintf(text, sizeof text, "%p %ld %g %p %ld %ld %d %p %ld %p %zu %p", x->b, x->b_stride_n,
           x->alpha, x->scale, x->scale_stride_m, x->big, x->flag, x->y, x->y_stride_m,
           workspace, size, stream);
  return x->status;
}}
}}
"""


@pytest.fixture(scope="module")
def launch():
    files, arguments = {"probe.cc": SOURCE}, ["-cudart=none", "probe.cc"]
    library = Library("probe", files, arguments, include_dirs={}, message="building").build()
    a, b = Layout.dense(evt.f16, (3, 8)), Layout(evt.f16, (8, 16), (1, 24))
    inputs = a, b, None, Layout.dense(evt.f32, (1,)), None, None, None
    result = Result("out", Layout(evt.f16, (3, 16), (32, 1)), is_given=True)
    aliasing, sizes = Aliasing(frozenset(), frozenset()), {"m": 3, "n": 16, "k": 8}
    return Launch(Launcher(library, INTERFACE), aliasing, sizes, inputs, [result], device=1)


def operands(status=0):
    return [0xA000, 0xB000, 1.5, 0xC000, status, -(2**40), True, 0x7F00_0000_D000]


def test_c_reads_what_python_packed(launch, monkeypatch):
    monkeypatch.setattr(driver, "is_current", lambda device: True)
    launch.start(operands(), 0x7F00_0000_E000, 0x7F00_0000_F000)
    assert launch.launcher.last_message().decode() == (
        f"0xb000 24 1.5 0xc000 0 {-(2**40)} 1 0x7f000000d000 32 0x7f000000e000 48 0x7f000000f000"
    )
    address = ctypes.c_void_p.from_buffer_copy(launch.pack(operands()), launch.offsets[3])
    assert address.value == 0xC000


@pytest.mark.parametrize(
    ("status", "kind"), [(1, ArgumentError), (2, TargetError), (3, LaunchError)]
)
def test_a_status_becomes_an_error_and_the_device_is_restored(launch, monkeypatch, status, kind):
    events = []

    @contextmanager
    def on_device(device):
        events.append(device)
        yield
        events.append("restored")

    monkeypatch.setattr(driver, "is_current", lambda device: False)
    monkeypatch.setattr(driver, "on_device", on_device)
    with pytest.raises(kind, match="0xb000"):
        launch.start(operands(status), 0, 0)
    assert events == [1, "restored"]
