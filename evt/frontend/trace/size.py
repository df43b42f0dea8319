"""What `.shape` holds for a size that is known only at launch, and how users name axes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from evt.frontend.trace.builder import current
from evt.frontend.trace.size_guards import describe, fix, is_at_least, is_equal
from evt.frontend.trace.value import Value, as_number, constexpr_advice, operation
from evt.ir.dims import ZERO, Dim
from evt.ir.errors import ShapeError, TraceError
from evt.ir.sizes import Sizes


def _on_sizes(
    name: str, rule: Callable[[Dim, Dim], Any], *, reflected: bool = False
) -> Callable[["Size", Any], Any]:
    """An operator that follows `rule` between whole sizes, and is ordinary math otherwise."""

    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, Size) and not isinstance(as_number(other), int):
            return getattr(Value, name)(self, other)
        left, right = as_dim(self), as_dim(other)
        return rule(right, left) if reflected else rule(left, right)

    return operation(method)


def _arithmetic(
    name: str, rule: Callable[[Dim, Dim], Dim]
) -> tuple[Callable[["Size", Any], Any], Callable[["Size", Any], Any]]:
    def sized(left: Dim, right: Dim) -> "Size | int":
        return as_size(rule(left, right))

    return _on_sizes(f"__{name}__", sized), _on_sizes(f"__r{name}__", sized, reflected=True)


def _floordiv(dividend: Dim, divisor: Dim) -> Dim:
    sizes = current().sizes
    if sizes.example(divisor) == 0:
        raise ShapeError("cannot divide a size by zero")
    quotient = sizes.divide(dividend, divisor)
    if quotient is not None:
        return quotient
    purpose = "a division with a remainder"
    return Dim.of(fix(sizes, dividend, purpose) // fix(sizes, divisor, purpose))


def _decide(question: Callable[[Sizes, Dim, Dim], bool | None], left: Dim, right: Dim) -> bool:
    sizes = current().sizes
    answer = question(sizes, left, right)
    if answer is None:
        unknown = " and ".join(sorted(sizes.resolve(left - right).symbols))
        raise TraceError(
            f"this comparison depends on {unknown}, known only at launch; in the specs, "
            "give equal sizes one name and fixed sizes a number, or lower with real arrays"
        )
    return answer


class Size(Value):
    """A size that is known only at launch.

    Among integers it stays a size, fit for a shape or a slice. Elsewhere it is a run-time number.
    """

    __slots__ = ("extent",)

    def __init__(self, extent: Dim) -> None:
        super().__init__(current().size_of(extent), is_number=True)
        self.extent = extent

    __add__, __radd__ = _arithmetic("add", operator.add)
    __sub__, __rsub__ = _arithmetic("sub", operator.sub)
    __mul__, __rmul__ = _arithmetic("mul", operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv", _floordiv)
    __mod__, __rmod__ = _arithmetic("mod", lambda x, y: x - _floordiv(x, y) * y)

    __ge__ = _on_sizes("__ge__", lambda x, y: _decide(is_at_least, x, y))
    __le__ = _on_sizes("__le__", lambda x, y: _decide(is_at_least, y, x))
    __gt__ = _on_sizes("__gt__", lambda x, y: _decide(is_at_least, x, y + 1))
    __lt__ = _on_sizes("__lt__", lambda x, y: _decide(is_at_least, y, x + 1))
    __eq__ = _on_sizes("__eq__", lambda x, y: _decide(is_equal, x, y))
    __ne__ = _on_sizes("__ne__", lambda x, y: not _decide(is_equal, x, y))

    @operation
    def __neg__(self) -> Any:
        return as_size(-as_dim(self))

    def __pos__(self) -> "Size":
        return self

    @operation
    def __bool__(self) -> bool:  # type: ignore[override]
        return not _decide(is_equal, as_dim(self), ZERO)

    @operation
    def __index__(self) -> int:  # type: ignore[override]
        return fix(current().sizes, as_dim(self), "a Python number")

    __int__ = __index__  # type: ignore[assignment]

    def __float__(self) -> float:  # type: ignore[override]
        return float(int(self))

    def __hash__(self) -> int:
        # Equal sizes hash alike only as numbers, and a look-up must not miss in silence.
        return hash(int(self))

    def __repr__(self) -> str:
        return describe(self.builder.sizes, (self.extent,))[1:-1]


def as_size(extent: Dim) -> Size | int:
    extent = current().sizes.resolve(extent)
    return Size(extent) if extent.constant is None else extent.constant


def as_dim(size: object) -> Dim:
    if isinstance(size, Size):
        _ = size.node  # Refuses a size from another trace.
        return size.builder.sizes.resolve(size.extent)
    return Dim.of(as_int(size, "a size or an index"))


def as_int(number: object, role: str) -> int:
    """A number that the trace depends on, such as an axis or a step."""
    if isinstance(number, Size):
        return int(number)
    if isinstance(number, Value):
        advice = constexpr_advice(number) or "; use a Python integer or a size from `.shape`"
        raise TraceError(f"{role} cannot be a run-time value{advice}")
    value = as_number(number)
    if not isinstance(value, int):
        raise TraceError(f"{role} must be an integer, not {number!r}")
    return int(value)


def as_axis(dim: object, rank: int) -> int:
    axis = as_int(dim, "dim")
    if not -rank <= axis < rank:
        valid = f"use {-rank} to {rank - 1}" if rank else "the value has no axes"
        raise ShapeError(f"dim {axis} is out of range; {valid}")
    return axis % rank


def as_axes(dims: object, rank: int) -> tuple[int, ...]:
    axes = tuple(as_axis(dim, rank) for dim in as_sequence(dims))
    if len(set(axes)) != len(axes):
        raise ShapeError(f"dims {dims} name an axis twice")
    return axes


def as_sequence(items: object) -> Sequence[Any]:
    return items if isinstance(items, tuple | list | range) else (items,)


def either(dim: Any, axis: Any, default: Any = None) -> Any:
    """One option, which PyTorch and NumPy spell differently."""
    if dim is not None and axis is not None:
        raise TraceError("give `dim` or `axis`, and `keepdim` or `keepdims`, but not both")
    return next((given for given in (dim, axis) if given is not None), default)
