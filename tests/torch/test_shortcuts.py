"""Repeated calls with gradients, and from Inductor's code, skip work but no check."""

import subprocess
import sys
from pathlib import Path

import pytest

import evt
from evt.call import saved
from evt.call.function import Function

# Before the other test modules, which stay half imported once they have skipped.
pytest.importorskip("torch")

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from evt.torch import fast_path, internals, op
from tests.api.test_call import operands, same, whole
from tests.autodiff.compare import compare, normal, quarters

pytestmark = pytest.mark.usefixtures("device")

HALF = 2e-3  # A few roundings to f16.


def gated(acc, bias, scale):
    y = torch.tanh(acc * scale + bias)
    return {"y": y, "largest": y.argmax(-1)}


def values(seed=0, k=8, scale=0.5):
    a, b = (quarters(rows, k, dtype=torch.float16, seed=seed) for rows in (6, 16))
    return a, b.T, normal(16, seed=seed), scale


def forbid_the_general_way(monkeypatch):
    monkeypatch.setattr(Function, "bind", None)
    monkeypatch.setattr(fast_path, "prepare", None)


@pytest.mark.parametrize("k", [8, 1024], ids=["multiplies again", "keeps"])
def test_a_second_step_is_all_shortcuts(monkeypatch, k):
    fused = evt.epilogue(gated)
    compare(fused, gated, *values(0, k, 1 / 16), tolerance=HALF)
    forbid_the_general_way(monkeypatch)
    compare(fused, gated, *values(1, k, -1 / 32), tolerance=HALF)


def test_each_backward_pass_has_the_numbers_of_its_own_call():
    fused, (a, b, bias, _) = evt.epilogue(lambda acc, bias, scale: acc + bias * scale), values()
    results = [fused(a, b, bias, scale) for scale in (1.0, 2.0, 3.0)]
    assert [torch.autograd.grad(y.sum(), bias)[0][0].item() for y in results] == [6, 12, 18]


def test_a_shortcut_serves_only_the_same_need_for_gradients():
    fused, (a, b, bias, scale) = evt.epilogue(gated), values()
    for _ in range(2):
        compare(fused, gated, a, b, bias, scale, tolerance=HALF)
        compare(fused, gated, a.detach(), b, bias, scale, tolerance=HALF)
        compare(fused, gated, a, b.contiguous(), bias.detach(), scale, tolerance=HALF)
        with torch.no_grad():
            assert not fused(a, b, bias, scale)["y"].requires_grad


def test_an_update_is_written_back_in_each_step():
    fused, (a, b, _, _) = evt.epilogue(lambda acc, total: total.add_(acc)), values()
    for _ in range(2):
        fused(a, b, total := torch.zeros(6, 16, dtype=torch.float16))
        assert same(total.detach(), (a @ b).detach())


def test_operands_that_autocast_converts_have_a_shortcut(monkeypatch):
    fused, a, b = evt.epilogue(evt.relu), quarters(6, 8), quarters(16, 8).T

    def check(dtype):
        with torch.autocast("cpu", dtype):
            results = fused(a, b), (a @ b).relu()
        torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), (a, b))) for y in results))

    check(torch.float16)
    check(torch.bfloat16)
    forbid_the_general_way(monkeypatch)
    check(torch.float16)
    check(torch.bfloat16)


@torch.no_grad()
def test_the_op_refuses_after_good_calls_what_it_refuses_at_first():
    kernel = evt.epilogue(lambda acc, x: acc + x).lower(*operands(), whole(16))
    text, (a, b) = saved.save(kernel._function.trace.executable), operands()
    freed = whole(16)
    freed.untyped_storage().resize_(0)
    for _ in range(2):
        assert same(
            op.call_from_inductor(text, "ttt", [a, b, b[0] + 1], [], [])[0], a @ b + b[0] + 1
        )
    for tensors, problem in (
        ([a, b, whole(16).float()], "`x` is f32"),
        ([a, b, whole(8)], "`x` has shape"),
        ([a, b.contiguous(), whole(16)], "`b` has strides"),
        ([a, b, freed], "no memory"),
        ([a, b], "damaged"),
    ):
        with pytest.raises(evt.Error, match=problem):
            op.call_from_inductor(text, "ttt", tensors, [], [])


@torch.no_grad()
def test_an_unaligned_tensor_gets_another_kernel(device):
    fused, (a, b) = evt.epilogue(lambda acc, x: acc + x), operands()
    run = torch.compile(fused, backend="aot_eager", fullgraph=True)
    for x in (whole(16), whole(17)[1:]) * 2:
        assert same(run(a, b, x), a @ b + x)
    assert [plan.graph.arguments[0].spec.align for plan, _ in device.builds] == [8, 1]


def test_inductors_code_needs_the_dispatcher_only_if_it_is_watched(monkeypatch, tmp_path):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    fused, (a, b), seen = evt.epilogue(lambda acc, scale: acc * scale), operands(), []
    run = torch.compile(lambda a, b: fused(a, b, 2.0), fullgraph=True, dynamic=True)
    run(a, b)
    with torch.profiler.profile() as profile:
        run(a, b)
    assert "evt::call" in {event.name for event in profile.events()}
    text = saved.save(fused.lower(a, b, 2.0)._function.trace.executable)
    with Watching(), torch.no_grad():
        op.call_from_inductor(text, "ttf", [a, b], [], [2.0])
    assert "evt.call.default" in seen

    monkeypatch.setattr(torch.ops.evt.call, "default", None)
    for rows in (5, 9, 5, 9):
        a = whole(rows, 8)
        assert same(run(a, b), 2 * a @ b)


COMPILE = """
import sys, pytest, torch
from torch._dynamo.utils import counters
from evt.inductor import backend
from tests.api.test_call import operands, same
from tests.inductor.conftest import install

backend._digest = bytes  # An edit of evt between the two runs would be a miss.
device, (a, b) = install(pytest.MonkeyPatch()), operands()
run = torch.compile(lambda a, b: (a @ b).relu(), backend="evt")
assert all(same(run(a, b), (a @ b).relu()) for _ in range(2)) and len(device.launches) == 2
assert counters["inductor"]["fxgraph_cache_hit"] == int(sys.argv[1])
"""


def test_inductors_code_runs_from_its_cache_in_another_process(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    for hits in "01":
        command = [sys.executable, "-c", COMPILE, hits]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True)


def test_a_call_in_a_subgraph_of_inductors_code():
    """CUDA graphs' partitions are written in the same way."""
    a, b = operands()
    text = saved.save(evt.epilogue(evt.relu).lower(a, b)._function.trace.executable)

    def fused(a, b):
        return torch.ops.evt.call(text, "tt", [a, b], [], [])[0]

    run = torch.compile(lambda flag: torch.cond(flag, fused, lambda a, b: fused(a, b) * 2, (a, b)))
    internals.install_direct_calls()
    assert same(run(torch.tensor(True)), (a @ b).relu())
