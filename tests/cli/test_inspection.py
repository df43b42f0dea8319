import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

import evt
from evt.backend.emit.draw import find_graphviz
from evt.build import cache
from evt.ir.errors import LaunchError
from evt.passes.pipeline import PASSES
from evt.runtime import driver
from tests.cli.words import BIASED, OPERANDS, A, B, function

needs_graphviz = pytest.mark.skipif(find_graphviz() is None, reason="needs Graphviz")


def test_explain(run):
    expected = function("biased").lower(A, B, evt.spec("bf16[n]")).explain()
    assert run("explain", *BIASED).stdout == expected
    text = run("explain", *BIASED, "--passes").stdout
    assert text.endswith(expected)
    assert all(f"After {step.name}" in text for step in PASSES)


def test_explain_shows_the_passes_before_a_refusal(run):
    result = run("explain", "kernels.py:mixes_columns", *OPERANDS, "--passes", status=2)
    assert "After propagate" in result.stdout


def test_a_dot_file_needs_no_graphviz(run, monkeypatch):
    monkeypatch.setenv("PATH", "")
    run("draw", "kernels.py:named", *OPERANDS, "-o", "picture.dot")
    titles = re.findall(r'subgraph .*\slabel="(.*)"', Path("picture.dot").read_text())
    assert titles == ["Graph", "Visitor tree", "Finisher over (m)"]

    assert "install Graphviz" in run("draw", *BIASED, status=2).stderr
    assert not Path("biased.svg").exists()
    assert function("two").lower(A, B)._repr_svg_() is None


def test_draw_refuses_an_unknown_format(run):
    assert ".svg" in run("draw", *BIASED, "-o", "picture.txt", status=2).stderr


@needs_graphviz
def test_draw_gives_what_a_notebook_shows(run):
    run("draw", "kernels.py:two", *OPERANDS)
    assert Path("two.svg").read_text() == function("two").lower(A, B)._repr_svg_()


@needs_graphviz
@pytest.mark.parametrize("name", ['<b>"x"</b>', "a:b {c|d} &lt; β", "\\N \\"])
def test_names_stay_text(name):
    kernel = evt.epilogue(lambda acc, **rest: acc + rest[name]).lower(A, B, **{name: 1.0})
    assert f"scalar {name}" in ElementTree.fromstring(kernel._repr_svg_()).itertext()


def test_doctor_says_what_works_without_tools(run, monkeypatch):
    def no_driver(*_):
        raise LaunchError("there is no CUDA driver")

    monkeypatch.setattr(driver, "_api", no_driver)
    monkeypatch.setenv("CUDACXX", "none")
    monkeypatch.setenv("CUTLASS_PATH", "[nowhere]")
    text = run("doctor").stdout
    assert "CUTLASS_PATH is [nowhere]" in text
    assert "emit, explain, .reference(): works" in text
    assert "build kernels: needs nvcc" in text
    assert "CUTLASS, driver, card" in text


def test_doctor_keeps_a_path_whole(run, monkeypatch, tmp_path):
    monkeypatch.setenv("EVT_CACHE_DIR", folder := str(tmp_path / ("long" * 30)))
    monkeypatch.setenv("CUDACXX", "none")
    assert folder in run("doctor").stdout


@pytest.mark.nvcc
def test_doctor_really_compiles(run, monkeypatch):
    assert "build kernels: works" in run("doctor").stdout
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-include absent.h")
    text = run("doctor").stdout
    assert "absent.h" in text
    assert "build kernels: needs trial build" in text


@pytest.mark.gpu
def test_doctor_finds_the_card(run):
    import torch

    text = run("doctor").stdout
    assert torch.cuda.get_device_name(0) in text
    assert "launch kernels: works" in text


def test_cache_list_and_clear(run):
    assert run("cache", "list").stdout.startswith("0 entries")
    cache.cached("my_kernel", [], lambda folder: (folder / "file").write_bytes(bytes(5000)))
    text = run("cache", "list").stdout
    assert "my_kernel" in text
    assert "1 entry (5.1 kB)" in text
    assert "removed 1 entry" in run("cache", "clear").stdout
    assert cache.list_entries() == []
