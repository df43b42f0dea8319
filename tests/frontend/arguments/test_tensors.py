import subprocess
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from evt.call.inputs import spec_of
from evt.frontend.arguments.adapters import adapt
from evt.frontend.arguments.frameworks import from_cupy
from evt.frontend.arguments.specs import spec
from evt.frontend.arguments.tensors import Tensor
from evt.ir.dtypes import DTYPES, bf16, f16
from evt.ir.errors import ArgumentError


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


class Exporter:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize(
    ("shape", "strides", "address", "unit_axis", "align"),
    [
        ((129, 64), (64, 1), 256, 1, 8),
        ((1, 64), (64, 1), 256, 1, 8),
        ((1, 64), (3, 1), 256, 1, 8),
        ((1, 64), (1, 1), 256, 1, 8),
        ((64, 129), (1, 64), 256, 0, 8),
        ((64, 1), (1, 64), 256, 0, 8),
        ((128, 1), (1, 1), 256, 0, 8),
        ((128, 1), (64, 1), 256, 1, 1),
        ((1, 1), (1, 1), 256, 1, 1),
        ((5, 100), (100, 1), 256, 1, 4),
        ((5, 64), (66, 1), 256, 1, 2),
        ((5, 64), (64, 1), 264, 1, 4),
        ((5, 64), (0, 1), 256, 1, 8),
        ((5, 64), (-64, 1), 256, 1, 8),
        ((5, 64), (128, 2), 256, None, 1),
        ((1, 64), (128, 2), 256, 0, 1),
        ((), (), 256, None, 1),
        ((0, 64), (67, 1), 0, 1, 8),
        ((5, 0), (1, 1), 0, 1, 8),
        ((0, 5), (1, 1), 0, 0, 8),
        ((0, 64), (0, 0), 0, 1, 8),
    ],
)
def test_layout_is_read_off_strides_and_address(shape, strides, address, unit_axis, align):
    found = spec_of(Tensor(f16, shape, strides, address, 0, "torch", None))
    assert (found.shape, found.unit_axis, found.align) == (shape, unit_axis, align)


def test_a_numpy_array_is_aligned_at_any_address():
    array = np.zeros(1 + 4 * 8, ml_dtypes.bfloat16)[1:].reshape(4, 8).T
    tensor = adapt(array, "x")
    assert spec_of(tensor) == spec("bf16[4,8].T")
    assert (tensor.device, tensor.framework, tensor.strides) == (None, "numpy", (1, 8))
    assert tensor.numpy() is array


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros(3), "no type float64"),
        (np.zeros(3, ">f4"), "no type >f4"),
        (np.zeros(3, "f4,u1")["f0"], "whole elements"),
        (np.ma.zeros(3, "f4"), "mask"),
    ],
)
def test_unusable_numpy_arrays_are_refused_by_path(array, message):
    with pytest.raises(ArgumentError, match=rf"^quant\.scale: .*{message}"):
        adapt(array, "quant.scale")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_torch_values_reach_numpy_in_every_type(torch, dtype):
    values = torch.tensor([[0, 1, 1], [1, 0, 0]]).to(getattr(torch, dtype.numpy.name)).T
    tensor = adapt(values, "x")
    assert (tensor.dtype, tensor.strides, tensor.address) == (dtype, (1, 3), values.data_ptr())
    assert tensor.numpy().dtype == dtype.numpy
    assert tensor.numpy().astype(int).tolist() == [[0, 1], [1, 0], [1, 0]]


def test_a_parameter_stays_the_owner(torch):
    parameter = torch.nn.Parameter(torch.ones(()))
    tensor = adapt(parameter, "x")
    assert tensor.owner is parameter
    assert tensor.numpy() == 1


def test_fake_and_meta_tensors_have_a_layout_but_no_address(torch):
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        fake = adapt(torch.empty(4, 8), "x")
    meta = adapt(torch.empty(5, 8, device="meta")[1:], "x")
    for tensor in (fake, meta):
        assert (tensor.address, spec_of(tensor)) == (0, spec("f32[4,8]"))
        with pytest.raises(ArgumentError, match="no values"):
            tensor.numpy()


def test_torch_tensors_whose_memory_is_not_their_value_are_refused(torch):
    from torch.testing._internal.two_tensor import TwoTensor

    dense = torch.ones(2, 2)
    negated = torch.complex(dense, dense).conj().imag
    wrapper, zeros = TwoTensor(dense, dense.clone()), torch._efficientzerotensor(2)
    for tensor in (dense.to_sparse(), negated, wrapper, zeros, dense.double()):
        with pytest.raises(ArgumentError, match=r"^x: "):
            adapt(tensor, "x")


def test_jax_arrays_and_tracers():
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        array = jax.numpy.ones((2, 8), "bfloat16")
    tensor = adapt(array, "x")
    assert (tensor.framework, tensor.device, spec_of(tensor)) == ("jax", None, spec("bf16[2,8]"))
    assert tensor.numpy().astype(int).sum() == 16

    traced = []
    jax.eval_shape(lambda x: traced.append(adapt(x, "x")), array)
    assert (traced[0].address, spec_of(traced[0])) == (0, spec_of(tensor))

    array.delete()
    with pytest.raises(ArgumentError, match="deleted"):
        adapt(array, "x")


def test_cupy_counts_strides_in_bytes():
    class Array(SimpleNamespace):
        get = None

    memory = {"data": SimpleNamespace(ptr=512), "device": SimpleNamespace(id=1)}
    array = Array(dtype=np.dtype("f2"), itemsize=2, shape=(3, 8), strides=(32, 2), **memory)
    tensor = from_cupy(array)
    assert (tensor.strides, tensor.address, tensor.device) == ((16, 1), 512, 1)


def test_anything_with_dlpack(torch):
    pytest.importorskip("cuda.core")
    values = torch.arange(24, dtype=torch.bfloat16).reshape(4, 6)[1:, ::2].T
    tensor = adapt(Exporter(values), "x")
    assert (tensor.framework, tensor.dtype, tensor.device) == ("dlpack", bf16, None)
    assert (tensor.strides, tensor.address) == (values.stride(), values.data_ptr())
    assert tensor.numpy().astype(float).tolist() == values.tolist()
    with pytest.raises(ArgumentError, match=r"^x: .*float64"):
        adapt(Exporter(np.zeros(3)), "x")


def test_no_framework_is_imported_for_the_sake_of_another():
    program = (
        "import sys, numpy; from evt.frontend.arguments.call import Signature;"
        "Signature(lambda acc, x: acc).bind(([numpy.zeros(1, 'f4'), 'text', 1],), {});"
        "print({'torch', 'jax', 'cupy', 'cuda.core'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
