"""What a target or a configuration cannot do is refused in Python, with the way out."""

import re

import pytest

import evt
from evt.api.kernel import plan_of
from evt.backend.emit.bundle import gencode_flags
from evt.backend.targets import get_target, get_targets, target_for_capability
from evt.build.toolchain import find_nvcc
from evt.ir.errors import FusionError, TargetError
from tests.passes.lowering import accesses, lower


def plain(acc):
    return acc


def total(acc, *tiles):
    return sum(tiles, acc)


@pytest.mark.parametrize(
    "spelling", ["sm90", "SM90", "sm_90a", " 90 ", 90, "9.0", "compute_90", "9.0+PTX", "90a-real"]
)
def test_a_target_has_many_spellings(spelling):
    assert get_target(spelling).name == "sm90"


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("H100, NVIDIA H100 80GB HBM3, h200, GH200, Hopper", ["sm90"]),
        ("NVIDIA A100-SXM4-80GB, A10G, RTX A6000, NVIDIA GeForce RTX 3090 Ti", ["sm80"]),
        ("L40S, rtx_4090, RTX 6000 Ada Generation, RTX5090", ["sm89"]),
        ("B200;GB300", ["sm100"]),
        ("A100 H100", ["sm80", "sm90"]),
        ("8.0 9.0+PTX", ["sm80", "sm90"]),
        ("sm 90 sm80", ["sm90", "sm80"]),
    ],
)
def test_cards_and_lists_name_targets(text, names):
    assert [target.name for target in get_targets(text)] == names


@pytest.mark.parametrize(
    ("target", "dtype", "depth"),
    [("sm80", "bf16", 32), ("sm90", "bf16", 64), ("sm90", "e4m3", 128), ("sm100", "bf16", 64)],
)
def test_a_tile_may_leave_its_depth_open(target, dtype, depth):
    operands = {"a": f"{dtype}[m,k]", "b": f"{dtype}[n,k].T"}
    kernel = lower(plain, target=target, config={"tile": (128, 128)}, **operands)
    assert kernel.config.tile == (128, 128, depth)


@pytest.mark.nvcc
def test_every_card_from_ampere_on_that_nvcc_knows_has_a_target(tmp_path):
    listed = find_nvcc().run(["--list-gpu-code"], tmp_path).stdout
    # 10.1 is what CUDA 12 calls 11.0.
    cards = {int(x) for x in re.findall(r"sm_(\d+)", listed) if int(x) >= 80} - {101}
    assert cards
    for card in cards:
        assert card in dict(target_for_capability(card).architectures)


@pytest.mark.parametrize(
    ("dtype", "align", "codes"),
    [("i8", 16, ["100a"]), ("e4m3", 16, ["100a", "103a"]), ("i8", 4, ["100a", "103a"])],
)
def test_sm100s_own_int8_kernel_is_not_built_for_10_3(dtype, align, codes):
    a, b = evt.spec(f"{dtype}[m,k]", align=align), evt.spec(f"{dtype}[n,k].T")
    flags = gencode_flags(plan_of(lower(plain, a=a, b=b, target="sm100")).target)
    assert [flag.rpartition("sm_")[2] for flag in flags] == codes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "sm75"}, "no target 'sm75'; it has sm80, sm89, sm90, sm100"),
        ({"target": "sm80", "a": "e4m3[m,k]", "b": "e4m3[n,k].T"}, "use target sm89, sm90, sm100"),
        ({"a": "i8[m,k]", "b": "i8[k,n]"}, "make b the transpose of a row-major"),
        ({"a": "e4m3[k,m].T", "b": "e4m3[n,k].T"}, "make a row-major"),
        ({"a": "f32[m,k]", "b": "f32[k,n]"}, "pass tf32=True"),
        ({"a": "i32[m,k]", "b": "i32[k,n]"}, "convert it to one of f16, bf16"),
        ({"config": {"tiles": (128, 128, 64)}}, "a dict of tile, stages"),
        ({"config": {"tile": 128}}, "3 positive integers, as in"),
        ({"target": "T4"}, "from 8.0 on"),
        ({"config": {"tile": (100, 128, 64)}}, "64, 128, 192 or 256 rows"),
        ({"config": {"schedule": "fast"}}, "'cooperative' or 'pingpong'"),
        ({"config": {"tile": (128, 256, 64), "stages": 8}}, "bytes of shared memory"),
        ({"config": {"tile": (64, 128, 64), "schedule": "cooperative"}}, "128 or 256 rows"),
        ({"config": {"tile": (40, 96, 64)}}, "with swap_operands that many columns"),
        ({"config": {"tile": (40, 64, 64)}, "a": "bf16[k,m].T"}, "a is not contiguous along k"),
        ({"config": {"stages": 1}}, "at least 2 stages"),
        ({"config": {"stages": 1, "schedule": "cooperative"}}, "at least 2 stages"),
        ({"config": {"stages": 1, "schedule": "cooperative"}, "a": "bf16[k,m].T"}, "2 stages"),
        ({"config": {"cluster": (4, 4), "swap_operands": True}}, "at most 8 blocks"),
        ({"target": "sm80", "config": {"tile": (128, 128, 64), "stages": 5}}, "shared memory"),
    ],
)
def test_refuses(options, message):
    with pytest.raises(TargetError, match=message):
        lower(plain, **options)


def test_only_a_config_that_was_given_is_blamed():
    def softmax(acc):
        return acc.unflatten(-1, (-1, 256)).softmax(-1)

    with pytest.raises(TargetError, match=r"^this function cannot run on weights that are narrow"):
        lower(softmax, a="bf16[m,k]", b="e4m3[n,k].T")
    assert lower(softmax, a="e4m3[m,k]", b="e4m3[n,k].T").config.tile[1] == 256
    with pytest.raises(TargetError, match=r"^Config\(stages=100\) does not work here"):
        lower(plain, config={"stages": 100})


@pytest.mark.parametrize(
    "config", [{"stages": 7}, {"epilogue_stages": 8}, {"load_stages": 9, "subtile_columns": 128}]
)
def test_a_config_is_kept_where_any_tile_has_room_for_it(config):
    kernel = lower(total, "bf16[n]", config=config)
    assert {name: getattr(kernel.config, name) for name in config} == config


def test_a_grouped_product_is_not_split_along_k():
    experts = evt.grouped(evt.spec("bf16[l,n,k].T"), evt.spec("i32[l]"))
    with pytest.raises(TargetError, match="grouped product cannot be split"):
        evt.epilogue(plain, config={"stream_k": True}).lower(evt.spec("bf16[m,k]"), experts)


def test_operands_that_tma_cannot_read_take_the_older_kernel():
    kernel = lower(plain, a=evt.spec("bf16[m,k]", align=2))
    assert "a is aligned to 4 bytes, and TMA needs 16" in kernel.explain()
    assert "evt::sm80::Gemm" in kernel.source


@pytest.mark.parametrize("target", ["sm90", "sm100"])
def test_tiles_for_which_shared_memory_has_no_room_are_loaded_directly(target):
    loads, _ = accesses(total, *["f32[m,n]"] * 20, target=target)
    assert len(loads) == 20
    assert {"c", "rows" if target == "sm90" else "direct"} <= set(loads.values())


def test_too_many_tensors_are_refused():
    with pytest.raises(FusionError, match="one kernel can have 128"):
        lower(total, *["f32[n]"] * 130)
