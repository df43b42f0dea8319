"""On random expressions, evt gives what PyTorch gives, or refuses at a line of the function."""

from collections import Counter

import numpy as np
import pytest

import evt

pytest.importorskip("torch")

from tests.frontend.ops.random_torch import Program


def check(seed):
    """How far the program got."""
    program = Program(seed)
    epilogue = evt.epilogue(program.function(), out_dtype=evt.f32)
    operands = (program.a, program.b, *program.arguments.values())
    expected, stage = program.expected.numpy(), "refused"
    try:
        compare(epilogue.reference(*operands), expected, program)
        stage = "traced"
        compare(epilogue.lower(*operands).reference(*operands), expected, program)
    except evt.Error as error:
        assert error.location.file == "<string>", f"{error} in {program}"
        return stage
    return "lowered"


def compare(actual, expected, program):
    assert actual.shape == expected.shape, str(program)
    assert (actual.dtype.kind == "f") == (expected.dtype.kind == "f"), str(program)
    if expected.dtype.kind == "f":
        atol = 2e-7 if "log" in program.lines[-1] else 1e-36
        np.testing.assert_allclose(actual, expected, 1e-5, atol, err_msg=str(program))
    else:
        np.testing.assert_array_equal(actual, expected, str(program))


def test_random_expressions():
    stages = Counter(map(check, range(150)))
    assert stages["lowered"] > 100 and stages["refused"] < 10, stages
