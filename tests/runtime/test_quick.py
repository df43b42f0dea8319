"""The quick route, as far as it can be checked without a GPU."""

import ctypes
import re
from dataclasses import replace

import numpy as np
import pytest

import evt
from evt.api.kernel import program_of
from evt.backend.render import Skeleton, Sources
from evt.backend.resources import headers
from evt.backend.skeleton import hollow_out
from evt.ir.errors import BuildError
from evt.runtime import cache, quick
from evt.runtime.build import build, resource_usage
from tests.cases import CASES
from tests.cases.case import Case
from tests.runtime.random_math import inputs, random_math

ARGUMENTS = {"scale": "f32[m,1]", "bias": "bf16[n]"}
CONFIGS = {"sm90": {"tile": (64, 64, 64), "schedule": "pingpong", "cluster": (1, 1)}}


def edited(function, **arguments):
    case = Case("edited", function, ARGUMENTS | arguments, configs=CONFIGS)
    return program_of(case.kernel("sm90"))


def before(acc, scale, bias):
    pre = acc * scale + bias
    total = (pre * pre).sum(-1)
    return evt.relu(pre), pre, total


def after(acc, scale, bias):
    """Other math, other names, and the inputs and outputs in another order."""
    x = evt.tanh(bias) - scale / (acc + 2)
    norm = abs(x).sum(-1)
    return x, evt.gelu(x), norm


def test_the_skeleton_does_not_depend_on_the_math():
    first, second = (edited(function).sources.skeleton() for function in (before, after))
    assert (first.source, first.header) == (second.source, second.header)
    assert first.math != second.math


def test_the_skeleton_depends_on_the_loads():
    first, second = (edited(before, bias=bias).sources for bias in ("bf16[n]", "f32[n]"))
    assert first.skeleton().source != second.skeleton().source


def test_each_input_reaches_its_own_parameter():
    _, (hole,) = hollow_out(edited(after).plan)
    names = [parameter.name for parameter in hole.math.parameters]
    assert names != ["acc", *ARGUMENTS]
    assert names == [["acc", *ARGUMENTS][position] for position in hole.arguments]


def test_each_output_reaches_its_own_store():
    skeleton = edited(before).sources.skeleton()
    members = re.findall(r"float (value\w*);", skeleton.source)
    (stored,) = re.findall(r"StoreOut1, evt::From<0, &Math::Outputs::(\w+)>", skeleton.source)
    assert re.search(rf"<{members.index(stored)}>, .*y\.pre\b", skeleton.math)


def test_random_math_has_one_skeleton_and_the_references_results():
    skeletons = set()
    for seed in range(12):
        case, expected, error = random_math(seed)
        np.testing.assert_allclose(case.reference(inputs()), expected, rtol=error)
        skeletons.add(program_of(case.kernel("sm90")).sources.skeleton().source)
    assert len(skeletons) == 1


def test_an_unknown_route_is_refused(monkeypatch):
    monkeypatch.setenv("EVT_BUILD", "fast")
    with pytest.raises(BuildError, match="quick or whole"):
        build(edited(before).sources, "90a")


def toy(function):
    """Real math and a real hole, in a kernel without CUTLASS."""
    sources = edited(function).sources
    skeleton = sources.skeleton()

    def kernel(source):
        functor = re.search(r"^struct Math {.*?^};", source, re.DOTALL | re.MULTILINE)[0]
        return f"""#include "evt/math.hpp"
{functor}
__global__ void toy(float* x) {{ x[0] = Math{{}}(x[1], x[2], x[3]); }}
extern "C" __attribute__((visibility("default"))) void launch() {{ toy<<<1, 1>>>(nullptr); }}
"""

    hollow = Skeleton(kernel(skeleton.source), "", skeleton.math)
    return Sources("math", kernel(sources.source), "", headers("math.hpp"), lambda: hollow)


def log_of(library):
    return library.with_name("build.log").read_text()


def skeletons():
    return [entry for entry in cache.list_entries() if entry.name.endswith("_skeleton")]


@pytest.mark.nvcc
def test_an_edit_keeps_the_skeleton_unless_its_math_needs_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("EVT_CACHE_DIR", str(tmp_path))
    functions = {
        1234.5: lambda acc, scale, bias: acc * scale + bias * 1234.5,
        6789.5: lambda acc, scale, bias: evt.log1p(bias - acc) / scale * 6789.5,
        2468.5: lambda acc, scale, bias: evt.sin(acc * scale + bias) * 2468.5,
    }
    libraries = [build(toy(function), "90a", "quick") for function in functions.values()]
    assert ["Compiled whole" in log_of(library) for library in libraries] == [False, False, True]
    assert len(skeletons()) == 1
    for constant, library in zip(functions, libraries, strict=True):
        assert ctypes.CDLL(str(library)).launch
        assert resource_usage(library).registers > 0
        content = library.read_bytes()
        assert [x for x in functions if np.float32(x).tobytes() in content] == [constant]


@pytest.mark.nvcc
def test_a_mistake_in_the_source_is_reported_as_by_a_whole_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("EVT_CACHE_DIR", str(tmp_path))
    broken = Skeleton("", "", "mistake")
    sources = replace(toy(lambda acc, scale, bias: acc + scale + bias), source="mistake")
    with pytest.raises(BuildError, match=r"math\.cu\(1\): error"):
        build(replace(sources, skeleton=lambda: broken), "90a", "quick")


@pytest.mark.kernels
@pytest.mark.parametrize("target", ["sm80", "sm90"])
def test_the_device_has_all_that_the_host_registers(target, tmp_path, monkeypatch):
    """The two halves come from separate runs of nvcc, and meet by name."""
    monkeypatch.setenv("EVT_CACHE_DIR", str(tmp_path))
    program = program_of(CASES["finished_reductions"].kernel(target))
    library = build(program.sources, program.architecture(None), "quick")
    assert "Compiled whole" not in log_of(library)
    (kept,) = (entry.path for entry in skeletons())
    declared = re.findall(
        r"^(?:\.visible \.entry|\.global .*) (\w+)", (kept / quick._DEVICE).read_text(), re.M
    )
    assert len(declared) > 1
    host = (kept / quick._HOST).read_bytes()
    registered = set(re.findall(rb"\0(_ZN\d+_INTERNAL_\w+)(?=\0)", host))
    assert registered <= {name.encode() for name in declared}
    assert all(f"\0{name}\0".encode() in host for name in declared if "_kernel" in name)
