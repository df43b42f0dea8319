"""What a scatter promises where an index repeats."""

import numpy as np
import pytest

import evt
from tests.cases import on_targets
from tests.cases.case import Case
from tests.gpu.device import to_device

pytestmark = pytest.mark.gpu

ROWS = 6  # No index names the last.


def scatter_repeatedly(acc, tag, indices):
    return evt.scatter((acc + tag).to(evt.f32), indices, ROWS)


CASE = Case(
    "scatter_repeatedly",
    scatter_repeatedly,
    {"tag": "f32[m,1]", "indices": "i32[m]"},
    targets=("sm90",),
    configs={"sm90": {"tile": (64, 64, 64), "schedule": "pingpong", "cluster": (1, 1)}},
    data={
        # So far apart that no two rows have a value in common.
        "tag": lambda rng, shape, sizes: 256 * np.arange(1, shape[0] + 1).reshape(shape),
        "indices": lambda rng, shape, sizes: rng.integers(0, ROWS - 1, shape),
    },
)


@on_targets([CASE])
def test_each_element_comes_from_one_of_the_rows_that_name_it(case, target):
    inputs = case.inputs({"m": 1000, "n": 504, "k": 72})
    values = inputs["a"].astype(np.float32) @ inputs["b"].astype(np.float32) + inputs["tag"]
    tensors = {name: to_device(inputs[name], spec) for name, spec in case.specs.items()}
    result = case.call(case.kernel(target), tensors).cpu().numpy()
    for row in range(ROWS - 1):
        assert (values[inputs["indices"] == row] == result[row]).any(axis=0).all()
    assert not result[-1].any()


@pytest.mark.parametrize("n", [203, 8, 3])
def test_rows_end_inside_a_run_of_their_aligned_tensor(n):
    torch = pytest.importorskip("torch")
    scatter = evt.epilogue(
        lambda acc, rows: evt.scatter(acc, rows, acc.shape[0]), config={"tile": (128, 128, 64)}
    )
    x, w = (torch.randint(-2, 3, (size, 64), device="cuda").bfloat16() for size in (300, n))
    rows, wide = torch.randperm(300, device="cuda"), x.new_full((300, 208), 999)
    kernel = scatter.lower(*map(evt.spec, ("bf16[m,k]", "bf16[n,k].T", "i64[m]")))
    kernel(x, w.T, rows, out=wide[:, :n])
    assert torch.equal(wide[rows, :n], x @ w.T) and (wide[:, n:] == 999).all()
