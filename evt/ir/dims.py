"""Sizes that are known only at launch."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import reduce
from typing import Self

from evt.ir.errors import Location

Number = int | Fraction
Monomial = tuple[tuple[str, int], ...]  # Symbols with their powers, sorted by name.


class Dim:
    """A polynomial in named sizes, such as `4096`, `n / 2` or `l * m - 1`.

    Division is exact. Whoever divides owes a `Guard` that the result is a whole number.
    """

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Iterable[tuple[Monomial, Number]]) -> None:
        collected: dict[Monomial, Number] = {}
        for monomial, coefficient in terms:
            collected[monomial] = collected.get(monomial, 0) + coefficient
        self.terms = tuple(sorted(term for term in collected.items() if term[1]))
        self._hash = hash(self.terms)

    @classmethod
    def of(cls, size: "Dim | int | str") -> "Dim":
        if isinstance(size, Dim):
            return size
        return cls([(((size, 1),), 1)] if isinstance(size, str) else [((), size)])

    @property
    def symbols(self) -> frozenset[str]:
        return frozenset(name for monomial, _ in self.terms for name, _ in monomial)

    @property
    def divisors(self) -> frozenset[str]:
        """The symbols that it divides by."""
        return frozenset(name for term, _ in self.terms for name, power in term if power < 0)

    @property
    def symbol(self) -> str | None:
        """The name, if this is one bare symbol."""
        match self.terms:
            case ((((name, 1),), 1),):
                return name
        return None

    @property
    def constant(self) -> int | None:
        """The value, if this is a whole number."""
        match self.terms:
            case ():
                return 0
            case (((), value),) if value.denominator == 1:
                return int(value)
        return None

    @property
    def is_whole(self) -> bool:
        """Whether this is a whole number for all sizes, with no guard's help."""
        return all(
            coefficient.denominator == 1 and all(power > 0 for _, power in monomial)
            for monomial, coefficient in self.terms
        )

    @property
    def is_nonnegative(self) -> bool:
        """True only where that holds for all sizes."""
        return all(coefficient > 0 for _, coefficient in self.terms)

    @property
    def is_positive(self) -> bool:
        """True only where that holds for all sizes."""
        return self.is_nonnegative and any(not monomial for monomial, _ in self.terms)

    def divides(self, other: "Dim") -> bool:
        """True only where that holds for all sizes."""
        if self.constant and other.constant is not None:
            return other.constant % self.constant == 0
        return self == other or (len(self.terms) == 1 and (other / self).is_whole)

    def substitute(self, sizes: "Mapping[str, Dim]") -> "Dim":
        """A divisor may become a single term, or zero, which gives zero as in `exact`."""
        if self.symbols.isdisjoint(sizes):
            return self
        total = ZERO
        for monomial, coefficient in self.terms:
            term = Dim([((), coefficient)])
            for name, power in monomial:
                size = sizes.get(name, Dim.of(name))
                for _ in range(abs(power)):
                    term = term * size if power > 0 or size == ZERO else term / size
            total += term
        return total

    def fraction(self) -> "tuple[Dim, Dim]":
        """A numerator and a denominator that are both whole."""
        if self.is_whole:
            return self, ONE
        denominator = ONE
        for term in self.terms:
            ((monomial, coefficient),) = (Dim([term]) * denominator).terms
            below = tuple((name, -power) for name, power in monomial if power < 0)
            denominator *= Dim([(below, coefficient.denominator)])
        return self * denominator, denominator

    def exact(self, sizes: Mapping[str, int]) -> Number:
        """The value for these sizes. Dividing by a size of zero gives zero."""
        total: Number = 0
        for monomial, term in self.terms:
            for name, power in monomial:
                size = sizes[name]
                term *= size**power if power > 0 else Fraction(1, size**-power) if size else 0
            total += term
        return total

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        return int(self.exact(sizes))

    def __add__(self, other: "Dim | int") -> "Dim":
        if not isinstance(other, Dim | int):
            return NotImplemented
        other = Dim.of(other)
        if not self.terms or not other.terms:
            return self if self.terms else other
        return Dim(self.terms + other.terms)

    def __mul__(self, other: "Dim | int") -> "Dim":
        if not isinstance(other, Dim | int):
            return NotImplemented
        other = Dim.of(other)
        if not self.terms or other.terms == ONE.terms:
            return self
        if not other.terms or self.terms == ONE.terms:
            return other
        return Dim(
            (_multiply(left, right), a * b) for left, a in self.terms for right, b in other.terms
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim | int") -> "Dim":
        return self + -other

    def __truediv__(self, other: "Dim | int") -> "Dim":
        """Divide by a single term."""
        if self == other:
            return ONE
        ((monomial, coefficient),) = Dim.of(other).terms
        inverse = tuple((name, -power) for name, power in monomial)
        return self * Dim([(inverse, 1 / Fraction(coefficient))])

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Dim):
            return self.terms == other.terms
        return isinstance(other, int) and self.constant == other

    def __hash__(self) -> int:
        return self._hash

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        """An expression that means the same in Python and in C."""
        numerator, denominator = self.fraction()
        if denominator != ONE:
            below = str(denominator) if " " not in str(denominator) else f"({denominator})"
            return f"{numerator.grouped()} / {below}"
        ordered = sorted(self.terms, key=lambda term: (term[1] < 0, not term[0]))
        return " + ".join(_format_term(*term) for term in ordered).replace("+ -", "- ") or "0"

    def grouped(self) -> str:
        """As text that can be the left operand of `*` or `/`."""
        return f"({self})" if len(self.terms) > 1 else str(self)


def _multiply(left: Monomial, right: Monomial) -> Monomial:
    if not left or not right:
        return left or right
    powers = Counter(dict(left))
    powers.update(dict(right))
    return tuple(sorted(item for item in powers.items() if item[1]))


def _format_term(monomial: Monomial, coefficient: Number) -> str:
    factors = [name for name, power in monomial for _ in range(power)]
    if abs(coefficient) != 1 or not factors:
        factors.insert(0, str(abs(coefficient)))
    return ("-" if coefficient < 0 else "") + " * ".join(factors)


ZERO, ONE = Dim.of(0), Dim.of(1)

Shape = tuple[Dim, ...]


def as_shape(sizes: Iterable[Dim | int | str]) -> Shape:
    return tuple(map(Dim.of, sizes))


def volume(shape: Iterable[Dim]) -> Dim:
    return reduce(Dim.__mul__, shape, ONE)


def format_shape(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


@dataclass(frozen=True)
class Guard:
    """A condition on sizes that each launch checks."""

    left: Dim
    relation: str  # "==", ">=", or "%" for "is a multiple of".
    right: Dim
    # For the error when it fails: the line that needs it, and why, where the line does not show.
    location: Location | None = field(default=None, compare=False, repr=False)
    reason: str = field(default="", compare=False, repr=False)

    def holds(self, sizes: Mapping[str, int]) -> bool:
        left, right = self.left.exact(sizes), self.right.exact(sizes)
        if self.relation == "%":
            return left % right == 0 if right else left == 0
        return left == right if self.relation == "==" else left >= right

    @property
    def is_trivial(self) -> bool:
        if self.relation == "%":
            return self.right.divides(self.left)
        difference = self.left - self.right
        return difference == ZERO if self.relation == "==" else difference.is_nonnegative

    @property
    def symbols(self) -> frozenset[str]:
        return self.left.symbols | self.right.symbols

    def substitute(self, sizes: Mapping[str, Dim]) -> "Guard":
        return replace(self, left=self.left.substitute(sizes), right=self.right.substitute(sizes))

    def __str__(self) -> str:
        wording = {"==": "equal", ">=": "be at least", "%": "be a multiple of"}[self.relation]
        return f"{self.left} must {wording} {self.right}"
