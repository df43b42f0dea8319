"""Random PyTorch expressions of the product and of arguments, on mixed types and edge values.

Each is a few lines of source. Every step is exact, or rounded once in f32, until the last, so that
results can be compared strictly. A step that would show a difference which docs/operations.md lists
is not drawn: narrow types are widened before math, and conversions and indices stay in range.
"""

import random

import numpy as np
import torch

from tests.frontend.ops.edge_values import EDGES

NAMES = {"torch": torch, "F": torch.nn.functional, "inf": np.inf}
INTEGERS = [0, 1, -1, 2, 3, -7, 127, -128, 255, 65536, 2**24 + 1, 2**31 - 1, -(2**31)]
TYPES = ("float32", "float16", "bfloat16", "int8", "uint8", "int32", "int64", "bool")

# {x} is a value, {y} a value or a number, {c} a number, and {d} an axis.
ANY = (
    *(f"{{x}} {op} {{y}}" for op in ("<", "<=", "==", "!=")),
    "torch.where({x} != 0, {y}, {z})",
    "{x}.masked_fill({z} > 0, 2.7)",
    "torch.maximum({x}, {z})",
    "{x}.logical_xor({z})",
    "{x}.isfinite()",
    "~({x} > 0).amax({d})",
    "{x}.amin({d}, keepdim=True)",
    "{x}.any({d})",
    "({x} > 0).sum({d})",
    "{x}.float()",
    "{x}.float().bfloat16().float()",
    "{x}.float().half().float()",
    "torch.full_like({x}, 2.7)",
    "{x}.take_along_dim(index % (2 * {x}.size(-1)) - {x}.size(-1), -1)",
)
NUMERIC = (
    *(f"{{x}} {op} {{y}}" for op in "+-*"),
    "{c} - {x}",
    "{x}.float() / {y}",
    "-{x}",
    "{x}.abs()",
    "{x}.relu()",
    "{x}.ceil()",
    "{x}.round()",
    "{x}.square()",
    "{x}.clamp(min={c})",
    "{x}.where({x} == {x}, 0).clamp(-100, 100).int()",
    "{x}.argmax({d})",
    "{x}.argmin()",
    "{x}.max(dim={d}).values",
    "{x}.float() * ({x}.dtype.is_floating_point + {x}.shape.numel())",
    "{x}.float() / (p * q)",
)
INTEGRAL = (
    "{x}.sum({d})",
    "{x}.sum()",
    "{x}.prod({d})",
    "{x}.long() * {z}",
    "{x} // ({x}.abs() % 5 + 1)",
    "{x} % -7",
    "{x} ** 3",
    "~{x} & 12",
)
VIEWS = (
    "{x}.transpose(0, -1)",
    "{x}.flatten()",
    "{x}.reshape(-1, {x}.shape[-1])",
    "{x}.reshape({x}.shape[0], -1)",
    "{x}.reshape(-1, acc.shape[-1])",
    "{x}.reshape(acc.size(0), -1)",
    "{x}.reshape({x}.numel() // 2, 2)",
    "{x}.unflatten(-1, (-1, 4))",
    "{x}.unsqueeze({d})",
    "{x}.squeeze()",
    "{x}.expand_as(acc)",
    "{x}[..., 1::2]",
    "{x}[..., : {x}.shape[-1] // 2]",
    "{x}[-1]",
    "{x}.chunk(2, {d})[-1]",
    "F.pad({x}, (1, 0), value=1)",
    "torch.stack([{x}, {x}], -1)",
)
# These round more than once, so nothing follows them.
LAST = (
    "{x}.softmax({d})",
    "{x}.log_softmax({d})",
    "{x}.logsumexp({d})",
    "{x}.clamp(-1e30, 1e30).abs().mean({d})",
    "{x}.sigmoid()",
    "{x}.log1p()",
    "{x}.rsqrt()",
    "F.softplus({x}, 2)",
    "F.hardsigmoid({x})",
    "F.logsigmoid({x})",
    "{x}.lerp({z}.float(), 1.0)",
)


class Program:
    def __init__(self, seed):
        self._random = rng = random.Random(seed)
        m, n = rng.choice([1, 2, 4, 16]), 16
        batch = rng.choice([(), (), (2,), (1,)])
        dtype = rng.choice([torch.float16, torch.int8])
        self.a, self.b = (
            self._tensor(shape, [-127, -1, 0, 1, 2, 127]).to(dtype)
            for shape in ((*batch, m, 16), (n, 16))
        )
        self.b = self.b.T
        acc = self.a.double() @ self.b.double()
        shapes = [(n,), (m, 1), (m, n), (1,), (m,), (1, n)]
        self.arguments = {f"t{j}": self._argument(rng.choice(shapes)) for j in range(3)}
        self.arguments |= {"index": self._tensor((*batch, m, 1), range(-n, n)).long()}
        self.arguments |= {"p": rng.choice([3, -2, 32768]), "q": 128256, "alpha": -0.5}
        self.values = {"acc": acc.int() if dtype is torch.int8 else acc.float(), **self.arguments}
        self.lines = []
        self._tensors = ["acc"]
        for j in range(3):
            wide = _wide(self.values[f"t{j}"].dtype)
            self._add(f"t{j}.to({wide})")
        self._tensors.reverse()
        for _ in range(rng.randint(1, 6)):
            self._step(is_last=False)
        if rng.random() < 0.3:
            self._step(is_last=True)
        self.expected = self.values[self._tensors[-1]]

    def __str__(self):
        body = (*self.lines, f"return {self._tensors[-1]}")
        return "\n    ".join((f"def program(acc, {', '.join(self.arguments)}):", *body))

    def function(self):
        scope = dict(NAMES)
        exec(str(self), scope)
        return scope["program"]

    def _tensor(self, shape, choices):
        values = self._random.choices(list(choices), k=int(np.prod(shape)))
        return torch.tensor(np.array(values, np.float64)).reshape(shape)

    def _argument(self, shape):
        dtype = getattr(torch, self._random.choice(TYPES))
        if dtype.is_floating_point:
            return self._tensor(shape, self._random.sample(list(EDGES), 4)).to(dtype)
        return self._tensor(shape, self._random.sample(INTEGERS, 4)).long().to(dtype)

    def _step(self, is_last):
        rng = self._random
        for _ in range(20):
            x = self._tensors[-1] if rng.random() < 0.7 else rng.choice(self._tensors)
            dtype, z = self.values[x].dtype, rng.choice(self._tensors)
            groups = [ANY, VIEWS, VIEWS] + [NUMERIC] * 2 * (dtype is not torch.bool)
            groups += [INTEGRAL] * 2 * (dtype in (torch.int32, torch.int64))
            c = rng.choice(["2", "-3", "0.5", "inf", "1e30", "p", "alpha", "acc.shape[-1]"])
            template = rng.choice(LAST if is_last else rng.choice(groups))
            if not self.values[z].ndim or not self.values[x].ndim:
                z = x  # PyTorch does not promote to the type of a 0-d tensor.
            if is_last and not dtype.is_floating_point:
                x = f"{x}.float()"
            d, y = rng.choice([0, -1]), rng.choice([c, z, z])
            if self._add(template.format(x=x, y=y, z=z, c=c, d=d)):
                return

    def _add(self, expression):
        try:
            value = eval(expression, NAMES | self.values)
        except (RuntimeError, TypeError, IndexError, ValueError):  # PyTorch refuses it.
            return False
        name = f"v{len(self.lines)}"
        self.values[name] = value
        self._tensors.append(name)
        self.lines.append(f"{name} = {expression}")
        return True


def _wide(dtype):
    if dtype.is_floating_point:
        return torch.float32
    return torch.int32 if dtype in (torch.int8, torch.uint8) else dtype
