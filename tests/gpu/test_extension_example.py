import shutil
import sys

import pytest

from evt.runtime import driver
from tests.cli.cmake_example import ROOT, call

pytestmark = pytest.mark.gpu

# Quarters multiply and add exactly, which leaves the fast tanh and the rounding to bf16.
PROGRAM = """
import sys

sys.modules["evt"] = None
import pytest, torch
from fused_linear import linear_gelu

def quarters(*shape):
    return (torch.randint(-4, 5, shape, device="cuda") / 4).bfloat16()

def check(function, x):
    pre = x.double() @ weight.double().T + bias.double()
    expected = torch.nn.functional.gelu(pre, approximate="tanh")
    actual = function(x, weight, bias)
    assert actual.shape == expected.shape
    assert ((actual - expected).abs() <= expected.abs() / 256 + pre.abs() / 1024).all()

torch.manual_seed(0)
weight, bias = quarters(328, 136), quarters(328)
for m in (0, 1, 16, 200, 5000):
    check(linear_gelu, quarters(m, 136))
check(linear_gelu, quarters(40, 200)[:, :136])
check(torch.compile(lambda *x: linear_gelu(*x), fullgraph=True), quarters(40, 136))

x, graph = quarters(16, 136), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    captured = linear_gelu(x, weight, bias)
x.copy_(quarters(16, 136))
graph.replay()
check(lambda *_: captured, x)

with pytest.raises(RuntimeError, match="takes bfloat16"):
    linear_gelu(x.half(), weight, bias)
with pytest.raises(RuntimeError, match="must start at a multiple of 16 bytes"):
    linear_gelu(quarters(16, 144)[:, 1:137], weight, bias)
print("ok")
"""


def test_the_extension_runs_without_evt(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples/torch_extension", tmp_path / "example"))
    monkeypatch.setenv("EVT_TARGET", str(driver.compute_capability(0)))
    call(sys.executable, "setup.py", "build_ext", "--inplace")
    assert call(sys.executable, "-c", PROGRAM).splitlines()[-1] == "ok"
