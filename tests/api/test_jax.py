"""The XLA custom call, run on JAX's CPU platform with the host standing in for the device."""

import ctypes

import numpy as np
import pytest

import evt
from evt.backend.resources import library_dir
from evt.build.library import Library
from evt.compiler import lowering
from evt.runtime.launcher import Launcher
from tests.api.host_device import HostLauncher
from tests.cases.checkpoints import example

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.nvcc

# The CPU platform has no streams.
HOST_HANDLER = """
namespace evt::xla_call {
ffi::Error on_host(std::string_view library, std::string_view name,
                   ffi::Span<const uint8_t> arguments, ffi::Span<const int64_t> offsets,
                   ffi::RemainingArgs inputs, ffi::RemainingRets results) {
  return launch(nullptr, library, name, arguments, offsets, inputs, results);
}
#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(evt_on_host, on_host, with_parameters(ffi::Ffi::Bind()));
}
"""
# A kernel's C interface, which hands each launch back to Python.
FORWARDER = """
#include <cstddef>
#pragma GCC visibility push(default)
extern "C" {
int (*forward)(void const*, void*, size_t, void*);
size_t fused_workspace_size(void const*) { return 1000; }
int fused_launch(void const* a, void* w, size_t n, void* s) { return forward(a, w, n, s); }
char const* fused_error() { return "bias is misaligned"; }
}
"""
FORWARD = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
)


@pytest.fixture(scope="module")
def forwarder():
    from evt.runtime.frameworks.jax import build_handler

    source = (library_dir() / "evt" / "xla_handler.cc").read_text()
    handler = ctypes.CDLL(str(build_handler(source + HOST_HANDLER)))
    assert handler.evt_launch
    jax.ffi.register_ffi_target("evt_on_host", jax.ffi.pycapsule(handler.evt_on_host), "cpu")
    files, arguments = {"forwarder.cc": FORWARDER}, ["-cudart=none", "forwarder.cc"]
    return Library("forwarder", files, arguments, include_dirs={}, message="building").build()


@pytest.fixture(autouse=True)
def on_cpu(device, forwarder, monkeypatch):
    from evt.runtime.frameworks import jax as glue

    def launch(packed, *rest):
        plan, _ = device.builds[-1]
        host = HostLauncher(device, plan)
        return host.launch(ctypes.string_at(packed, ctypes.sizeof(host.struct)), *rest)

    callback = FORWARD(launch)
    slot = ctypes.c_void_p.in_dll(ctypes.CDLL(str(forwarder)), "forward")
    slot.value = ctypes.cast(callback, ctypes.c_void_p).value
    monkeypatch.setattr(glue, "_registered_target", lambda: "evt_on_host")
    monkeypatch.setattr(lowering, "Launcher", lambda _, interface: Launcher(forwarder, interface))
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def whole(*shape, dtype=np.float16):
    return jax.numpy.asarray(np.random.default_rng(shape).integers(-2, 3, shape), dtype)


def block(acc, alpha, bias):
    y = alpha * acc + bias
    return {"y": y, "total": y.sum(axis=-1)}


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_results_and_workspace(device, transform):
    fused = evt.epilogue(block, name="fused")
    x, w, bias = whole(5, 8), whole(16, 8), whole(16)
    result = transform(lambda x, w: fused(x, w.T, 3.0, bias))(x, w)
    assert isinstance(result["y"], jax.Array)
    np.testing.assert_array_equal(result["y"], 3 * x @ w.T + bias)
    np.testing.assert_array_equal(result["total"], (3 * x @ w.T + bias).sum(-1))
    assert device.launches[0].workspace % 256 == 0 and device.launches[0].size >= 1000


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_rows_past_the_last_offset_are_zero(transform):
    fused = evt.epilogue(lambda acc: (acc + 9, (acc + 9).sum(-1)), name="fused")
    x, w = whole(64, 8), whole(1, 8, 16)
    model = transform(lambda ends: fused(x, evt.grouped(w, ends)))
    for end in 64, 3, 64, 0:
        y, total = map(np.array, model(jax.numpy.array([end], np.int32)))
        expected = np.where(np.arange(64)[:, None] < end, x @ w[0] + 9, 0)
        np.testing.assert_array_equal(y, expected)
        np.testing.assert_array_equal(total, expected.sum(-1))


def test_xla_lays_an_8_bit_weight_out_along_k(device):
    x, w = whole(5, 16, dtype=np.int8), whole(32, 16, dtype=np.int8)
    fused = evt.epilogue(lambda acc: acc, name="fused")
    y = jax.jit(lambda x, w: fused(x, w.T))(x, w)
    np.testing.assert_array_equal(y, x.astype(np.int32) @ w.T)
    assert device.builds[0][0].graph.product.b.unit_axis == 0


def test_vmap_launches_once_for_each_entry(device):
    fused, x, w = evt.epilogue(lambda acc: acc + 1, name="fused"), whole(3, 5, 8), whole(8, 16)
    np.testing.assert_array_equal(jax.vmap(lambda x: fused(x, w))(x), x @ w + 1)
    assert len(device.launches) == 3
    with pytest.raises(evt.Error, match="only for PyTorch"):
        jax.grad(lambda x: fused(x, w).sum())(x[0])


def test_a_scatter_starts_from_zeros():
    fused = evt.epilogue(lambda acc, rows: evt.scatter(acc, rows, 6), name="fused")
    x, w, rows = whole(2, 8), whole(8, 16), jax.numpy.array([4, 1])
    np.testing.assert_array_equal(fused(x, w, rows), jax.numpy.zeros((6, 16)).at[rows].set(x @ w))


def test_errors(device):
    fused, x, w = evt.epilogue(block, name="fused"), whole(5, 8), whole(8, 16)
    with pytest.raises(evt.Error, match="cannot be written to"):
        fused(x, w, 1.0, whole(16), out={"y": whole(5, 16), "total": None})
    device.status = 1
    with pytest.raises(Exception, match="bias is misaligned"):
        jax.block_until_ready(fused(x, w, 1.0, whole(16)))


def test_an_i64_result_is_not_squeezed_into_i32():
    with pytest.raises(evt.Error, match="jax_enable_x64"):
        evt.epilogue(lambda acc: acc.to(evt.i64), name="fused")(whole(5, 8), whole(8, 16))


def test_parts_leading_axes_and_a_captured_tracer():
    rng = np.random.default_rng(0)
    a, first, second, bias = (
        jax.numpy.asarray(rng.integers(-2, 3, shape), "float16")
        for shape in ((2, 3, 5, 8), (8, 32), (8, 32), (32,))
    )

    @jax.jit
    def layer(a, bias):
        def fused(acc):
            gate, up = acc.chunk(2, -1)
            return gate * up + bias

        return evt.epilogue(fused)(a, evt.concatenated([first, second]))

    np.testing.assert_array_equal(layer(a, bias), (a @ first) * (a @ second) + bias)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_packed_weights(transform):
    fused = evt.epilogue(lambda acc: acc, name="fused")
    format, tensors, weights = example("gptq_reordered")
    b = evt.packed(format, **{name: jax.numpy.asarray(x) for name, x in tensors.items()})
    identity = jax.numpy.eye(len(weights), dtype=np.float16)
    np.testing.assert_array_equal(transform(lambda a, b: fused(a, b))(identity, b), weights)


def test_scaled_and_gathered_operands_pass_through_jit():
    fused = evt.epilogue(lambda acc: acc, name="fused", out_dtype="f32")
    x, w = (whole(rows, 256, dtype=jax.numpy.float8_e4m3fn) for rows in (5, 16))
    x_scales, w_scales = whole(5, 2, dtype=np.float32), jax.numpy.array([[2.0], [3.0]])
    rows = jax.numpy.array([4, 0, 0])
    a = evt.gathered(evt.scaled(x, x_scales, (1, 128)), rows)
    found = jax.jit(lambda a, b: fused(a, b))(a, evt.scaled(w.T, w_scales, (128, 128)))
    plain = x.astype(np.float32) * x_scales.repeat(128, 1)
    expected = plain[rows] @ (w.T.astype(np.float32) * w_scales.repeat(128, 0))
    np.testing.assert_array_equal(found, expected)
