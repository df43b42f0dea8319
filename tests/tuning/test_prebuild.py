"""What is built ahead is what later calls ask for, to the letter."""

import numpy as np
import pytest

import evt
from evt.backend.emit.render import render
from evt.runtime import driver
from evt.tuning import autotune
from tests.api.host_device import HostLauncher

torch = pytest.importorskip("torch")

N, K = 2048, 512
ROWS = (1, 2, 7, 64, 100, 520, 4096, 9000)


@pytest.fixture(autouse=True)
def launches_do_nothing(device, monkeypatch):
    monkeypatch.setattr(HostLauncher, "launch", lambda *_: 0)


def block(acc, bias, scale, residual, alpha):
    y = evt.gelu(alpha * scale * acc + bias) + residual
    return y, y.sum(dim=-1)


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype)


def arguments(m):
    return empty(m, K), empty(N, K).T, empty(N), empty(m, 1, dtype=torch.float32), empty(m, N), 2.0


def specs():
    texts = f"f16[m,{K}]", f"f16[{N},{K}].T", f"f16[{N}]", "f32[m,1]", f"f16[m,{N}]"
    return *map(evt.spec, texts), 1.0


def take_builds(device):
    sources = [(render(plan), architecture) for plan, architecture in device.builds]
    device.builds.clear()
    return {(each.source, each.header, architecture) for each, architecture in sources}


def on_host():
    return [np.asarray(x) if isinstance(x, torch.Tensor) else x for x in arguments(N)]


@pytest.mark.parametrize("examples", [specs, on_host, lambda: arguments(3)])
def test_calls_build_the_same_sources(device, examples):
    kernels = evt.epilogue(block).prebuild(*examples(), m=ROWS)
    configs, ahead = {plan.config for plan, _ in device.builds}, take_builds(device)
    assert 1 < len(kernels) == len(ahead) < len(ROWS)
    assert {kernel.config for kernel in kernels} == configs

    fused = evt.epilogue(block)
    for m in ROWS:
        fused(*arguments(m))
    assert take_builds(device) == ahead


def test_layouts_that_change_with_m_and_out(device):
    def call(m):
        return (empty(2, m, K), empty(N, K).T), {"out": empty(2, N, m).mT}

    args, kwargs = call(16)
    evt.epilogue(evt.relu).prebuild(*args, m=(4, 6, 8), **kwargs)
    ahead, fused = take_builds(device), evt.epilogue(evt.relu)
    for args, kwargs in map(call, (4, 6, 8)):
        fused(*args, **kwargs)
    assert take_builds(device) == ahead and len(ahead) > 1


def test_it_needs_no_gpu_and_leaves_calls_nothing_to_build(device, monkeypatch):
    fused = evt.epilogue(block)
    with monkeypatch.context() as patch:
        patch.setattr(driver, "compute_capability", None)
        (kernel,) = fused.prebuild(*specs(), m=7)
    fused(*arguments(7))
    kernel(*arguments(100))
    assert len(device.builds) == 1


def test_a_replacement_is_built_too(device):
    (first,) = evt.epilogue(block).prebuild(*specs(), m=7)
    device.spills[first.config] = 500
    with pytest.warns(RuntimeWarning, match="in its place"):
        (second,) = evt.epilogue(block).prebuild(*specs(), m=7)
    assert second.config != first.config and device.builds[-1][0].config == second.config


def test_tuning_gets_all_its_candidates():
    assert len(evt.epilogue(block, tune=True).prebuild(*specs(), m=4096)) == autotune.MAX_CANDIDATES


@pytest.mark.parametrize("m", [(), -1, 1.5, "64", None])
def test_bad_rows(m):
    with pytest.raises(evt.Error, match="must be numbers of rows"):
        evt.epilogue(block).prebuild(*specs(), m=m)


def test_other_sizes_must_be_known():
    with pytest.raises(evt.Error, match="write a number for k in"):
        evt.epilogue(evt.relu).prebuild(evt.spec("f16[m,k]"), evt.spec("f16[k,n]"), m=1)
