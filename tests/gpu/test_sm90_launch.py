"""What the SM90 launcher cannot run gives a status, and leaves the CUDA context usable."""

import threading
from dataclasses import replace

import pytest

import evt
from evt.api.kernel import compiled_of
from evt.build.library import build
from evt.compiler import lowering
from tests.passes.lowering import lower

pytestmark = pytest.mark.gpu


def doubled(acc):
    return acc * 2


def make_kernel():
    return lower(doubled, target="sm90", config={"tile": (64, 64, 64)})


def ones(rows):
    import torch

    return torch.ones(rows, 64, dtype=torch.bfloat16, device="cuda")


def assert_still_works():
    assert bool((make_kernel()(ones(8), ones(8).T) == 128).all())


def build_for_plain_sm90():
    return build(compiled_of(make_kernel()).sources, "90")


def build_without_checks():
    """The launcher's own checks would stop every tensor that TMA refuses."""
    sources = compiled_of(make_kernel()).sources
    unchecked = sources.source.replace("EVT_TRY(kernel::check(*args));", "")
    assert unchecked != sources.source
    return build(replace(sources, source=unchecked), "90a")


def test_a_kernel_for_plain_sm90_says_so(monkeypatch):
    library = build_for_plain_sm90()
    with monkeypatch.context() as patch:
        patch.setattr(lowering, "build", lambda *_: library)
        with pytest.raises(evt.Error, match="not compiled for sm_90a"):
            make_kernel()(ones(8), ones(8).T)
    assert_still_works()


@pytest.mark.parametrize("misaligned", ["a", "out"])
def test_a_bad_tensor_map_gives_a_status(misaligned, monkeypatch):
    library = build_without_checks()
    tensors = {"a": ones(8), "out": ones(8), misaligned: ones(9).flatten()[1:513].view(8, 64)}
    with monkeypatch.context() as patch:
        patch.setattr(lowering, "build", lambda *_: library)
        with pytest.raises(evt.Error, match="TMA cannot take"):
            make_kernel()(tensors["a"], ones(64).T, out=tensors["out"])
    assert_still_works()


def test_a_new_thread_can_launch():
    kernel, a, results = make_kernel(), ones(8), []
    kernel(a, a.T)
    thread = threading.Thread(target=lambda: results.append(kernel(a, a.T)))
    thread.start()
    thread.join()
    assert bool((results[0] == 128).all())
