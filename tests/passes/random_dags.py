"""Random DAGs of mixed types, as Python text that runs under evt and under plain NumPy.

The NumPy side spells out evt's rules for types by itself, and uses none of evt's code.
"""

import random

import ml_dtypes
import numpy as np

TYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "i8": np.int8,
    "u8": np.uint8,
    "i32": np.int32,
    "i64": np.int64,
    "bool": np.bool_,
}
_BINARY = ("add", "subtract", "multiply", "maximum", "minimum", "less", "equal", "greater_equal")
_UNARY = ("negative", "absolute", "floor")
_LITERALS = ("0", "1", "2", "-3", "0.0", "1.0", "0.5", "-0.25", "True")


def _is_float(x):
    return np.asarray(x).dtype.kind not in "biu"


def _promote(*values):
    values = [np.int32(x) if type(x) is int else np.asarray(x) for x in values]
    if any(map(_is_float, values)):
        return [x.astype(np.float32) for x in values]
    if all(x.dtype == np.bool_ for x in values):
        return values
    return [x.astype(np.result_type(np.int32, *values)) for x in values]


def _number(x):
    return x.astype(np.int32) if x.dtype == np.bool_ else x


def _apply(name, *operands):
    if name == "where":
        return np.where(np.asarray(operands[0]) != 0, *_promote(*operands[1:]))
    operands = _promote(*operands)
    if name in ("subtract", *_UNARY):
        operands = list(map(_number, operands))
    return getattr(np, name)(*operands).astype(bool if name in _BINARY[5:] else operands[0].dtype)


def _convert(x, name):
    dtype, (x,) = np.dtype(TYPES[name]), _promote(x)
    if dtype.itemsize == 1 and name != "bool":
        limits = np.iinfo(dtype) if dtype.kind in "iu" else ml_dtypes.finfo(dtype)
        x = np.clip(x.astype(np.float32), float(limits.min), float(limits.max))
    return x.astype(dtype)


def _reduce(x, name, axis):
    return getattr(np, name)(*_promote(x), axis, keepdims=True)


NUMPY = {"apply": _apply, "convert": _convert, "reduce": _reduce}
EVT = {
    "apply": lambda name, *operands: getattr(np, name)(*operands),
    "convert": lambda x, name: x.to(name),
    "reduce": lambda x, name, axis: getattr(x, name)(axis, keepdim=True),
}


class Program:
    """Every value is a small multiple of 1/16, so no order of summing and no fma can change it."""

    def __init__(self, seed):
        self.random, rng = random.Random(seed), np.random.default_rng(seed)
        choice = self.random.choice
        batch, m, n = choice([(), (), (2,)]), 5, 16
        operand = choice([np.float16, np.int8])
        self.a = rng.integers(-2, 3, (*batch, m, 16)).astype(operand)
        self.b = rng.integers(-2, 3, (n, 16)).astype(operand).T
        acc = self.a.astype(np.int32) @ self.b.astype(np.int32)

        self.arguments = {"alpha": choice([0.5, 3, True])}
        for index in range(self.random.randint(1, 4)):
            shape = choice([(n,), (m, 1), (m, n), (*batch, m, n), ()])
            values = rng.integers(-8, 9, shape) / 2
            self.arguments[f"t{index}"] = _convert(values, choice(list(TYPES)))
        self.values = {"acc": acc if operand is np.int8 else acc.astype(np.float32)}
        self.values |= {name: np.asarray(*_promote(x)) for name, x in self.arguments.items()}
        self.lines = []

        tiles = self.grow(list(self.values), self.random.randint(2, 14))
        full = [name for name in tiles if self.values[name].shape == acc.shape]
        results = self.random.choices(full + full[-2:] * 3, k=self.random.randint(0, 3))
        finished = []
        for _ in range(self.random.randint(not results, 2)):
            finished += self.add(self.reduction(choice(full)))
            finished = self.grow(finished, self.random.randint(0, 2), reduces=True)
        self.results = results + finished[-2:] or ["acc"]

    def __str__(self):
        head = f"def dag({', '.join(['acc', *self.arguments])}):"
        return "\n    ".join([head, *self.lines, f"return [{', '.join(self.results)}]"])

    def function(self):
        scope = dict(EVT)
        exec(compile(str(self), "<dag>", "exec"), scope)
        return scope["dag"]

    def add(self, expression):
        value = np.asarray(eval(expression, NUMPY | self.values))
        sixteenths = value.astype(np.float64) * 16
        if (sixteenths % 1).any() or np.abs(sixteenths).max() > 2**16:
            return []
        name = f"v{len(self.lines)}"
        self.values[name] = value
        self.lines.append(f"{name} = {expression}")
        return [name]

    def reduction(self, name):
        reducer = self.random.choice(["sum", "amax", "amin", "argmax"])
        axes = [None, *range(self.values[name].ndim)]
        return f"reduce({name}, {reducer!r}, {self.random.choice(axes)})"

    def grow(self, names, count, reduces=False):
        names, choice = list(names), self.random.choice
        for _ in range(count if names else 0):
            x = choice([name for name in names if name != "alpha"][-4:])
            y, z = (choice([*names, *names, choice(_LITERALS)]) for _ in range(2))
            if reduces:
                # Rows and columns that are finished apart cannot make a tile again.
                y, z = (w if self.fits(w, x) else x for w in (y, z))
            options = [
                f"apply({choice(_BINARY)!r}, {x}, {y})",
                f"apply({choice(_BINARY[:3])!r}, {y}, {x})",
                f"apply('add', apply('multiply', {x}, {y}), {z})",
                f"apply({choice(_UNARY)!r}, {x})",
                f"apply('where', {x}, {y}, {z})",
                f"convert({x}, {choice(list(TYPES))!r})",
            ]
            names += self.add(choice(options + [self.reduction(x)] * reduces))
        return names

    def fits(self, name, other):
        shape = self.values[other].shape
        return np.broadcast_shapes(np.shape(self.values.get(name)), shape) == shape
