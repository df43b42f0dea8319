"""Whole calls on PyTorch's tensors, with the host standing in for the device."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import evt
from tests.api.host_device import STREAM, WORKSPACE_SIZE

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("device")

CONFIG = {"tile": (128, 128, 64), "schedule": "pingpong", "cluster": (1, 1)}


def whole(*shape, dtype=torch.float16):
    """Small whole numbers, on which all arithmetic here is exact."""
    generator = torch.Generator().manual_seed(hash(shape) % 1000)
    return torch.randint(-2, 3, shape, generator=generator).to(dtype)


def operands(m=5, n=16, k=8):
    return whole(m, k), whole(n, k).T


def same(actual, expected):
    return actual.shape == expected.shape and torch.equal(actual.float(), expected.float())


def block(acc, bias, residual, alpha=2.0):
    y = alpha * acc + bias + residual
    return y, y.sum(dim=-1)


def test_results_are_right_on_the_first_call_and_on_later_ones(device):
    fused = evt.epilogue(block)
    a, b = operands()
    for alpha in (1.0, 3.0, -2.0):
        bias, residual = whole(16) * alpha, whole(5, 16) + alpha
        y, total = fused(a, b, bias, residual, alpha)
        expected = alpha * (a @ b) + bias + residual
        assert same(y, expected) and same(total, expected.float().sum(-1))
        assert (y.dtype, total.dtype) == (torch.float16, torch.float32)
    assert len(device.builds) == 1
    assert all(x.stream == STREAM and x.workspace for x in device.launches)
    assert device.launches[-1].size == WORKSPACE_SIZE


def test_keywords_and_defaults_reach_their_parameters():
    fused = evt.epilogue(block)
    (a, b), first, second = operands(), whole(5, 16), whole(5, 16) * 2
    for _ in range(2):
        assert same(fused(a, b, residual=first, bias=second)[0], 2 * (a @ b) + first + second)
        assert same(fused(a, b, first, alpha=5, residual=first)[0], 5 * (a @ b) + 2 * first)


def test_one_tensor_in_two_places_does_not_tie_them_for_later_calls():
    fused = evt.epilogue(lambda acc, x, y, p, q: acc + p * x - q * y)
    (a, b), x = operands(), whole(16)
    fused(a, b, x, x, 1.0, 1.0)
    assert same(fused(a, b, x, 2 * x, 5.0, 1.0), a @ b + 3 * x)


@pytest.mark.parametrize("sizes", [(5, 1, 130, 0), (1, 7), (16, 3)])
def test_a_new_m_needs_no_new_trace_or_build(device, sizes):
    traces = []

    @evt.epilogue(config=CONFIG)
    def scaled(acc, scale, bias):
        traces.append(None)
        return acc * scale + bias, acc.sum(dim=-1)

    for m in sizes:
        (a, b), scale, bias = operands(m), whole(m, 1, dtype=torch.float32), whole(16)
        y, total = scaled(a, b, scale, bias)
        assert same(y, a @ b * scale + bias) and same(total, (a @ b).sum(-1))
    assert len(traces) == len(device.builds) == 1


def test_zero_k_gives_the_epilogue_of_zeros_from_the_same_kernel(device):
    fused = evt.epilogue(lambda acc, bias: acc + bias, config=CONFIG)
    fused(*operands(), whole(16))
    assert same(fused(*operands(k=0), whole(16)), whole(16).expand(5, 16))
    assert len(device.builds) == 1


def test_a_scale_that_broadcast_in_one_call_may_be_a_vector_in_the_next():
    fused = evt.epilogue(lambda acc, scale: acc * scale)
    a, b = operands()
    for shape in ((1, 1), (5, 1), (1, 16), (5, 16), (1, 1)):
        assert same(fused(a, b, whole(*shape)), a @ b * whole(*shape))


@pytest.mark.parametrize("n", [16, 13])
def test_layouts_come_from_the_tensors(n):
    fused = evt.epilogue(lambda acc, x: acc + x)
    a, b = operands(n=n)
    for x in (
        whole(n, 5).T,
        whole(5, 2 * n)[:, ::2],
        whole(5, 40)[:, 1 : n + 1],
        whole(n).expand(5, n),
    ):
        assert same(fused(a, b, x), a @ b + x)


def test_a_batch_shares_one_weight(device):
    a, b = whole(3, 5, 8), whole(16, 8).T
    assert same(evt.epilogue(lambda acc: evt.relu(acc))(a, b), (a @ b).relu())
    assert len(device.launches) == 1


def test_constants_select_their_own_traces():
    @evt.epilogue
    def power(acc, times: evt.Constexpr, act=None):
        return (act or (lambda x: x))(acc * times)

    a, b = operands()
    for times in (1, 2, 1, 0.5, 2):
        assert same(power(a, b, times), a @ b * times)
        assert same(power(a, b, times, act=evt.relu), (a @ b * times).relu())


def test_an_integer_beyond_i32_is_not_cut_off():
    fused = evt.epilogue(lambda acc, big: acc.to(evt.i64) + big)
    a, b = operands()
    for big in (1, -(2**31), 2**31, 2**40, 2):
        assert torch.equal(fused(a, b, big), (a @ b).long() + big)
    with pytest.raises(evt.Error, match="does not fit i64"):
        fused(a, b, 2**63)


def test_a_changed_closure_traces_again_but_a_kernel_is_a_snapshot():
    gain = 2.0
    fused = evt.epilogue(lambda acc: acc * gain)
    a, b = operands()
    kernel = fused.lower(a, b)
    assert same(fused(a, b), 2 * a @ b) and same(fused(a, b), 2 * a @ b)
    gain = 3.0
    assert same(fused(a, b), 3 * a @ b)
    assert same(kernel(a, b), 2 * a @ b)


def test_what_cannot_be_watched_is_traced_once_a_call_and_built_once_a_value(device):
    gains = iter([2.0, 2.0, 3.0, 2.0, 3.0, 4.0])
    fused = evt.epilogue(lambda acc, bias: acc * next(gains) + bias * bias)
    (a, b), bias = operands(), whole(16)
    for gain in (2, 2, 3, 2):
        assert same(fused(a, b, bias), gain * a @ b + bias * bias)
    assert len(device.builds) == 2
    for gain in (3, 4):
        y = fused(a.requires_grad_(), b, bias)
        assert same(y, gain * a @ b + bias * bias)
        assert same(torch.autograd.grad(y.sum(), a)[0], gain * b.sum(1).expand(5, 8))


def test_a_keyword_default_that_is_edited_in_place_is_read_again():
    def scaled(acc, *, gain=2.0):
        return acc * gain

    fused, (a, b) = evt.epilogue(scaled), operands()
    twice(lambda: fused(a, b))
    scaled.__kwdefaults__["gain"] = 3.0
    assert same(fused(a, b), 3 * a @ b)


@dataclass
class Quant:
    scale: object
    shift: float


class Pair(NamedTuple):
    y: object
    top: object


def test_containers_nest_in_arguments_results_and_out():
    fused = evt.epilogue(lambda acc, q: {"p": Pair(acc * q.scale + q.shift, acc.amax(dim=0))})
    (a, b), y = operands(), torch.empty(5, 16, dtype=torch.float16)
    for shift in (1.0, 4.0):
        result = fused(a, b, Quant(whole(16), shift), out={"p": Pair(y, None)})["p"]
        assert result.y is y and same(y, a @ b * whole(16) + shift)
        assert same(result.top, (a @ b).amax(0))


def twice(call):
    """The result of the second call, which must not take the general way."""
    call()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("evt.torch.eager.call", None)
        return call()


class Boxed:
    def __init__(self, scale, shift):
        self.scale, self.shift = scale, shift


evt.register_pytree_node(
    Boxed, lambda x: ([x.scale], [x.shift]), lambda shift, scale: Boxed(*scale, *shift)
)

NESTINGS = {
    "tuple": (lambda x, y: (x, [y]), lambda q: (q[0], q[1][0])),
    "named tuple": (Pair, lambda q: q),
    "dict": (lambda x, y: {"x": x, 1: {"y": y}}, lambda q: (q["x"], q[1]["y"])),
    "dataclass": (Quant, lambda q: (q.scale, q.shift)),
    "namespace": (lambda x, y: SimpleNamespace(x=x, y=y), lambda q: (q.x, q.y)),
    "registered": (Boxed, lambda q: (q.scale, q.shift)),
}


@pytest.mark.parametrize(("pack", "unpack"), NESTINGS.values(), ids=NESTINGS)
def test_a_repeated_call_is_short_and_right_for_any_nesting(pack, unpack):
    @evt.epilogue
    def fused(acc, *rest, q):
        scale, shift = unpack(q)
        return {"y": acc * scale + shift + sum(rest), "rest": [acc, None]}

    (a, b), y = operands(), whole(5, 16)
    for scale, shift in ((whole(16), 1.0), (whole(16) + 1, 2.0), (whole(5, 1), 3), (y + 1, True)):
        for out in (None, {"rest": None, "y": y}, {"y": y, "rest": (y + 1, None)}):
            result = twice(partial(fused, a, b, 1, scale, q=pack(scale, shift), out=out))
            assert same(result["y"], a @ b * scale + shift + 1 + scale)
            assert same(result["rest"][0], a @ b)


def test_a_repeated_grouped_call_is_short_and_follows_its_offsets():
    fused, a, b = evt.epilogue(lambda acc: acc + 1), whole(6, 8), whole(2, 16, 8).mT
    for end in (1, 4):
        ends = torch.tensor([end, 6], dtype=torch.int32)
        y = twice(partial(fused, a, evt.grouped(b, ends)))
        assert same(y, torch.cat([a[:end] @ b[0], a[end:] @ b[1]]) + 1)


def test_offsets_that_are_not_contiguous_are_refused_even_after_a_call_with_others():
    fused, a, b = evt.epilogue(lambda acc: acc + 1), whole(6, 8), whole(2, 16, 8).mT
    ends = torch.tensor([1, 3, 6, 6], dtype=torch.int32)
    twice(partial(fused, a, evt.grouped(b, ends[1:3])))
    with pytest.raises(evt.Error, match=r"`offsets` has .* must be contiguous"):
        fused(a, evt.grouped(b, ends[::2]))


def test_an_integer_sum_goes_into_an_i32_out_where_the_caller_gives_one():
    fused = evt.epilogue(lambda acc: acc.sum(-1))
    a, b = whole(5, 16, dtype=torch.int8), whole(16, 16, dtype=torch.int8).T
    expected, out = (a.long() @ b.long()).sum(-1), torch.zeros(5, dtype=torch.int32)
    assert twice(partial(fused, a, b)).dtype == torch.int64
    assert twice(partial(fused, a, b, out=out)) is out and same(out, expected)

    narrow = fused.lower(a, b, out=out)(a, b)
    assert narrow.dtype == torch.int32 and same(narrow, expected)
    with pytest.raises(evt.Error, match="is i32, but the function's result is i64"):
        fused.lower(a, b)(a, b, out=out)


def test_a_shortcut_serves_no_call_that_the_function_can_tell_apart():
    @evt.epilogue
    def fused(acc, fixed: evt.Constexpr, table, **named):
        first = next(iter(table.values())) - next(iter(named.values()))
        return acc + first + len(repr(fixed)) + len(repr(list(table)))

    a, b = operands()
    constants = 1, 1.0, True, 0.0, -0.0, (1,), (1.0,), "1", None
    tables = {"p": 1, "q": 2}, {"q": 2, "p": 1}, {1: 3}, {1.0: 3}, {True: 3}
    calls = [(x, tables[0], {"u": 1}) for x in constants] + [(1, x, {"u": 1}) for x in tables]
    calls += [(1, tables[0], named) for named in ({"u": 1, "v": 2}, {"v": 2, "u": 1})]
    for fixed, table, named in calls * 2:
        expected = fused.__wrapped__(a @ b, fixed, table, **named)
        assert same(fused(a, b, fixed, table, **named), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_what_is_refused_at_first_is_refused_after_good_calls():
    fused = evt.epilogue(lambda acc, q: acc + q[0])
    (a, b), freed = operands(), whole(16)
    freed.untyped_storage().resize_(0)
    twice(lambda: fused(a, b, [whole(16)]))
    for bad, problem in (
        (freed, "no memory"),
        (torch._neg_view(whole(16)), "negated lazily"),
        (whole(16).to_sparse(), "dense tensor"),
        (whole(16).double(), "float64"),
        (object(), "no tensor"),
    ):
        with pytest.raises(evt.Error, match=problem):
            fused(a, b, [bad])
    with torch.autograd.forward_ad.dual_level():
        fused(a, b, [whole(16)])
        with pytest.raises(evt.Error, match="dual tensor"):
            fused(a, b, [torch.autograd.forward_ad.make_dual(whole(16), whole(16))])


def test_an_adapter_applies_from_the_call_after_it_is_registered():
    @dataclass
    class Late:
        scale: object

    fused, (a, b) = evt.epilogue(lambda acc, q: acc * q.scale), operands()
    twice(lambda: fused(a, b, Late(2.0)))
    evt.register_adapter(Late)(lambda late: Quant(-late.scale, 0.0))
    assert same(fused(a, b, Late(2.0)), -2 * a @ b)


def test_out_is_returned_and_its_version_counts_the_write():
    fused = evt.epilogue(block)
    out = torch.empty(5, 16, dtype=torch.float16), torch.empty(5)
    for _ in range(3):
        versions = [x._version for x in out]
        assert fused(*operands(), whole(16), whole(5, 16), out=out) is out
        assert all(x._version > before for x, before in zip(out, versions, strict=True))
        y, total = fused(*operands(), whole(16), whole(5, 16), out=(None, out[1]))
        assert total is out[1] and same(y, out[0])


def test_a_result_may_replace_the_residual():
    fused = evt.epilogue(block)
    (a, b), bias, residual = operands(), whole(16), whole(5, 16)
    for steps in (1, 2):
        fused(a, b, bias, residual, 1.0, out=(residual, None))
        assert same(residual, whole(5, 16) + steps * (a @ b + bias))


def test_unsafe_overlaps_are_refused_also_after_safe_calls():
    fused = evt.epilogue(lambda acc, x: acc + x)
    a, b, memory = whole(8, 8), whole(8, 8).T, whole(32, 8)
    for _ in range(2):
        fused(a, b, memory[:8], out=memory[8:16])
    with pytest.raises(evt.Error, match="`out` overlaps `x`"):
        fused(a, b, memory[:8], out=memory[1:9])
    with pytest.raises(evt.Error, match="`out` overlaps `a`"):
        fused(a, b, memory[:8], out=a)
    with pytest.raises(evt.Error, match="`out` overlaps `x`"):
        evt.epilogue(lambda acc, x: acc + x.T)(a, b, memory[:8], out=memory[:8])
    with pytest.raises(evt.Error, match="not expanded"):
        fused(a, b, memory[:8], out=whole(8).expand(8, 8))


def test_results_may_be_column_slices_of_one_buffer():
    fused = evt.epilogue(lambda acc: (acc, acc + 1, acc + 2))
    (a, b), qkv = operands(), torch.empty(5, 48, dtype=torch.float16)
    fused(a, b, out=qkv.split(16, dim=1))
    assert same(qkv, torch.cat([a @ b + i for i in range(3)], dim=1))
    with pytest.raises(evt.Error, match=r"`out\[1\]` overlaps `out\[0\]`"):
        fused(a, b, out=(qkv[:, :16], qkv[:, 8:24], qkv[:, 32:]))


def test_a_scatter_keeps_the_other_rows_of_out_and_zeroes_those_of_a_new_result():
    fused = evt.epilogue(lambda acc, cache, rows: evt.scatter(acc, rows, cache.shape[0]))
    (a, b), cache, rows = operands(m=2), whole(6, 16), torch.tensor([4, 1], dtype=torch.int32)
    assert same(fused(a, b, cache, rows), torch.zeros_like(cache).index_put((rows,), a @ b))
    fused(a, b, cache, rows, out=cache)
    assert same(cache, whole(6, 16).index_put((rows,), a @ b))


def test_a_gradient_is_never_dropped_silently():
    fused = evt.epilogue(lambda acc, bias: acc + bias)
    (a, b), bias = operands(), torch.nn.Parameter(whole(16))
    with torch.no_grad():
        assert same(fused(a, b, bias), a @ b + bias) and same(fused(a, b, bias), a @ b + bias)
    assert fused(a, b, bias).requires_grad
    with pytest.raises(evt.Error, match="`out` requires grad"):
        fused(a, b, whole(16), out=whole(5, 16).requires_grad_())


def test_bad_arguments_are_named():
    fused = evt.epilogue(lambda acc, bias: acc + bias)
    a, b = operands()
    with pytest.raises(evt.Error, match="`bias` is not on a GPU"):
        fused(a, b, np.zeros(16, np.float32))
    with pytest.raises(evt.Error, match="`bias` is a spec"):
        fused(a, b, evt.spec("f16[n]"))
    with pytest.raises(evt.Error, match=r"`out` is f32.*out_dtype"):
        fused(a, b, whole(16), out=torch.empty(5, 16))
    with pytest.raises(evt.Error, match=r"`out` has shape \[4, 16\], but must be \[m, n\]"):
        fused(a, b, whole(16), out=whole(4, 16))


def test_the_card_decides_target_and_architecture(device):
    fused = evt.epilogue(lambda acc: acc)
    fused(*operands())
    fused.options(target="sm80")(*operands())
    assert [plan.target.name for plan, _ in device.builds] == ["sm90", "sm80"]
    assert device.builds[0][1] == "90a"
    device.capability = 80
    with pytest.raises(evt.Error, match=r"target sm90.*device 0 has 8\.0"):
        fused.options(target="sm90")(*operands())


@pytest.mark.parametrize(
    ("card", "dtype", "built"),
    [
        (88, torch.float16, ("sm80", "88")),
        (110, torch.float16, ("sm89", "110")),
        (100, torch.int8, ("sm100", "100a")),
        (103, torch.float16, ("sm100", "103a")),
        (103, torch.int8, ("sm89", "103")),
    ],
)
def test_a_card_gets_only_instructions_that_it_has(device, card, dtype, built):
    device.capability = card
    evt.epilogue(lambda acc: acc)(whole(5, 32, dtype=dtype), whole(16, 32, dtype=dtype).T)
    assert [(plan.target.name, code) for plan, code in device.builds] == [built]


def test_an_old_driver_is_refused_before_anything_is_built(device):
    device.cuda_release = (11, 8)
    with pytest.raises(evt.Error, match="update the driver"):
        evt.epilogue(lambda acc: acc)(*operands())
    assert device.builds == []


def test_a_kernel_takes_flexible_and_optional_arguments(device):
    fused = evt.epilogue(lambda acc, scale, bias: acc * scale + bias)
    specs = "f16[m,k]", "f16[n,k].T", "f32[m|1,1]", "f16[n] or 0"
    kernel = fused.lower(*map(evt.spec, specs))
    a, b = operands()
    for _ in range(2):
        for shape in ((5, 1), (1, 1), (1,), ()):
            scale = whole(*shape, dtype=torch.float32) + 3
            assert same(kernel(a, b, scale, whole(16)), a @ b * scale + whole(16))
            assert same(kernel(a, b, scale, None), a @ b * scale)
    assert len(device.builds) == 1


def test_a_kernel_refuses_another_memory_order():
    kernel = evt.epilogue(lambda acc: acc).lower(evt.spec("f16[m,k]"), evt.spec("f16[n,k].T"))
    a, b = operands()
    with pytest.raises(evt.Error, match=r"`b` has strides \(16, 1\)"):
        kernel(a, b.contiguous())
    with pytest.raises(evt.Error, match="`out` has strides"):
        kernel(a, b, out=whole(16, 5).T)


class Layer(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    @evt.epilogue
    def scaled(self, acc):
        return acc * self.gain


def test_a_method_follows_its_instance_and_does_not_keep_it_alive(device):
    (a, b), first, second = operands(), Layer(2.0), Layer(3.0)
    assert same(first.scaled(a, b), 2 * a @ b) and same(second.scaled(a, b), 3 * a @ b)
    first.scaled(a, b)
    assert len(device.builds) == 2
    first.gain = 4.0
    assert same(first.scaled(a, b), 4 * a @ b)
    twin = copy.deepcopy(first)
    twin.gain = 5.0
    assert same(twin.scaled(a, b), 5 * a @ b) and same(first.scaled(a, b), 4 * a @ b)
    reference = weakref.ref(first)
    del first
    gc.collect()
    assert reference() is None


def test_threads_share_an_epilogue():
    fused = evt.epilogue(lambda acc, alpha: acc * alpha)

    def is_right(m):
        a, b = operands(m % 5 + 1)
        return same(fused(a, b, float(m)), a @ b * m)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(20)))
