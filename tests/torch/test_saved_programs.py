"""A graph carries its kernels: it runs in another process, and no cache confuses two."""

import subprocess
import sys
from pathlib import Path

import pytest

import evt
from evt.call import saved

# Before the other test modules, which stay half imported once they have skipped.
pytest.importorskip("torch")

import torch

from tests.api.test_call import operands, same, whole
from tests.torch.test_torch_modes import Layer

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore:.*LeafSpec.*")]

LOAD = """
import sys, pytest, torch, evt.torch
from tests.api import host_device

host_device.install(pytest.MonkeyPatch())
for name in sys.argv[1:]:
    inputs, expected = torch.load(name + ".pt")
    program = torch.export.load(name + ".pt2")
    for each in (program, program.run_decompositions()):
        torch.testing.assert_close(each.module()(*inputs), expected, rtol=0, atol=0)
"""


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.fixture
def as_in_another_process(monkeypatch):
    return lambda: monkeypatch.setattr(saved, "_executables", {})


def called_ops(program):
    return [str(x.target) for x in program.graph.nodes if str(x.target).startswith("evt.")]


def test_saved_programs_run_in_another_process(tmp_path):
    specs = map(evt.spec, ("f16[m,k]", "f16[n,k].T", "f16[n] or 2"))
    kernel = evt.epilogue(lambda acc, bias: acc[:, ::2] * bias[1::2]).lower(*specs)
    experts = evt.epilogue(lambda acc, alpha: acc * alpha)

    def others(a, b, ends, out):
        experts(a, evt.grouped(b[None], ends), 3, out=out)
        return kernel(a, b, None), out + 1

    rows, ends = {0: torch.export.Dim("rows")}, torch.tensor([4], dtype=torch.int32)
    cases = {
        "strict": (Layer(2.0), (whole(5, 8),), {"strict": True}, (whole(5, 8) + 1,)),
        "dynamic": (Layer(-1.0), (whole(5, 8),), {"dynamic_shapes": (rows,)}, (whole(9, 8),)),
        "others": (Calling(others), (*operands(), ends, whole(5, 16)), {}, None),
    }
    for name, (model, examples, options, inputs) in cases.items():
        with torch.no_grad():
            program, inputs = torch.export.export(model, examples, **options), inputs or examples
            torch.save((inputs, model(*map(torch.clone, inputs))), tmp_path / f"{name}.pt")
        torch.export.save(program, tmp_path / f"{name}.pt2")
    names = [str(tmp_path / name) for name in cases]
    subprocess.run([sys.executable, "-c", LOAD, *names], cwd=Path(__file__).parents[2], check=True)


def test_the_op_is_functional_unless_there_is_an_out():
    fused = evt.epilogue(lambda acc: (acc + 1, acc.sum(-1)))
    program = torch.export.export(Calling(lambda a, b: fused(a, b)), operands())
    assert called_ops(program.run_decompositions()) == ["evt.call.default"]
    writing = Calling(lambda a, b, y: fused(a, b, out=(y, None)))
    program = torch.export.export(writing, (*operands(), whole(5, 16)))
    assert called_ops(program) == ["evt.call_out.default"]


def test_the_op_passes_pytorchs_own_checks():
    kernel = evt.epilogue(lambda acc, alpha: (acc * alpha, acc.amax(0))).lower(*operands(), 1.0)
    text = saved.save(kernel._function.trace.executable)
    torch.library.opcheck(torch.ops.evt.call.default, (text, "ttf", list(operands()), [], [2.0]))


def test_importing_evt_torch_defines_the_ops_of_layers_and_recipes():
    program = (
        "import evt.torch, torch; from evt.ir import ops; torch.ops.evt.sort_slots;"
        "assert ops.find_op('rough_log2', 'float(evt::fast::log2({0}))')"
    )
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)


def test_what_stays_behind_is_refused_by_name(as_in_another_process):
    def export(fused):
        return torch.export.export(Calling(lambda a, b: fused(a, b)), operands()).module()

    mine = evt.Pass("mine", lambda graph, target: graph)
    twice = evt.define_op("twice", numpy=lambda x: 2 * x, cpp="2 * {0}")
    with_pass, with_op = export(evt.epilogue(evt.relu, passes=[mine])), export(evt.epilogue(twice))
    a, b = operands()
    assert same(with_pass(a, b), (a @ b).relu())
    as_in_another_process()
    with pytest.raises(evt.Error, match="the pass 'mine' of another process"):
        with_pass(a, b)
    assert same(with_op(a, b), 2 * a @ b)


def test_a_loaded_program_refuses_what_its_kernel_cannot_take(as_in_another_process):
    kernel = evt.epilogue(lambda acc, x: acc + x).lower(*operands(), whole(16))
    text, (a, b) = saved.save(kernel._function.trace.executable), operands()
    as_in_another_process()
    for kernel_text, kinds, tensors, problem in (
        (text, "ttt", [a, b, whole(16).float()], "`x` is f32"),
        (text, "ttt", [a, b, whole(8)], "`x` has shape"),
        (text, "ttt", [a, b.contiguous(), whole(16)], "`b` has strides"),
        (text, "tt", [a, b], "damaged"),
        (text[:-9], "ttt", [a, b, whole(16)], "damaged"),
        (text.replace('"add"', '"sub"'), "ttt", [a, b, whole(16)], "damaged"),
    ):
        with pytest.raises(evt.Error, match=problem):
            torch.ops.evt.call(kernel_text, kinds, tensors, [], [])


def test_inductors_cache_keeps_two_functions_of_one_name_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    a, b = operands()
    for gain in (2.0, 3.0, 2.0):
        torch.compiler.reset()
        fused = evt.epilogue(_times(gain), name="f")
        assert same(torch.compile(fused, fullgraph=True)(a, b), gain * a @ b)


def _times(gain):
    return lambda acc: acc * gain


def test_dump_is_not_lost_to_an_epilogue_with_the_same_text():
    names = []
    loud, quiet = evt.epilogue(evt.relu, dump=lambda x, _: names.append(x)), evt.epilogue(evt.relu)
    both = Calling(lambda a, b: (loud(a, b), quiet(a, b)))
    torch.export.export(both, operands()).module()(*operands())
    assert names.count("simplify") == 1
