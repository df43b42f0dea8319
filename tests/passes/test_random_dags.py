"""On random DAGs, plain NumPy, the traced graph and the lowered graph agree."""

import numpy as np
import pytest

import evt
from evt.ir import nodes
from tests.passes.lowering import graph_of
from tests.passes.random_dags import Program


def check(seed):
    program = Program(seed)
    target = ("sm80", "sm90", "sm100")[seed % 3]
    function = evt.epilogue(program.function(), target=target, out_dtype=evt.f32)
    operands = (program.a, program.b, *program.arguments.values())
    kernel = function.lower(*operands)
    for results in (function.reference(*operands), kernel.reference(*operands)):
        for name, actual in zip(program.results, results, strict=True):
            expected = program.arguments.get(name, program.values[name])
            if actual.dtype == np.int32 and expected.dtype in (np.int64, np.bool_):
                actual = actual.astype(expected.dtype)  # A reduction that is known to fit.
            if actual.dtype != expected.dtype:  # A float tile with no cast is stored as out_dtype.
                assert actual.dtype == np.float32 and expected.dtype.kind not in "biu", str(program)
            np.testing.assert_array_equal(actual, expected.astype(actual.dtype), str(program))

    graph = graph_of(kernel)
    loaded = [load.argument for node, load in graph.find(nodes.Load) if node in graph.gemm_nodes]
    assert len(loaded) == len(set(loaded)), f"a tensor is loaded twice in {program}"
    assert kernel.source


@pytest.mark.parametrize("first", range(0, 100, 50))
def test_lowering_keeps_the_meaning(first):
    for seed in range(first, first + 50):
        check(seed)
