"""`evt.packed` gives the weights that each checkpoint format defines, or says what is wrong."""

import pickle

import numpy as np
import pytest

import evt
from tests.cases.checkpoints import BF16, LAYERS, decoded, example, random_layer, stacked

product = evt.epilogue(lambda acc: acc, name="product", out_dtype="f32")
s = evt.spec


def type_of(b):
    return BF16 if b.layout.endswith("bf16") else np.float16


def weights_of(b):
    return product.reference(np.eye(2 * b.codes.shape[-2], dtype=type_of(b)), b)


def to_torch(array):
    torch = pytest.importorskip("torch")
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def in_torch(name, seed=0):
    format, tensors, weights = example(name, seed)
    b = evt.packed(format, **{x: to_torch(y) for x, y in tensors.items()})
    x = np.random.default_rng(seed).integers(-2, 3, (5, len(weights))).astype(type_of(b))
    return to_torch(x), b, x.astype(np.float32) @ weights


def specs_of(tensors):
    return {name: s(f"{x.dtype}{list(x.shape)}") for name, x in tensors.items()}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", LAYERS)
def test_each_weight_is_what_its_format_defines(name):
    format, tensors, weights = example(name)
    b = evt.packed(format, **tensors)
    np.testing.assert_array_equal(weights_of(b), weights)
    assert (b.order is not None) == ("reordered" in name)
    assert b.codes.T.flags.c_contiguous


@pytest.mark.parametrize("format", ["awq", "gptq", "compressed-tensors", "mxfp4"])
def test_many_columns_in_any_order_in_memory(format, monkeypatch):
    monkeypatch.setattr("evt.api.packed._WEIGHTS_AT_ONCE", 24 * 64)
    tensors = random_layer(format, 64, 88, 32)
    b = evt.packed(format, **{name: np.asfortranarray(x) for name, x in tensors.items()})
    np.testing.assert_array_equal(weights_of(b), decoded(format, tensors, 64, 88, 32))


@pytest.mark.parametrize("name", ["awq", "gptq_v2", "symmetric", "asymmetric", "mxfp4"])
def test_experts(name):
    formats, layers, weights = zip(*(example(name, seed) for seed in range(3)), strict=True)
    b, k = evt.packed(formats[0], **stacked(layers)), len(weights[0])
    a = np.tile(np.eye(k, dtype=type_of(b)), (3, 1))
    found = product.reference(a, evt.grouped(b, np.array([k, 2 * k, 3 * k])))
    np.testing.assert_array_equal(found, np.concatenate(weights))


def test_indices_that_were_never_set_reorder_nothing():
    format, tensors, weights = example("asymmetric")
    b = evt.packed(format=format, **tensors, weight_g_idx=np.full(128, -1))
    np.testing.assert_array_equal(weights_of(b), weights)


@pytest.mark.parametrize("name", ["awq", "gptq_reordered", "symmetric", "mxfp4"])
def test_calls_on_pytorchs_tensors(device, name, monkeypatch):
    own = evt.epilogue(lambda acc: acc, out_dtype="f32")
    for seed in range(2):
        x, b, expected = in_torch(name, seed)
        assert_close(own(x, b), expected)
        monkeypatch.setattr("evt.torch.eager.call", None)  # The second takes the short way.


def test_gate_and_up_are_packed_apart(device):
    (x, gate, left), (_, up, _) = in_torch("awq"), in_torch("awq", 1)
    right = x.float().numpy() @ example("awq", 1)[2]
    found = product(x, evt.concatenated([gate, up]))
    assert_close(found, np.concatenate([left, right], -1))


@pytest.mark.parametrize("name", ["gptq_reordered", "mxfp4"])
def test_under_torch_compile(device, name):
    torch = pytest.importorskip("torch")
    x, b, expected = in_torch(name)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: product(x, b), fullgraph=True, backend="aot_eager")
    for rows in (5, 3):
        assert_close(compiled(x[:rows]), expected[:rows])


def test_packing_breaks_a_compiled_graph(device):
    torch = pytest.importorskip("torch")
    x, _, expected = in_torch("awq")
    tensors = {name: to_torch(x) for name, x in example("awq")[1].items()}
    compiled = torch.compile(lambda x: product(x, evt.packed("awq", **tensors)), backend="eager")
    assert_close(compiled(x), expected)


def test_jax_keeps_the_order_in_memory_and_takes_the_weights_as_an_argument():
    jax = pytest.importorskip("jax")
    format, tensors, weights = example("gptq_reordered")
    tensors = {name: jax.numpy.asarray(x) for name, x in tensors.items()}
    b = evt.packed(format, **tensors)
    for own in (b, evt.packed("evt", **b.state_dict())):
        assert all(isinstance(x, jax.Array) for x in own[:3])
        assert own.codes.format.layout.major_to_minor == (1, 0)
    np.testing.assert_array_equal(weights_of(jax.jit(lambda b: b)(b)), weights)
    with pytest.raises(evt.Error, match="outside the compiled function"):
        jax.jit(lambda x: evt.packed(format, **x))(tensors)


@pytest.mark.parametrize("name", ["awq", "gptq_reordered", "gptq_partial", "symmetric", "mxfp4"])
def test_specs_prebuild_what_calls_ask_for(device, name):
    format, tensors, _ = example(name)
    x, b, expected = in_torch(name)
    own = evt.epilogue(lambda acc: acc, out_dtype="f32")
    own.prebuild(s(f"{x.dtype}[m,{x.shape[1]}]"), evt.packed(format, **specs_of(tensors)), m=[5])
    built = len(device.builds)
    assert_close(own(x, b), expected)
    assert len(device.builds) == built


@pytest.mark.parametrize(
    ("name", "specs"),
    [
        ("awq", {"qweight": "i32[k,n/8]", "qzeros": "i32[k/128,n/8]", "scales": "f16[k/128,n]"}),
        ("awq_row", {"qweight": "i32[k,n/8]", "qzeros": "i32[1,n/8]", "scales": "f16[1,n]"}),
        (
            "gptq_reordered",
            {
                "qweight": "i32[k/8,n]",
                "qzeros": "i32[k/32,n/8]",
                "scales": "f16[k/32,n]",
                "g_idx": "i32[k]",
            },
        ),
        ("symmetric", {"weight_packed": "i32[n,k/8]", "weight_scale": "bf16[n,k/128]"}),
        ("mxfp4", {"blocks": "u8[n,k/32,16]", "scales": "u8[n,k/32]"}),
    ],
)
def test_a_kernel_from_open_specs_takes_real_weights(device, name, specs):
    x, b, expected = in_torch(name)
    given = evt.packed(LAYERS[name][0], **{key: s(text) for key, text in specs.items()})
    assert_close(product.lower(s(f"{x.dtype}[m,k]"), given)(x, b), expected)


def test_meta_tensors_give_meta_tensors():
    format, tensors, _ = example("gptq_reordered")
    found = evt.packed(format, **{name: to_torch(x).to("meta") for name, x in tensors.items()})
    _, b, _ = in_torch("gptq_reordered")
    for own, real in zip(found[:3], b[:3], strict=True):
        assert own.is_meta
        assert (own.dtype, own.shape, own.stride()) == (real.dtype, real.shape, real.stride())


@pytest.mark.parametrize("name", ["gptq_reordered", "mxfp4"])
@pytest.mark.parametrize("library", ["torch", "safetensors.torch"])
def test_saved_weights_load_again(name, library, tmp_path):
    module, path = pytest.importorskip(library), tmp_path / "saved"
    x, b, expected = in_torch(name)
    if library == "torch":
        module.save(b.state_dict(), path)
        state = module.load(path, weights_only=True)
    else:
        module.save_file(b.state_dict(), path)
        state = module.load_file(path)
    loaded = evt.packed("evt", **state)
    assert loaded.codes.data_ptr() == state["codes"].data_ptr()
    assert_close(product.reference(x, loaded), expected)
    assert_close(product.reference(x, pickle.loads(pickle.dumps(b))), expected)


def test_weights_that_were_saved_in_layout_1_mean_the_same():
    codes = np.frombuffer(bytes.fromhex("80809191a2a2b3b3c4c4d5d5e6e6f7f7"), np.uint8)[None]
    scales = np.array([[3 << 16 | 0x4000]], np.int32)  # Less 3, times 2.
    layout = np.frombuffer(b"evt packed 1: int4_with_zero, 32, f16", np.uint8)
    found = weights_of(evt.packed("evt", codes=codes, scales=scales, layout=layout))
    np.testing.assert_array_equal(found[:, 0], 2 * (np.arange(32) % 16 - 3))


def changed(name, **changes):
    format, tensors, _ = example(name)
    format = changes.pop("format", format)
    if format == "evt":
        tensors = evt.packed(LAYERS[name][0], **tensors).state_dict()
    for key, change in changes.items():
        tensors[key] = change(tensors[key]) if callable(change) else change
    return lambda: evt.packed(format, **tensors)


def layer(format, *sizes, **options):
    return lambda: evt.packed(format, **random_layer(format, *sizes, **options))


def text(layout):
    return np.frombuffer(layout.encode(), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (changed("awq", format="AWQ"), "no format 'AWQ'; they have 'awq', 'gptq'"),
        (changed("awq", format=["awq"]), r"no format \['awq'\]"),
        (changed("awq", format="gptq"), r"`scales` is f16\[3, 40\].* \[3, 5\] for 4-bit"),
        (changed("awq", qzeros=None), "`qzeros` is missing; the format 'awq' has `qweight`"),
        (changed("awq", bias=np.ones(40, "f2")), "no tensor `bias`.* to the epilogue"),
        (changed("awq", qweight=3), "`qweight` must be a spec, or an array"),
        (changed("awq", qweight=np.ravel), r"`qweight` .* \[k, n/8\], with or without"),
        (changed("awq", qweight=lambda x: x[None, None]), r"`qweight` .* with or without"),
        (changed("awq", qweight=lambda x: x[None]), r"`scales` .* \[experts, groups, n\]"),
        (changed("awq", qweight=np.int64), "`qweight` is i64.* must be i32"),
        (changed("awq", scales=np.float32), "`scales` is f32.* must be f16 or bf16"),
        (changed("awq", scales=np.float64), "scales: evt has no type float64"),
        (changed("awq", qzeros=lambda x: x[:2]), r"`qzeros` is i32\[2, 5\].* \[3, 5\]"),
        (changed("awq", qzeros=s("i32[3,5] or 0")), r"`qzeros` is i32\[3, 5\] or 0"),
        (changed("gptq", qzeros=lambda x: x.repeat(2, 1)), r"`qzeros` .* \[3, 3\] for 4-bit"),
        (changed("gptq", qzeros=lambda x: x * 0 - 0x77777778), "use the format 'gptq_v2'"),
        (changed("gptq_v2", qzeros=lambda x: x * 0 + 0x77777777), "use the format 'gptq'"),
        (changed("gptq_v2", g_idx=lambda x: x[1:]), r"`g_idx` is i32\[255\].* \[256\]"),
        (changed("gptq_v2", g_idx=lambda x: x * 2), "`g_idx` must give each of the groups 0 to 1"),
        (changed("gptq_v2", g_idx=lambda x: x * 0), "`g_idx` must give each .* its 128 inputs"),
        (changed("symmetric", weight_shape=np.array([24, 192])), r"`weight_shape` is \[24, 192\]"),
        (changed("asymmetric", weight_zero_point=np.zeros((21, 2), "i1")), r"i32 .* \[3, 2\]"),
        (changed("mxfp4", blocks=lambda x: x[..., :8]), r"`blocks` .* \[n, k/32, 16\]"),
        (changed("mxfp4", scales=lambda x: x.T), r"`scales` is u8\[5, 24\].* \[24, 5\]"),
        (layer("awq", 48, 8, 48), "k is 48, but it must be a positive multiple of 32"),
        (layer("awq", 0, 8, 32), "k is 0"),
        (layer("awq", 64, 8, 16), "`scales` has 4 groups for k = 64, but a group must be"),
        (layer("awq", 576, 8, 128), "`scales` has 5 groups for k = 576"),
        (layer("compressed-tensors", 192, 8, 96), "`weight_scale` has 2 groups"),
        (layer("gptq", 192, 8, 96, g_idx="plain"), "a group must be 32 or 64"),
        (layer("gptq", 192, 8, 128), "groups of 96 and of 128; pass a `g_idx`"),
        (changed("gptq", scales=lambda x: x[:0], qzeros=lambda x: x[:0]), "has 0 groups"),
        (
            lambda: evt.packed("gptq", **stacked([example("gptq_reordered")[1]] * 2)),
            "`g_idx` reorders k, which weights with an axis of experts cannot",
        ),
        (
            lambda: evt.packed(
                "compressed-tensors", weight_packed=s("i32[n,k/8]"), weight_scale=s("f16[n,g]")
            ),
            "`weight_scale` has g groups for k = k",
        ),
        (changed("awq", format="evt", layout=text("evt packed 2: ?")), "have layout 2, but"),
        (changed("awq", format="evt", layout=lambda x: x[:-1]), "is no layout"),
        (changed("awq", format="evt", layout=None), "`layout` is missing"),
        (changed("awq", format="evt", codes=None), "`codes` is missing"),
        (changed("awq", format="evt", scales=lambda x: x[1:]), "`scales` has 2 rows, .* needs 3"),
        (changed("awq", format="evt", order=np.arange(384)), "`order` is i64"),
        (lambda: evt.packed("awq", **specs_of(example("awq")[1])).state_dict(), "are specs"),
    ],
)
def test_refusals_name_their_cause(call, message):
    with pytest.raises(evt.Error, match=message):
        call()
