"""Gives the product and the arguments their symbolic shapes, before a function is traced."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import starmap, zip_longest

from evt.ir.dims import ONE, ZERO, Dim, Shape, volume
from evt.ir.errors import ShapeError
from evt.ir.product import LONGEST_RUN, Product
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

    def product(self, a: Operand, parts: Sequence[Operand], rows: Operand | None) -> Product:
        """`parts` has just b, unless that is concatenated. `rows` are those gathered from a."""
        b = _side_by_side(parts)
        has_many_axes = max(len(x.parameter.spec.shape) for x in (a, b)) > 3
        batches = ("", "") if has_many_axes else (_batch_name(a, b), _batch_name(b, a))
        a_names, b_names = batches[0] + "mk", batches[1] + "kn"
        self._from_specs = {name: Dim.of(name) for name in a_names + b_names if name != "1"}
        own_rows = [(a, "1k"), (rows, "m")] if rows else [(a, a_names)]
        named = [*own_rows, *((x, b_names[:-1] + ("1" if parts[1:] else "n")) for x in parts)]
        axes = [
            (name, size, operand)
            for operand, names in named
            for name, size in zip(names, operand.parameter.spec.shape[-len(names) :], strict=True)
            if name != "1"
        ]
        # Examples go first, so that what the specs say is checked against them.
        for name, size, operand in sorted(axes, key=lambda axis: not axis[2].is_example):
            if not (self._take_example if operand.is_example else self._take_spec)(name, size):
                left, right = a.parameter.spec, (b if operand is a else operand).parameter.spec
                raise ShapeError(
                    f"cannot multiply {left} by {right}, which do not agree "
                    f"on {name}: {_product_rule(name, left, right)}"
                )
        leading = self._leading_axes(a, b) if has_many_axes else ((), ())
        a_spec, b_spec = (
            replace(operand.parameter.spec, shape=(*axes, *map(_as_dim, names)))
            for operand, axes, names in zip((a, b), leading, (a_names, b_names), strict=True)
        )
        if rows:
            a_spec = replace(a_spec, shape=(self._own_size(a, 0, "a"), a_spec.shape[-1]))
        widths = self._widths(parts) if len(parts) > 1 else ()
        specs = (
            replace(part.parameter.spec, shape=(*b_spec.shape[:-1], width))
            for part, width in zip(parts, widths, strict=False)
        )
        return Product(a_spec, b_spec, parts=tuple(specs))

    def _own_size(self, operand: Operand, axis: int, stem: str) -> Dim:
        size = operand.parameter.spec.shape[axis]
        if not operand.is_example:
            return self._rename(size)
        return self.sizes.symbol(self._claim(stem, f"_size{axis}"), size.constant)

    def _leading_axes(self, a: Operand, b: Operand) -> tuple[Shape, Shape]:
        """Where there are several, each has a symbol, and l is their product."""
        given = [x.parameter.spec.shape[:-2] for x in (a, b)]
        is_shared = [volume(shape) == ONE for shape in given]
        if all(is_shared):
            is_shared[len(given[0]) < len(given[1])] = False
        own, theirs = (
            shape if shared else tuple(self._own_size(x, j, "batch") for j in range(len(shape)))
            for x, shape, shared in zip((a, b), given, is_shared, strict=True)
        )
        pairs = zip_longest(own[::-1], theirs[::-1], fillvalue=ONE)
        if not any(is_shared) and not all(starmap(self.sizes.unify, pairs)):
            raise ShapeError(
                f"cannot multiply {a.parameter.spec} by {b.parameter.spec}: they must have the "
                "same leading axes, or one must be a single matrix; expand the one that "
                "broadcasts, and make it contiguous"
            )
        self.sizes.bindings["l"] = self.sizes.resolve(volume(theirs if is_shared[0] else own))
        return own, theirs

    def _widths(self, parts: Sequence[Operand]) -> Shape:
        """One that is no multiple of a whole run is fixed, so that a shorter run can be chosen."""
        sizes = self.sizes
        widths = tuple(
            self._own_size(x, len(x.parameter.spec.shape) - 1, x.parameter.name) for x in parts
        )
        for width in widths[:-1]:
            if width.symbols and not sizes.require(width, "%", Dim.of(LONGEST_RUN)):
                for each in widths:
                    sizes.specialize(each)
        n, total = Dim.of("n"), sizes.resolve(sum(widths, ZERO))
        if "n" in total.symbols and total != n:
            raise ShapeError(
                f"n is the width of all parts together, but theirs add up to {total}; "
                "give each width a name of its own, or write it as in n/2"
            )
        if (example := sizes.example(total)) is not None:
            sizes.examples["n"] = example
        if not (sizes.require(n, "==", total) if total.symbols else sizes.unify(n, total)):
            raise ShapeError(
                f"the parts of b are {total} wide together, but n is {sizes.resolve(n)}"
            )
        return widths

    def argument(self, operand: Operand) -> Parameter:
        name, spec = operand.parameter.name, operand.parameter.spec
        shape = tuple(self._own_size(operand, axis, name) for axis in range(len(spec.shape)))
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


def _side_by_side(parts: Sequence[Operand]) -> Operand:
    """The first, which stands for all in everything but its width."""
    first = parts[0].parameter.spec
    for part in parts[1:]:
        name, spec = part.parameter.name, part.parameter.spec
        if (spec.dtype, spec.shape[:-1]) != (first.dtype, first.shape[:-1]):
            raise ShapeError(
                f"`{name}` is {spec} and `b[0]` is {first}, but they may differ only in their last "
                "axis; weights stored as [n, k] need `.T`"
            )
    return parts[0]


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
