import cProfile
import sys
from textwrap import dedent
from types import ModuleType

import pytest

from evt.frontend.call import Signature
from evt.frontend.constexpr import Constexpr
from evt.frontend.watch import watching

PRELUDE = """
import collections, contextlib, contextvars, dataclasses, functools, os, threading
from types import SimpleNamespace
import numpy as np

class Config:
    shared = 1
    def __init__(self): self.scale, self.step = 1, 0
    def method(self, acc): return acc * self.scale
    __call__ = method
    @property
    def double(self): return 2 * self.scale

class Slotted:
    __slots__ = ("scale",)

def make(scale):
    def function(acc): return acc * scale
    def change(value):
        nonlocal scale
        scale = value
    return function, change

X, config = 1, Config()
"""


def watch(function, *args):
    call = Signature(function).bind(args, {})
    with watching() as watched:
        call.invoke(1, call.leaves)
    return watched


def load(program):
    namespace = {}
    exec(PRELUDE + dedent(program), namespace)
    return namespace


CHANGES = {
    "global": ("f = lambda acc: X", "X = 2"),
    "type only": ("f = lambda acc: X", "X = 1.0"),
    "sign of zero": ("X = 0.0; f = lambda acc: X", "X = -0.0"),
    "deleted": ("f = lambda acc: X", "del X"),
    "hidden builtin": ("f = lambda acc: abs(acc)", "abs = round"),
    "comprehension": ("f = lambda acc: [X for _ in 'a']", "X = 2"),
    "cell": ("f, change = make(1)", "change(2)"),
    "helper's cell": ("g, change = make(1); f = lambda acc: g(acc)", "change(2)"),
    "helper's global": ("g = lambda: X; f = lambda acc: g()", "X = 2"),
    "helper redefined": ("g = lambda: 1; f = lambda acc: g()", "g = lambda: 2"),
    "helper reloaded": ("g = lambda: 1; f = lambda acc: g()", "g.__code__ = (lambda: 2).__code__"),
    "helper's default": ("g = lambda x=[1]: x; f = lambda acc: g()", "g.__defaults__[0][0] = 2"),
    "function attribute": ("f = lambda acc: f.x; f.x = 1", "f.x = 2"),
    "attribute": ("f = lambda acc: config.scale", "config.scale = 2"),
    "namespace replaced": ("f = lambda acc: config.scale", "config.__dict__ = {'scale': 2}"),
    "class attribute": ("f = lambda acc: config.shared", "Config.shared = 2"),
    "class attribute hidden": ("f = lambda acc: config.shared", "config.shared = 2"),
    "property": ("f = lambda acc: config.double", "config.scale = 2"),
    "self": ("f = config.method", "config.scale = 2"),
    "callable object": ("f = config", "Config.__call__ = lambda self, acc: 0"),
    "slot": ("s = Slotted(); s.scale = 1; f = lambda acc: s.scale", "s.scale = 2"),
    "nested": ("t = ({'c': [config]},); f = lambda acc: t[0]['c'][0].scale", "config.scale = 2"),
    "list": ("xs = [1]; f = lambda acc: sum(xs)", "xs.append(2)"),
    "dict": ("d = {'x': 1}; f = lambda acc: d['x']", "d['x'] = True"),
    "set": ("s = set(); f = lambda acc: 'x' in s", "s.add('x')"),
    "array": ("a = np.ones(3); f = lambda acc: a[1]", "a[1] = 2"),
    "library mapping": ("d = collections.ChainMap({'x': 1}); f = lambda acc: d['x']", "d['x'] = 2"),
    "absent attribute": ("f = lambda acc: getattr(config, 'eps', 0)", "config.eps = 1"),
    "computed name": ("n = 'ale'; f = lambda acc: getattr(config, 'sc' + n)", "config.scale = 2"),
    "vars": ("f = lambda acc: vars(config)", "config.step = 2"),
    "globals": ("f = lambda acc: globals()['X']", "X = 2"),
    "partial": ("f = functools.partial(lambda c, acc: c.scale, config)", "config.scale = 2"),
    "context variable": ("v = contextvars.ContextVar('v'); f = lambda acc: v.get(0)", "v.set(2)"),
    "thread local": ("t = threading.local(); t.x = 1; f = lambda acc: t.x", "t.x = 2"),
    "library decorator": (
        "g, change = make(1); h = functools.singledispatch(abs); h.register(int, g); del g\n"
        "f = lambda acc: h(acc)",
        "change(2)",
    ),
    "counter that is read": ("def f(acc):\n global X; X += 1; return X", "X = 9"),
}


@pytest.mark.parametrize(("program", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_is_noticed(program, change):
    namespace = load(program)
    watched = watch(namespace["f"])
    assert not watched.is_stale()
    exec(change, namespace)
    assert watched.is_stale()


@pytest.mark.parametrize(
    ("program", "change"),
    [
        ("f = lambda acc: config.scale", "config.step += 1; X = 2; scale = 3"),
        ("f = lambda acc: getattr(config, 'scale', None)", "config.step += 1"),
        ("X = 1e3; f = lambda acc: X", "X = float('1e3')"),
        ("X = float('nan'); f = lambda acc: X", "X = float('nan')"),
        ("g = lambda: X; f = lambda acc: acc or g()", "X = 2"),
        ("xs = []; xs.append(xs); f = lambda acc: len(xs)", "X = 2"),
    ],
)
def test_a_change_without_effect_is_not(program, change):
    namespace = load(program)
    watched = watch(namespace["f"])
    exec(change, namespace)
    assert not watched.is_stale()


@pytest.mark.parametrize(
    "tally", ["calls.append(1)", "calls[0] += 1", "X += 1", "config.step += 1"]
)
def test_traces_that_count_themselves_leave_each_other_fresh(tally):
    function = load(f"calls = [0]\ndef f(acc):\n global X; {tally}; return acc")["f"]
    first, second = watch(function), watch(function)
    assert not first.is_stale()
    assert not second.is_stale()


def test_constants_that_count_by_identity_are_watched():
    def function(acc, config: Constexpr, activation):
        return activation(acc) * config.scale

    namespace = load("g, change = make(1)")
    for change in ("config.scale = 2", "change(2)"):
        watched = watch(function, namespace["config"], namespace["g"])
        assert not watched.is_stale()
        exec(change, namespace)
        assert watched.is_stale()


@pytest.mark.parametrize(
    "program",
    [
        "import settings; f = lambda acc: settings.SCALE",
        "def f(acc):\n from settings import SCALE; return SCALE",
    ],
)
def test_a_constant_of_another_module(program, monkeypatch):
    settings = ModuleType("settings")
    settings.SCALE = 1
    monkeypatch.setitem(sys.modules, "settings", settings)
    watched = watch(load(program)["f"])
    assert not watched.is_stale()
    settings.SCALE = 2
    assert watched.is_stale()


def test_code_that_runs_on_import_is_not_watched(tmp_path, monkeypatch):
    (tmp_path / "imported_once.py").write_text("A = 1\nB = (lambda: A)()\n")
    monkeypatch.syspath_prepend(tmp_path)
    watched = watch(
        load("def f(acc):\n import imported_once; return (lambda: config.scale)()")["f"]
    )
    sys.modules.pop("imported_once").A = 2
    assert not watched.is_stale()


def test_the_environment(monkeypatch):
    watched = watch(load("f = lambda acc: os.getenv('EPILOGUE_SCALE')")["f"])
    assert not watched.is_stale()
    monkeypatch.setenv("EPILOGUE_SCALE", "2")
    assert watched.is_stale()


def test_a_torch_module_is_watched_by_what_it_reads():
    torch = pytest.importorskip("torch")

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(100))
            self.register_buffer("scale", torch.ones(()))
            self.activation = torch.nn.Sequential(torch.nn.LeakyReLU(0.1))

        @torch.no_grad()
        def forward(self, acc):
            return self.activation(torch.ones(1)) * float(self.scale) * self.training

    layer = Layer()
    for change in (
        lambda: setattr(layer.activation[0], "negative_slope", 0.2),
        lambda: layer.activation.append(torch.nn.ReLU()),
        lambda: setattr(layer, "activation", torch.nn.ReLU()),
        lambda: layer.scale.fill_(2),
        layer.eval,
    ):
        watched = watch(layer)
        layer.weight.detach().add_(1)
        assert not watched.is_stale()
        change()
        assert watched.is_stale()


def test_a_debugger_and_a_profiler_keep_their_hooks():
    def debugger(frame, event, argument): ...

    def marker(): ...

    namespace = load("f = lambda acc: X")
    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        with cProfile.Profile() as profiler:
            watched = watch(namespace["f"])
            marker()
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    assert marker.__code__ in [entry.code for entry in profiler.getstats()]
    assert not watched.is_stale()
    namespace["X"] = 2
    assert watched.is_stale()


def test_the_hook_is_removed_after_an_error():
    before = sys.gettrace(), sys.getprofile()
    with pytest.raises(ZeroDivisionError):
        watch(lambda acc: acc / 0)
    assert (sys.gettrace(), sys.getprofile()) == before
