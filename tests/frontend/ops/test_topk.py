"""`topk`, and what else feeds back into a short row, against PyTorch."""

import numpy as np
import pytest

import evt
from evt import recipes
from evt.api.kernel import plan_of
from tests.cases.case import leaves
from tests.passes.emulator import emulate

torch = pytest.importorskip("torch")

EDGES = np.float32([np.nan, np.inf, -np.inf, -np.inf, 0.0, -0.0, 1, 1, -2, 3e38, -3e38])


def every_form(function, x, target="sm90"):
    """The results for a product that equals `x`: as traced, as lowered, and as emulated."""
    a, b = np.zeros((len(x), 8), np.float16), np.zeros((x.shape[1], 8), np.float16).T
    epilogue = evt.epilogue(
        lambda acc, x: function(evt.where(acc == 0, x, acc) if int(acc.shape[-1]) else acc),
        name="short_rows",
        target=target,
        out_dtype=evt.f32,
    )
    kernel = epilogue.lower(a, b, x)
    assert not plan_of(kernel).finishers
    emulated = emulate(plan_of(kernel).graph, a, b, [x])
    return leaves(epilogue.reference(a, b, x)), leaves(kernel.reference(a, b, x)), emulated


def stable_topk(x, k, largest=True):
    values, indices = torch.from_numpy(x).sort(descending=largest, stable=True)
    return values[:, :k].numpy(), indices[:, :k].numpy()


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(
    ("n", "k", "target"),
    [
        *((n, k, "sm90") for n, k in [(1, 1), (2, 1), (2, 2), (5, 5), (8, 2), (160, 6), (256, 8)]),
        (16, 16, "sm90"),
        (60, 4, "sm80"),
        (100, 3, "sm100"),
    ],
)
def test_ties_go_to_the_lowest_index_and_nan_is_the_largest(n, k, target, largest):
    rng = np.random.default_rng(n)
    x = rng.choice(EDGES, (40, n))
    x[:8] = -np.abs(rng.standard_normal((8, n)))  # Below what lies past the row's end.
    x[8:24] = np.where(rng.random((16, n)) < 2 / n, x[8:24], -np.inf if largest else np.nan)
    wanted = stable_topk(x, k, largest)
    np.testing.assert_array_equal(wanted[0], torch.from_numpy(x).topk(k, largest=largest).values)
    for values, indices in every_form(lambda x: torch.topk(x, k, largest=largest), x, target):
        np.testing.assert_array_equal(values, wanted[0], strict=True)
        np.testing.assert_array_equal(indices, wanted[1], strict=True)


@pytest.mark.parametrize("largest", [True, False])
def test_integers_stay_exact(largest):
    x = np.random.default_rng(0).choice(np.int32([-(2**31), 2**31 - 1, 2**31 - 2, 0]), (30, 6))
    a, b = np.zeros((30, 16), np.int8), np.zeros((6, 16), np.int8).T
    kernel = evt.epilogue(lambda acc, x: (acc + x).topk(5, largest=largest)).lower(a, b, x)
    for actual, wanted in zip(kernel.reference(a, b, x), stable_topk(x, 5, largest), strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


def positions(x):
    return torch.arange(x.shape[-1]) if isinstance(x, torch.Tensor) else evt.iota(x, -1)


ROWS = {
    "without_the_largest": lambda x: torch.where(positions(x) == x.argmax(-1, keepdim=True), 0, x),
    "one_hot": lambda x: positions(x) == x.argmax(-1, keepdim=True),
    "expanded": lambda x: x.amin(-1, keepdim=True).expand_as(x),
    "softmax": lambda x: x.softmax(-1),
    "standardised": lambda x: (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True),
    "of_a_slice": lambda x: x / x[:, 1:4].abs().sum(-1, keepdim=True),
    "softmax_of_the_top": lambda x: x.topk(3).values.softmax(-1),
    "share_of_the_top": lambda x: x / x.exp().topk(4).values.sum(-1, keepdim=True),
    "chosen_by_another": lambda x: x.sigmoid().gather(-1, x.abs().topk(3).indices),
}


@pytest.mark.parametrize("n", [8, 60, 160])
@pytest.mark.parametrize("name", ROWS)
def test_a_short_row_feeds_back(name, n):
    x = np.random.default_rng(n).standard_normal((9, n), np.float32)
    for (actual,) in every_form(ROWS[name], x):
        np.testing.assert_allclose(actual, ROWS[name](torch.from_numpy(x)), 1e-5, 1e-6)


def test_each_group_of_a_wide_row_has_its_own():
    x = np.random.default_rng(0).integers(-9, 9, (5, 384)).astype(np.float32)
    wanted = stable_topk(x.reshape(-1, 128), 3)
    for form in every_form(lambda x: x.unflatten(-1, (-1, 128)).topk(3), x):
        for actual, each in zip(form, wanted, strict=True):
            np.testing.assert_array_equal(actual, each.reshape(5, 3, 3))


@pytest.mark.parametrize(
    ("n", "k", "target", "message"),
    [
        (257, 2, "sm90", r"unflatten.*256 on sm90"),
        (160, 2, "sm80", "up to 128 columns"),
        ("n", 2, "sm90", "topk needs the value of n"),
        (8, 9, "sm90", "1 to 8 of these 8 elements, not 9"),
        (64, 17, "sm90", "1 to 16 of these 64 elements, not 17"),
        (64, 0, "sm90", "not 0"),
    ],
)
def test_refusals(n, k, target, message):
    specs = evt.spec("bf16[m,k]"), evt.spec(f"bf16[{n},k].T")
    with pytest.raises(evt.Error, match=message):
        recipes.router.options(target=target).lower(*specs, k)
