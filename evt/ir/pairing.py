"""An order of b's columns that makes neighbours of two which lie far apart."""

from collections.abc import Iterator
from dataclasses import dataclass

from evt.ir.dims import ZERO, Dim
from evt.ir.index import Index
from evt.ir.views import Bound, View


@dataclass(frozen=True)
class Pairing:
    """In each `period` of b's columns, the first `distance` pair up with the next as many.

    The rest of a period is halved, and pairs up too. The main loop reads b in this order, so in the
    element form n counts the columns of such pairs, and only views know where they came from.
    """

    distance: Dim
    period: Dim

    @property
    def rest(self) -> Dim:
        """The distance within the pairs that fill the period."""
        return self.period / 2 - self.distance

    def sources(self, plain: View) -> Iterator[tuple[int, View]]:
        """Where the even (0) and the odd (1) columns are in b. `plain` ends with n."""
        axis, column = len(plain.coordinates) - 1, plain.coordinates[-1]
        start, pair = column // self.period * self.period, column % self.period // 2
        for first, count in ((ZERO, self.distance), (self.distance, self.rest)):
            for parity in (0, 1) if count != ZERO else ():
                source: Index = start + pair + first + count * parity
                yield parity, plain.along(axis, source).where(Bound(pair - first, count))
