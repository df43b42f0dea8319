"""What worked with a release still works. Each JSON file here describes one, and never changes."""

import base64
import json
import pickle
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import evt
from tests.cli.conftest import run  # noqa: F401
from tests.manual import run_sample, samples
from tests.released import surface

RELEASES = {x.stem: json.loads(x.read_bytes()) for x in Path(__file__).parent.glob("*.json")}
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(params=RELEASES)
def release(request):
    return RELEASES[request.param]


def breaks(old, new):
    """The parameters at which a call that fitted `old` may not fit `new`, or mean another thing."""
    places = {name: place for place, (name, _, _) in enumerate(new)}
    kept = set()
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            found = next((i for i, x in enumerate(new) if x[1] == kind), None)
        else:
            found = place if kind == "POSITIONAL_ONLY" and place < len(new) else places.get(name)
        kept.add(found)
        if (
            found is None
            or new[found][1] not in (kind, "POSITIONAL_OR_KEYWORD")
            or default not in (None, new[found][2])
            or (kind in (*BY_POSITION, "VAR_POSITIONAL") and found != place)
        ):
            yield name
    for place, (name, kind, default) in enumerate(new):
        if place not in kept and default is None and not kind.startswith("VAR_"):
            yield name


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda y, /, z=1, more=2, *, w=0, also=3: 0, []),
        (lambda x, /, renamed=1, *, w=0: 0, ["z"]),
        (lambda x, /, more=2, z=1, *, w=0: 0, ["z"]),
        (lambda x, /, z=2, *, w=0: 0, ["z"]),
        (lambda x, /, *, z=1, w=0: 0, ["z"]),
        (lambda x, /, z=1, *, w=0, needed: 0, ["needed"]),
    ],
)
def test_a_changed_signature_is_noticed(new, broken):
    old = surface.parameters(lambda x, /, z=1, *, w=0: 0)
    assert list(breaks(old, surface.parameters(new))) == broken


def test_names_and_signatures(release):
    today = surface.names()
    assert set(release["names"]) <= set(today)
    broken = {x: list(breaks(old, today[x])) for x, old in release["names"].items() if old}
    assert {name: parameters for name, parameters in broken.items() if parameters} == {}


def test_command_line_flags(release):
    today = surface.flags()
    for command, flags in release["flags"].items():
        assert flags.items() <= today[command].items(), command


def test_c_structs_and_functions(release):
    today = {name: surface.declarations(kernel.header) for name, kernel in surface.kernels()}
    for name, old in release["c"].items():
        members = next(i for i, x in enumerate(old) if re.fullmatch(r"\w+_arguments", x))
        assert today[name][: members + 1] == old[: members + 1], name
        assert set(old) <= set(today[name]), name


def test_a_vendored_folder_is_regenerated_in_place(release, tmp_path):
    for name in release["files"]:
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text("#error stale")
    surface.vendored(tmp_path)
    texts = {x: x.read_text("utf-8") for x in tmp_path.rglob("*.*")}
    wanted = {x for text in texts.values() for x in re.findall(r'#include "(evt/.*)"', text)}
    wanted |= {x for x in release["files"] if not x.startswith("evt/")}
    assert [x for x in wanted if texts[tmp_path / x] == "#error stale"] == []


def test_pickles(release):
    public, weights, recipe, with_options, spec = pickle.loads(base64.b64decode(release["pickle"]))
    assert public == {name: getattr(evt, name) for name in public}
    assert type(weights) is type(evt.grouped(1, 2))
    assert (recipe, spec) == (evt.recipes.linear_gelu, evt.spec("i8[m]"))
    kernel = with_options.lower(evt.spec("f16[m,k]"), evt.spec("f16[k,n]"))
    assert (repr(kernel), kernel.config.tile) == ("<evt.Kernel relu for sm80>", (128, 128, 32))


@pytest.mark.parametrize(
    ("page", "blocks"), [x for each in RELEASES.values() for x in samples(each["samples"])]
)
def test_the_manuals_samples(page, blocks, monkeypatch, tmp_path):
    run_sample(page, blocks, monkeypatch, tmp_path)


@pytest.mark.parametrize("command", [x for each in RELEASES.values() for x in each["commands"]])
def test_the_manuals_commands(run, command):  # noqa: F811
    assert run(*shlex.split(command)).stdout


def test_evt_imports_beside_a_mocked_pytorch():
    code = "import sys, unittest.mock as m; sys.modules['torch'] = m.MagicMock(); import evt"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
