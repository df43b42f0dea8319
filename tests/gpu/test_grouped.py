"""Grouped products: each layout and kind of operand, against offsets of every awkward kind."""

import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import evt
from tests.cases import on_targets
from tests.cases.case import Case
from tests.gpu.device import Guarded, to_device, to_host

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

SIZES = (7, 136, 72), (1, 8, 16), (300, 136, 200), (2003, 520, 72), (70, 72, 0), (0, 72, 72)
ROW_AXES = 0, 0, 1  # Of the results.


def experts(acc, bias):
    """A tile, a finisher's result, and a result whose unwritten rows are no tail."""
    y = acc + bias[evt.group(acc)]
    return y, y.sum(-1), y.T


def make_case(dtype, a="[m,k]", b="[l,n,k].T", *, is_swapped=False):
    depth = {"e4m3": 128, "i8": 128, "f32": 32}.get(dtype, 64)
    config = {"tile": (16 if is_swapped else 64, 64, depth), "swap_operands": is_swapped}
    orders = "".join("t" if x.endswith(".T") else "n" for x in (a, b))
    stored = "bf16" if dtype in ("e4m3", "i8") else dtype
    return Case(
        f"experts_{dtype}_{orders}_{'swapped' if is_swapped else 'straight'}",
        experts,
        {"bias": "f32[l,n]"},
        a=dtype + a,
        b=dtype + b,
        grouped=True,
        out=(None, None, evt.spec(f"{stored}[n,m]", align=1)),
        targets=("sm90",),
        options={"tf32": dtype == "f32"},
        configs={"sm90": config | {"schedule": "pingpong", "cluster": (1 if is_swapped else 2, 1)}},
    )


# Only 16-bit operands have a choice of order, and swapping needs an `a` contiguous along k.
KERNELS = [
    *(make_case("bf16", a, b) for a in ("[m,k]", "[k,m].T") for b in ("[l,n,k].T", "[l,k,n]")),
    *(make_case("bf16", b=b, is_swapped=True) for b in ("[l,n,k].T", "[l,k,n]")),
    *(make_case(x, is_swapped=y) for x in ("e4m3", "i8", "f32") for y in (False, True)),
]
# CuPy has no bf16, and JAX's arrays are row-major.
FOR_FRAMEWORKS = [make_case("f16", b="[l,k,n]")]


def awkward_offsets(m):
    third, half, most = m // 3, m // 2, 2**31 - 1
    return {
        "one row each": range(1, min(m, 70) + 1),
        "one group": [m],
        "ragged": sorted(min(x, m) for x in (1, 3, 12, 77, half | 1, m)),
        "empty groups": [0, 0, third, third, third, m, m],
        "short of the end": [third, half],
        "one row short": [third, max(m - 1, 0)],
        "all empty": [0, 0, 0],
        "no groups": [],
        "decreasing": [half, third, m],
        "decreasing at the end": [third, m, half],
        "negative": [-5, -1, half, m],
        "all negative": [-3, -1],
        "past the end": [half, m + 1, m + 1000],
        "extreme": [-most - 1, third, most],
        "extreme and decreasing": [most, -most - 1, most, half],
    }


def make_inputs(case, m, n, k, offsets):
    """Small whole numbers, so that every result is exact in every type."""
    rng, groups, dtype = np.random.default_rng(m), len(offsets), case.specs["a"].dtype.numpy
    return {
        "a": rng.integers(-1, 2, (m, k)).astype(dtype),
        "b": rng.integers(-1, 2, (groups, k, n)).astype(dtype),
        "offsets": np.array(offsets, np.int32),
        "bias": rng.integers(1, 50, (groups, n)).astype(np.float32),
    }


def padded(array, spec):
    """On the device, with each contiguous line padded to 16 bytes by values that would show."""
    lines = np.moveaxis(array, spec.unit_axis, -1)
    length = lines.shape[-1]
    shape = *lines.shape[:-1], length + -length % (16 // array.itemsize)
    memory = np.full(shape, 96, array.dtype)
    memory[..., :length] = lines
    return to_device(memory)[..., :length].movedim(-1, spec.unit_axis)


def on_device(case, inputs):
    return {
        name: padded(x, case.specs[name]) if name in ("a", "b") else to_device(x)
        for name, x in inputs.items()
    }


def expect(inputs):
    """The results, with NaN where no group writes, and the rows for which they are specified."""
    a, b = inputs["a"].astype(np.float32), inputs["b"].astype(np.float32)
    y, is_specified = np.full((len(a), b.shape[-1]), np.nan, np.float32), np.full(len(a), True)
    ends = inputs["offsets"].clip(0, len(a)).tolist()
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        y[start:end] = a[start:end] @ b[group] + inputs["bias"][group]
        is_specified[end:start] = False
    return (y, y.sum(-1), y.T), is_specified


def check(results, inputs, label, before=(0, 0, 0)):
    """`before` is what each result has to hold where nothing is written."""
    expected, is_specified = expect(inputs)
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        rows = partial(np.compress, is_specified, axis=ROW_AXES[index])
        wanted = np.where(np.isnan(wanted), np.asarray(before[index], np.float32), wanted)
        message = f"result {index}, {label}"
        np.testing.assert_array_equal(rows(result.astype(np.float32)), rows(wanted), message)


@on_targets(KERNELS)
def test_any_offsets_give_the_right_rows_and_touch_no_others(case, target):
    from evt.torch.fast_path import execute

    executable, stored = case.kernel(target)._function.trace.executable, case.out[2].dtype.numpy
    for m, n, k in SIZES:
        likes = np.empty((m, n), stored), np.empty(m, np.float32), np.empty((n, m), stored)
        for name, offsets in awkward_offsets(m).items():
            inputs = make_inputs(case, m, n, k, offsets)
            tensors = on_device(case, inputs)
            # `fresh` has results that are poisoned and guarded pass for ones that evt allocates.
            for is_new in False, True:
                guarded = [Guarded(like, None, is_zeroed=False) for like in likes]
                out = tuple(x.tensor for x in guarded)
                before = (0, 0, 0) if is_new else list(map(np.copy, map(to_host, out, likes)))
                execute(executable, list(tensors.values()), out, frozenset(range(3 * is_new)))
                label = f"{name} at {m, n, k}, {'new' if is_new else 'given'}"
                check(list(map(to_host, out, likes)), inputs, label, before)
                for each in guarded:
                    each.assert_bands_untouched()


def sums_by_group(acc, bias):
    group = evt.group(acc)
    return bias.index_add(0, group, acc), bias[:, 0].index_add(0, group, acc.sum(-1))


@on_targets(replace(x, name=f"sums_of_{x.name}", function=sums_by_group, out=None) for x in KERNELS)
def test_any_offsets_give_the_sums_of_each_group(case, target):
    model = model_of(case, target)
    for m, n, k in SIZES:
        for name, offsets in awkward_offsets(m).items():
            inputs = make_inputs(case, m, n, k, offsets)
            sums, totals = map(from_torch, model(*on_device(case, inputs).values()))
            (y, *_), is_specified = expect(inputs)
            ends = inputs["offsets"].clip(0, m).tolist()
            for group, rows in enumerate(map(slice, [0, *ends], ends)):
                if is_specified[rows].all():
                    bias, label = inputs["bias"][group], f"group {group}, {name} at {m, n, k}"
                    wanted = (y[rows] - bias).sum(0)
                    np.testing.assert_array_equal(sums[group], bias + wanted, label)
                    np.testing.assert_array_equal(totals[group], bias[0] + wanted.sum(), label)


def check_new_results(case, call, convert, to_numpy):
    """Each call that covers all rows leaves its values in the memory that the next one gets."""
    for offsets in [100, 300], [5, 131], [100, 300], [0, 0], [100, 300], [299, 299]:
        inputs = make_inputs(case, 300, 136, 72, offsets)
        results = list(map(to_numpy, call(*map(convert, inputs.values()))))
        check(results, inputs, f"offsets {offsets}")


def model_of(case, target):
    kernel = case.kernel(target)
    return lambda a, b, offsets, bias: kernel(a, evt.grouped(b, offsets), bias)


def from_torch(tensor):
    return tensor.cpu().numpy()


@on_targets(FOR_FRAMEWORKS)
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_torch_gets_zeros(case, target, is_compiled):
    model = model_of(case, target)
    call = torch.compile(model, fullgraph=True) if is_compiled else model
    check_new_results(case, call, to_device, from_torch)


@on_targets(FOR_FRAMEWORKS)
def test_a_cuda_graph_follows_the_last_offset(case, target):
    model, inputs = model_of(case, target), make_inputs(case, 300, 136, 72, [100, 300])
    tensors = on_device(case, inputs)
    model(*tensors.values())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = model(*tensors.values())
    for offsets in [100, 300], [5, 131], [0, 0]:
        inputs["offsets"] = np.array(offsets, np.int32)
        tensors["offsets"].copy_(to_device(inputs["offsets"]))
        graph.replay()
        check(list(map(from_torch, results)), inputs, f"offsets {offsets}")


@on_targets(FOR_FRAMEWORKS)
def test_cupy_gets_zeros(case, target):
    cupy = pytest.importorskip("cupy")
    check_new_results(case, model_of(case, target), cupy.asarray, cupy.asnumpy)


@on_targets(FOR_FRAMEWORKS)
@pytest.mark.parametrize("is_jitted", [False, True], ids=["eager", "jit"])
def test_jax_gets_zeros(case, target, is_jitted):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA plugin")
    model = model_of(case, target)
    check_new_results(case, jax.jit(model) if is_jitted else model, jax.numpy.asarray, np.array)
