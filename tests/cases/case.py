"""An epilogue with its specs and sizes, so that one description serves every kind of test."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

import evt
from evt.frontend.arguments.operands import PackedWeights
from evt.ir.dtypes import Kind, convert
from evt.ir.spec import Spec

RAGGED = (
    {"m": 1, "n": 8, "k": 64},
    {"m": 129, "n": 504, "k": 72},
    {"m": 1000, "n": 504, "k": 328},
    # More tiles than multiprocessors, so that each block of a persistent kernel runs several.
    {"m": 2900, "n": 3128, "k": 64},
)
# For stream-K on 132 multiprocessors: tiles cut evenly, unevenly, and after a wave of whole ones.
SPLIT = (
    {"m": 5, "n": 496, "k": 4112},
    {"m": 1200, "n": 2032, "k": 3088},
    {"m": 2300, "n": 2288, "k": 2064},
)
EMPTY = ({"m": 0, "n": 8, "k": 64}, {"m": 8, "n": 0, "k": 64}, {"m": 136, "n": 264, "k": 0})


def group_ends(rng, shape, sizes):
    ends = np.sort(rng.integers(0, sizes["m"] + 1, shape))
    ends[1], ends[-1] = ends[0], sizes["m"]  # The second group is empty.
    return ends


def sizes(*rows, **common):
    """`sizes((1, 8, 64), l=3)` for m, n and k."""
    named = (row if isinstance(row, dict) else dict(zip("mnk", row, strict=True)) for row in rows)
    return tuple(common | row for row in named)


def as_spec(value):
    return evt.spec(value) if isinstance(value, str) else value


@dataclass(eq=False)
class Case:
    name: str
    function: object
    # Specs, as text or not, or Python numbers.
    arguments: dict = field(default_factory=dict)
    a: object = "bf16[m,k]"
    b: object = "bf16[n,k].T"  # A list is concatenated.
    grouped: bool = False
    # The specs of `a_scales`, `b_scales` with a ' for each further part, `b_order` and `a_rows`.
    extras: dict = field(default_factory=dict)
    blocks: dict = field(default_factory=dict)  # For `evt.scaled`, by "a" and "b".
    layout: str = ""  # Of packed weights.
    offsets: str = "i32[l]"
    out: object = None
    scatters: tuple = ()  # The results of which only some rows are written.
    sizes: tuple = RAGGED
    targets: tuple = ("sm80", "sm90", "sm100")
    options: dict = field(default_factory=dict)
    configs: dict = field(default_factory=dict)  # By target.
    # By name, `make(rng, shape, sizes)` for tensors that random values do not suit.
    data: dict = field(default_factory=dict)
    # The error allowed beyond the rounding of a result, relative to the largest result.
    tolerance: float = 1e-5

    def epilogue(self, target):
        config = self.configs.get(target)
        return evt.epilogue(
            self.function, name=self.name, target=target, config=config, **self.options
        )

    @property
    def specs(self):
        extras = self.extras | ({"offsets": self.offsets} if self.grouped else {})
        parts = enumerate(self.b if isinstance(self.b, list) else [self.b])
        given = {"a": self.a, **{"b" + "'" * j: x for j, x in parts}, **extras, **self.arguments}
        return {name: as_spec(value) for name, value in given.items()}

    def kernel(self, target):
        return self.call(self.epilogue(target).lower, self.specs, out=self.out)

    def reference(self, inputs):
        """From the graph as traced, in which no pass has had a hand."""
        absent = {name: 0.0 for name, value in inputs.items() if value is None}
        return self.call(self.epilogue(self.targets[0]).reference, inputs | absent)

    def call(self, function, values, **keywords):
        rest = dict(values)
        a, *parts = (self._matrix(x, rest) for x in values if x.rstrip("'") in ("a", "b"))
        a = evt.gathered(a, rest.pop("a_rows")) if "a_rows" in rest else a
        b = evt.concatenated(parts)
        return function(
            a, evt.grouped(b, rest.pop("offsets")) if self.grouped else b, **rest, **keywords
        )

    def _matrix(self, name, rest):
        values, scales = rest.pop(name), rest.pop(f"{name[0]}_scales{name[1:]}", None)
        if self.layout and name != "a":
            return PackedWeights(values, scales, rest.pop("b_order", None), self.layout)
        return values if scales is None else evt.scaled(values, scales, self.blocks[name[0]])

    def inputs(self, sizes, seed=0):
        rng = np.random.default_rng(seed)
        return {
            name: self._array(name, spec, rng, sizes) if isinstance(spec, Spec) else spec
            for name, spec in self.specs.items()
        }

    def _array(self, name, spec, rng, sizes):
        shape = tuple(dim.evaluate(sizes) for dim in spec.shape)
        if name in self.data:
            values = self.data[name](rng, shape, sizes)
            return None if values is None else convert(values, spec.dtype)
        if spec.dtype.kind is Kind.FLOAT:
            # Quarters multiply and add exactly, so the product itself has no error to allow for.
            is_operand = name.rstrip("'") in ("a", "b")
            values = rng.integers(-4, 5, shape) / 4 if is_operand else rng.standard_normal(shape)
        else:
            values = rng.integers(*((0, 2) if spec.dtype.kind is Kind.BOOL else (-128, 128)), shape)
        return laid_out(convert(values, spec.dtype), spec)


def laid_out(array, spec):
    if spec.unit_axis is None:
        return array
    return np.moveaxis(np.moveaxis(array, spec.unit_axis, -1).copy(), -1, spec.unit_axis)


def leaves(results):
    if isinstance(results, dict):
        return list(results.values())
    return list(results) if isinstance(results, tuple | list) else [results]


def assert_close(actual, expected, tolerance):
    """Integers are equal. Floats are within `tolerance`, before they are rounded to their type."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    step = float(ml_dtypes.finfo(actual.dtype).eps) if tolerance else 0
    smallest = float(ml_dtypes.finfo(actual.dtype).smallest_subnormal) if tolerance else 0
    actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=step, atol=tolerance * largest + smallest)
