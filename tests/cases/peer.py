"""The 29 cases with which CUTLASS tests its own generator of visitor trees, written for evt.

Each function is plain PyTorch, so the same one is traced and is its own reference. Inputs are
small integers, and results must be equal. The one exception is GELU.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F

import evt
from evt.api.kernel import plan_of
from evt.ir.dtypes import convert
from evt.ir.spec import Spec
from tests.cases.case import Case, leaves, sizes
from tests.cases.tensors import to_torch


def grid(rows, columns, k=128, l=3):
    return sizes(*product(rows, columns, [k]), l=l)


def aligned_to(count):
    return grid((count, 512 - 3 * count), (count, 512 - count))


_TARGETS = ("sm80", "sm90")
_AXES = (8, 488, 768), (8, 504, 768)
_FIXED = grid([512], [256], l=6)


@dataclass(eq=False)
class Peer(Case):
    a: object = "f16[l,m,k]"
    b: object = "f16[l,k,n]"
    sizes: tuple = grid(*_AXES)
    targets: tuple = _TARGETS
    tolerance: float = 0

    def epilogue(self, target):
        # Named after the function, so that cases of equal source share a build.
        return super().epilogue(target).options(name=self.function.__name__)

    def _array(self, name, spec, rng, sizes):
        shape = tuple(dim.evaluate(sizes) for dim in spec.shape)
        return convert(np.arange(-4, 5), spec.dtype)[rng.integers(9, size=shape, dtype=np.uint8)]

    def expected(self, inputs):
        """The function on PyTorch's tensors in float32, rounded once."""
        tensors = {
            name: to_torch(inputs[name]).float() if isinstance(spec, Spec) else spec
            for name, spec in self.specs.items()
        }
        results = self.function(tensors.pop("a") @ tensors.pop("b"), **tensors)
        types = (getattr(torch, dtype.numpy.name) for dtype in _result_types(self))
        rounded = tuple(x.to(to).numpy() for x, to in zip(leaves(results), types, strict=True))
        return rounded if len(rounded) > 1 else rounded[0]


@cache
def _result_types(case):
    return [x.spec.dtype for x in plan_of(case.kernel(case.targets[0])).graph.results]


def arith(acc, c, alpha, beta, gamma):
    return ((acc + c) * alpha - gamma) / beta


def multiply_add(x, y, z):
    return x * y + z


def func_call(acc, c, alpha, beta, gamma):
    return multiply_add(torch.relu(acc + alpha) + c, beta, gamma)


def func_call2(acc, c, alpha, beta):
    return torch.clamp(alpha * acc + beta * c, min=0)


def tanh(acc):
    return torch.tanh(acc)


def sigmoid(acc):
    return torch.sigmoid(acc)


def gelu(acc):
    return F.gelu(acc)


def exp(acc):
    return torch.exp(acc)


def permute_1(acc, c, alpha):
    f = alpha * acc
    return (f.mT + c.mT).mT, f


def permute_2(acc, c, alpha):
    f = alpha * acc
    return f.mT + c, f


def permute_3(acc, c, alpha):
    f = alpha * acc
    return f.permute(1, 0, 2) + c, f


def reshape(acc, e, alpha):
    return alpha * acc + e.reshape(512, 1)


def reshape2(acc, e, alpha):
    return (alpha * acc).unflatten(0, (2, 3)) + e


def load(acc, c, p, q):
    return acc + c + p + q


def reused_result(acc):
    d = acc
    return d, d + 1


def aux_store(acc, c, alpha):
    f = alpha * acc
    return f + c, f


def column_reduce(acc, c, alpha):
    f = alpha * acc
    return f + c, acc.amax(2, keepdim=True), f.amax((0, 2))[:, None]


def row_reduce(acc, c, alpha):
    f = alpha * acc
    return f + c, acc.amax(1, keepdim=True), f.amax((0, 1))


def scalar_reduce(acc, c, alpha):
    f = alpha * acc
    return f + c, acc.amax((1, 2), keepdim=True), f.amax().reshape(1)


def used_twice(acc):
    z = torch.relu(acc)
    return z, z + z


def no_lca(acc, bias):
    e = torch.relu(acc)
    _ = e + bias
    return (e + 2) + e


def mixed(acc, c, x, column, row, alpha, beta):
    f = alpha * acc + (beta * c + x)
    e = torch.relu(f + 1) + column + row
    batch = tuple(range(acc.ndim - 2))
    return e + f, f, f.amax((*batch, -2)), e.amax((*batch, -1))[:, None]


def _mixed(name, dtype="f16", align=None, batch="l,", **fields):
    def along_n(axes, dtype=dtype):
        return evt.spec(f"{dtype}[{axes}]", align)

    tile = along_n(f"{batch}m,n")
    vectors = {"column": f"{dtype}[m,1]", "row": along_n("n")}
    return Peer(
        name,
        mixed,
        {"c": tile, "x": tile, **vectors, "alpha": 1.0, "beta": 1.0},
        a=f"{dtype}[{batch}m,k]",
        b=along_n(f"{batch}k,n"),
        out=(tile, tile, along_n("n", "f32"), None),
        **fields,
    )


def _stream_k(name, batch, **config):
    # SM90's tiles are deeper than 32.
    return _mixed(
        name,
        batch=batch,
        sizes=grid(*_AXES, k=960),
        targets=("sm80",) if config else _TARGETS,
        configs={"sm80": {"stream_k": True, **config}, "sm90": {"stream_k": True}},
    )


_C = {"c": "f16[l,m,n]"}
_SCALARS = {"alpha": 1.5, "beta": 0.5, "gamma": 2.5}
_HALF, _TWICE = {"alpha": 0.5}, {"alpha": 2.0}
_TWO_STAGES = {"epilogue_stages": 2}
_PARTITION_K = {"tile": (128, 128, 64), "warps": (2, 2, 2), **_TWO_STAGES}
_SMALL_STEPS = {"tile": (128, 128, 32), "warps": (2, 2, 1), "stages": 3}

# Without `fast_math`, these three are within 2^-21 of the truth. At no integer is the truth that
# near a tie between two f16, which a test checks, so they too must be equal.
_PRECISE = {"options": {"fast_math": False}}
TRANSCENDENTAL = [
    Peer("04_tanh", tanh, **_PRECISE),
    Peer("05_sigmoid", sigmoid, **_PRECISE),
    Peer("07_exp", exp, **_PRECISE),
]
# From -4 to -6, `1 + erf` cancels, so PyTorch's f32 and evt's are each off by several f16 steps.
# evt's bound there, 2^-21 of x, is 3e-6: this share of the largest result, which is about 200.
_GELU = Peer("06_gelu", gelu, tolerance=2.0**-26, **_PRECISE)

CASES = [
    Peer("01_arith", arith, _C | _SCALARS),
    Peer("02_func_call", func_call, _C | _SCALARS),
    Peer("03_func_call2", func_call2, _C | {"alpha": 1.5, "beta": 0.5}),
    *TRANSCENDENTAL,
    _GELU,
    Peer("08_permute_1", permute_1, _C | _HALF),
    Peer("09_permute_2", permute_2, {"c": "f16[l,n,m]"} | _HALF),
    Peer("10_permute_3", permute_3, {"c": "f16[m,l,n]"} | _HALF),
    Peer("11_reshape", reshape, {"e": "f16[16,32]"} | _HALF, sizes=_FIXED),
    Peer("12_reshape2", reshape2, {"e": "f16[2,3,1,n]"} | _HALF, sizes=_FIXED),
    Peer("13_tensor_load", load, _C | {"p": "f16[m,n]", "q": "f32[l,m,n]"}),
    Peer("14_row_broadcast", load, _C | {"p": "f16[n]", "q": "f32[l,1,n]"}),
    Peer("15_column_broadcast", load, _C | {"p": "f16[m,1]", "q": "f32[l,m,1]"}),
    Peer("16_scalar_broadcast", load, _C | {"p": 0.5, "q": "f32[l,1,1]"}),
    Peer("17_reused_result", reused_result),  # CUTLASS's generator refuses this one.
    Peer("18_aux_store", aux_store, _C | _HALF),
    Peer("19_column_reduce", column_reduce, _C | _TWICE),
    Peer("20_row_reduce", row_reduce, _C | _TWICE),
    Peer("21_scalar_reduce", scalar_reduce, _C | _TWICE),
    Peer("22_used_twice", used_twice),
    Peer("23_no_lca", no_lca, {"bias": "f16[m,1]"}),
    _mixed("24_mixed"),
    _mixed("24_mixed_align_2", align=2, sizes=aligned_to(2), targets=("sm80",)),
    _mixed("24_mixed_align_4", align=4, sizes=aligned_to(4), targets=("sm80",)),
    _mixed(
        "25_mixed_float",
        "f32",
        align=1,
        sizes=aligned_to(2) + aligned_to(3) + aligned_to(4),
        options={"tf32": True},
    ),
    _mixed("26_mixed_two_stages", configs=dict.fromkeys(_TARGETS, _TWO_STAGES)),
    _mixed("27_mixed_partition_k", configs=dict.fromkeys(_TARGETS, _PARTITION_K)),
    _stream_k("28_mixed_stream_k", "l,"),
    _stream_k("28_mixed_stream_k_no_batch", ""),
    _stream_k("28_mixed_stream_k_3_stages", "l,", **_SMALL_STEPS),
    _stream_k("28_mixed_stream_k_3_stages_no_batch", "", **_SMALL_STEPS),
    _mixed("29_mixed_no_batch", batch=""),
]

BY_NAME = {case.name: case for case in CASES}
