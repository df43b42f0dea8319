"""Random epilogues made of views, as Python text that runs under evt and under plain NumPy."""

import math
import random

import numpy as np

import evt


def _pad(x, axis, before, after, fill):
    widths = [(before, after) if i == axis else (0, 0) for i in range(x.ndim)]
    return np.pad(x, widths, constant_values=fill)


def _gather(table, indices):
    inside = (indices >= 0) & (indices < len(table))
    rows = np.zeros(indices.shape + table.shape[1:], table.dtype)
    rows[inside] = table[indices[inside]]
    return rows


def _scatter(values, indices, rows):
    result = np.zeros((rows, *values.shape[1:]), values.dtype)
    inside = (indices >= 0) & (indices < rows)
    result[indices[inside]] = values[inside]
    return result


def _unflatten(x, axis, inner):
    return x.reshape(*x.shape[:axis], -1, inner, *x.shape[axis + 1 :])


NUMPY = {
    "np": np,
    "pad": _pad,
    "gather": _gather,
    "scatter": _scatter,
    "unflatten": _unflatten,
    "merge": lambda x, axis: x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :]),
    "stack": np.stack,
    "iota": lambda x, axis: np.indices(x.shape)[axis].astype(np.float32),
}
EVT = {
    "np": np,
    "pad": lambda x, axis, before, after, fill: evt.pad(
        x, (0, 0) * (x.ndim - 1 - axis) + (before, after), fill
    ),
    "gather": lambda table, indices: table[indices],
    "scatter": evt.scatter,
    "unflatten": lambda x, axis, inner: x.unflatten(axis, (-1, inner)),
    "merge": lambda x, axis: x.flatten(axis, axis + 1),
    "stack": evt.stack,
    "iota": evt.iota,
}
_AMOUNTS = (0, 0, 1, 2, 3, 8, 8, 16, 32, 128)


class Program:
    """`lines` change `x`, which starts as the product. Values are small whole numbers."""

    def __init__(self, seed, is_wide=False):
        self.random = random.Random(seed)
        self.rng = np.random.default_rng(seed)
        choice = self.random.choice
        self.batch = choice([(), (), (), (2,), (1,)])
        self.m = choice([1, 2, 4, 6, 8, 12, 24, 72, 128, 256])
        self.n = choice([2, 5, 8, 8, 16, 24, 32, 40, 48, 64, 96, 128])
        self.a, self.b = self.operands(self.m, self.n)
        self.arguments, self.lines = {}, []
        self.x = self.product(self.a, self.b)
        steps = [self.view] * 6 + [self.meet] * 3 + [self.pairs] * 2 + [self.group, self.reduce]
        steps += [self.apart, self.blocks] * 4 * is_wide
        for _ in range(self.random.randint(1, 5)):
            self.add(choice(steps)())
        if self.x.ndim and self.random.random() < 0.1:
            indices = self.argument(self.rng.permutation(len(self.x) + 6)[: len(self.x)] - 2)
            self.add(f"scatter(x, {indices}, {len(self.x) + 1})")

    def __str__(self):
        shapes = {name: x.shape for name, x in self.arguments.items()}
        return f"{self.source}\n# product {(*self.batch, self.m, self.n)}, arguments {shapes}"

    @property
    def source(self):
        head = f"def views({', '.join(['x', *self.arguments])}):"
        return "\n    ".join([head, *self.lines, "return x"])

    def function(self, names):
        scope = dict(names)
        exec(compile(self.source, "<views>", "exec"), scope)
        return scope["views"]

    def operands(self, m, n):
        a, b = self.rng.integers(-5, 6, (*self.batch, m, 8)), self.rng.integers(-5, 6, (n, 8))
        return a.astype(np.float16), b.astype(np.float16).T

    @staticmethod
    def product(a, b):
        return a.astype(np.float32) @ b.astype(np.float32)

    def add(self, expression):
        value = np.asarray(self.evaluate(expression))
        if value.size and value.size < 100_000 and np.abs(value).sum() < 2**24:
            self.x = value
            self.lines.append(f"x = {expression}")

    def evaluate(self, expression):
        return eval(expression, NUMPY | self.arguments | {"x": self.x})

    def argument(self, values):
        name = f"t{len(self.arguments)}"
        self.arguments[name] = values
        return name

    def view(self, x="x", shape=None):
        shape = self.x.shape if shape is None else shape
        if not shape:
            return f"{x}[None]"
        choice, rank = self.random.choice, len(shape)
        axis = choice([rank - 1, self.random.randrange(rank)])
        size, skip = shape[axis], ":, " * axis
        inner = choice([d for d in range(1, size + 1) if size % d == 0])
        start = choice([s for s in (*_AMOUNTS, -1, -8) if abs(s) < size])
        stop = choice(["", "", self.random.randint(1, size), size // 2 or "", -1])
        before, after = (choice([s for s in _AMOUNTS if s <= size]) for _ in range(2))
        return choice(
            [
                f"unflatten({x}, {axis}, {inner})",
                f"unflatten({x}, {axis}, {inner})",
                f"merge({x}, {max(axis - 1, 0)})" if rank > 1 else x,
                f"{x}.reshape(-1, {math.gcd(math.prod(shape), choice([2, 6, 16, 64]))})",
                f"np.transpose({x}, {self.random.sample(range(rank), rank)})",
                f"{x}[{skip}{start}:{stop}:{choice([1, 1, 1, 2, 2, 3])}]",
                f"{x}[{skip}{start}:{stop}]",
                f"{x}[{skip}{start}]",
                f"pad({x}, {axis}, {before}, {after}, {choice([0.0, 7.0])})",
                f"stack([{x}, {x} + 1], {self.random.randint(0, rank)})",
                f"np.concatenate([{x}[{skip}{start}:] + 1, {x}], {axis})",
                f"np.concatenate([{x}[{skip}:{start}], {x}[{skip}{start}:] * 2], {axis})",
            ]
        )

    def meet(self):
        if self.x.ndim and self.random.random() < 0.15:
            return f"x + iota(x, {self.random.randrange(self.x.ndim)})"
        shape = [size if self.random.random() < 0.8 else 1 for size in self.x.shape]
        return f"x + {self.tensor(shape[self.random.random() < 0.2 :], self.random.randint(0, 3))}"

    def tensor(self, shape, depth):
        """An expression of this shape, in views of a new argument."""
        if not depth or not shape:
            dtype = self.random.choice([np.float16, np.float32])
            return self.argument(self.rng.integers(1, 200, shape).astype(dtype))
        choice, rank = self.random.choice, len(shape)
        axis = choice([rank - 1, self.random.randrange(rank)])
        size = shape[axis]

        def source(*sizes):
            return self.tensor([*shape[:axis], *sizes, *shape[axis + 1 :]], depth - 1)

        match choice(
            ["slice", "slice", "pad", "permute", "merge", "split", "gather", "stack", "cat"]
        ):
            case "cat" if size > 1:
                first = self.random.randint(1, size - 1)
                return f"np.concatenate([{source(first)}, {source(size - first)}], {axis})"
            case "slice":
                start, step = choice(_AMOUNTS[:-1]), choice([1, 1, 2, 3])
                end = start + size * step
                return f"{source(end + choice([0, 3, 8]))}[{':, ' * axis}{start}:{end}:{step}]"
            case "pad":
                before, after = (choice([s for s in _AMOUNTS if 2 * s < size]) for _ in range(2))
                inside = source(size - before - after)
                return f"pad({inside}, {axis}, {before}, {after}, {choice([0.0, 7.0])})"
            case "permute":
                order = self.random.sample(range(rank), rank)
                inverse = [shape[order.index(i)] for i in range(rank)]
                return f"np.transpose({self.tensor(inverse, depth - 1)}, {order})"
            case "merge":
                inner = choice([d for d in range(1, size + 1) if size % d == 0])
                return f"merge({source(size // inner, inner)}, {axis})"
            case "split":
                return f"{self.tensor([math.prod(shape)], depth - 1)}.reshape({shape})"
            case "gather":
                count = self.random.randint(1, rank)
                indices = self.argument(self.rng.integers(-2, 10, shape[:count]).astype(np.int32))
                return f"gather({self.tensor([8, *shape[count:]], depth - 1)}, {indices})"
        layer = self.tensor([*shape[:axis], *shape[axis + 1 :]], depth - 1)
        layers = ", ".join(f"{layer} + {j}" for j in range(size))
        return f"stack([{layers}], {axis})" if size <= 4 else source(size)

    def pairs(self):
        if not self.x.ndim:
            return "x"
        even, odd = "x[..., 0::2]", "x[..., 1::2]"
        if self.x.shape[-1] % 2:
            return self.random.choice([even, f"stack([{even}, {even} + 1], -1)"])
        last = self.x.ndim - 1
        return self.random.choice(
            [
                f"{even} - 2 * {odd}",
                f"merge(stack([{odd}, {even} - {odd}], -1), {last})",
                f"unflatten(x, {last}, 2)[..., 1] - unflatten(x, {last}, 2)[..., 0]",
            ]
        )

    def apart(self):
        widths = [w for w in (16, 32, 48, 64) if self.x.ndim and self.x.shape[-1] % w == 0]
        if not widths:
            return "x"
        width = self.random.choice([*widths, self.x.shape[-1]])
        half = self.random.choice([width // 2, width // 2, 8])
        x = f"unflatten(x, {self.x.ndim - 1}, {width})" if width in widths else "x"
        first, second, rest = (
            f"{x}[..., {i * half}:{j}]" for i, j in enumerate((half, 2 * half, ""))
        )
        return self.random.choice(
            [f"{first} - 2 * {second}", f"np.concatenate([-{second}, {first}, {rest}], -1) + {x}"]
        )

    def blocks(self):
        axis = self.x.ndim - 2
        heights = [rows for rows in (2, 3, 8, 64) if axis >= 0 and self.x.shape[axis] % rows == 0]
        if not heights:
            return "x"
        name = self.random.choice(["sum", "amax", "argmax"])
        return f"np.{name}(unflatten(x, {axis}, {self.random.choice(heights)}), {axis + 1}) * 1.0"

    def group(self):
        widths = [w for w in (2, 4, 8, 32) if self.x.ndim and self.x.shape[-1] % w == 0]
        if not widths:
            return "x"
        groups = f"unflatten(x, {self.x.ndim - 1}, {self.random.choice(widths)})"
        groups = self.random.choice([groups, groups, "x"])
        reduced = f"np.{self.random.choice(['sum', 'amax', 'argmax'])}({groups}, -1, keepdims=True)"
        return self.random.choice([f"{groups} - {reduced}", f"{reduced} * 1.0"])

    def reduce(self):
        if not self.x.ndim:
            return "x"
        name = self.random.choice(["sum", "sum", "amin", "argmax"])
        axis = self.random.choice([None, -1, self.random.randrange(self.x.ndim)])
        return f"np.{name}(x, axis={axis}, keepdims={self.random.random() < 0.3}) * 1.0"
