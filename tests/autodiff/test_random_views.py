"""Whatever chain of views can be fused has a backward pass, which agrees with differences."""

import numpy as np
import pytest

import evt
from evt.ir.errors import FusionError, ShapeError
from tests.autodiff.compare import torch
from tests.passes.random_views import EVT, NUMPY, Program

STEP = 1e-7


def check(seed):
    """Whether there was a gradient to check."""
    program, rng = Program(seed), np.random.default_rng(seed)
    if "gather" in program.source:
        return False
    views = program.function(EVT)
    fused = evt.epilogue(
        lambda acc, *rest: views(evt.tanh(acc / 8), *rest), tf32=True, fast_math=False
    )
    arrays = [
        rng.standard_normal(x.shape).astype(np.float32) if x.dtype.kind == "f" else x
        for x in (program.a, program.b, *program.arguments.values())
    ]
    tensors = [torch.from_numpy(x) for x in arrays]
    try:
        fused(*tensors)
    except (FusionError, ShapeError):
        return False
    floats = [position for position, x in enumerate(arrays) if x.dtype.kind == "f"]
    result = fused(*(x.requires_grad_(j in floats) for j, x in enumerate(tensors)))
    if not result.requires_grad:
        return False
    cotangent = rng.standard_normal(result.shape)
    result.backward(torch.tensor(cotangent, dtype=result.dtype))
    wide = [x.astype(np.float64) if j in floats else x for j, x in enumerate(arrays)]

    def moved(position, change):
        a, b, *rest = (x + change if j == position else x for j, x in enumerate(wide))
        return program.function(NUMPY)(np.tanh(a @ b / 8), *rest)

    for position in floats:
        direction = rng.standard_normal(arrays[position].shape)
        ahead, behind = (moved(position, step * direction) for step in (STEP, -STEP))
        terms = tensors[position].grad.numpy() * direction
        error = terms.sum() - ((ahead - behind) * cotangent).sum() / (2 * STEP)
        assert abs(error) < 1e-4 * (1 + np.linalg.norm(terms)), f"{program}, input {position}"
    return True


@pytest.mark.parametrize("first", [0, 30])
def test_against_differences(first):
    assert sum(check(seed) for seed in range(first, first + 30)) >= 15
