"""The cache, through `build`, with a script in nvcc's place and real processes."""

import json
import os
import pty
import shutil
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from evt.build import cache, toolchain
from evt.build.library import build
from evt.ir.errors import BuildError

SOURCES = {"name": "demo", "source": "kernel\n", "header": "", "includes": {"evt/a.hpp": "a"}}
WHOLE_LIBRARY = "begin\nkernel\nend\n"
PROGRAM = f"""
from types import SimpleNamespace
from evt.build.library import build
print(build(SimpleNamespace(**{SOURCES}), "90a"))
"""


def build_demo(architecture="90a", **changes):
    return build(SimpleNamespace(**SOURCES | changes), architecture)


def start_process(program=PROGRAM, stderr=subprocess.PIPE):
    return subprocess.Popen(
        [sys.executable, "-c", program],
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        start_new_session=True,
    )


def result_of(process):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return Path(output.strip())


class Machine:
    """A cache, an nvcc and CUTLASS headers in one folder."""

    def __init__(self, root, monkeypatch):
        self.cache, self.bin = root / "cache", root / "bin"
        self.header = root / "cutlass" / "include" / "cutlass" / "cutlass.h"
        self.header.parent.mkdir(parents=True)
        self.header.write_text("4.2")
        self.bin.mkdir()
        shutil.copy(Path(__file__).with_name("fake_nvcc.sh"), self.bin / "nvcc")
        (self.bin / "nvcc").chmod(0o700)
        (self.bin / "version").write_text("13.0")
        (self.bin / "calls").touch()
        monkeypatch.setenv("EVT_CACHE_DIR", str(self.cache))
        monkeypatch.setenv("CUDACXX", str(self.bin / "nvcc"))
        monkeypatch.setenv("CUTLASS_PATH", str(root / "cutlass"))

    @property
    def compiles(self):
        return len((self.bin / "calls").read_text().splitlines())


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path / "here", monkeypatch)


def libraries():
    return [entry for entry in cache.list_entries() if entry.name == "demo"]


def test_builds_once_and_keeps_the_sources(machine, capsys):
    library = build_demo()
    assert capsys.readouterr() == ("", "evt: building demo for sm_90a\n")
    assert build_demo() == library
    assert capsys.readouterr() == ("", "")
    assert machine.compiles == 1
    assert library.read_text() == WHOLE_LIBRARY
    assert library.with_name("demo.cu").read_text() == SOURCES["source"]


@pytest.mark.parametrize(
    "change",
    [
        {"source": "other"},
        {"header": "other"},
        {"includes": {"evt/a.hpp": "other"}},
        {"includes": {"evt/b.hpp": "a"}},
        {"architecture": "80"},
    ],
)
def test_each_input_is_in_the_key(machine, change):
    assert build_demo() != build_demo(**change)


def test_flags_from_the_environment_are_in_the_key(machine, monkeypatch):
    before = build_demo()
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-lineinfo")
    assert build_demo() != before


def test_the_next_process_sees_a_new_compiler_or_an_edited_header(machine):
    first = build_demo()
    (machine.bin / "version").write_text("13.1")
    second = result_of(start_process())
    machine.header.write_text("4.3")
    assert len({first, second, result_of(start_process())}) == 3


def test_unchanged_headers_are_not_read_again(machine, monkeypatch):
    digest = toolchain.cutlass_digest.__wrapped__
    first = digest(toolchain.cutlass_include_dir())
    read = []
    read_bytes = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path) or read_bytes(path))
    assert digest(toolchain.cutlass_include_dir()) == first
    assert machine.header not in read


@pytest.mark.parametrize("has_nvcc", [True, False])
def test_a_filled_cache_serves_another_machine(machine, tmp_path, monkeypatch, has_nvcc):
    build_demo()
    other = Machine(tmp_path / "elsewhere", monkeypatch)
    shutil.copytree(machine.cache, other.cache)
    if not has_nvcc:
        (other.bin / "nvcc").unlink()

    def refuse(*args, **kwargs):  # Permissions would not stop root.
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(Path, "mkdir", refuse)
    library = build_demo()
    assert library.is_relative_to(other.cache)
    assert library.read_text() == WHOLE_LIBRARY
    with pytest.raises(BuildError, match="Read-only" if has_nvcc else "nvcc.*still work"):
        build_demo(source="new")


def test_threads_build_once(machine):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: build_demo(), range(8)))) == 1
    assert machine.compiles == 1


def test_processes_build_once(machine):
    (machine.bin / "hold").touch()
    processes = [start_process() for _ in range(4)]
    announced = [process.stderr.readline() for process in processes]
    (machine.bin / "hold").unlink()
    assert len({result_of(process) for process in processes}) == 1
    assert all("building demo" in line for line in announced)  # So each of them missed.
    assert machine.compiles == 1


@pytest.mark.parametrize("kill", [os.killpg, os.kill], ids=["with_nvcc", "without_nvcc"])
def test_a_killed_build_leaves_nothing_that_loads(machine, kill):
    (machine.bin / "hold").touch()
    with start_process() as victim:
        try:
            wait_until(lambda: machine.compiles)
            kill(victim.pid, signal.SIGKILL)
            victim.wait()
            assert libraries() == []
        finally:
            (machine.bin / "hold").unlink()
    if kill is os.kill:  # While nvcc still writes there, its folder may outlast the cleaning.
        (abandoned,) = machine.cache.rglob("demo.so")
        wait_until(lambda: abandoned.read_text() == WHOLE_LIBRARY)
    library = build_demo()
    assert library.read_text() == WHOLE_LIBRARY
    assert list(library.parents[1].iterdir()) == [library.parent]


@pytest.mark.parametrize("file", ["demo.so", "checksums.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 7)])
def test_a_damaged_entry_is_built_again(machine, monkeypatch, file, damage):
    damage(build_demo().with_name(file))
    with monkeypatch.context() as patch:
        patch.setenv("CUDACXX", "no-such-nvcc")
        with pytest.raises(BuildError, match="not in the cache"):
            build_demo()
    assert build_demo().read_text() == WHOLE_LIBRARY
    assert machine.compiles == 2


@pytest.mark.parametrize("text", ["[]", "{}", "null", "1", '{"": ""}', '{"include": 1}', None])
def test_checksums_must_cover_the_whole_entry(machine, text):
    library = build_demo()
    checksums = library.with_name("checksums.json")
    others = json.loads(checksums.read_text())
    del others[library.name]
    checksums.write_text(text or json.dumps(others))
    library.write_text("damaged")
    assert libraries() == []
    assert build_demo().read_text() == WHOLE_LIBRARY


def test_a_full_disk_is_reported_and_leaves_nothing(machine):
    # A limit on the size of files makes writes fail part of the way, as a full disk does.
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    _, errors = start_process(limit + PROGRAM).communicate()
    assert "evt.Error: cannot use the cache" in errors
    assert list(machine.cache.rglob("demo.*")) == []
    assert build_demo().read_text() == WHOLE_LIBRARY


def test_a_failed_compile_shows_its_first_errors(machine):
    errors = (f"demo.cu({n}): error: {'long<' * 999}\n  detected during:\n" for n in range(99))
    (machine.bin / "errors").write_text("demo.cu(0): warning #1-D: first\n" + "".join(errors))
    with pytest.raises(BuildError) as caught:
        build_demo()
    message = str(caught.value)
    assert "demo.cu(0): error" in message and "-fmad=false" in message
    assert len(message) < 2500
    assert "demo.cu(98)" in Path(message.split(" are in ")[1], "build.log").read_text()
    assert libraries() == []

    (machine.bin / "errors").unlink()
    assert build_demo().read_text() == WHOLE_LIBRARY


def test_a_terminal_gets_a_spinner(machine, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    result_of(start_process(stderr=theirs))
    shown = os.read(ours, 10_000).decode(errors="replace")
    os.close(ours)
    os.close(theirs)
    assert "building demo" in shown and "0:00:00" in shown


def test_the_cache_is_private(machine, monkeypatch):
    build_demo()
    store = machine.cache / "entries"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (machine.cache, store)] == [0o700] * 2

    store.chmod(0o777)
    with pytest.raises(BuildError, match="other users can write"):
        build_demo()

    store.chmod(0o700)
    if os.geteuid() == 0:
        os.chown(store, 1234, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: store.stat().st_uid + 1)
    with pytest.raises(BuildError, match="belongs to another user"):
        build_demo()


def test_list_and_clear(machine):
    assert cache.list_entries() == []
    cache.clear()
    library = build_demo()
    (entry,) = libraries()
    assert entry.path == library.parent and entry.size > len(WHOLE_LIBRARY)

    (machine.cache / "my-notes").touch()
    cache.clear()
    assert cache.list_entries() == []
    assert not library.exists() and (machine.cache / "my-notes").exists()


def test_any_artefact_can_be_cached(machine):
    def entry(material, text):
        return cache.cached("../note", material, lambda folder: (folder / "f").write_text(text))

    assert entry(["a", "b"], "first").is_relative_to(machine.cache / "entries")
    assert (entry(["a", "b"], "second") / "f").read_text() == "first"
    assert (entry(["ab"], "third") / "f").read_text() == "third"


def test_a_path_that_nvccs_shell_would_run_is_refused(machine, monkeypatch):
    monkeypatch.setenv("EVT_CACHE_DIR", str(machine.cache / "$(hostname)"))
    with pytest.raises(BuildError, match="EVT_CACHE_DIR"):
        build_demo()
    assert machine.compiles == 0
