"""A refusal's way out has to lead somewhere."""

import re

import numpy as np
import pytest

import evt
from tests.frontend.tracing import check, normal, refusal, symbolic, traced

BATCH = normal(3, 6, 4)


def add(x, y):
    return x + y


@pytest.mark.parametrize(
    ("shape", "repair", "repaired"),
    [
        ((6,), "[:, None]", lambda x, y: x + y[:, None]),
        ((3,), "[:, None, None]", lambda x, y: x + y[:, None, None]),
        ((3, 8), "[:, None, :]", lambda x, y: x + y[:, None, :]),
        ((3, 6), "[:, :, None]", lambda x, y: x + y[:, :, None]),
        ((8, 6), ".mT", lambda x, y: x + y.mT),
        ((3, 8, 6), ".mT", lambda x, y: x.mT + y),
        ((4,), "[..., 0::2]", lambda x, y: x[..., 0::2] + y),
        ((2,), ".unflatten(-1, (-1, 2))", lambda x, y: x.unflatten(-1, (-1, 2)) + y),
    ],
)
def test_the_advice_on_broadcasting_fits_the_shapes(shape, repair, repaired):
    refusal(add, normal(*shape), a=BATCH, match=re.escape(f"`{repair}`"))
    assert traced(repaired, normal(*shape), a=BATCH).results


def test_shapes_that_nothing_repairs_get_only_the_rule():
    refusal(add, normal(5), match="axis -1 the sizes are n=8 and 5; they must be equal, or one")
    refusal(add, normal(5, 8), match="axis -2 the sizes are m=6 and 5; they must be equal, or one")


def test_sizes_that_only_their_names_keep_apart():
    with pytest.raises(evt.Error, match="give them one name"):
        symbolic(add, "f32[k]")
    assert symbolic(add, "f32[d]", a="bf16[m,d]", b="bf16[d,d]").results


def test_define_op_is_not_offered_for_what_it_cannot_express():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    for function in (
        lambda x: x.argsort(),
        lambda x: torch.sort(x),
        lambda x: x.cumsum(0),
        lambda x: x.scatter_add_(0, x.long(), x),
        lambda x: functional.group_norm(x, 2),
        lambda x: np.add.accumulate(x),
        lambda x: np.median(x),
    ):
        refusal(function, match=r"cannot trace `[\w.]+`; (?!.*define_op)")
    refusal(lambda x: x.view(torch.int8), match="only between f32 and i32")


def test_layer_norm_can_be_written_as_advised():
    torch = pytest.importorskip("torch")

    def layer_norm(x):
        d = x - x.mean(-1, keepdim=True)
        return d * evt.rsqrt((d * d).mean(-1, keepdim=True) + 1e-5)

    check(layer_norm, plain=torch.nn.LayerNorm(8).requires_grad_(False), convert=torch.from_numpy)
    assert evt.epilogue(layer_norm).lower(evt.spec("f16[m,k]"), evt.spec("f16[k,64]")).source
