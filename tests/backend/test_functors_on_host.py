"""Generated functors, cut from their `.cu` files and compiled for the host, against NumPy."""

import ctypes
import itertools
import re
import shutil
import subprocess

import numpy as np
import pytest

import evt
from evt.backend import cpp, resources
from evt.backend.names import identifier
from evt.ir import nodes
from evt.ir.dtypes import convert
from evt.ir.evaluate import evaluate_math
from evt.ir.graph import walk
from tests.ir.math_harness import edge_values, sweep
from tests.passes import random_dags
from tests.passes.lowering import graph_of, lower

INF, NAN = float("inf"), float("nan")
damped = evt.define_op("damped", numpy=lambda x, y: x * np.abs(y), cpp="{0} * fabsf({1})")


def names(acc, int, new, β):
    shape = acc + int
    M = shape - new
    bias_1, bias1 = M / shape, M / β
    Outputs, evt, size, l, errno = bias_1 - bias1, bias_1 / bias1, -M, -shape, M > 0
    I, NULL, _, __x, 名, int_, float = -size, l - evt, -evt, -l, -Outputs, -int, -β
    return Outputs, evt, size, l, errno, I, NULL, _, __x, 名, int_, float


def float_literals(acc):
    numbers = (1e30, 1e39, INF, -INF, -0.0, NAN, 1e-45, 0.1, 16777216.0, 1e16, -2.5)
    return [evt.where(acc > 0, acc - number, number) for number in numbers] + [
        acc * -0.0,
        -(acc * -1),
    ]


def integer_literals(acc, small, large):
    lowest = evt.where(acc > 0, small, -(2**31)), evt.maximum(large, -(2**63))
    return *lowest, small - -(2**31), small * -1, large + 2**40, small // -3, small % 7, ~small


def precedence(acc, x, flag):
    return (
        acc - (x - 1),
        acc / (x / 3),
        -(acc - x),
        (acc > x) ^ (flag & ~(x < 1)),
        evt.where(flag | (acc < 0), acc, x) / evt.where(flag, 3, 5),
        (acc > 0) - (x > 0).to(evt.i32),
        (acc - x).to(evt.bool),
    )


def casts(acc, whole):
    types = (evt.f16, evt.bf16, evt.e4m3, evt.e5m2, evt.i8, evt.u8, evt.i32, evt.i64)
    return [x.to(dtype) / 3 for x in (acc, whole) for dtype in types]


def own_op(acc, x):
    fabsf = acc - x
    return damped(fabsf, -x - 1), fabsf - 1


def fused(acc, x, y):
    return acc * x + y


_FLOAT, _INTEGER = "f32[m,n]", "i32[m,n]"
FUNCTIONS = {
    names: (_FLOAT,) * 3,
    float_literals: (),
    integer_literals: (_INTEGER, "i64[m,n]"),
    precedence: (_FLOAT, "bool[m,n]"),
    casts: (_INTEGER,),
    own_op: (_FLOAT,),
    fused: (_FLOAT, _FLOAT),
}
RANDOM = [f"dag{seed}" for seed in range(25)]


def kernels():
    for function, specs in FUNCTIONS.items():
        yield function.__name__, lower(function, *specs, fast_math=False, out_dtype=evt.f32)
    for seed, name in enumerate(RANDOM):
        program = random_dags.Program(seed)
        epilogue = evt.epilogue(program.function())
        yield name, epilogue.lower(program.a, program.b, *program.arguments.values())


def entry_point(name, struct, functor):
    """`name(count, arrays)` applies a functor to arrays of its inputs, which its outputs follow."""
    types = [cpp.value_type(node.dtype) for node in (*functor.inputs, *functor.outputs)]
    items = [f"(({kind}*)arrays[{j}])[i]" for j, kind in enumerate(types)]
    count = len(functor.inputs)
    values = [f"y{j}" for j in range(len(functor.outputs))]
    bound = f"[{', '.join(values)}]" if len(values) > 1 else values[0]
    stores = "".join(f"{item} = {y}; " for item, y in zip(items[count:], values, strict=True))
    return (
        f"namespace in_{name} {{\n{struct}\n"
        f'extern "C" void {name}(int count, void** arrays) {{ for (int i = 0; i < count; ++i) {{\n'
        f"auto {bound} = {struct.split()[1]}{{}}({', '.join(items[:count])}); {stores}}} }} }}"
    )


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """By function, each of its functors as a graph and as a C function."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    parts, found = ['#include <errno.h>\n#include "evt/ops/math.hpp"'], {}
    for name, kernel in kernels():
        math = kernel.source.partition("}  // namespace math")[0] * ("math::" in kernel.source)
        structs = re.findall(r"^struct \w+ \{.*?^\};", math, re.DOTALL | re.MULTILINE)
        functors = [action for _, action in graph_of(kernel).find(nodes.Fused)]
        found[name] = {f"run_{identifier(name)}_{j}": x for j, x in enumerate(functors)}
        pairs = zip(found[name].items(), structs, strict=True)
        parts += [entry_point(symbol, struct, functor) for (symbol, functor), struct in pairs]
    folder = tmp_path_factory.mktemp("functors")
    (folder / "all.cpp").write_text("\n".join(parts))
    flags = "-std=gnu++17 -O1 -ffp-contract=off -shared -fPIC -Wall -Wno-bool-compare -Werror"
    command = ["g++", *flags.split(), "-Wno-tautological-compare", f"-I{resources.library_dir()}"]
    subprocess.run([*command, "all.cpp", "-o", "all.so"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "all.so"))
    return {
        name: [(x, library[symbol]) for symbol, x in own.items()] for name, own in found.items()
    }


def inputs_for(functor, count=4000):
    rng = np.random.default_rng(0)
    return [
        convert(
            np.concatenate(
                [rng.choice(edge_values(x.dtype.wide), count), sweep(x.dtype.wide, count, rng)]
            ),
            x.dtype,
        )
        for x in functor.inputs
    ]


def fma(x, y, z):
    """With one rounding. The op table's rounds twice, so here the first is to an odd f64."""
    product, z = x.astype(np.float64) * y, z.astype(np.float64)
    total = product + z
    part = total - product
    lost = (product - (total - part)) + (z - part)
    is_moved = np.isfinite(total) & (lost != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(is_moved, np.nextafter(total, lost * np.inf), total).astype(np.float32)


def meaning(functor, inputs):
    known = dict(zip(functor.inputs, inputs, strict=True))
    for node in itertools.filterfalse(known.__contains__, walk(functor.outputs)):
        operands = [known[operand] for operand in node.operands]
        known[node] = fma(*operands) if str(node.action) == "fma" else evaluate_math(node, operands)
    return [known[node].astype(node.dtype.wide.numpy) for node in functor.outputs]


@pytest.mark.parametrize("name", [*(function.__name__ for function in FUNCTIONS), *RANDOM])
def test_functors_mean_what_their_graphs_do(compiled, name):
    for functor, run in compiled[name]:
        with np.errstate(all="ignore"):
            inputs = inputs_for(functor)
            expected = meaning(functor, inputs)
            wide = [
                x.astype(y.dtype.wide.numpy) for x, y in zip(inputs, functor.inputs, strict=True)
            ]
        count = len(inputs[0]) if inputs else 1
        outputs = [np.ones(count, x.dtype) for x in expected]
        arrays = [*wide, *outputs]
        run(count, (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays)))
        for actual, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(actual, wanted)
            if name == "float_literals":
                assert (np.signbit(actual) == np.signbit(wanted))[wanted == 0].all()
