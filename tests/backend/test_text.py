"""Users' names and text stay harmless in C and C++, and the same function gives the same bytes."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from evt.backend.names import Scope, comment, identifier, string_literal
from tests.cases import CASES
from tests.passes.lowering import lower

ROOT = Path(__file__).parents[2]


def awkward(acc, int, new, shape, M, m, bias_1, bias1, β, evt, size, l, errno, a_stride_m):
    r"""A docstring that ends a comment */, has a trigraph ??/
    and lines that end in a backslash \
    #error never \
    """
    total = acc + int + new + shape + M + m + bias_1 + bias1 + β + evt + size + l + errno
    return {"class": total, 'a "key"\n#error\\': total * a_stride_m, "": total.sum(-1)}


@pytest.mark.parametrize(("language", "standard"), [("c", "c99"), ("c++", "c++14")])
def test_headers_compile_together(language, standard, tmp_path):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    lines = ["#include <errno.h>"]
    for name in ("int", "main", "<lambda>", "9 lives", "β", "../up"):
        kernel = lower(awkward, *["f32[n]"] * 12, 0.5, name=name)
        assert kernel.name.isidentifier() and kernel.name.isascii()
        (tmp_path / f"{kernel.name}.h").write_text(kernel.header, encoding="utf-8")
        lines += [
            f'#include "{kernel.name}.h"',
            f"int call_{kernel.name}({kernel.name}_arguments* x) "
            f"{{ return {kernel.name}_launch(x, 0, 0, 0) + (x->errno_ == x->int_); }}",
        ]
    (tmp_path / "main.txt").write_text("\n".join(lines) + "\n")
    # GCC warns of a trigraph even where it is harmless, in a comment.
    flags = f"-x {language} -std={standard} -fsyntax-only -pedantic -Wall -Wno-trigraphs -Werror"
    subprocess.run(["g++", *flags.split(), "main.txt"], cwd=tmp_path, check=True)


def test_names_that_look_alike_stay_apart():
    scope = Scope()
    wanted = ("x", "x", "x_2", "X", "int", "int_", "Int", "quant.scale", "β", "beta", "_")
    assert " ".join(scope.claim(identifier(name)) for name in wanted) == (
        "x x_2 x_2_2 X int_ int_2 int_3 quant_scale beta beta_2 value"
    )


@pytest.mark.parametrize("text", ["a\\", "a\\  ", "a??/", "a\nb", "a\rb", "a\u2028b", "a\\\t"])
def test_a_comment_stays_on_its_line(text):
    (line,) = comment(text).splitlines()
    assert not line.rstrip().endswith(("\\", "??/"))


def test_a_string_literal_escapes_all_that_could_end_it():
    assert string_literal('a"\\\n??/β1') == r'"a\042\134\012\077\077/\316\2621"'


def python(code, folder, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, cwd=folder, env=environment, encoding="utf-8")


def test_the_bytes_depend_on_neither_hash_seed_nor_folder(tmp_path):
    code = """
from tests.cases import CASES
for name in ("tangled", "finished_reductions", "qkv_to_cache", "shifted", "head_norm"):
    kernel = CASES[name].kernel("sm90")
    print(ascii([kernel.source, kernel.header, kernel.explain()]))
"""
    first = python(code, ROOT, PYTHONHASHSEED="1")
    assert first == python(code, tmp_path, PYTHONHASHSEED="2")
    assert str(ROOT) not in first


def test_importing_evt_imports_nothing_heavy(tmp_path):
    imported = set(python("import sys, evt; print(*sys.modules)", tmp_path).split())
    assert not imported & {"torch", "jax", "cupy", "cuda", "networkx", "jinja2", "rich", "typer"}


@pytest.mark.parametrize("name", ["finished_reductions", "every_node", "linear_gelu"])
def test_nothing_is_numbered_or_counted_out(name):
    source = CASES[name].kernel("sm90").source
    declared = re.findall(r"(?:using|struct|const|float|>) (\w+) ?[=;{]", source)
    assert declared and not [x for x in declared if re.search(r"([a-z]|_)[2-9]$", x)]
    assert not re.search(r"From<\d|maybe_unused", source)
    assert ("Scratch" in source) == ("Partial" in source)
