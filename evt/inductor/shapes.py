"""PyTorch's symbolic sizes as evt's, and tensors in the flat shapes that suit a kernel."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from evt.inductor import aten
from evt.ir.dims import ONE, Dim, Shape, volume
from evt.ir.errors import ShapeError
from evt.torch import internals


class Names:
    """Gives each factor of a size a name. The product's own sizes are l, m and n where they can."""

    def __init__(self, own: Mapping[str, Any], symbols: Mapping[str, Any]) -> None:
        """`symbols` has the graph's inputs that are sizes, by their text."""
        self._symbols, self._dims = symbols, dict[str, Dim]()
        self._words: dict[str, str] = {}
        for name, size in own.items():
            count, factors = internals.factors_of(size)
            if pivot := next((x for x in factors if factors.count(x) == 1), None):
                others = volume(self._factor(x) for x in factors if x != pivot)
                self._dims.setdefault(pivot, Dim.of(name) / (others * count))

    def dim(self, size: Any) -> Dim:
        count, factors = internals.factors_of(size)
        return volume(map(self._factor, factors)) * count

    def shape(self, sizes: Sequence[Any]) -> Shape:
        return tuple(map(self.dim, sizes))

    def _factor(self, text: str) -> Dim:
        if text not in self._dims:
            word = f"s{len(self._words)}"
            self._words[word], self._dims[text] = text, Dim.of(word)
        return self._dims[text]

    @property
    def words(self) -> dict[str, Any]:
        """The names that it has made up, each with the input that has its value."""
        return {word: self._symbol(text) for word, text in self._words.items()}

    def as_arguments(self, sizes: Sequence[Any]) -> list[Any]:
        """For a reshape in the graph."""
        known = [x if isinstance(x, int) else self._symbols.get(str(x), -1) for x in sizes]
        if known.count(-1) > 1:
            raise ShapeError(f"the graph has no inputs for the sizes {list(sizes)}")
        return known

    def _symbol(self, text: str) -> Any:
        if text not in self._symbols:
            raise ShapeError(f"the graph has no input for the size {text}")
        return self._symbols[text]


class Flat(NamedTuple):
    """A tensor with its axes in the order of memory, and those of the product's rows as one.

    Split into batch and sequence, rows would be no rectangles of a tile.
    """

    order: list[int]
    ordered: list[Any]  # Its sizes in that order,
    sizes: list[Any]  # and with the rows merged.

    @classmethod
    def of(cls, tensor: Any, rows: Dim, names: Names) -> "Flat":
        strides, own = list(map(aten.example, tensor.stride())), list(tensor.shape)
        is_long = [names.dim(size) != ONE for size in own]
        order = sorted(range(len(own)), key=lambda x: (is_long[x], -strides[x] * is_long[x]))
        ordered = [own[axis] for axis in order]
        if not tensor.permute(order).is_contiguous():
            return cls(list(range(len(own))), own, own)
        if tensor.is_contiguous():
            order, ordered = list(range(len(own))), own
        for cut in range(1, len(own)):
            if volume(names.shape(ordered[:cut])) == rows:
                return cls(order, ordered, [math.prod(ordered[:cut]), math.prod(ordered[cut:])])
        return cls(order, ordered, ordered)

    @property
    def inverse(self) -> list[int]:
        return sorted(range(len(self.order)), key=self.order.__getitem__)

    @property
    def is_permuted(self) -> bool:
        return self.order != sorted(self.order)

    @property
    def is_reshaped(self) -> bool:
        return str(self.sizes) != str(self.ordered)
