import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import evt
from tests.cli.words import BIASED, OPERANDS, A, B, contents, function

COLUMN_MAJOR = evt.spec("bf16[n,m]").T


def test_it_writes_what_save_writes(run):
    run("emit", *BIASED, "-o", "deep/down")
    function("biased").lower(A, B, evt.spec("bf16[n]")).save("saved")
    assert contents("deep/down") == contents("saved")
    assert {"biased.cu", "biased.h", "evt/core/launch.hpp"} <= contents("saved").keys()


def test_python_m_runs_the_command(run):
    command = [sys.executable, "-m", "evt", "emit", "evt.recipes:linear_gelu", *BIASED[1:]]
    root = str(Path(evt.__file__).parent.parent)
    path = os.pathsep.join([root, *filter(None, sys.path)])
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": path})
    kernel = evt.recipes.linear_gelu.lower(A, B, evt.spec("bf16[n]"))
    assert Path("linear_gelu.cu").read_text() == kernel.source


@pytest.mark.parametrize(
    "words",
    [
        ("kernels.py:biased", "BF16[M, K]", "bfloat16[n,k].t", " bias = bf16[N] "),
        ("./kernels.py:biased", *OPERANDS, "bf16[n]", "--target", "sm_90a"),
        ("kernels.py:biased", "bias=bf16[n]", "b=bf16[n,k].T", "a=bf16[m,k]"),
        ("--target=90", "-t", "SM90", *BIASED),
        ("-tH100", "-o.", *BIASED),
    ],
)
def test_spellings_mean_the_same(run, words):
    run("emit", *BIASED)
    run("emit", *words, "--check")


def test_a_file_from_windows_means_the_same(run):
    run("emit", *BIASED)
    path = Path("my project: 2/my kernels.py")
    path.parent.mkdir()
    path.write_text(Path("kernels.py").read_text(), encoding="utf-8-sig", newline="\r\n")
    run("emit", f"{path}:biased", *BIASED[1:], "--check")


@pytest.mark.parametrize(
    ("name", "words", "options", "keywords"),
    [
        ("activated", ["None", "-1.5"], {}, {"scale": -1.5}),
        (
            "activated",
            ["act=relu", "scale=2", "repeat=3"],
            {},
            {"act": "relu", "scale": 2, "repeat": 3},
        ),
        ("activated", ["act=evt.silu", "--no-fast-math"], {"fast_math": False}, {"act": evt.silu}),
        ("activated", ["scale=f32[n] or 1, align=2"], {}, {"scale": evt.spec("f32[n] or 1", 2)}),
        (
            "two",
            ["--name", "Other", "--out-dtype", "float32"],
            {"name": "other", "out_dtype": "f32"},
            {},
        ),
        ("two", ["--out", "None", "--out", "bf16[n,m].T"], {}, {"out": (None, COLUMN_MAJOR)}),
        ("activated", ["--out", "bf16[n,m].T"], {}, {"out": COLUMN_MAJOR}),
        (
            "named",
            ["--out", "d=bf16[n,m].T", "--out", "total=None"],
            {},
            {"out": {"d": COLUMN_MAJOR, "total": None}},
        ),
        ("named", ["scales=('f32[m,1]', 2.0)"], {}, {"scales": (evt.spec("f32[m,1]"), 2.0)}),
        (
            "two",
            ["--config", "tile=64x128x64, schedule=pingpong"],
            {"config": {"tile": (64, 128, 64), "schedule": "pingpong"}},
            {},
        ),
        ("two", ["--config", "tile=128x256"], {"config": {"tile": (128, 256, 64)}}, {}),
        (
            "two",
            ["--config", "Config(cluster=(1, 2), raster='n')"],
            {"config": {"cluster": (1, 2), "raster": "n"}},
            {},
        ),
    ],
)
def test_words_mean_what_python_does(run, name, words, options, keywords):
    run("emit", f"kernels.py:{name}", *OPERANDS, *words)
    kernel = function(name, **options).lower(A, B, **keywords)
    assert Path(f"{kernel.name}.cu").read_text() == kernel.source


def test_python_tells_the_right_spelling_too(run):
    with pytest.raises(evt.Error, match=re.escape("write config={'tile': (128, 256)}")):
        function("two", tile=(128, 256))


def test_tf32_and_grouped_operands(run):
    run("emit", "kernels.py:two", "f32[m,k]", "f32[n,k].T", "--tf32")
    assert "f32[m, k]" in Path("two.h").read_text()
    run("emit", "kernels.py:two", "bf16[m,k]", "bf16[l,n,k].T", "--grouped")
    b = evt.grouped(evt.spec("bf16[l,n,k].T"), evt.spec("i32[l]"))
    assert Path("two.cu").read_text() == function("two").lower(A, b).source


def test_a_file_keeps_its_options_imports_its_neighbours_and_may_print(run):
    Path("sub").mkdir()
    Path("sub/neighbour.py").write_text("FACTOR = 3\n")
    Path("sub/own.py").write_text(
        "import evt, neighbour\nprint('hello')\n"
        "f = evt.epilogue(lambda acc: acc * neighbour.FACTOR, name='own', target='sm80')\n"
        "lowered = f.lower(evt.spec('bf16[m,k]'), evt.spec('bf16[n,k].T'))\n"
    )
    try:
        manifest = json.loads(run("emit", "sub/own.py:f", *OPERANDS, "--json").stdout)
    finally:
        del sys.modules["neighbour"]
    assert {Path("sub/own.py").absolute(), Path("sub/neighbour.py").absolute()} <= set(
        map(Path, manifest["depends"])
    )
    assert "-gencode=arch=compute_80,code=compute_80" in manifest["sources"][0]["flags"]
    run("emit", "sub/own.py:lowered", "--check")
    del sys.modules["neighbour"]
    assert not Path("sub/__pycache__").exists()


def test_several_targets_share_the_header_of_one(run):
    run("emit", *BIASED, "-o", "one")
    run("emit", *BIASED, "-o", "all", "-t", "sm90,sm80", "-t", "100", "--config", "sm80:stages=2")
    one, several = (Path(folder, "biased.h").read_text() for folder in ("one", "all"))
    assert one.splitlines()[1:] == several.splitlines()[1:]
    for target, config in (("sm80", {"stages": 2}), ("sm90", None)):
        alone = function("biased", target=target, name=f"biased_{target}", config=config)
        source = alone.lower(A, B, evt.spec("bf16[n]")).source
        assert Path(f"all/biased_{target}.cu").read_text() == source


def test_unchanged_files_keep_their_timestamps(run):
    run("emit", *BIASED, "-o", "out")
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    for path in files:
        os.utime(path, (0, 0))
    run("emit", *BIASED, "-o", "out", "--no-fast-math")
    assert [path.name for path in files if path.stat().st_mtime] == ["biased.cu"]


def test_check_writes_nothing_and_shows_a_diff(run):
    assert "biased.cu is missing" in run("emit", *BIASED, "-o", "out", "--check", status=1).stdout
    assert not Path("out").exists()
    run("emit", *BIASED, "-o", "out")
    header = Path("out/biased.h")
    header.write_text(header.read_text(), newline="\r\n")
    run("emit", *BIASED, "-o", "out", "--check")

    before = contents("out")
    Path("kernels.py").write_text(Path("kernels.py").read_text().replace("+ bias", "- bias"))
    diff = run("emit", *BIASED, "-o", "out", "--check", status=1).stdout
    assert re.search(r"^-  .*acc \+ bias;\n\+  .*acc - bias;$", diff, re.MULTILINE)
    assert contents("out") == before


@pytest.mark.parametrize("target", ["sm80", "sm90", "sm100"])
def test_just_the_types(run, target):
    run("emit", *BIASED, "-t", target, "--types-only", "-o", "out")
    kernel = function("biased", target=target).lower(A, B, evt.spec("bf16[n]"))
    assert kernel.save("saved", types_only=True).read_text() == kernel.types_header
    files = contents("out")
    assert files == contents("saved")
    assert "template <class Tiling>\nstruct Epilogue" in kernel.types_header
    assert set(re.findall('#include "(.+)"', kernel.types_header)) <= files.keys()
    assert not [name for name in files if "gemm" in name or name.endswith((".cu", ".h"))]


@pytest.mark.parametrize("flags", [["--types-only", "--stock"], ["--stock"]])
def test_a_stock_tree_is_one_file_and_the_same_from_python(run, tmp_path, flags):
    specs = "bf16[m,k]", "bf16[n,k].T", "bf16[n]"
    run("emit", "evt.recipes:linear", *specs, *flags, "-o", "stock")
    (header,) = (tmp_path / "stock").iterdir()
    kernel = evt.recipes.linear.lower(*map(evt.spec, specs))
    saved = kernel.save(tmp_path / "saved", types_only=True, stock=True)
    assert "fusion::Sm90RowBroadcast<" in header.read_text() == saved.read_text()
