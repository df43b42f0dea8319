"""The one layout abstraction: a map from the coordinates of a shape to those of a source.

Where sizes are fixed, as in a tile, pycute's layouts do the algebra. They hold only integers, so
elsewhere pycute's coordinate functions run on `Index`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import pycute

from evt.ir.dims import ONE, ZERO, Dim, Shape, format_shape, volume
from evt.ir.index import Index, Var, size_text


class Bound(NamedTuple):
    """The condition 0 <= coordinate < limit."""

    coordinate: Index
    limit: Dim

    def __str__(self) -> str:
        return f"0 <= {self.coordinate} < {size_text(self.limit)}"

    @property
    def coarsest(self) -> "Bound":
        """Without the low digits that cannot decide it: `64 * i + j < 128` is `i < 2`."""
        index, limit = self
        bases = {x.constant for _, x in index.terms if x.constant and x.constant > 1}
        for base in sorted(bases, reverse=True):
            high, low = index.split(Dim.of(base))
            whole, part = Index.of(limit).split(Dim.of(base))
            if low.range and low.is_below(Dim.of(base)) and part.offset.constant is not None:
                if low.is_below(part.offset):
                    return Bound(high, whole.offset + 1).coarsest
                if (low.range[0] - part.offset).is_nonnegative:
                    return Bound(high, whole.offset).coarsest
        return self

    def implies(self, other: "Bound") -> bool:
        """True only where that is plain."""
        shift = other.coordinate.offset - self.coordinate.offset
        return (
            self.coordinate.terms == other.coordinate.terms
            and shift.is_nonnegative
            and (other.limit - self.limit - shift).is_nonnegative
        )

    def excludes(self, other: "Bound") -> bool:
        """True only where it is plain that its range ends before the other's starts."""
        shift = self.coordinate.offset - other.coordinate.offset
        return (
            self.coordinate.terms == other.coordinate.terms and (shift - self.limit).is_nonnegative
        )

    @property
    def never_holds(self) -> bool:
        """True only where that is plain."""
        ends = self.coordinate.range
        return ends is not None and (
            (-ends[1]).is_positive or (ends[0] - self.limit).is_nonnegative
        )


@dataclass(frozen=True)
class View:
    """For each point of `axes`, a source coordinate, which counts only where `bounds` hold."""

    axes: tuple[Var, ...]
    coordinates: tuple[Index, ...]
    bounds: tuple[Bound, ...] = ()
    # Looked-up coordinates are the same throughout each aligned run of this many columns.
    lookup_run: int = 256

    @classmethod
    def identity(cls, shape: Shape) -> "View":
        axes = tuple(Var(f"x{axis}", extent) for axis, extent in enumerate(shape))
        return cls(axes, tuple(map(Index.of, axes)))

    @classmethod
    def reshape(cls, shape: Shape, source: Shape) -> "View":
        view = cls.identity(shape)
        coordinates: list[Index] = []
        for own, theirs in _matching_runs(shape, source):
            # CuTe counts with the first axis fastest, and NumPy with the last.
            flat = Index.of(pycute.crd2idx(view.coordinates[own][::-1], shape[own][::-1]))
            coordinates += _unflatten(flat, source[theirs])
        return view.at(coordinates)

    @classmethod
    def permute(cls, shape: Shape, order: Sequence[int]) -> "View":
        """Axis i of the view is axis `order[i]` of the source."""
        view = cls.identity(shape)
        return view.at(view.coordinates[order.index(axis)] for axis in range(len(order)))

    @classmethod
    def window(cls, shape: Shape, axis: int, start: Dim, step: int) -> "View":
        """Position i along `axis` is position `start + i * step` of the source."""
        view = cls.identity(shape)
        return view.along(axis, view.coordinates[axis] * step + start)

    @property
    def shape(self) -> tuple[Dim | None, ...]:
        return tuple(axis.extent for axis in self.axes)

    @property
    def variables(self) -> frozenset[str]:
        """The variables on which a coordinate or a bound depends."""
        indices = (*self.coordinates, *(bound.coordinate for bound in self.bounds))
        return frozenset().union(*(index.variables for index in indices))

    @property
    def symbols(self) -> frozenset[str]:
        """The run-time sizes on which a coordinate or a bound depends."""
        indices = (*self.coordinates, *(bound.coordinate for bound in self.bounds))
        limits = (bound.limit.symbols for bound in self.bounds)
        return frozenset().union(*(index.symbols for index in indices), *limits)

    def at(self, coordinates: Iterable[Index]) -> "View":
        """The same points, with other source coordinates."""
        return View(self.axes, tuple(coordinates), self.bounds)

    def along(self, axis: int, coordinate: Index) -> "View":
        return self.at((*self.coordinates[:axis], coordinate, *self.coordinates[axis + 1 :]))

    def broadcasting(self, source: Shape) -> "View":
        """Continue into a source that broadcasts to this view's own source."""
        pairs = zip(self.coordinates[len(self.coordinates) - len(source) :], source, strict=True)
        return self.at(Index() if extent == ONE else coordinate for coordinate, extent in pairs)

    def where(self, *bounds: Bound) -> "View":
        """Only those points at which `bounds` hold too."""
        candidates = dict.fromkeys((*self.bounds, *bounds))
        needed = (
            bound
            for bound in candidates
            if not bound.coordinate.is_below(bound.limit)
            and not any(other != bound and other.implies(bound) for other in candidates)
        )
        return View(self.axes, self.coordinates, tuple(sorted(needed, key=str)))

    def within(self, names: str, width: int) -> "View":
        """With a bound at the end of each of these axes, for accesses that reach past it.

        Along n it counts whole pairs if `width` is 2, and so does not tell their columns apart.
        """
        steps = {x: 2 if (x.name, width) == ("n", 2) else 1 for x in self.axes if x.name in names}
        edges = (
            Bound(Index.of(x) // step, x.extent / step) for x, step in steps.items() if x.extent
        )
        return replace(self, bounds=(*self.bounds, *(x for x in edges if x.coordinate.terms)))

    @property
    def is_empty(self) -> bool:
        """True only where it is plain that no point is in bounds."""
        bounds = self.bounds
        return any(x.never_holds or any(map(x.excludes, bounds)) for x in bounds)

    def then(self, inner: "View") -> "View":
        """Compose: this view's source is the shape of `inner`."""
        names = (axis.name for axis in inner.axes)
        moved = inner.substitute(dict(zip(names, self.coordinates, strict=True)))
        return self.at(moved.coordinates).where(*moved.bounds)

    def substitute(
        self, variables: Mapping[str, Index], sizes: Mapping[str, Dim] | None = None
    ) -> "View":
        coordinates = tuple(index.substitute(variables, sizes) for index in self.coordinates)
        bounds = (
            Bound(index.substitute(variables, sizes), limit.substitute(sizes or {}))
            for index, limit in self.bounds
        )
        return View(self.axes, coordinates).where(*bounds)

    def __str__(self) -> str:
        conditions = " and ".join(map(str, self.bounds))
        return format_shape(self.coordinates) + (f" if {conditions}" if conditions else "")


def _unflatten(flat: Index, shape: Shape) -> list[Index]:
    if not shape:
        return []
    # The outermost coordinate needs no `%`, and its absence keeps the expression simple.
    inner = pycute.idx2crd(flat, shape[:0:-1])
    return [flat // volume(shape[1:]), *inner[::-1]]


def _matching_runs(shape: Shape, source: Shape) -> Iterator[tuple[slice, slice]]:
    """Cut two shapes of one volume into the shortest runs of axes with equal volumes."""
    ends = {volume(source[:end]): end for end in range(len(source))}
    start = source_start = 0
    for end in range(1, len(shape)):
        size = volume(shape[:end])
        source_end = ends.get(size, 0)
        if source_end > source_start and size != ZERO:
            yield slice(start, end), slice(source_start, source_end)
            start, source_start = end, source_end
    yield slice(start, None), slice(source_start, None)
