"""Works out which sizes are the same while a function is traced.

Every axis of an argument starts as a symbol of its own, because equal numbers say little: at
m = n = 4096 only its use tells which of the two a vector's length is. Each operation then states
what it needs of its operands' sizes. What cannot be settled now becomes a guard for the launch.
"""

from dataclasses import dataclass, field

from evt.ir.dims import ONE, ZERO, Dim, Guard, Shape
from evt.ir.errors import Location

# The sizes of the product: batch, rows, columns and depth.
PRODUCT_SIZES = ("l", "m", "n", "k")


@dataclass
class Sizes:
    # The values in the call that is being traced. Symbols that came from specs have none.
    examples: dict[str, int] = field(default_factory=dict)
    # Symbols that turned out to be something else.
    bindings: dict[str, Dim] = field(default_factory=dict)
    # Symbols that some size divides by. A sum in their place would be no polynomial.
    divisors: set[str] = field(default_factory=set)
    # The user's line that is being traced, and the one at which each symbol was bound.
    location: Location | None = None
    _bound_at: dict[str, Location | None] = field(default_factory=dict)
    _guards: list[Guard] = field(default_factory=list)

    def symbol(self, hint: str, example: int | None) -> Dim:
        """A new symbol, named after `hint`, which must be a C identifier."""
        name = hint
        while name in self.examples or name in self.bindings:
            name += "_"
        if example is not None:
            self.examples[name] = example
        return Dim.of(name)

    def resolve(self, dim: Dim) -> Dim:
        return dim.substitute(self.bindings) if self.bindings else dim

    def shape(self, shape: Shape) -> Shape:
        return tuple(map(self.resolve, shape))

    def example(self, dim: Dim) -> int | None:
        dim = self.resolve(dim)
        return dim.evaluate(self.examples) if dim.symbols <= self.examples.keys() else None

    def guards(self) -> tuple[Guard, ...]:
        """What a launch must check. The product's sizes are always passed, even when fixed."""
        fixed = [
            Guard(Dim.of(name), "==", self.bindings[name], self._bound_at.get(name))
            for name in PRODUCT_SIZES
            if name in self.bindings
        ]
        stated = (guard.substitute(self.bindings) for guard in self._guards)
        return tuple(dict.fromkeys(guard for guard in (*fixed, *stated) if not guard.is_trivial))

    def require(self, left: Dim, relation: str, right: Dim) -> bool:
        """Have launches check a condition. False if it is already known to fail."""
        guard = Guard(left, relation, right, self.location).substitute(self.bindings)
        if guard.symbols <= self.examples.keys() and not guard.holds(self.examples):
            return False
        self._guards.append(guard)
        return True

    def unify(self, left: Dim, right: Dim) -> bool:
        """Make two sizes equal, by a binding or else by a guard. False if they cannot be."""
        left, right = self.resolve(left), self.resolve(right)
        if left == right:
            return True
        difference = left - right
        known = difference.symbols <= self.examples.keys()
        if known and difference.exact(self.examples) != 0:
            return False
        for name in self._elimination_order(difference):
            solution = _solve(difference, name)
            if solution is None:
                continue
            if not solution.symbols and (solution.constant is None or solution.constant < 0):
                return False
            if name in PRODUCT_SIZES and solution.symbols and not known:
                return False  # Specs that say m and n mean two sizes.
            if solution == ZERO and not known and ZERO not in (left, right):
                return False  # As for n and n / 2. Nobody wants a kernel for empty tensors alone.
            if name not in self.divisors or len(solution.terms) <= 1:
                self._bind(name, solution)
                return True
        return bool(difference.symbols) and self.require(left, "==", right)

    def specialize(self, dim: Dim) -> int | None:
        """Fix a size at its example value, if it has one."""
        example = self.example(dim)
        if example is not None:
            self.unify(dim, Dim.of(example))
        return example

    def fix_free_ones(self) -> None:
        """Axes of size 1 that nothing has tied to a size that varies are there to broadcast."""
        ones = [x for x, size in self.examples.items() if size == 1 and x not in PRODUCT_SIZES]
        stated = (guard.substitute(self.bindings) for guard in self._guards)
        equations = [x for x in stated if x.relation == "==" and not x.symbols.isdisjoint(ones)]
        for name in ones:
            if name not in self.bindings:
                self.specialize(Dim.of(name))
        # With fewer unknowns they may have a solution, as for `labels.flatten()` in a batch of one.
        for guard in equations:
            self.location = guard.location
            self.unify(guard.left, guard.right)

    def divide(self, dividend: Dim, divisor: Dim) -> Dim | None:
        """The exact quotient, guarded. None if there is known to be a remainder."""
        if len(self.resolve(divisor).terms) > 1 and (number := self.specialize(divisor)):
            divisor = Dim.of(number)
        dividend, divisor = self.resolve(dividend), self.resolve(divisor)
        if len(divisor.terms) != 1:
            return ONE if dividend == divisor != ZERO else None
        quotient = dividend / divisor
        self.divisors |= quotient.divisors
        numerator, denominator = quotient.fraction()
        return quotient if self.require(numerator, "%", denominator) else None

    def broadcast(self, left: Dim, right: Dim) -> Dim | None:
        """The size that two axes broadcast to. None if they do not."""
        left, right = self.resolve(left), self.resolve(right)
        if ONE in (left, right):
            return left * right
        for narrow, other in ((right, left), (left, right)):
            if self.example(narrow) != 1 or self.example(other) == 1:
                continue
            # An argument's axis of size 1 is no reason to think that a spec's symbol is 1 too.
            if narrow.symbols.difference(PRODUCT_SIZES) or not self.unify(left, right):
                self._make_one(narrow)
            return self.resolve(other)
        return self.resolve(left) if self.unify(left, right) else None

    def _make_one(self, size: Dim) -> None:
        """Bind symbols until a size that is 1 in the example is written as 1.

        A guard would not do: the passes know an axis that broadcasts by how its size is written.
        """
        self.unify(*self.resolve(size).fraction())
        while (size := self.resolve(size)).symbols:
            self.specialize(Dim.of(self._elimination_order(size)[0]))
            self.unify(*self.resolve(size).fraction())

    @staticmethod
    def _elimination_order(difference: Dim) -> list[str]:
        own = sorted(difference.symbols.difference(PRODUCT_SIZES), reverse=True)
        return own or [name for name in reversed(PRODUCT_SIZES) if name in difference.symbols]

    def _bind(self, name: str, value: Dim) -> None:
        change = {name: value}
        if name in self.divisors:
            self.divisors |= value.symbols
        self.bindings = {key: dim.substitute(change) for key, dim in self.bindings.items()} | change
        numerator, denominator = value.fraction()
        line = self._bound_at[name] = self.location
        self._guards += [Guard(numerator, "%", denominator, line), Guard(value, ">=", ZERO, line)]


def _solve(difference: Dim, name: str) -> Dim | None:
    """The value of `name` that makes `difference` zero, if that is linear in it."""
    alone = ((name, 1),)
    rest = Dim(term for term in difference.terms if term[0] != alone)
    if name in rest.symbols:
        return None
    return -rest / Dim([((), dict(difference.terms)[alone])])
