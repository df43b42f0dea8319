"""A C program starts from the numbers that Python would pass."""

import math
import shutil
import subprocess

import pytest

import evt
from evt.api.kernel import compiled_of, plan_of
from evt.backend.emit.bundle import Choice, bundle_dispatch

A, B = evt.spec("bf16[m,k]"), evt.spec("bf16[n,k].T")
PROGRAM = r"""
#include <stdio.h>
#include "numbers.h"

int main(void) {
  numbers_arguments x = numbers_defaults();
  printf("%g %g %g %g %g %d %lld %lld %d", x.alpha, x.eps, x.limits_0, x.limits_1, x.fill,
         (int)x.on, (long long)x.count, (long long)x.lowest, !x.m && !x.a && !x.out_stride_m);
}
"""


def numbers(
    acc,
    alpha=1.0,
    eps=1e-6,
    limits=(-math.inf, 6.0),
    fill=math.nan,
    on=True,
    count=3,
    lowest=-(2**63),
):
    clamped = evt.minimum(evt.maximum(alpha * acc + eps, limits[0]), limits[1])
    return evt.where(on, clamped, fill) + count + lowest


def lower(target="sm80", **given):
    return evt.epilogue(numbers, target=target).lower(A, B, **given)


def one_target():
    return lower(alpha=0.5).header


def several_targets():
    bundle = bundle_dispatch([Choice({1: plan_of(lower(x, alpha=0.5))}) for x in ("sm80", "sm90")])
    return bundle.files[bundle.header]


def types_only():
    """The part before the namespace, which needs no CUDA."""
    lines = lower(alpha=0.5).types_header.partition("\nnamespace ")[0].splitlines()
    return "\n".join(["#include <stdint.h>", *(x for x in lines if '"evt/' not in x), ""])


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize(("language", "standard"), [("c", "c99"), ("c++", "c++14")])
@pytest.mark.parametrize("make", [one_target, several_targets, types_only])
def test_the_initialiser_gives_the_defaults(tmp_path, make, language, standard):
    header = make()
    assert "// eps: f32, by default 1e-06f" in header
    (tmp_path / "numbers.h").write_text(header)
    (tmp_path / "main.txt").write_text(PROGRAM)
    flags = f"-x {language} -std={standard} -pedantic -Wall -Wextra -Werror"
    subprocess.run(["g++", *flags.split(), "main.txt", "-o", "main"], cwd=tmp_path, check=True)
    printed = subprocess.check_output([tmp_path / "main"], text=True)
    assert printed == f"0.5 1e-06 -inf 6 nan 1 3 {-(2**63)} 1"


def test_each_kernel_has_its_own_numbers_but_they_share_a_build():
    fused = evt.epilogue(numbers)
    first, second = (fused.lower(A, B, alpha) for alpha in (2.0, 3.0))
    assert "args.alpha = 2.0f;" in first.header
    assert "args.alpha = 3.0f;" in second.header
    assert compiled_of(first).sources == compiled_of(lower("sm90", alpha=4.0)).sources
