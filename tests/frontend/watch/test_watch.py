import cProfile
import gc
import os
import sys
from textwrap import dedent
from types import ModuleType

import pytest

from evt.frontend.arguments.call import Signature
from evt.frontend.arguments.constexpr import Constexpr
from evt.frontend.trace.captures import Captures
from evt.frontend.trace.symbols import Symbols
from evt.frontend.watch.observe import observe

PRELUDE = """
import array, collections, contextlib, contextvars, dataclasses, datetime, enum, functools, io
import itertools, math, os, pathlib, random, threading, time, weakref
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
    signature = Signature(function)
    leaves, structure = signature.bind(args, {})
    captures = Captures(Symbols(), 0)
    captures.is_paused = True  # Nothing is traced here.
    return observe(signature.call(1, structure, leaves), function, structure.skeleton, captures)[1]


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
    "library's table": (
        "h = functools.singledispatch(abs); f = lambda acc: h(acc); h(1)",
        "h.register(int, round)",
    ),
    "class swapped": ("f = lambda acc: config.shared", "config.__class__ = type('C', (), {})"),
    "property added": ("f = lambda acc: config.scale", "Config.scale = property(lambda _: 2)"),
    "method hidden": ("f = lambda acc: config.method(acc)", "config.method = abs"),
    "library's method hidden": (
        "d = collections.UserDict(); f = lambda acc: d.get(1)",
        "d.get = abs",
    ),
    "namespace": ("s = SimpleNamespace(x=1); f = lambda acc: repr(s)", "s.x = 2"),
    "pattern": (
        "Config.__match_args__ = ('scale',)\n"
        "def f(acc):\n match config:\n  case Config(x): return x",
        "config.scale = 2",
    ),
    "weak reference": ("r = weakref.ref(config); f = lambda acc: r().scale", "config.scale = 2"),
    "large array's shape": ("a = np.ones(1 << 20); f = lambda acc: a.shape", "a.shape = 2, -1"),
}


@pytest.mark.parametrize(("program", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_is_noticed(program, change):
    namespace = load(program)
    watched = watch(namespace["f"])
    assert not watched.is_stale()
    exec(change, namespace)
    assert watched.is_stale()


UNWATCHABLE = {
    "proxy": "p = weakref.proxy(config); f = lambda acc: p.scale",
    "large array": "a = np.ones(1 << 20, 'f4'); f = lambda acc: a[5]",
    "array of C": "a = array.array('f', [1]); f = lambda acc: a[0]",
    "memory view": "a = memoryview(bytearray(1)); f = lambda acc: a[0]",
    "dict's view": "v = {1: 2}.values(); f = lambda acc: sum(v)",
    "iterator": "c = itertools.count(); f = lambda acc: next(c)",
    "cache": "g = functools.cache(lambda: X); g(); f = lambda acc: g()",
    "clock": "f = lambda acc: time.time()",
    "clock in a partial": "g = functools.partial(time.time); f = lambda acc: g()",
    "date": "f = lambda acc: datetime.date.today()",
    "random": "f = lambda acc: random.uniform(0, 1)",
    "NumPy's random": "f = lambda acc: np.random.default_rng().random()",
    "NumPy's random by name": "from numpy.random import rand; f = lambda acc: rand()",
    "file": "f = lambda acc: open(os.devnull).close()",
    "path": "p = pathlib.Path(os.devnull); f = lambda acc: p.read_text()",
    "thread": "def f(acc):\n t = threading.Thread(target=int); t.start(); t.join()",
    "counter that is read": "def f(acc):\n global X; X += 1; return X",
    "queue": "xs = [1, 2]; f = lambda acc: xs.pop()",
    "helper's counter": "def g(c): c.step = c.step + 1\nf = lambda acc: g(config)",
}


@pytest.mark.parametrize("program", UNWATCHABLE.values(), ids=UNWATCHABLE)
def test_what_cannot_be_watched_is_never_trusted(program):
    assert watch(load(program)["f"]).is_stale()


def test_a_value_that_is_made_on_first_use_is_trusted_from_the_second_trace_on():
    function = load("d = {}; f = lambda acc: d.setdefault('x', X)")["f"]
    assert watch(function).is_stale()
    assert not watch(function).is_stale()


@pytest.mark.parametrize(
    ("program", "change"),
    [
        ("f = lambda acc: math.sqrt(np.prod([2, 3])) + np.tanh(np.finfo('f2').max)", "X = 2"),
        ("f = lambda acc: print(f'{acc}'.upper(), sorted({1: 2}.items()))", "X = 2"),
        ("E = enum.Enum('E', 'a b'); f = lambda acc: E.a.value + (E.b is E(1))", "X = 2"),
        ("P = collections.namedtuple('P', 'x'); f = lambda acc: P(acc)._replace(x=1).x", "X = 2"),
        ("D = dataclasses.make_dataclass('D', ['x']); f = lambda acc: D(acc).x", "X = 2"),
        ("f = lambda acc: Config().double", "X = 2"),
        ("a = np.ones(1 << 20); f = lambda acc: a.shape[0]", "a[0] = 2"),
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


@pytest.mark.parametrize(
    ("program", "change"),
    [
        ("f = lambda acc: relu(one)", "relu.forward = abs"),
        ("f = lambda acc: relu(one)", "relu.register_forward_hook(lambda *_: None)"),
        ("f = lambda acc: relu(one)", "undo = nn.modules.module.register_module_forward_hook(max)"),
        ("m = Act(); f = lambda acc: m(one)", "Act.forward = lambda self, x: x"),
        ("m = nn.ParameterList([one]); f = lambda acc: m[0].item()", "m[0] = one + 1"),
        ("m = nn.ParameterList([one]); f = lambda acc: sum(m)", "m.append(one)"),
        ("m = nn.ParameterDict({'x': one}); f = lambda acc: list(m.values())", "m['x'] = one + 1"),
        ("m = nn.ModuleDict({'x': relu}); f = lambda acc: m['x'](one)", "m['x'] = nn.Tanh()"),
        ("m = nn.Linear(1, 1); f = lambda acc: list(m.parameters())", "m.bias.data += 1"),
        ("m = nn.Linear(99, 99); f = lambda acc: m.weight.dtype", "m.half()"),
        ("f = lambda acc: one.item()", "one.data += 1"),
    ],
)
def test_a_change_to_pytorchs_objects_is_noticed(program, change):
    pytest.importorskip("torch")
    prelude = "import torch; from torch import nn; Act = type('Act', (nn.ReLU,), {})\n"
    namespace = load(f"{prelude}relu, one = nn.ReLU(), torch.ones(())\n{program}")
    watched = watch(namespace["f"])
    assert not watched.is_stale()
    exec(change, namespace)
    is_stale = watched.is_stale()
    if "undo" in namespace:
        namespace["undo"].remove()
    assert is_stale


@pytest.mark.parametrize(
    "expression",
    ["large[0]", "torch.rand(())", "torch.is_grad_enabled()", "torch.ones(1).normal_()"],
)
def test_pytorchs_hidden_state_is_never_trusted(expression):
    pytest.importorskip("torch")
    program = f"import torch; large = torch.ones(1 << 20); f = lambda acc: {expression}"
    assert watch(load(program)["f"]).is_stale()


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


def test_the_garbage_collector_is_not_taken_for_the_function():
    def callback(phase, info):
        os.getpid()

    gc.callbacks.append(callback)
    try:
        watched = watch(lambda acc: [[] for _ in range(10_000)])
    finally:
        gc.callbacks.remove(callback)
    assert not watched.is_stale() and gc.isenabled()


def test_the_hook_is_removed_after_an_error():
    before = sys.gettrace(), sys.getprofile()
    with pytest.raises(ZeroDivisionError):
        watch(lambda acc: acc / 0)
    assert (sys.gettrace(), sys.getprofile()) == before
