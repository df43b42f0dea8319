"""Integer expressions over coordinates, kept in a normal form so that equal ones compare equal."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from evt.ir.dims import ONE, ZERO, Dim

Range = tuple[Dim, Dim]  # The lowest and the highest value.


@dataclass(frozen=True)
class Var:
    """A coordinate in [0, extent), or any integer if there is no extent."""

    name: str
    extent: Dim | None

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Div:
    dividend: "Index"
    divisor: Dim

    def __str__(self) -> str:
        return f"({self.dividend}) // ({self.divisor})"


@dataclass(frozen=True)
class Mod:
    dividend: "Index"
    divisor: Dim

    def __str__(self) -> str:
        return f"({self.dividend}) % ({self.divisor})"


Atom = Var | Div | Mod


@dataclass(frozen=True)
class Index:
    """A sum of multiples of atoms, plus an offset. `//` and `%` round down, as in Python."""

    terms: tuple[tuple[Atom, Dim], ...] = ()
    offset: Dim = ZERO

    @staticmethod
    def of(value: "Index | Atom | Dim | int") -> "Index":
        if isinstance(value, Index):
            return value
        if isinstance(value, Dim | int):
            return Index((), Dim.of(value))
        if isinstance(value, Var) and value.extent == ONE:
            return Index()
        return Index(((value, ONE),))

    @property
    def atom(self) -> Atom | None:
        """The atom, if this is nothing more."""
        if len(self.terms) == 1 and self.terms[0][1] == ONE and self.offset == ZERO:
            return self.terms[0][0]
        return None

    @cached_property
    def variables(self) -> frozenset[str]:
        names: set[str] = set()
        for atom, _ in self.terms:
            names |= {atom.name} if isinstance(atom, Var) else atom.dividend.variables
        return frozenset(names)

    @cached_property
    def size(self) -> int:
        """How many atoms it has, at all depths."""
        return sum(1 if isinstance(x, Var) else 1 + x.dividend.size for x, _ in self.terms)

    @property
    def symbols(self) -> frozenset[str]:
        names = set(self.offset.symbols)
        for atom, coefficient in self.terms:
            names |= coefficient.symbols
            if not isinstance(atom, Var):
                names |= atom.dividend.symbols | atom.divisor.symbols
        return frozenset(names)

    @cached_property
    def range(self) -> Range | None:
        low = high = self.offset
        for atom, coefficient in self.terms:
            ends = _atom_range(atom)
            if ends is None:
                return None
            if (-coefficient).is_nonnegative:
                ends = ends[::-1]
            elif not coefficient.is_nonnegative:
                return None
            low, high = low + ends[0] * coefficient, high + ends[1] * coefficient
        return low, high

    @property
    def is_nonnegative(self) -> bool:
        """True only where that can be proved."""
        return self.range is not None and self.range[0].is_nonnegative

    def is_below(self, limit: Dim) -> bool:
        """Whether this provably lies in [0, limit)."""
        return (
            self.range is not None and self.is_nonnegative and (limit - self.range[1]).is_positive
        )

    def substitute(
        self, variables: "Mapping[str, Index]", sizes: Mapping[str, Dim] | None = None
    ) -> "Index":
        """Replace variables, and optionally sizes, all at once."""
        bindings = sizes or {}

        def variable(var: Var) -> Index:
            extent = var.extent and var.extent.substitute(bindings)
            return variables.get(var.name) or Index.of(Var(var.name, extent))

        return Index.of(self.compute(variable, lambda dim: dim.substitute(bindings)))

    def evaluate(self, variables: Mapping[str, Any], sizes: Mapping[str, int]) -> Any:
        """The value for integers, or NumPy arrays of them. Dividing by zero gives zero."""
        with np.errstate(divide="ignore"):
            return self.compute(lambda x: variables[x.name], lambda x: np.int64(x.evaluate(sizes)))

    def compute(self, variable: Callable[[Var], Any], size: Callable[[Dim], Any]) -> Any:
        """Do this expression's arithmetic on any values that have `+`, `*`, `//` and `%`."""
        total = None
        for atom, coefficient in self.terms:
            if isinstance(atom, Var):
                term = variable(atom)
            else:
                dividend, divisor = atom.dividend.compute(variable, size), size(atom.divisor)
                if isinstance(dividend, Dim):  # Its own division is exact.
                    dividend = Index.of(dividend)
                term = dividend // divisor if isinstance(atom, Div) else dividend % divisor
            term = term if coefficient == ONE else term * size(coefficient)
            total = term if total is None else total + term
        if total is None:
            return size(self.offset)
        return total if self.offset == ZERO else total + size(self.offset)

    def __add__(self, other: "Index | Dim | int") -> "Index":
        other = Index.of(other)
        return _sum(self.terms + other.terms, self.offset + other.offset)

    __radd__ = __add__

    def __sub__(self, other: "Index | Dim | int") -> "Index":
        return self + Index.of(other) * -1

    def __mul__(self, factor: Dim | int) -> "Index":
        return _sum(((atom, c * factor) for atom, c in self.terms), self.offset * factor)

    def __floordiv__(self, divisor: Dim | int) -> "Index":
        divisor = Dim.of(divisor)
        if divisor == ZERO:
            return Index()  # An empty axis has no coordinates to get wrong.
        quotient, rest = self.split(divisor)
        if rest.is_below(divisor):
            return quotient
        match rest.atom:
            case Div(inner, first):
                return quotient + inner // (first * divisor)
            case Mod(inner, period) if divisor.divides(period):
                return quotient + inner // divisor % (period / divisor)
        if digits := rest._digits(divisor):
            high, base, _ = digits
            return quotient + high // (divisor / base)
        return quotient + Index.of(Div(rest, divisor))

    def __mod__(self, divisor: Dim | int) -> "Index":
        divisor = Dim.of(divisor)
        if divisor == ZERO:
            return Index()
        _, rest = self.split(divisor)
        if rest.is_below(divisor):
            return rest
        if isinstance(atom := rest.atom, Mod) and divisor.divides(atom.divisor):
            return atom.dividend % divisor
        if digits := rest._digits(divisor):
            high, base, low = digits
            return high % (divisor / base) * base + low
        return Index.of(Mod(rest, divisor))

    def split(self, base: Dim) -> "tuple[Index, Index]":
        """`high` and `low` with self = high * base + low, and as much as possible in `high`."""
        if base == ONE:
            return self, Index()
        high = tuple((atom, c / base) for atom, c in self.terms if base.divides(c))
        low = tuple((atom, c) for atom, c in self.terms if not base.divides(c))
        if self.offset.constant is not None and base.constant:
            carry = Dim.of(self.offset.constant // base.constant)
        else:
            carry = self.offset / base if base.divides(self.offset) else ZERO
        return Index(high, carry), Index(low, self.offset - carry * base)

    def _digits(self, divisor: Dim) -> "tuple[Index, Dim, Index] | None":
        """A split at a factor of `divisor` whose low part stays below that factor."""
        for _, base in self.terms:
            if base.constant is not None and divisor.constant is not None:
                base = Dim.of(math.gcd(base.constant, divisor.constant))
            if base not in (ONE, divisor) and base.is_nonnegative and base.divides(divisor):
                high, low = self.split(base)
                if low.is_below(base):
                    return high, base, low
        return None

    @cached_property
    def _text(self) -> str:
        return str(self.compute(lambda var: Text(var.name), lambda dim: Text.of(size_text(dim))))

    def __str__(self) -> str:
        return self._text


@dataclass(frozen=True)
class Text:
    """An expression as source text, with no more parentheses than it needs."""

    text: str
    precedence: int = 2  # 0 for sums, 1 for products, 2 for what needs no parentheses.

    @classmethod
    def of(cls, text: str) -> "Text":
        return cls(text, 0 if " " in text else 2)

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"

    def _product(self, operator: str, other: "Text") -> "Text":
        return Text(f"{self.within(1)} {operator} {other.within(2)}", 1)

    def __add__(self, other: "Text") -> "Text":
        return Text(f"{self.text} + {other.text}".replace("+ -", "- "), 0)

    def __mul__(self, other: "Text") -> "Text":
        return self._product("*", other)

    def __floordiv__(self, other: "Text") -> "Text":
        return self._product("//", other)

    def __mod__(self, other: "Text") -> "Text":
        return self._product("%", other)

    def __str__(self) -> str:
        return self.text


def size_text(size: Dim) -> str:
    """With L, M and N for the product's sizes, since l, m and n are coordinates in them here."""
    return re.sub(r"\b[lmn]\b", lambda match: match[0].upper(), str(size))


def _atom_range(atom: Atom) -> Range | None:
    if isinstance(atom, Var):
        return None if atom.extent is None else (ZERO, atom.extent - 1)
    if isinstance(atom, Mod):
        return ZERO, atom.divisor - 1
    if not atom.dividend.is_nonnegative or len(atom.divisor.terms) != 1:
        return None
    assert atom.dividend.range is not None
    high = atom.dividend.range[1] / atom.divisor
    # A bound with symbols may be a fraction: it is still a bound.
    return ZERO, high if high.symbols else Dim.of(math.floor(high.exact({})))


def _sum(terms: Iterable[tuple[Atom, Dim]], offset: Dim) -> Index:
    collected: dict[Atom, Dim] = {}
    for atom, coefficient in terms:
        collected[atom] = collected.get(atom, ZERO) + coefficient
    collected = {atom: c for atom, c in collected.items() if c != ZERO}
    if len(collected) > 1 and (joined := _join_digits(collected, offset)):
        return joined
    return Index(tuple(sorted(collected.items(), key=lambda term: str(term[0]))), offset)


def _join_digits(terms: dict[Atom, Dim], offset: Dim) -> Index | None:
    """Undo a split: `x // d * d + x % d` is x, and `x // d % e * d + x % d` is `x % (d * e)`."""
    for low, scale in terms.items():
        if not isinstance(low, Mod):
            continue
        quotient = low.dividend // low.divisor
        for high, high_scale in terms.items():
            if high_scale != scale * low.divisor:
                continue
            if high == quotient.atom:
                whole = low.dividend
            elif isinstance(high, Mod) and high.dividend == quotient:
                whole = low.dividend % (low.divisor * high.divisor)
            else:
                continue
            others = (term for term in terms.items() if term[0] not in (low, high))
            return _sum(others, offset) + whole * scale
    return None
