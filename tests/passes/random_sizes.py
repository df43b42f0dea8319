"""Random epilogues whose views take their sizes from `.shape`, as text that NumPy runs too.

Sizes are tiny, so that many are equal, or 1, by accident.
"""

import math
import random

import numpy as np

_SIZES = (1, 1, 2, 2, 3, 4, 6)


class Program:
    """`lines` change `x`, which starts as the product `acc`."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        choice = self.random.choice
        self.product = tuple(choice(_SIZES) for _ in range(choice([2, 2, 3])))
        self.acc = self.x = np.zeros(self.product)
        self.arguments, self.lines = {}, []
        for _ in range(self.random.randint(1, 3)):
            expression = choice([self.meet, self.meet, self.meet, self.view])()
            self.x = eval(expression, {"np": np, "acc": self.acc, "x": self.x, **self.arguments})
            self.lines.append(f"x = {expression}")

    def __str__(self):
        shapes = {name: x.shape for name, x in self.arguments.items()}
        return f"{self.source}\n# product {self.product}, arguments {shapes}"

    @property
    def source(self):
        head = f"def sizes({', '.join(['acc', *self.arguments])}):"
        return "\n    ".join([head, "x = acc", *self.lines, "return x"])

    @property
    def function(self):
        scope = {"np": np}
        exec(compile(self.source, "<sizes>", "exec"), scope)
        return scope["sizes"]

    def size(self, value):
        """One of the ways to write this number."""
        tensors = {"acc": self.acc, "x": self.x, **self.arguments}
        axes = [
            (f"{name}.shape[{i}]", n) for name, x in tensors.items() for i, n in enumerate(x.shape)
        ]
        terms = [*axes, ("1", 1), ("2", 2)]
        plain = [text for text, size in axes if size == value]
        computed = [
            f"({left} {sign} {right})"
            for left, x in axes
            for right, y in terms
            for sign, size in (("+", x + y), ("-", x - y), ("*", x * y), ("//", x / y))
            if size == value and left != right
        ]
        return self.random.choice(self.random.choice([plain, plain, computed, []]) or [str(value)])

    def shape(self, sizes, may_infer=False):
        written = [self.size(size) for size in sizes]
        if written and may_infer and self.random.random() < 0.8:
            written[self.random.randrange(len(written))] = "-1"
        return f"({''.join(f'{size}, ' for size in written)})"

    def factors(self, volume):
        sizes = []
        for _ in range(self.random.choice([0, 0, 1, 1, 2])):
            sizes.append(self.random.choice([d for d in range(1, volume + 1) if volume % d == 0]))
            volume //= sizes[-1]
        return self.random.sample([*sizes, volume], len(sizes) + 1)

    def narrowed(self, shape):
        """A shape that broadcasts to this one."""
        sizes = [size if self.random.random() < 0.55 else 1 for size in shape]
        return sizes[self.random.random() < 0.2 :]

    def meet(self):
        return f"x + {self.tensor(self.narrowed(self.x.shape), self.random.randint(1, 2))}"

    def view(self):
        shape = self.x.shape
        if not shape:
            return "x[None]"
        axis = self.random.randrange(len(shape))
        start = self.random.randrange(shape[axis])
        stop = self.random.randint(start + 1, shape[axis] + 1)
        return self.random.choice(
            [
                f"x.reshape({self.shape(self.factors(self.x.size), True)})",
                f"x[{':, ' * axis}{self.size(start)}:{self.size(stop)}]",
                f"x[{':, ' * axis}{self.size(start)}:]",
                f"x.sum(axis={axis}, keepdims={self.random.random() < 0.5})",
                f"np.broadcast_to(x, {self.shape(shape)})",
                "np.squeeze(x)",
                "x.T",
            ]
        )

    def tensor(self, shape, depth):
        """An expression of this shape, in views of new arguments."""
        if not depth or not shape:
            name = f"t{len(self.arguments)}"
            self.arguments[name] = np.zeros(shape)
            return name
        axis = self.random.randrange(len(shape))
        size, skip = shape[axis], ":, " * axis

        def source(*sizes):
            return self.tensor([*shape[:axis], *sizes, *shape[axis + 1 :]], depth - 1)

        match self.random.choice(
            ["reshape"] * 4 + ["slice", "step", "row", "expand", "pad", "add", "sum", "stack"]
        ):
            case "reshape":
                flat = self.tensor(self.factors(math.prod(shape)), depth - 1)
                return f"{flat}.reshape({self.shape(shape, True)})"
            case "slice":
                start = self.random.randint(0, 2)
                stop = self.random.choice(["", self.size(start + size)])
                return f"{source(start + size)}[{skip}{self.size(start)}:{stop}]"
            case "step":
                return f"{source(2 * size)}[{skip}{self.random.randint(0, 1)}::2]"
            case "row":
                return f"{source(3, size)}[{skip}{self.size(self.random.randint(0, 2))}]"
            case "expand":
                narrow = self.tensor(self.narrowed(shape), depth - 1)
                return f"np.broadcast_to({narrow}, {self.shape(shape)})"
            case "sum":
                return f"{source(size, self.random.choice(self.product))}.sum(axis={axis + 1})"
            case "stack" if size == 2:
                return f"np.stack([{source()}, {source()}], {axis})"
            case "pad":
                before = self.random.randrange(size)
                widths = ["(0, 0)"] * len(shape)
                widths[axis] = f"({self.size(before)}, 0)"
                return f"np.pad({source(size - before)}, [{', '.join(widths)}])"
        return f"({source(size)} + {self.tensor(self.narrowed(shape), depth - 1)})"
