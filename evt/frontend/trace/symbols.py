"""Gives the product and the arguments their symbolic shapes, before a function is traced."""

import re
from dataclasses import dataclass, replace

from evt.ir.dims import ONE, Dim, Shape
from evt.ir.dtypes import e4m3, e5m2
from evt.ir.errors import ArgumentError, ShapeError
from evt.ir.product import Grouped, Product, Variant
from evt.ir.sizes import PRODUCT_SIZES, Sizes
from evt.ir.spec import Parameter, Spec


@dataclass(frozen=True)
class Operand:
    parameter: Parameter
    # True for a real tensor, whose sizes are only examples. In a spec, integers are fixed.
    is_example: bool


class Symbols:
    """Hands out the symbols of one trace. Their names never depend on the actual sizes."""

    def __init__(self) -> None:
        self.sizes = Sizes()
        self._from_specs: dict[str, Dim] = {}
        self._taken: set[str] = set()

    def product(self, a: Operand, b: Operand, variants: tuple[Variant, ...]) -> Product:
        _check_operands(a.parameter.spec, b.parameter.spec, Grouped() in variants)
        a_names, b_names = _batch_name(a, b) + "mk", _batch_name(b, a) + "kn"
        self._from_specs = {name: Dim.of(name) for name in a_names + b_names if name != "1"}
        axes = [
            (name, size, operand.is_example)
            for operand, names in ((a, a_names), (b, b_names))
            for name, size in zip(names, operand.parameter.spec.shape, strict=True)
            if name != "1"
        ]
        # Examples go first, so that what the specs say is checked against them.
        for name, size, is_example in sorted(axes, key=lambda axis: not axis[2]):
            if not (self._take_example if is_example else self._take_spec)(name, size):
                raise ShapeError(
                    f"cannot multiply {a.parameter.spec} by {b.parameter.spec}, which do not agree "
                    f"on {name}: {_product_rule(name, a.parameter.spec, b.parameter.spec)}"
                )
        a_spec, b_spec = (
            replace(operand.parameter.spec, shape=tuple(map(_as_dim, names)))
            for operand, names in ((a, a_names), (b, b_names))
        )
        return Product(a_spec, b_spec, variants)

    def argument(self, operand: Operand) -> Parameter:
        name, spec = operand.parameter.name, operand.parameter.spec
        shape: Shape
        if operand.is_example:
            shape = tuple(
                self.sizes.symbol(self._claim(name, f"_size{axis}"), size.constant)
                for axis, size in enumerate(spec.shape)
            )
        else:
            shape = tuple(map(self._rename, spec.shape))
        return replace(operand.parameter, spec=replace(spec, shape=shape))

    def _take_example(self, name: str, size: Dim) -> bool:
        return self.sizes.examples.setdefault(name, size.evaluate({})) == size

    def _take_spec(self, name: str, size: Dim) -> bool:
        symbol, word = Dim.of(name), size.symbol
        if word is None or word in PRODUCT_SIZES:
            return self.sizes.unify(symbol, self._rename(size))
        if word not in self._from_specs:
            is_renamed = any(
                known == symbol and other != name for other, known in self._from_specs.items()
            )
            self._from_specs[word] = symbol
            return not is_renamed
        # One word for two of the product's axes, as in `bf16[hidden,hidden]`, makes them equal.
        same = self.sizes.resolve(self._from_specs[word])
        if self.sizes.unify(symbol, same):
            return True
        if name in self.sizes.examples or self.sizes.resolve(symbol) != symbol:
            return False
        self.sizes.bindings[name] = same
        return True

    def _rename(self, size: Dim) -> Dim:
        for word in sorted(size.symbols - self._from_specs.keys()):
            self._from_specs[word] = Dim.of(self._claim(word, "_size"))
        size = size.substitute(self._from_specs)
        self.sizes.divisors |= size.divisors
        return size

    def _claim(self, text: str, suffix: str) -> str:
        """A lower-case C identifier, which its suffix keeps apart from keywords and macros."""
        stem = "_".join(re.findall("[a-z0-9]+", text.lower()))
        stem = stem if stem[:1].isalpha() else f"axis{stem}"
        name, copy = stem + suffix, 1
        while name in self._taken:
            copy += 1
            name = f"{stem}{copy}{suffix}"
        self._taken.add(name)
        return name


def _product_rule(name: str, a: Spec, b: Spec) -> str:
    if name == "l":
        return "their batches must be equally long, or one must have length 1"
    would_fit = a.shape[-1] == b.shape[-1]
    return "a is [m, k] and b is [k, n]" + ", so weights stored as [n, k] need `.T`" * would_fit


def _as_dim(name: str) -> Dim:
    return ONE if name == "1" else Dim.of(name)


def _batch_name(operand: Operand, other: Operand) -> str:
    """`l`, `1` for a batch axis that broadcasts against the other operand's, or nothing."""
    own, others = operand.parameter.spec.shape[:-2], other.parameter.spec.shape[:-2]
    if not own:
        return ""
    may_differ = others != own or (other.is_example and not operand.is_example)
    return "1" if own == (ONE,) and others and may_differ else "l"


def _check_operands(a: Spec, b: Spec, grouped: bool) -> None:
    if grouped and (len(a.shape), len(b.shape)) != (2, 3):
        raise ShapeError(
            f"a grouped product takes a as [m, k] and weights as [groups, k, n], not {a} and {b}"
        )
    for name, spec, axes in (("a", a, "m, k"), ("b", b, "k, n")):
        if len(spec.shape) not in (2, 3):
            advice = "flatten its leading axes" if spec.shape[2:] else "add an axis with `[None]`"
            raise ShapeError(f"{name} must be [{axes}] or [l, {axes}], but it is {spec}; {advice}")
    if a.dtype is not b.dtype and {a.dtype, b.dtype} != {e4m3, e5m2}:
        raise ArgumentError(
            f"a is {a.dtype} and b is {b.dtype}, but they must have one type "
            "(only e4m3 and e5m2 mix); convert one of them"
        )
