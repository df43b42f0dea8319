"""`explain` names what is slow, and says nothing of the rest."""

import pytest

import evt
from tests.cases import CASES
from tests.passes.lowering import lower


def plus(acc, x):
    return acc + x


@pytest.mark.parametrize(
    ("make", "sentence"),
    [
        (
            lambda: lower(lambda acc, t, i: acc + t[:, i], "bf16[m,p]", "i32[n]"),
            "`t` is read element by element, because a tensor of indices",
        ),
        (
            lambda: lower(plus, evt.spec("bf16[m,n]", align=1)),
            "`x` is read element by element, because it is not aligned",
        ),
        (lambda: lower(lambda acc: acc[:, ::3]), "is written element by element, because under"),
        (lambda: lower(lambda acc: [(acc + i).float() for i in range(7)]), "no room in shared"),
        (lambda: lower(plus, 1.0, a=evt.spec("bf16[m,k]", align=1)), "The kernel is SM80's"),
        (lambda: lower(plus, "bf16[m,n]", a="bf16[l,m,k]"), "Each batch entry has tiles"),
        (lambda: CASES["rotate_half_in_short_runs"].kernel("sm90"), "runs of 8 columns"),
    ],
)
def test_a_slow_part_is_named_with_its_cause(make, sentence):
    assert sentence in make().explain().partition("\nSlow\n")[2].partition("\n\n")[0]


@pytest.mark.parametrize(
    "name", ["linear_gelu", "swiglu", "rotate_half", "block_fp8", "qkv_to_cache"]
)
def test_a_fast_kernel_has_no_such_section(name):
    assert "\nSlow\n" not in CASES[name].kernel("sm90").explain()
