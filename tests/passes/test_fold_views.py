"""Views that people write are accepted and right, and those that cannot be are refused well."""

import numpy as np
import pytest

import evt
from evt.ir.errors import FusionError, ShapeError
from tests.cases.case import leaves
from tests.cases.views import rotate
from tests.passes.emulator import emulate
from tests.passes.lowering import accesses, graph_of, lower


def operands(m, n, batch=()):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-3, 4, (*batch, m, 8)), rng.integers(-3, 4, (n, 8))
    return a.astype(np.float16), b.astype(np.float16).T


def assert_lowers(function, a, b, *arguments, specs=None, target="sm90"):
    epilogue = evt.epilogue(function, out_dtype=evt.f32, target=target)
    kernel = epilogue.lower(*(specs or (a, b, *arguments)))
    expected = leaves(epilogue.reference(a, b, *arguments))
    for actual, wanted in zip(emulate(graph_of(kernel), a, b, arguments), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6)


def gate(x):
    return x[..., 0::2] * x[..., 1::2]


def heads(x):
    return x.unflatten(-1, (-1, 32))


def norm(x):
    return x * evt.rsqrt((x * x).mean(-1, keepdim=True) + 1)


def rope(x):
    return rotate(x, 0.5, 0.25)


def softmax(x):
    exponentials = evt.exp(x - x.amax(-1, keepdim=True))
    return exponentials / exponentials.sum(-1, keepdim=True)


def unbound_pairs(acc):
    left, right = acc.unflatten(-1, (-1, 2)).unbind(-1)
    return left * right


def qkv(q, k, v):
    return rope(norm(heads(q))), rope(norm(heads(k))), v


ACCEPTED = {
    "unbound pairs": unbound_pairs,
    "pairs after a reshape": lambda acc: gate(acc.reshape(-1, 3, 64)),
    "pairs of all elements": lambda acc: gate(acc.flatten()),
    "pairs after a slice": lambda acc: (gate(acc[..., 64:]), gate(acc[..., :-64])),
    "pairs of halves": lambda acc: [gate(half) for half in acc.chunk(2, -1)],
    "qkv by offsets": lambda acc: qkv(acc[..., :64], acc[..., 64:96], acc[..., 96:]),
    "qkv by chunks": lambda acc: qkv(*acc.chunk(3, -1)),
    "qkv by an axis": lambda acc: qkv(*acc.unflatten(-1, (3, -1)).unbind(-2)),
    "one head": lambda acc: norm(acc[..., 128:192]),
    "softmax over groups": lambda acc: softmax(heads(acc)).flatten(-2),
    "softmax over reshaped rows": lambda acc: softmax(acc.reshape(-1, 64)),
    "a reduction over one element": lambda acc: acc - acc[..., None].amax(-1) * 2,
    "pairs of column sums": lambda acc: evt.stack(
        [acc[..., 0::2].sum(-2), acc[..., 1::2].sum(-2)], -1
    ),
}


@pytest.mark.parametrize("sizes", ["examples", "symbols", "fixed", "one row", "batch"])
@pytest.mark.parametrize("name", ACCEPTED)
def test_accepts(name, sizes):
    specs = {"symbols": ("f16[m,k]", "f16[n,k].T"), "fixed": ("f16[6,8]", "f16[192,8].T")}
    a, b = operands(1 if sizes == "one row" else 6, 192, (2,) * (sizes == "batch"))
    assert_lowers(ACCEPTED[name], a, b, specs=list(map(evt.spec, specs.get(sizes, ()))))


def test_short_rows_of_a_fixed_length_feed_back():
    assert_lowers(softmax, *operands(5, 64), specs=(evt.spec("f16[m,k]"), evt.spec("f16[64,k].T")))


@pytest.mark.parametrize("target", ["sm80", "sm90"])
@pytest.mark.parametrize(
    ("function", "m", "n"),
    [
        (lambda acc: evt.pad(acc, (32, 8), 1.0), 5, 40),
        (lambda acc: evt.pad(acc, (0, 3), 1.0), 5, 5),
        (lambda acc: evt.pad(acc, (0, 0, 128, 8), 1.0), 136, 32),
        (lambda acc: evt.stack([acc, -acc], 1).flatten(1)[:, None], 5, 12),
    ],
)
def test_no_store_spills_into_another_part_of_its_result(function, m, n, target):
    assert_lowers(function, *operands(m, n), target=target)


def test_a_stack_of_whole_tiles_keeps_tma():
    assert set(accesses(lambda acc: evt.stack([acc, -acc]))[1]) == {"d", "box"}


@pytest.mark.parametrize("shape", [(16,), (5, 16)])
def test_each_column_can_look_up_its_own_entry(shape):
    indices = np.random.default_rng(0).integers(-1, 9, shape).astype(np.int32)
    table = np.arange(8, dtype=np.float32)
    assert_lowers(lambda acc, t, i: acc + t[i], *operands(5, 16), table, indices)


def test_the_last_of_an_odd_number_of_columns_has_no_partner():
    def twice(acc, stop=None):
        return evt.stack([acc[:, :stop:2], -acc[:, :stop:2]], -1)

    assert_lowers(lambda acc: twice(acc), *operands(3, 5))
    kernel = lower(lambda acc: twice(acc, 7), a="f16[m,k]", b="f16[n,k].T")
    with pytest.raises(ShapeError, match="n must be at least 8"):
        kernel.reference(*operands(3, 7))


def test_a_result_of_arrays_that_never_meet_the_product():
    skip, bias = np.ones((5, 16), np.float32), np.ones(16, np.float32)
    assert_lowers(lambda acc, x, y: (acc, x * 2, y + 1), *operands(5, 16), skip, bias)


def test_sizes_that_only_a_guard_makes_equal():
    other = np.ones((5, 4, 4), np.float32)
    assert_lowers(lambda acc, x: acc + x.flatten(1), *operands(5, 16), other)


def thirds(acc):
    x, y, z = acc.chunk(3, -1)
    return x * y * z


def shuffled(x):
    for _ in range(40):
        x = x.reshape(-1, 6).T
    return x


def doubled(acc):
    for _ in range(40):
        acc = evt.stack([acc, acc])
    return acc


@pytest.mark.parametrize(
    ("function", "advice", "line"),
    [
        (softmax, "apply it in the next kernel", "x - x.amax"),
        (lambda acc: acc + acc.T, "another tile", "acc + acc.T"),
        (thirds, r"acc\[..., 0::2\] \* acc\[..., 1::2\]", "x * y * z"),
        (lambda acc: acc[0::2] * acc[1::2], "another tile", "acc[0::2]"),
        (lambda acc: acc.unflatten(-1, (-1, 96)).amax(-1), "are 2, 4, 8, .*, 256", "96"),
        (lambda acc: heads(acc[:, 16:-16]).amax(-1), "aligned groups", "amax"),
        (lambda acc: acc.unflatten(0, (-1, 4)).sum(0), "parts of several tiles", "sum(0)"),
        (lambda acc: acc[2:-2].unflatten(0, (-1, 4)).sum(1), "aligned blocks", "sum(1)"),
        (lambda acc: softmax(acc.unflatten(0, (-1, 4)).mT), "cannot feed back", "x - x.amax"),
        (lambda acc: acc[None].expand(2, -1, -1), "repeat", "expand"),
        (shuffled, "too intricate", "reshape"),
        (doubled, "over 128 parts", "stack"),
    ],
)
def test_refuses_at_the_users_line(function, advice, line):
    with pytest.raises(FusionError, match=advice) as caught:
        evt.epilogue(function).lower(*operands(384, 384))
    assert caught.value.location.file == __file__
    assert line in str(caught.value).splitlines()[-1]


def test_a_transpose_is_refused_for_its_tiles_at_symbolic_sizes_too():
    a, b = evt.spec("bf16[m,k]"), evt.spec("bf16[n,k].T")
    with pytest.raises(FusionError, match=r"another tile.*second kernel") as caught:
        evt.epilogue(lambda acc: acc + evt.relu(acc).T).lower(a, b)
    assert caught.value.location.file == __file__
    with pytest.raises(evt.Error, match="do not broadcast"):
        evt.epilogue(lambda acc, x: acc + x.T).lower(a, b, evt.spec("f32[m,n]"))


def test_a_vector_beside_a_slice_is_still_read_as_a_vector():
    def chosen(acc, labels, scale):
        part = acc[:, :100]
        return (part * scale[:, None]).gather(1, labels[:, None])

    loads, _ = accesses(chosen, "i64[m]", "f32[m]")
    assert loads == {"labels": "column", "scale": "column"}
