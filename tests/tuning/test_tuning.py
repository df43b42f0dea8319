"""Tuning and the replacement of kernels that spill, with the host standing in for the device."""

import json
import warnings

import pytest

import evt
from evt.api.kernel import compiled_of
from evt.build import cache
from evt.build.nvcc_log import TRIVIAL_SPILL_BYTES
from evt.tuning import autotune
from tests.api import host_driver

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("driver")


@pytest.fixture
def driver(device, monkeypatch, tmp_path):
    monkeypatch.setenv("EVT_CACHE_DIR", str(tmp_path))
    return host_driver.install(monkeypatch)


def block(acc, residual):
    y = acc + residual
    return y, y.sum(dim=-1)


def inputs(m=5, n=16, k=8):
    generator = torch.Generator().manual_seed(m)
    a, w, residual = (
        torch.randint(-2, 3, shape, generator=generator).half()
        for shape in ((m, k), (n, k), (m, n))
    )
    return a, w.T, residual


def ranked():
    lowered = compiled_of(evt.epilogue(block).lower(*inputs())).lowered
    return lowered.chooser.rank({"l": 1, "m": 5, "n": 16, "k": 8})


def used(fused, *arguments):
    """The configuration of a call's launch."""
    fused(*arguments)
    given = fused._function.bind(*arguments[:2], arguments[2:], {})
    executable = fused._function.match(given).trace.executable
    return executable.prepare(given.leaves, [None] * len(executable.results)).launcher.plan.config


def tuned(function=block, **options):
    """Knows nothing but the records, as in a new process."""
    return evt.epilogue(function, tune=True, **options)


def records():
    return sorted((cache.cache_dir() / "tuning").iterdir())


def test_the_fastest_is_used_and_recorded(device, driver):
    configs = ranked()[: autotune.MAX_CANDIDATES]
    driver.microseconds[configs[2]] = 7
    assert used(tuned(), *inputs()) == configs[2]
    assert {plan.config for plan, _ in device.builds} == set(configs)
    assert not driver.alive

    (path,) = records()
    record = json.loads(path.read_text())
    assert evt.Config(**record["config"]) == configs[2]
    assert record["microseconds"] == {repr(x): 7 if x == configs[2] else 10 for x in configs}


def test_a_record_serves_its_size_class_and_the_same_computation(device, driver):
    winner = ranked()[1]
    driver.microseconds[winner] = 7
    tuned()(*inputs())
    device.builds.clear()
    cache.clear()

    def block(acc, residual):
        # Another function, and other text.
        y = acc + residual
        return y, y.sum(-1)

    assert used(tuned(block), *inputs(m=8)) == winner
    assert len(device.builds) == len(records()) == 1


def test_what_a_record_does_not_hold_for(driver):
    a, b, residual = inputs()
    tuned()(a, b, residual)
    tuned()(*inputs(m=9))
    tuned()(a, b.contiguous(), residual)
    tuned(lambda acc, residual: block(2 * acc, residual), name="block")(a, b, residual)
    tuned(config={"cluster": (1, 1)})(a, b, residual)
    driver.name = b"Another"
    tuned()(a, b, residual)
    assert len(records()) == 6


def test_size_classes():
    sizes = {"l": 3, "m": 129, "n": 14336, "k": 11008}
    assert autotune.size_class(sizes) == "l=4 m=160 n=14336 k=11264"
    assert autotune.size_class({"l": 1, "m": 128, "n": 8, "k": 0}) == "l=1 m=128 n=8 k=0"


def test_overrides_are_kept_and_a_pinned_tile_is_not_tuned(device):
    pinned = tuned(config={"tile": (128, 128, 64)})
    assert used(pinned, *inputs()).tile == (128, 128, 64)
    assert len(device.builds) == len(device.launches) == 1
    tuned(config={"cluster": (1, 1)})(*inputs())
    assert len(device.builds) > 2
    assert all(plan.config.cluster == (1, 1) for plan, _ in device.builds)


def test_a_call_in_place_is_applied_once():
    a, b, residual = inputs()
    wide = torch.full((5, 32), 9.0).half()
    view = wide[:, 8:24].copy_(residual)
    _, total = tuned()(a, b, view, out=(view, None))
    assert torch.equal(view, a @ b + residual) and torch.equal(total, view.float().sum(-1))
    assert (wide[:, :8] == 9).all() and (wide[:, 24:] == 9).all()


@pytest.mark.parametrize("result", [0, 1])
def test_a_disagreement_is_an_error(driver, result):
    driver.faults[ranked()[1]] = result
    with pytest.raises(evt.Error, match=rf"disagree on `out\[{result}\]` in \d of .* first at \[0"):
        tuned()(*inputs())
    assert not driver.alive and not (cache.cache_dir() / "tuning").exists()


def test_empty_products():
    assert tuned()(*inputs(m=0))[0].shape == (0, 16)
    a, b, residual = inputs(k=0)
    assert torch.equal(tuned()(a, b, residual)[0], residual)


@pytest.mark.parametrize(
    "text",
    [
        '{"version": 1, "conf',
        "[]",
        '{"version": 1}',
        '{"version": 1, "config": {"tile": [1, 2, 3]}}',
        '{"version": 1, "config": "fast"}',
    ],
)
def test_a_damaged_record_is_tuned_again(text):
    tuned()(*inputs())
    (path,) = records()
    whole = path.read_text()
    path.write_text(text)
    tuned()(*inputs())
    assert path.read_text() == whole


def test_a_newer_record_is_left_alone(device):
    tuned()(*inputs())
    (path,) = records()
    path.write_text('{"version": 2}')
    fused = tuned()
    fused(*inputs())
    device.launches.clear()
    fused(*inputs(m=6))
    assert path.read_text() == '{"version": 2}' and len(device.launches) == 1


def test_a_record_that_cannot_be_written_is_a_warning():
    (cache.cache_dir() / "tuning").touch()
    with pytest.warns(RuntimeWarning, match="cannot keep"):
        tuned()(*inputs())


def test_a_capture_needs_a_record(device, driver):
    driver.is_capturing = True
    with pytest.raises(evt.Error, match=r"not been tuned for l=1 m=8 .* CUDA graph"):
        tuned()(*inputs())
    assert not device.builds
    driver.is_capturing = False
    winner = used(tuned(), *inputs())
    driver.is_capturing = True
    assert used(tuned(), *inputs()) == winner


@pytest.mark.parametrize(
    ("spills", "chosen", "builds"),
    [((500, 0), 1, 2), ((500, 600, 0), 2, 3), ((500, 200, 300), 1, 3), ((500, 500, 600), 0, 3)],
)
def test_a_spill_is_reported_once_and_replaced(device, spills, chosen, builds):
    configs, fused = ranked(), evt.epilogue(block)
    device.spills.update(zip(configs, spills, strict=False))
    with pytest.warns(RuntimeWarning, match="`block` spills 500 bytes") as caught:
        assert [used(fused, *inputs(m)) for m in (5, 6)] == [configs[chosen]] * 2
    assert len(caught) == 1 and len(device.builds) == builds
    assert ("in its place" in str(caught[0].message)) == bool(chosen)


def test_a_trivial_spill_passes(device):
    first = ranked()[0]
    device.spills[first] = TRIVIAL_SPILL_BYTES
    with warnings.catch_warnings(action="error"):
        assert used(evt.epilogue(block), *inputs()) == first


def test_what_the_user_chose_is_only_reported(device):
    first = ranked()[0]
    device.spills[first] = 500
    for chosen in evt.epilogue(block, config=first), evt.epilogue(block).lower(*inputs()):
        with pytest.warns(RuntimeWarning, match="a smaller tile"):
            assert used(chosen, *inputs()) == first
    assert len(device.builds) == 2
