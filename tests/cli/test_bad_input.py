import errno
from pathlib import Path

import pytest

from tests.cli.words import BIASED, OPERANDS, contents


def refusal(run, *words):
    before = contents(".")
    result = run("emit", *words, status=2)
    assert result.stdout == ""
    assert result.stderr.startswith("evt: error: ")
    assert len(result.stderr.splitlines()) <= 2
    assert contents(".") == before
    return result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("nowhere.py:f", *OPERANDS), "cannot read nowhere.py: No such file"),
        (("no.where:f", *OPERANDS), "there is no module no.where"),
        (("kernels.py", *OPERANDS), "kernels.py:NAME; it has biased, activated"),
        (("kernels.py:biassed", *OPERANDS), "did you mean `biased`?"),
        (("evt.recipes:__name__", *OPERANDS), "is no function"),
        (("kernels.py:biased", "bf16[m,k]"), "the spec of `b` is missing"),
        (("kernels.py:biased", *OPERANDS), "missing its argument 'bias'"),
        (("kernels.py:biased", *OPERANDS, "bias=bf16[n"), "cannot read the spec 'bf16[n'"),
        (("kernels.py:biased", *OPERANDS, "bias=bf16(n)"), "cannot read 'bf16(n)'"),
        (("kernels.py:biased", *OPERANDS, "bias=bf17[n]"), "bf17"),
        (("kernels.py:biased", *OPERANDS, "bias=bf16[n] align=3"), "power of two"),
        (("kernels.py:biased", *OPERANDS, "bias=bf16"), "kernels.py:6"),
        (("kernels.py:mixes_columns", *OPERANDS), "kernels.py:25"),
        ((*BIASED, "bias=1"), "`bias` is given twice"),
        ((*BIASED, "--targte", "sm90"), "there is no option --targte; did you mean --target?"),
        ((*BIASED, "-arch=sm_90"), "no option -arch; the option is --target"),
        ((*BIASED, "-output", "here"), "the option is --output"),
        ((*BIASED, "--types_only"), "the option is --types-only"),
        ((*BIASED, "--n", "4096"), "in the specs"),
        ((*BIASED, "--tile", "128x256"), "write --config tile=128x256"),
        ((*BIASED, "tile=128x256"), "write --config tile=128x256"),
        ((*BIASED, "m=1:8192"), "the option is --m"),
        ((*BIASED, "target=sm80"), "the option is --target"),
        ((*BIASED, "-t", "sm80", "sm90"), "write -t sm90"),
        ((*BIASED, "-o", "out/my kernel.cu"), "write -o out --name 'my kernel'"),
        (("kernels.py:two", "bf16[m,", "k]", "bf16[k,n]"), "put it in quotes"),
        (("linear_gelu", *OPERANDS), "write evt.recipes:linear_gelu"),
        (("evt.recipes.linear", *OPERANDS), "write evt.recipes:linear"),
        ((*BIASED, "-t", "sm80", "-t", "sm70"), "no target 'sm70'"),
        ((*BIASED, "--config", "big"), "cannot read --config"),
        ((*BIASED, "--config", "tiles=1"), "tile, stages"),
        ((*BIASED, "--config", "sm80:stages=2"), "no --target does"),
        ((*BIASED, "--out", "build"), "-o"),
        ((*BIASED, "-t", "80,90", "--config", "sm90:tile=8x8x8"), "does not work here"),
        ((*BIASED, "-t", "80,90", "--types-only"), "one target"),
        (("kernels.py:two", "bf16[m,k]", "bf16[l,k,n]", "--grouped", "--types-only"), "grouped"),
        ((*BIASED, "--m", "8192:1"), "as in 1:8192"),
        ((*BIASED, "--m", "1:"), "as in 1:8192"),
        ((*BIASED, "--m", "-4"), "as in 1:8192"),
        ((*BIASED, "--m", f"1:{10**30}"), "at most"),
        ((*BIASED, "--m", f"1,{10**30}"), "must be below"),
        ((*BIASED, "--m", "1:64", "--types-only"), "take no m"),
        (("kernels.py:two", "bf16[16,k]", "bf16[k,n]", "--m", "1:64"), "always has 16 rows"),
        ((*BIASED, "-o", "kernels.py/out"), "Not a directory"),
    ],
)
def test_bad_words(run, words, message):
    assert message in refusal(run, *words)


@pytest.mark.parametrize(
    ("operands", "start"),
    [
        (("bf16[m,k]", "bf16[n,k]"), "cannot multiply"),
        (("bf16[m]", "bf16[k,n]"), "a must be"),
        (("bf16[m,k]", "f16[k,n]"), "a is bf16"),
    ],
)
def test_an_error_in_the_words_blames_no_file(run, operands, start):
    assert refusal(run, "kernels.py:two", *operands).startswith(f"evt: error: {start}")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"def f(acc:\n", "bad.py:1: SyntaxError"),
        (b"\nimport not_installed\n", "bad.py:2: ModuleNotFoundError"),
        (b"def f(acc):\n    return acc * missing\n", "bad.py:2: NameError"),
        (b"import json\njson.loads('')\n", "bad.py:2: JSONDecodeError"),
        (b"import evt\nevt.spec('what')\n", "bad.py:2: cannot read the spec"),
        (b"raise SystemExit(0)\n", "bad.py:1: SystemExit"),
        (b"x = '\xe9'\n", "bad.py"),
        ("x = 1\n".encode("utf-16"), "bad.py"),
    ],
)
def test_an_error_in_the_file_points_at_its_line(run, source, message):
    Path("bad.py").write_bytes(source)
    assert message in refusal(run, "bad.py:f", *OPERANDS)


def test_a_folder_in_a_files_place(run):
    Path("out/biased.cu").mkdir(parents=True)
    assert "biased.cu: Is a directory" in refusal(run, *BIASED, "-o", "out")


@pytest.mark.parametrize("step", ["write_bytes", "replace"])
@pytest.mark.parametrize("folder", ["old", "new/folder"])
def test_a_failure_at_a_later_file_leaves_all_as_it_was(run, monkeypatch, step, folder):
    run("emit", *BIASED[:3], "bias=f32[n]", "-o", "old")
    real, calls = getattr(Path, step), []

    def fail_second(path, argument):
        calls.append(path)
        if len(calls) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, argument)

    monkeypatch.setattr(Path, step, fail_second)
    assert "No space left" in refusal(run, *BIASED, "-o", folder)
