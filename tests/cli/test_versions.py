"""Each file tells its version, and those of two versions do not make one program."""

from contextlib import contextmanager
from pathlib import Path

import pytest

import evt
from evt.backend.emit import render
from evt.build.toolchain import find_nvcc
from tests.cli.words import BIASED, contents

IN_THE_LINKERS_ERROR = "emit_all_kernels_with_one_version_of_evt"
# What version 0.1 had in each object.
FIRST_VERSION = """
namespace evt { inline thread_local char const* last_error = ""; }
char const* first_error() { return evt::last_error; }
"""


@contextmanager
def another_version():
    def forget():
        render._environment.cache_clear()
        render.library_headers.cache_clear()

    forget()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(render, "VERSION", "9.8.7")
            yield
    finally:
        forget()


def nvcc(*arguments):
    return find_nvcc().run(["-std=c++17", *arguments], Path.cwd())


def test_the_command_prints_it(run):
    assert run("--version").stdout == f"evt {evt.__version__}\n"


@pytest.mark.parametrize("words", [(), ("-t", "80,90,100"), ("--types-only",)])
def test_each_file_has_it(run, words):
    with another_version():
        run("emit", *BIASED, *words, "-o", "out")
    for name, text in contents("out").items():
        assert not text or (b"evt 9.8.7" in text and b"#define EVT_VERSION 90807\n" in text), name


@pytest.mark.nvcc
@pytest.mark.parametrize("file", ["biased.cu", "biased.h", "evt/core/launch.hpp"])
def test_a_file_of_another_version_stops_the_compiler(run, file):
    run("emit", *BIASED, "-t", "80,90")
    with another_version():
        run("emit", *BIASED, "-t", "80,90", "-o", "other")
    assert nvcc("-E", "biased.cu").returncode == 0
    Path("other", file).replace(file)
    result = nvcc("-E", "biased.cu")
    assert result.returncode
    assert "Emit all kernels with one version" in result.stdout


@pytest.mark.nvcc
@pytest.mark.parametrize("flags", ["-Xcompiler=-fPIC", "-Xcompiler=-fPIC,-flto,-O2"])
def test_an_object_of_another_version_stops_the_linker(run, flags):
    run("emit", *BIASED, "-o", "one")
    run("emit", *BIASED, "-o", "same")
    with another_version():
        run("emit", *BIASED, "-o", "other")
    sources = {
        name: f'#include "{name}/evt/core/launch.hpp"\nauto {name}() {{ return evt::last_error; }}'
        for name in ("one", "same", "other")
    }
    for name, text in (sources | {"first": FIRST_VERSION}).items():
        Path(f"{name}.cpp").write_text(text)
        assert nvcc("-c", flags, f"{name}.cpp").returncode == 0
    assert nvcc("-shared", flags, "one.o", "same.o").returncode == 0
    for name in ("other", "first"):
        result = nvcc("-shared", flags, "one.o", f"{name}.o")
        assert result.returncode
        is_one_assembly = name == "first" and "lto" in flags  # Then the assembler objects first.
        assert ("last_error" if is_one_assembly else IN_THE_LINKERS_ERROR) in result.stdout
