import pytest

from evt.frontend.arguments.specs import spec
from evt.ir.dims import Dim, as_shape
from evt.ir.dtypes import bf16, f32
from evt.ir.errors import ArgumentError
from evt.ir.spec import Spec


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("bf16[m,k]", Spec(bf16, as_shape("mk"), 1, 8)),
        ("bf16[n,k].T", Spec(bf16, as_shape("kn"), 0, 8)),
        ("f32[]", Spec(f32, (), None, 4)),
        ("f32[m,1]", Spec(f32, as_shape(["m", 1]), 0, 4)),
        ("f32[Vocab, 64]", Spec(f32, as_shape(["Vocab", 64]), 1, 4)),
        ("f32[m, n/2]", Spec(f32, (Dim.of("m"), Dim.of("n") / 2), 1, 4)),
        ("f32[m|1,1]", Spec(f32, as_shape(["m", 1]), 0, 4, flexible=frozenset({0}))),
        ("bf16[n] or 0", Spec(bf16, as_shape("n"), 0, 8, default=0.0)),
        ("f32[l,n|1,m].T or -inf", Spec(f32, as_shape("lmn"), 1, 4, frozenset({2}), -float("inf"))),
    ],
)
def test_text_gives_the_spec_and_its_repr_parses_back(text, expected):
    assert spec(text) == expected
    assert spec(repr(expected)) == expected


@pytest.mark.parametrize(
    "text", ["BF16[M, K]", "bfloat16[m,k]", "torch.bfloat16[m,k]", " bf16 [ m , k, ]\n"]
)
def test_spellings_mean_the_same(text):
    assert spec(text) == spec("bf16[m,k]")


@pytest.mark.parametrize(
    "text",
    [
        *("", "bf16", "bf16[m", "bf16(m,k)", "f64[m]", "bf16[m,,k]", "bf16[,]", "bf16[m k]"),
        *("bf16[-1]", "bf16[1.5]", "bf16[3/2]", "bf16[m/0]", "bf16[m|n]", "bf16[n].T"),
        *("bf16[n] or", "bf16[n] or x", "bf16[n] or nan", "bf16[f(m)]", None),
    ],
)
def test_malformed_text_is_quoted_in_the_error(text):
    with pytest.raises(ArgumentError) as caught:
        spec(text)
    assert repr(text) in str(caught.value)


def test_align_counts_elements_up_to_sixteen_bytes():
    assert [spec("bf16[m,k]", align).align for align in (1, 4, 8, 64)] == [1, 4, 8, 8]


@pytest.mark.parametrize("align", [0, -2, 3, 2.0, "8", True])
def test_align_must_be_a_power_of_two(align):
    with pytest.raises(ArgumentError, match="power of two"):
        spec("bf16[m,k]", align)
