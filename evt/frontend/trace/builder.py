"""The state of one trace, and the only place where it makes nodes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from evt.frontend.trace import advice
from evt.frontend.trace.size_guards import describe
from evt.frontend.trace.source_lines import find_location
from evt.ir.dims import Dim, Shape
from evt.ir.dtypes import DType, boolean, f32, i32, i64
from evt.ir.errors import FusionError, Location, ShapeError, TraceError
from evt.ir.graph import MAX_NODES
from evt.ir.nodes import Action, Constant, Node, SizeOf
from evt.ir.product import Product
from evt.ir.sizes import Sizes

_current: ContextVar["Builder | None"] = ContextVar("builder", default=None)


class Library(Protocol):
    """What gives meaning to the functions and methods that are called on traced values."""

    def call_numpy(self, name: str, args: Any, kwargs: Any) -> Any: ...
    def call_torch(self, function: Any, args: Any, kwargs: Any) -> Any: ...
    def call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any: ...
    def bind_method(self, value: Any, name: str) -> Any: ...


class Builder:
    def __init__(
        self,
        product: Product,
        sizes: Sizes,
        out_dtype: DType,
        location: Location | None,
        library: Library,
        captures: Any,
        shows_torch_types: bool,
    ) -> None:
        self.library = library
        self.captures = captures  # The `Captures`, which make values and so come after them.
        self.shows_torch_types = shows_torch_types  # As `x.dtype`, to the user's code.
        self.out_dtype = out_dtype  # Of float results that have no cast.
        # The constants that require grad, each with a line that uses it.
        self.learned: list[tuple[Any, Location | None]] = []
        self.product = product
        self.sizes = sizes
        self.location = location
        # The nodes that the operation which is being traced has made.
        self.fresh: set[Node] = set()
        self.is_busy = False
        self._count = 0

    @property
    def location(self) -> Location | None:
        """The user's line whose operation is being traced. Nodes and guards remember it."""
        return self.sizes.location

    @location.setter
    def location(self, location: Location | None) -> None:
        self.sizes.location = location

    @contextmanager
    def tracing(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def add(
        self,
        action: Action,
        operands: tuple[Node, ...],
        dtype: DType,
        shape: Shape = (),
        name: str | None = None,
    ) -> Node:
        self._count += 1
        if self._count > MAX_NODES:
            raise FusionError(
                f"the function has more than {MAX_NODES:,} operations, which is evt's limit; "
                "loops are unrolled, so shorten the loop or do part of the work beforehand"
            )
        node = Node(action, operands, dtype, shape, name, self.location)
        self.fresh.add(node)
        return node

    def constant(self, number: bool | int | float) -> Node:
        if isinstance(number, bool):
            return self.add(Constant(number), (), boolean)
        if isinstance(number, int) and -(2**63) <= number < 2**63:
            return self.add(Constant(int(number)), (), i32 if -(2**31) <= number < 2**31 else i64)
        try:
            return self.add(Constant(float(number)), (), f32)
        except OverflowError:
            raise TraceError("this integer is too large for any type; use math.inf") from None

    def size_of(self, size: Dim) -> Node:
        size = self.sizes.resolve(size)
        if size.constant is not None:
            return self.constant(size.constant)
        # Each symbol fits 32 bits, but a product of sizes need not.
        is_product = any(
            not -1 <= coefficient <= 1 or sum(max(power, 0) for _, power in monomial) > 1
            for monomial, coefficient in size.terms
            if monomial
        )
        return self.add(SizeOf(size), (), i64 if is_product else i32)

    def broadcast(self, shapes: Sequence[Shape]) -> Shape:
        """The shape to which all of `shapes` broadcast, by NumPy's rules."""
        result: Shape = ()
        # Twice, since two sizes that were made equal may both be 1 against a third.
        for shape in (*shapes, *shapes[:-1]):
            if not shape or shape == result:
                continue
            longer, shorter = (shape, result) if len(shape) > len(result) else (result, shape)
            merged = list(longer)
            for axis, size in enumerate(shorter, len(longer) - len(shorter)):
                common = size if size == merged[axis] else self.sizes.broadcast(merged[axis], size)
                if common is None:
                    listed = " and ".join(describe(self.sizes, shape) for shape in shapes if shape)
                    way_out = advice.for_broadcast(self.sizes, longer, shorter, axis - len(longer))
                    raise ShapeError(f"shapes {listed} do not broadcast: {way_out}")
                merged[axis] = common
            result = tuple(merged)
        return result


def current() -> Builder:
    builder = _current.get()
    if builder is None:
        raise TraceError(
            "evt's functions and traced values work only inside an epilogue, while it is traced; "
            "return a value to get its numbers, or call the epilogue's `.reference`",
            find_location(),
        )
    return builder
