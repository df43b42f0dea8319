"""Checkpoints' formats on the card: in each framework, under the back end, and in a real model."""

import os

import numpy as np
import pytest

import evt
from tests.cases.checkpoints import LAYERS, example
from tests.recipes.examples import import_example

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
torch = pytest.importorskip("torch")
quantized = import_example("quantized")

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
product = evt.epilogue(lambda acc: acc, name="product", out_dtype="f32")


def to_torch(array):
    is_bf16 = array.dtype.name == "bfloat16"
    return (quantized.to_torch(array) if is_bf16 else torch.from_numpy(array)).to(DEVICE)


def identity_for(b):
    return np.eye(2 * b.codes.shape[-2], dtype="bfloat16" if "bf16" in b.layout else "float16")


@pytest.mark.parametrize("name", LAYERS)
def test_each_weight_is_what_its_format_defines(name):
    format, tensors, weights = example(name)
    b = evt.packed(format, **{key: to_torch(x) for key, x in tensors.items()})
    np.testing.assert_array_equal(product(to_torch(identity_for(b)), b).cpu(), weights)


def test_cupy():
    cupy = pytest.importorskip("cupy")
    format, tensors, weights = example("gptq_reordered")
    b = evt.packed(format, **{key: cupy.asarray(x) for key, x in tensors.items()})
    for own in (b, evt.packed("evt", **b.state_dict())):
        np.testing.assert_array_equal(product(cupy.asarray(identity_for(b)), own).get(), weights)


def test_jax():
    jax = pytest.importorskip("jax")
    format, tensors, weights = example("gptq_reordered")
    b = evt.packed(format, **{key: jax.numpy.asarray(x) for key, x in tensors.items()})
    for call in (product, jax.jit(lambda a, b: product(a, b))):
        np.testing.assert_array_equal(call(jax.numpy.asarray(identity_for(b)), b), weights)


def test_the_back_end_gives_what_scaled_mm_does():
    def function(x, sx, w, sw):
        return torch._scaled_mm(x, w.T, sx, sw.T, out_dtype=torch.float32).relu()

    torch.manual_seed(0)
    x, sx, plain_x = quantized.to_fp8(torch.randn(256, 1024, device=DEVICE), rows=1)
    w, sw, plain_w = quantized.to_fp8(torch.randn(512, 1024, device=DEVICE), rows=128)
    given, exact = (x, sx.T.contiguous().T, w, sw), (plain_x.double() @ plain_w.double().T).relu()
    assert len(evt.torch.explain(function, *given).kernels) == 1
    own = torch.compile(function, backend="evt", fullgraph=True)(*given)
    assert quantized.error(own, exact) <= 1.25 * quantized.error(function(*given), exact)


@pytest.fixture(scope="module")
def smollm():
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(quantized.MODEL, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(quantized.MODEL)
    return model.to(DEVICE), tokenizer(quantized.TEXT, return_tensors="pt").input_ids.to(DEVICE)


@pytest.mark.parametrize("name", quantized.FORMATS)
@torch.no_grad()
def test_the_examples_logits_are_those_of_the_decoded_weights(smollm, name):
    own, plain, exact = quantized.logits_of(smollm[0], name, smollm[1])
    errors = quantized.error(own, exact), quantized.error(plain, exact)
    print(f"{name}: evt {errors[0]:.2%}, PyTorch in bf16 {errors[1]:.2%}")
    # Over 30 layers, two ways of rounding differ widely by chance.
    assert errors[0] <= 2 * errors[1]
