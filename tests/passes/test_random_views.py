"""Random chains of views give what NumPy gives, element by element, or are refused."""

import numpy as np
import pytest

import evt
from evt.ir.errors import FusionError, ShapeError, TargetError
from tests.passes.emulator import emulate
from tests.passes.lowering import graph_of
from tests.passes.random_views import EVT, NUMPY, Program


def spec_like(array):
    size = array.shape[-1] if array.ndim else 1
    return evt.spec(f"{array.dtype}{list(array.shape)}", align=size & -size)


def lower(program, function, sizes):
    """With sizes that are examples, that are fixed, or that are symbols."""
    if sizes == "examples":
        return function.lower(program.a, program.b, **program.arguments)
    m, n = (program.m, program.n) if sizes == "fixed" else "mn"
    a = evt.spec(f"f16[{''.join(f'{size},' for size in program.batch)}{m},8]")
    arguments = {name: spec_like(x) for name, x in program.arguments.items()}
    out = spec_like(program.x.astype(np.float32))
    return function.lower(a, evt.spec(f"f16[{n},8]").T, **arguments, out=out)


def check(seed, is_wide=False):
    """Whether the program was accepted."""
    program = Program(seed, is_wide)
    sizes = ("examples", "fixed", "symbols")[seed % 3]
    target = ("sm90", "sm80")[seed % 4 == 0]
    function = evt.epilogue(program.function(EVT), target=target, out_dtype=evt.f32)
    arguments = list(program.arguments.values())
    note = f"{program}, {sizes}, {target}"
    np.testing.assert_array_equal(
        function.reference(program.a, program.b, *arguments), program.x, note
    )
    try:
        kernel = lower(program, function, sizes)
    except FusionError as error:
        assert error.location.file == "<views>", note
        return False
    except TargetError as error:
        assert "in runs" in str(error) or "no tile" in str(error), note
        return False
    except ShapeError as error:
        # A size that is only a symbol cannot always be split or sliced.
        assert sizes == "symbols" or "the sizes do not fit" in str(error), note
        return False
    assert kernel.source

    m, n = program.m, program.n
    for shape in ((m, n), (2 * m, n), (m, 2 * n), (m + 1, n + 1), (m, n - 1)):
        a, b = program.operands(*shape)
        try:
            actual = kernel.reference(a, b, *arguments)
        except ShapeError:
            assert shape != (m, n) or sizes == "symbols", note
            continue
        expected = program.function(NUMPY)(program.product(a, b), *arguments)
        np.testing.assert_array_equal(actual, expected, f"{note}, at {shape}")
        graph = graph_of(kernel)
        spec = graph.results[0].spec
        if spec.unit_axis is None or actual.shape[spec.unit_axis] % spec.alignment == 0:
            (emulated,) = emulate(graph, a, b, arguments)
            np.testing.assert_array_equal(emulated, expected, f"{note}, emulated at {shape}")
    return True


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_views_mean_what_they_do_in_numpy(first):
    accepted = [check(seed) for seed in range(first, first + 50)]
    assert sum(accepted) >= 35


def test_so_do_far_columns_and_blocks_of_rows():
    assert sum(check(seed, is_wide=True) for seed in range(100)) >= 50
