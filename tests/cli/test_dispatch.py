"""The dispatching entry point, linked with stand-ins for the card and for the kernels."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import evt
from evt.api.kernel import compiled_of, export_of
from evt.build.toolchain import find_nvcc
from tests.cli.words import BIASED, contents, function

CARD = r"""
#include <cstdio>
#include <initializer_list>
#include <cuda_runtime.h>

static int card;
#define cudaGetDevice(device) (*(device) = 0, cudaSuccess)
#define cudaDeviceGetAttribute(value, which, device) \
  (*(value) = (which) == cudaDevAttrComputeCapabilityMajor ? card / 10 : card % 10, \
   (void)device, cudaSuccess)
#include "biased.cu"
"""
PROGRAM = r"""
#define KERNEL(sm)                                                                              \
  void biased_sm##sm##_dense_strides(biased_sm##sm##_arguments* a) { a->a_stride_m = a->k; }    \
  size_t biased_sm##sm##_workspace_size(const biased_sm##sm##_arguments*) { return sm; }        \
  int biased_sm##sm##_launch(const biased_sm##sm##_arguments* a, void*, size_t, void*) {        \
    return a->a_stride_m == 64 ? 1 : 3;                                                         \
  }                                                                                             \
  const char* biased_sm##sm##_error() { return "sm" #sm; }
KERNEL(89) KERNEL(90) KERNEL(100)

int main() {
  biased_arguments args = {};
  args.k = 64;
  biased_dense_strides(&args);
  for (int capability : {86, 89, 90, 100, 103, 120}) {
    card = capability;
    int const status = biased_launch(&args, nullptr, 0, nullptr);
    std::printf("%d: %zu %d %s\n", card, biased_workspace_size(&args), status, biased_error());
  }
}
"""


# Each kernel's workspace is as large as its number.
NUMBERED = """
void NAME_dense_strides(NAME_arguments*) {}
size_t NAME_workspace_size(const NAME_arguments*) { return NUMBER; }
int NAME_launch(const NAME_arguments*, void*, size_t bytes, void*) { return bytes != NUMBER; }
const char* NAME_error() { return ""; }
"""
EACH_SIZE = r"""
int main() {
  biased_arguments args = {};
  for (int capability : {80, 90}) {
    for (card = capability, args.l = 3, args.m = 1; args.m <= 400; ++args.m) {
      size_t const number = biased_workspace_size(&args);
      if (biased_launch(&args, nullptr, number, nullptr)) return 1;
      std::printf("%d %d %zu\n", card, int(args.m), number);
    }
  }
}
"""
WIDE = ("bf16[4096,512].T", "bf16[4096]")


def output_of(program):
    Path("program.cu").write_text(CARD + program)
    built = find_nvcc().run(["-std=c++17", "program.cu", "-o", "program"], Path.cwd())
    assert built.returncode == 0, built.stdout
    return subprocess.check_output(["./program"], text=True).splitlines()


def lowered(a, b=WIDE[0], **options):
    return function("biased", **options).lower(*map(evt.spec, (a, b, WIDE[1])))


@pytest.mark.nvcc
def test_each_card_gets_its_kernel(run):
    run("emit", *BIASED, "-t", "sm100,sm89,sm90")
    assert output_of(PROGRAM) == [
        "86: 0 2 biased has kernels for sm89, sm90, sm100, and none for this card",
        "89: 89 1 sm89",
        "90: 90 1 sm90",
        "100: 100 1 sm100",
        "103: 100 1 sm100",
        "120: 89 1 sm89",
    ]


@pytest.mark.nvcc
def test_each_size_of_a_batch_gets_a_kernel_that_python_would_take(run):
    a = "bf16[l,m,512]"
    run("emit", "kernels.py:biased", a, *WIDE, "-t", "80,90", "--m", "1:1200")
    names = sorted(path.stem for path in Path().glob("biased_*.cu"))
    kernels = (NUMBERED.replace("NAME", x).replace("NUMBER", str(i)) for i, x in enumerate(names))
    choosers = {x: compiled_of(lowered(a, target=x)).lowered.chooser for x in (80, 90)}
    acceptable = {}
    for line in output_of("".join(kernels) + EACH_SIZE):
        card, m, number = map(int, line.split())
        equals = choosers[card].equals({"l": 3, "m": m})
        acceptable.setdefault((names[number], card), set(equals)).intersection_update(equals)
    assert len(acceptable) == len(names) > 4
    for (name, card), configs in acceptable.items():
        sources = (lowered(a, target=card, name=name, config=x).source for x in configs)
        assert Path(f"{name}.cu").read_text() in sources


@pytest.mark.parametrize("target", ["sm80", "sm90", "sm100"])
@pytest.mark.parametrize("operands", [("bf16[m,512]",), ("bf16[4,m,512]", "bf16[4,512,4096]")])
def test_each_m_gets_a_kernel_that_python_would_take(run, target, operands):
    kernel, counts = lowered(*operands, target=target), range(2049)
    plans, chooser = export_of(kernel).choice(counts).plans, compiled_of(kernel).lowered.chooser
    for m in counts:
        plan = next(plan for most, plan in plans.items() if m <= most)
        assert plan.config in chooser.equals({"m": m})
    best = {chooser.rank({"m": m})[0] for m in counts}
    assert 1 < len({plan.config for plan in plans.values()}) <= len(best)


def test_python_writes_the_same_and_check_sees_another_range(run):
    words = ("emit", "kernels.py:activated", "bf16[m,512]", WIDE[0], "scale=2.5", "-t", "90,80")
    assert not run(*words, "--m", "1:64,1024", "-o", "emitted").stderr
    kernel = function("activated").lower(*map(evt.spec, words[2:4]), scale=2.5)
    source = kernel.save("saved", m=[*range(1, 65), 1024], targets=["sm80", "sm90"])
    assert source == Path("saved/activated.cu")
    assert contents("saved") == contents("emitted")
    assert Path("saved/activated.h").read_text().splitlines()[1:] == kernel.header.splitlines()[1:]
    run(*words, "--m", "1..64, 1024", "-o", "saved", "--check")
    run(*words, "--m", "1024", "--m", "1:64", "-o", "saved", "--check")
    assert "m <= " in run(*words, "--m", "1:64", "-o", "saved", "--check", status=1).stdout


def test_where_one_kernel_serves_there_is_no_dispatcher(run):
    run("emit", "kernels.py:biased", "bf16[m,512]", *WIDE, "--m", "16", "-o", "out")
    kernel = lowered("bf16[m,512]")
    config = compiled_of(kernel).lowered.chooser.rank({"m": 16})[0]
    assert config != kernel.config
    lowered("bf16[m,512]", config=config).save("saved")
    assert contents("out") == contents("saved")


def test_the_files_say_which_sizes_the_choice_assumed(run):
    assert "n = 4096, k = 4096" in run("emit", *BIASED, "--m", "1,4096").stderr
    assert "n = 4096, k = 4096" in Path("biased.cu").read_text()
    arrays = (np.empty(shape, np.float16) for shape in ((8, 64), (64, 256), (256,)))
    source = function("biased").lower(*arrays).save("saved", m=(1, 8192))
    assert "n = 256, k = 64" in source.read_text()
