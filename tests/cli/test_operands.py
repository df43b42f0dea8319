"""The options for scaled, packed and gathered operands, and the C function that packs."""

import ctypes
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import evt
from evt.build.toolchain import find_nvcc
from evt.cli.main import app
from evt.recipes import linear
from tests.cases.checkpoints import LAYERS, example, random_layer

s = evt.spec
LINEAR = "evt.recipes:linear"
HALVES, FP8 = ("f16[m,k]", "f16[n,k].T"), ("e4m3[m,512]", "e4m3[200,512].T")


def scaled(values, scales, *block):
    return evt.scaled(s(values), s(scales), block)


def packed(format, **tensors):
    return evt.packed(format, **{name: s(text) for name, text in tensors.items()})


def gptq(k, groups, **more):
    zeros, scales = f"i32[{groups},n/8]", f"f16[{groups},n]"
    return packed("gptq", qweight=f"i32[{k}/8,n]", qzeros=zeros, scales=scales, **more)


@pytest.mark.parametrize(
    ("words", "a", "b"),
    [
        (
            (*FP8, "--scaled", "a=1x128", "--scaled=b=128x128"),
            scaled(FP8[0], "f32[m,4]", 1, 128),
            scaled(FP8[1], "f32[2,4].T", 128, 128),
        ),
        (
            ("e4m3[m,k]", "e4m3[n,k].T", "--scaled", "a=1x128:f32[k/128,m].T", "--scaled=b=128x1"),
            scaled("e4m3[m,k]", "f32[k/128,m].T", 1, 128),
            scaled("e4m3[n,k].T", "f32[n,k_blocks].T", 128, 1),
        ),
        (
            ("f16[p,k]", "f16[l,n,k].T", "--gathered", "--grouped", "--indices", "i64"),
            evt.gathered(s("f16[p,k]"), s("i64[m]")),
            evt.grouped(s("f16[l,n,k].T"), s("i64[l]")),
        ),
        ((*HALVES, "--packed", "gptq,64,g_idx"), s(HALVES[0]), gptq("k", "k/64", g_idx="i32[k]")),
        ((*HALVES, "--packed", "awq,row"), s(HALVES[0]), gptq("k", 1)),
        (("f16[m,576]", "f16[n,576].T", "--packed=gptq,256"), s("f16[m,576]"), gptq(576, 5)),
        (
            ("bf16[m,k]", "bf16[l,n/2,k].T; bf16[l,n/2,k].T", "--packed", "mxfp4", "--grouped"),
            s("bf16[m,k]"),
            evt.grouped(
                evt.concatenated(
                    [packed("mxfp4", blocks="u8[l,n/2,k/32,16]", scales="u8[l,n/2,k/32]")] * 2
                ),
                s("i32[l]"),
            ),
        ),
    ],
)
def test_the_options_mean_what_the_functions_do(run, words, a, b):
    run("emit", LINEAR, *words, "-t", "sm90")
    kernel = linear.options(target="sm90").lower(a, b)
    assert Path("linear.h").read_text() == kernel.header
    assert Path("linear.cu").read_text() == kernel.source
    assert run("explain", LINEAR, *words, "-t", "sm90").stdout == kernel.explain()


def test_the_header_says_what_the_numbers_of_blocks_are(run):
    run("emit", LINEAR, "e4m3[m,k]", "e4m3[n,k].T", "--scaled", "b=128x128", "-t", "sm90")
    text = " ".join(Path("linear.h").read_text().replace("//", "").split())
    assert "Set k_blocks_size to ceil(k / 128). Set n_blocks_size to ceil(n / 128)." in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((*FP8, "--scaled", "128x128"), "as in a=1x128"),
        ((*FP8, "--scaled", "a=1x128", "--scaled", "a=128x128"), "once for each operand"),
        ((*FP8, "--scaled", "a=0x128"), "takes a block of (1, 128)"),
        ((*FP8, "--scaled", "b=1x128"), "128 long along k"),
        ((*FP8, "--scaled", "a=1x128:f32[m,3]"), "must have shape [m, 4]"),
        ((*FP8, "scaled=a=1x128"), "the option is --scaled"),
        (("e4m3[m]", FP8[1], "--scaled", "a=1x128"), "a must be [..., m, k]"),
        ((*FP8, "--packed", "awq,128"), "must be what the weights decode to"),
        ((*HALVES, "--packed", "awq"), "as in awq,128"),
        ((*HALVES, "--packed", "nf4,64"), "no format 'nf4'"),
        ((*HALVES, "--packed", "awq,0"), "a group of awq must be 32 or 64"),
        ((*HALVES, "--packed", "mxfp4,row"), "must be 32 long"),
        ((*HALVES, "--packed", "awq,128,g_idx"), "has no tensor `g_idx`"),
        ((*HALVES, "--packed", "awq,128", "--scaled", "b=128x128"), "leave out --scaled b"),
        ((*HALVES, "--packed", "awq,128", "--types-only"), "only in evt's own kernel"),
        ((*HALVES, "--packed", "awq,128", "-t", "sm80"), "the target is sm80"),
        (("f16[m,47]", "f16[n,47].T", "--packed", "awq,32"), "a positive multiple of 32"),
        ((*HALVES, "--indices", "i64"), "goes with --grouped or --gathered"),
        ((*HALVES, "--gathered", "--indices", "f32"), "is i32 or i64"),
    ],
)
def test_refusals_name_their_cause(run, words, message):
    assert message in run("emit", LINEAR, *words, "-t", "sm90", status=2).stderr


class Checkpoint(ctypes.Structure):
    _fields_ = (
        ("format", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("n", "k", "group")),
        *((name, ctypes.c_void_p) for name in ("codes", "scales", "zeros", "group_indices")),
    )


MEMBERS = {
    **dict.fromkeys(("qweight", "weight_packed", "blocks"), "codes"),
    **dict.fromkeys(("scales", "weight_scale"), "scales"),
    **dict.fromkeys(("qzeros", "weight_zero_point"), "zeros"),
    **dict.fromkeys(("g_idx", "weight_g_idx"), "group_indices"),
}


@pytest.fixture(scope="module")
def packer(tmp_path_factory):
    """Builds the file that picks among kernels, which has `NAME_pack` and no device code."""

    @cache
    def build(layout):
        folder = tmp_path_factory.mktemp("pack")
        words = ["emit", LINEAR, *HALVES, "--packed", layout, "-t", "90", "--m", "1,4096"]
        assert CliRunner().invoke(app, [*words, "-o", str(folder)]).exit_code == 0
        (folder / "kept").write_text("{ global: linear_pack; linear_error; local: *; };")
        flags = [
            *("-std=c++17", "-x", "c++", "-shared", "-cudart=none"),
            "-Xcompiler=-fPIC,-ffunction-sections,-Wall,-Wextra,-Werror",
            "-Xlinker=--gc-sections,--version-script=kept",
        ]
        built = find_nvcc().run([*flags, "linear.cu", "-o", "pack.so"], folder)
        assert built.returncode == 0, built.stdout
        library = ctypes.CDLL(str(folder / "pack.so"))
        library.linear_error.restype = ctypes.c_char_p
        return library

    def pack(layout, format, tensors, k, n, group, like):
        """Returns the arrays that it wrote, of the shapes of `like`, or its message."""
        addresses = {MEMBERS[x]: y.ctypes.data for x, y in tensors.items() if x in MEMBERS}
        given = Checkpoint(format and format.encode(), n, k, group, **addresses)
        results = [np.full_like(x, 77) for x in like[:3] if x is not None]
        library = build(layout)
        if status := library.linear_pack(ctypes.byref(given), *(x.ctypes for x in results)):
            assert status == 1
            return library.linear_error().decode()
        return results

    return pack


ZEROS, SORTED, SYMMETRIC = "awq,128", "gptq,128,g_idx", "compressed-tensors,128"
KERNELS = {
    **dict.fromkeys(("awq", "awq_row", "gptq_256", "gptq_partial", "gptq_v2"), ZEROS),
    **dict.fromkeys(("gptq_reordered_partial", "gptq_reordered_256"), SORTED),
    **dict.fromkeys(("symmetric", "symmetric_row"), SYMMETRIC),
    **dict.fromkeys(("gptq", "asymmetric"), "awq,64"),
    "asymmetric_reordered": SORTED,
    "mxfp4": "mxfp4",
}


@pytest.mark.nvcc
@pytest.mark.parametrize("name", KERNELS)
def test_c_packs_as_python_does(packer, name):
    format, tensors, _ = example(name)
    expected = evt.packed(format, **tensors)
    found = packer(KERNELS[name], format, tensors, *LAYERS[name][1:4], expected)
    for own, theirs in zip(found, expected, strict=False):
        np.testing.assert_array_equal(own, theirs)


@pytest.mark.nvcc
def test_c_takes_symmetric_gptq_for_a_kernel_without_zero_points(packer):
    tensors = random_layer("gptq", 384, 40, 128)
    tensors["qzeros"][:] = 0x77777777
    same = {"weight_packed": tensors["qweight"].T, "weight_scale": tensors["scales"].T}
    expected = evt.packed("compressed-tensors", **same)
    codes, scales = packer(SYMMETRIC, "gptq", tensors, 384, 40, 128, expected)
    np.testing.assert_array_equal(codes, expected.codes)
    np.testing.assert_array_equal(scales, expected.scales)
    assert "other version" in packer(ZEROS, "gptq_v2", tensors, 384, 40, 128, expected)


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("kernel", "name", "changes", "message"),
    [
        (ZEROS, "awq", {"format": "AWQ"}, "the format must be"),
        (ZEROS, "awq", {"format": None}, "must not be null"),
        (ZEROS, "awq", {"k": 48}, "multiple of 32"),
        (ZEROS, "awq", {"n": -8}, "n is out of range"),
        (ZEROS, "awq", {"group": 0}, "group must be"),
        (ZEROS, "awq", {"tensors": {}}, "must not be null"),
        (ZEROS, "symmetric", {"format": "awq"}, "need zeros"),
        (ZEROS, "gptq", {}, "a multiple of the kernel's"),
        (ZEROS, "mxfp4", {}, "need different kernels"),
        (ZEROS, "gptq_reordered_256", {}, "generated without them"),
        (SORTED, "gptq_reordered_256", {"group": 384}, "as many inputs"),
        (SYMMETRIC, "awq", {}, "have zero points"),
    ],
)
def test_c_refuses_what_does_not_fit_its_kernel(packer, kernel, name, changes, message):
    format, tensors, _ = example(name)
    call = dict(zip(("format", "k", "n", "group"), LAYERS[name], strict=False), tensors=tensors)
    assert message in packer(kernel, **call | changes, like=evt.packed(format, **tensors))
