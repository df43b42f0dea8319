"""Splicing, on small pieces of PTX."""

import re

import pytest

from evt.runtime.splice import CannotSplice, read_fillings, splice

# %f3 = %f1 * sqrt(%f2), where the second is to be thought of as a row's value.
SCALE = "sqrt.rn.f32 %f4, %f2;\nmul.rn.f32 %f3, %f1, %f4;"
FIRST, SECOND = "// evt hole Math %f10 %f1 %f9", "// evt hole Math %f11 %f2 %f9"


def math_ptx(code, outside=""):
    return f""".version 9.0
.target sm_90a
.address_size 64
{outside}
.visible .entry evt_fill_Math()
{{
    .reg .pred %p<2>;
    .reg .f32 %f<6>;
    // evt end mov.b32 %f1, <1>;
    // evt end mov.b32 %f2, <2>;
    {code}
    // evt end mov.b32 <0>, %f3;
    ret;
}}
"""


def spliced(lines, code=SCALE):
    skeleton = "\n".join([".visible .entry kernel()", "ld.global.f32 %f9, [%rd1];", *lines])
    return splice(skeleton, read_fillings(math_ptx(code)))


def test_the_math_keeps_out_of_the_skeletons_registers():
    assert re.sub(r"%evt\d+_", "%own_", spliced([FIRST])).splitlines()[2:] == [
        ".reg .pred %own_p<2>;",
        ".reg .f32 %own_f<6>;",
        "mov.b32 %own_f1, %f1;",
        "mov.b32 %own_f2, %f9;",
        "sqrt.rn.f32 %own_f4, %own_f2;",
        "mul.rn.f32 %own_f3, %own_f1, %own_f4;",
        "mov.b32 %f10, %own_f3;",
    ]


@pytest.mark.parametrize(
    "lines",
    [
        [FIRST, SECOND],
        [FIRST, "@%p1 bra $L__BB0_1;", "bar.sync 0;", "$L__BB0_1:", SECOND],
        ["$L__BB0_1:", "ld.global.f32 %f9, [%rd2];", FIRST, SECOND, "@%p1 bra $L__BB0_1;"],
    ],
    ids=["in_a_row", "past_a_branch", "in_a_loop"],
)
def test_what_depends_on_the_same_inputs_is_computed_once(lines):
    code = spliced(lines)
    (root,) = re.findall(r"sqrt\.rn\.f32 (\S+),", code)
    (copy,) = re.findall(rf"mov\.f32 (\S+), {root};", code)
    assert re.findall(r"mul\.rn\.f32 .* (\S+);", code) == [root, copy]


@pytest.mark.parametrize(
    "lines",
    [
        [FIRST, SECOND.replace("%f9", "%f8")],
        ["@%p1 bra $L__BB0_1;", FIRST, "$L__BB0_1:", SECOND],
        [FIRST, "@%p1 add.f32 %f9, %f9, %f9;", SECOND],
        [FIRST, "ld.global.v2.f32 {%f8, %f9}, [%rd1];", SECOND],
        [FIRST, "{ .reg .b16 h; cvt.rn.f16.f32 h, %f9; cvt.f32.f16 %f9, h; }", SECOND],
        [FIRST, "$L__BB0_1:", SECOND, "neg.f32 %f9, %f9;", "@%p1 bra $L__BB0_1;"],
        [FIRST.replace("%f10", "%f9"), SECOND],
        [FIRST, ".visible .entry other()", "ld.global.f32 %f9, [%rd1];", SECOND],
    ],
    ids=["other", "skipped", "written", "vector", "asm", "loop", "by_a_hole", "other_kernel"],
)
def test_what_may_differ_is_computed_again(lines):
    assert spliced(lines).count("sqrt") == 2


def test_a_result_that_is_overwritten_is_not_shared():
    code = f"{SCALE}\nadd.rn.f32 %f4, %f4, %f1;"
    assert spliced([FIRST, SECOND], code).count("sqrt") == 2


@pytest.mark.parametrize(("tested", "copies"), [("%f2", 1), ("%f1", 2)])
def test_a_branch_is_shared_whole_or_not_at_all(tested, copies):
    code = f"""setp.gt.f32 %p1, {tested}, 0f00000000;
        mov.f32 %f4, 0f00000000;
        @%p1 bra $L__BB0_1;
        sqrt.rn.f32 %f4, %f2;
        $L__BB0_1:
        mul.rn.f32 %f3, %f1, %f4;"""
    result = spliced([FIRST, SECOND], code)
    assert result.count("sqrt") == len(set(re.findall(r"\$\w+:", result))) == copies


def test_an_early_return_leaves_the_hole_and_not_the_kernel():
    code = spliced([FIRST], f"{SCALE}\n@%p1 ret;")
    assert "ret;" not in code
    assert re.search(r"bra (\S+);.*\1:$", code.replace("$", "_"), re.DOTALL)


@pytest.mark.parametrize(
    "math",
    [
        math_ptx("call.uni f;"),
        math_ptx(".local .b8 depot[28];"),
        math_ptx("ld.global.f32 %f2, [0];"),
        math_ptx("add.cc.u32 %r1, %r1, 1;"),
        math_ptx(".loc 1 2 3"),
        math_ptx("", outside=".global .b8 table[24];"),
        math_ptx("").replace("evt_fill_Math", "evt_fill_Other"),
        "",
    ],
)
def test_unexpected_ptx_is_refused(math):
    with pytest.raises(CannotSplice):
        splice(FIRST, read_fillings(math))
