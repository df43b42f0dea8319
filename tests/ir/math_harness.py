"""Every spelling in the op table, and every conversion, as one C++ file with NumPy's answers."""

import ctypes
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evt.ir import dtypes
from evt.ir.dtypes import DType, Kind, boolean, convert, f32, i32, i64
from evt.ir.ops import OPS, UNDERFLOW, Bound, Typing

HEADER = Path(__file__).parents[2] / "cutlass_library" / "evt" / "ops" / "math.hpp"
CPP_TYPES = {boolean: "bool", i32: "int32_t", i64: "int64_t", f32: "float"}

# NumPy itself gives either zero for the maximum of 0.0 and -0.0.
EITHER_ZERO = ("maximum", "minimum", "relu")


class Case(NamedTuple):
    name: str
    operands: tuple[DType, ...]
    result: DType
    cpp: str
    meaning: Callable
    bound: Bound | None = None

    def __str__(self):
        return f"{self.name}-{self.operands[-1]}"


def op_cases():
    for op, dtype in itertools.product(OPS.values(), CPP_TYPES):
        if op.typing in (Typing.BITS, Typing.INTEGER) and dtype is f32:
            continue
        operands = op.operand_types([dtype] * op.arity)
        if operands[-1] is not dtype:
            continue
        case = partial(Case, operands=operands, result=op.result_type(operands), meaning=op.numpy)
        exact, fast = op.spelling(dtype, False), op.spelling(dtype, True)
        yield case(op.name, cpp=exact, bound=op.error if dtype is f32 else None)
        if fast != exact:
            yield case(f"fast_{op.name}", cpp=fast, bound=op.fast_error)


def conversion_cases():
    for target in dtypes.DTYPES:
        if target in (f32, boolean):
            continue
        for source in CPP_TYPES:
            cpp = f"evt::to_{target}({{0}})"
            yield Case(f"to_{target}", (source,), target.wide, cpp, partial(convert, dtype=target))


CASES = [
    *op_cases(),
    *conversion_cases(),
    Case(
        "constants",
        (boolean,),
        f32,
        "{0} ? -evt::kInf : evt::kNaN",
        lambda x: np.where(x, -np.inf, np.nan),
    ),
]

PROLOGUE = """
#include "evt/ops/math.hpp"

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

struct Arrays { void* at[4]; };  // The result, and then the operands.
"""

EPILOGUE = """
#ifdef __CUDACC__
__global__ void kernel(int which, Arrays arrays, int count) {
  int const i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) evaluate(which, arrays, i);
}
#endif

extern "C" __attribute__((visibility("default")))
int run(int which, Arrays const* host, size_t const* bytes, int count) {
#ifdef __CUDACC__
  Arrays device = {};
  for (int k = 0; k < 4 && bytes[k]; ++k) {
    if (int status = cudaMalloc(&device.at[k], bytes[k])) return status;
    cudaMemcpy(device.at[k], host->at[k], bytes[k], cudaMemcpyHostToDevice);
  }
  kernel<<<(count + 127) / 128, 128>>>(which, device, count);
  cudaMemcpy(host->at[0], device.at[0], bytes[0], cudaMemcpyDeviceToHost);
  for (void* array : device.at) cudaFree(array);
  return cudaGetLastError();
#else
  for (int i = 0; i < count; ++i) evaluate(which, *host, i);
  return 0;
#endif
}
"""


def source():
    lines = ["EVT_FUNCTION void evaluate(int which, Arrays arrays, int i) { switch (which) {"]
    for which, case in enumerate(CASES):
        result = CPP_TYPES[case.result]
        value = case.cpp.format("x1", "x2", "x3")
        lines.append(f"case {which}: {{")
        for k, dtype in enumerate(case.operands, start=1):
            lines.append(f"  auto const x{k} = (({CPP_TYPES[dtype]}*)arrays.at[{k}])[i];")
        lines.append(f"  auto y = {value};")
        lines.append(f'  static_assert(same<decltype(y), {result}>, "{case}");')
        lines.append(f"  (({result}*)arrays.at[0])[i] = y; break; }}")
    return "\n".join([PROLOGUE, *lines, "} }", EPILOGUE])


def build_for_device(virtual, real):
    from evt.build.library import Library

    return Library(
        "math_cases",
        {"cases.cu": source(), "evt/ops/math.hpp": HEADER.read_text()},
        ["-fmad=false", f"-gencode=arch=compute_{virtual},code=sm_{real}", "cases.cu"],
        include_dirs={},
        message="building the op table",
    ).build()


def edge_values(dtype):
    if dtype is boolean:
        return np.array([False, True])
    if dtype.kind is Kind.INTEGER:
        limits = np.iinfo(dtype.numpy)
        sizes = [0, 1, 2, 3, 7, 127, 128, 129, 255, 256, 2**24 + 1, 2**31 - 1, 2**31, 2**32 + 5]
        values = [*sizes, *(-size for size in sizes), limits.min, limits.min + 1, limits.max]
        return np.array([v for v in values if limits.min <= v <= limits.max], dtype.numpy)
    sizes = [0, 1e-45, 1e-38, 1e-20, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 20, 88, 89, 104, 127.5, 128]
    sizes += [255.5, 448, 464, 1e4, 57344, 65504, 65519, 65520, 2**31, 2**63, 1e20, 3.4028234e38]
    sizes = np.array([*sizes, np.inf, np.nan], np.float32)
    return np.concatenate([sizes, -sizes])


def sweep(dtype, count, rng):
    """Half of the values are of everyday size, and half are random bits."""
    if dtype is boolean:
        return rng.random(2 * count) < 0.5
    anything = np.frombuffer(rng.bytes(count * dtype.size), dtype.numpy)
    if dtype.kind is Kind.INTEGER:
        return np.concatenate([rng.integers(-300, 300, count, dtype.numpy), anything])
    everyday = rng.standard_normal(count) * rng.choice([0.01, 1, 4, 40], count)
    return np.concatenate([everyday.astype(np.float32), anything])


def near_ties():
    """Every tie of the narrow float types, and the floats on both sides of it."""
    ties = np.arange(2**20, dtype=np.uint32) << 12
    return np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)


def inputs(case, count):
    rng = np.random.default_rng(0)
    grids = np.meshgrid(*map(edge_values, case.operands))
    columns = [
        [grid.ravel(), sweep(dtype, count, rng)]
        for grid, dtype in zip(grids, case.operands, strict=True)
    ]
    if case.name.startswith("to_") and case.operands == (f32,) == (case.result,):
        columns[0].append(near_ties())
    return [np.concatenate(column) for column in columns]


def run(library, case, operands):
    result = np.ones(len(operands[0]), case.result.numpy)
    arrays = [result, *operands]
    pointers = (ctypes.c_void_p * 4)(*(array.ctypes.data for array in arrays))
    sizes = (ctypes.c_size_t * 4)(*(array.nbytes for array in arrays))
    status = library.run(CASES.index(case), pointers, sizes, len(result))
    assert status == 0, f"CUDA error {status}"
    return result


def relative_errors(got, expected, x, bound):
    """Errors in the bound's own measure. An overflow counts as the largest float."""
    largest = np.finfo(np.float32).max
    error = abs(np.clip(got, -largest, largest) - np.clip(expected, -largest, largest))
    scale = {"x": abs(x), "y": np.minimum(abs(expected), largest), "1": 1}[bound.of]
    ratio = np.where(error <= UNDERFLOW, 0, (error - UNDERFLOW) / scale)
    special = ~np.isfinite(expected) | np.isnan(got) | np.isnan(ratio)
    same = (got == expected) | (np.isnan(got) & np.isnan(expected))
    return np.where(special, np.where(same, 0, np.inf), ratio)


def check(library, case, count):
    """Assert that `case` has its NumPy meaning, and say how close it came."""
    operands = inputs(case, count)
    got = run(library, case, operands)
    with np.errstate(all="ignore"):
        wide = [x.astype(np.float64) if x.dtype == np.float32 else x for x in operands]
        expected = np.asarray(case.meaning(*(operands if case.name == "to_bits" else wide)))
        if case.bound:
            errors = relative_errors(got.astype(np.float64), expected, wide[0], case.bound)
            limit = 2.0**-case.bound.bits
            summary = f"2^{np.log2(errors.max()):.1f} |{case.bound.of}|, bound 2^-{case.bound.bits}"
        else:
            expected = expected.astype(case.result.numpy)
            errors, limit, summary = got != expected, 0, "exact"
            if case.result is f32:
                if case.name not in EITHER_ZERO:
                    errors |= np.signbit(got) != np.signbit(expected)
                errors &= ~(np.isnan(got) & np.isnan(expected))
    worst = errors.argmax()
    arguments = ", ".join(str(x[worst]) for x in operands)
    assert errors[worst] <= limit, f"{case}({arguments}) is {got[worst]}, not {expected[worst]}"
    return f"{case!s:24} {summary}"


def check_far_tails(library):
    """The bounds grow with |x|, but far from 0 the activations must be x or nothing."""
    x = np.geomspace(30, 1e38, 1000, dtype=np.float32)
    for case in CASES:
        if case.bound and case.bound.of == "x":
            np.testing.assert_allclose(run(library, case, [x]), x, rtol=1e-6, err_msg=str(case))
            np.testing.assert_allclose(run(library, case, [-x]), 0, atol=1e-5, err_msg=str(case))
