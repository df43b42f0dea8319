"""The stand-in for a tensor that the user's function computes with."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from itertools import combinations
from numbers import Real
from typing import Any, NoReturn, ParamSpec, TypeAlias, TypeVar

import numpy as np

from evt.frontend.trace.builder import Builder, current
from evt.frontend.trace.size_guards import describe, fix
from evt.frontend.trace.source_lines import Site, find_location, find_site, is_users
from evt.ir.dims import Shape
from evt.ir.dtypes import DType, Kind, boolean, i32, i64
from evt.ir.errors import OTHER_TILE, Error, FusionError, Location, ShapeError, TraceError
from evt.ir.graph import tile_values, walk
from evt.ir.nodes import Action, Cast, Node, Pointwise, Scalar, Scatter
from evt.ir.ops import OPS, Op
from evt.ir.sizes import Sizes

P = ParamSpec("P")
R = TypeVar("R")

ValueLike: TypeAlias = "Value | bool | int | float | np.generic"

_DLPACK_HOST = 1
# The operations whose result may need more bits than their operands have.
_GROWING = frozenset(map(OPS.get, ("add", "sub", "mul", "neg", "abs", "floordiv", "left_shift")))


def operation(function: Callable[P, R]) -> Callable[P, R]:
    """Mark what users call. The outermost one gives its line to nodes and errors."""

    @wraps(function)
    def traced(*args: P.args, **kwargs: P.kwargs) -> R:
        builder = current()
        if builder.is_busy:
            return call(function.__name__, function, args, kwargs)
        site = find_site()
        builder.location, builder.is_busy = site.location, True
        try:
            result = call(function.__name__, function, args, kwargs)
            _assign_names(builder, result, site)
            return result
        except Error as error:
            error.location = error.location or site.location
            raise
        finally:
            builder.is_busy = False
            builder.fresh.clear()

    return traced


def call(
    name: str, function: Callable[..., R], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> R:
    """Call with the user's arguments, and refuse those that do not fit the signature."""
    try:
        return function(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
        reason = str(error).partition("() ")[2]
        raise TraceError(f"evt cannot trace this call: its {name}() {reason}") from None


def _assign_names(builder: Builder, result: object, site: Site) -> None:
    named = zip(result, site.unpacked, strict=False) if isinstance(result, tuple) else None
    for value, name in named or [(result, site.name)]:
        if name not in (None, "_") and isinstance(value, Value) and value._node in builder.fresh:
            node = value._node
            value._node = Node(
                node.action, node.operands, node.dtype, node.shape, name, node.location
            )


class Storage:
    """The memory that a value and its views would share in NumPy. It counts in-place updates."""

    __slots__ = ("version", "written_at")

    def __init__(self) -> None:
        self.version = 0
        self.written_at: Location | None = None


def _unary(name: str) -> Callable[["Value"], "Value"]:
    return lambda self: apply_op(OPS[name], self)


def _binary(name: str) -> Callable[["Value", ValueLike], "Value"]:
    return lambda self, other: apply_op(OPS[name], self, other)


def _reflected(name: str) -> Callable[["Value", ValueLike], "Value"]:
    return lambda self, other: apply_op(OPS[name], other, self)


def _augmented(name: str) -> Callable[["Value", ValueLike], "Value"]:
    def method(self: "Value", other: ValueLike) -> "Value":
        return update(self, getattr(self, name)(other))

    return operation(method)


def _refusal(message: str) -> Callable[..., NoReturn]:
    def method(self: "Value", *args: object, **kwargs: object) -> NoReturn:
        raise TraceError(message + constexpr_advice(self), find_location())

    return method


class Value:
    """A tensor, or a run-time number, while a function is traced.

    It has Python's operators, and the methods in `dispatch.METHODS`.
    """

    __slots__ = ("_node", "_version", "builder", "is_number", "is_whole", "is_widened", "storage")

    def __init__(
        self, node: Node, *, view_of: "Value | None" = None, is_number: bool = False
    ) -> None:
        self._node = node
        self.builder = current()
        self.storage: Storage = Storage() if view_of is None else view_of.storage
        self._version = self.storage.version
        # It is all of its storage, and in that order.
        self.is_whole: bool = view_of is None or (
            view_of.is_whole
            and (node is view_of._node or isinstance(node.action, Cast | Pointwise))
        )
        # It stands for a Python number, which `+=` replaces and does not change.
        self.is_number = is_number
        # A number made of i32 ones, which is an i64 only because Python's integers do not wrap.
        self.is_widened = False

    @property
    def final_node(self) -> Node:
        """The node, for use as a result."""
        if self.builder is not current():
            raise TraceError(
                "this value was kept from another trace; pass the tensor as an argument instead"
            )
        if self._version != self.storage.version:
            raise TraceError(
                f"this value shares memory with a view that {self.storage.written_at} updated in "
                "place, which evt cannot follow; write `x = x + y` there instead of `x += y`"
            )
        return self._node

    @property
    def node(self) -> Node:
        """The node, for use as an operand."""
        node = self.final_node
        if isinstance(node.action, Scatter):
            raise TraceError(
                "the result of evt.scatter can only be returned; "
                "cast or compute on the values before they are scattered"
            )
        return node

    @property
    def dtype(self) -> DType:
        dtype = self._node.dtype
        if self.builder.shows_torch_types and is_users(sys._getframe(1)):
            return getattr(sys.modules["torch"], dtype.numpy.name)  # type: ignore[no-any-return]
        return dtype

    @property
    def ndim(self) -> int:
        return len(self._node.shape)

    @property
    def shape(self) -> tuple[Any, ...]:
        """An `int` for each fixed size, and a `Size` for each that is known only at launch."""
        return _method(self, "size")  # type: ignore[no-any-return]

    @property
    def device(self) -> Any:
        """A trace serves every card, so this has no number."""
        torch = sys.modules.get("torch")
        return torch.device("cuda") if torch else "cuda"

    @property
    def T(self) -> "Value":
        return _method(self, "transpose")  # type: ignore[no-any-return]

    @property
    def mT(self) -> "Value":
        return _method(self, "transpose", -2, -1)  # type: ignore[no-any-return]

    __add__, __radd__, __iadd__ = _binary("add"), _reflected("add"), _augmented("__add__")
    __sub__, __rsub__, __isub__ = _binary("sub"), _reflected("sub"), _augmented("__sub__")
    __mul__, __rmul__, __imul__ = _binary("mul"), _reflected("mul"), _augmented("__mul__")
    __mod__, __rmod__, __imod__ = _binary("mod"), _reflected("mod"), _augmented("__mod__")
    __and__, __rand__, __iand__ = _binary("and"), _reflected("and"), _augmented("__and__")
    __xor__, __rxor__, __ixor__ = _binary("xor"), _reflected("xor"), _augmented("__xor__")
    __or__, __ror__, __ior__ = _binary("or"), _reflected("or"), _augmented("__or__")
    __truediv__, __rtruediv__ = _binary("div"), _reflected("div")
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _reflected("floordiv")
    __itruediv__, __ifloordiv__ = _augmented("__truediv__"), _augmented("__floordiv__")
    __lshift__, __rlshift__ = _binary("left_shift"), _reflected("left_shift")
    __rshift__, __rrshift__ = _binary("right_shift"), _reflected("right_shift")
    __ilshift__, __irshift__ = _augmented("__lshift__"), _augmented("__rshift__")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("invert")
    __ipow__ = _augmented("__pow__")
    __hash__ = object.__hash__

    def __pow__(self, exponent: ValueLike) -> "Value":
        return _method(self, "pow", exponent)  # type: ignore[no-any-return]

    def __rpow__(self, base: ValueLike) -> "Value":
        return _method(base, "pow", self)  # type: ignore[no-any-return]

    def __round__(self, digits: int = 0) -> "Value":
        return _method(self, "round", digits)  # type: ignore[no-any-return]

    def __getitem__(self, key: object) -> "Value":
        return _method(self, "__getitem__", key)  # type: ignore[no-any-return]

    @operation
    def __pos__(self) -> "Value":
        copy = Value(self.node, is_number=self.is_number)
        copy.is_widened = self.is_widened
        return copy

    __copy__ = __pos__

    def __deepcopy__(self, memo: object) -> "Value":
        return +self

    @operation
    def __len__(self) -> int:
        if not self.ndim:
            raise ShapeError("a value with no axes has no length")
        return fix(self.builder.sizes, self.node.shape[0], "len()")

    @operation
    def __iter__(self) -> Iterator["Value"]:
        shape = self.builder.sizes.shape(self.node.shape)
        if not shape or shape[0].constant is None:
            raise TraceError(
                f"cannot loop over a value of shape {describe(self.builder.sizes, shape)}, whose "
                "length is not fixed; compute on the whole value, with `.sum()` or `.amax()` for "
                "Python's sum() or max(), or take a short axis apart with `.unbind()`"
            )
        rows: tuple[Value, ...] = self.unbind()
        return iter(rows)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.builder.library.bind_method(self, name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return current().library.call_numpy(name, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return current().library.call_numpy(function.__name__, args, kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return current().library.call_torch(function, args, kwargs or {})

    __bool__ = _refusal(
        "a traced value is not known until launch, so `if`, `and`, `or`, `not`, max() and min() "
        "cannot decide on it; use evt.where, `&`, `|`, `~`, evt.maximum or evt.minimum"
    )
    __float__ = __int__ = __index__ = __complex__ = _refusal(
        "a traced value is not known until launch, so float(), int(), range() and the math module "
        "cannot read it; use `.to(dtype)`, or evt's own functions, such as evt.exp"
    )
    __array__ = _refusal(
        "a traced value has no data, so it cannot become an array; "
        "use it as it is, `.to(dtype)` to convert it, or evt.stack to join several"
    )
    __setitem__ = _refusal(
        "evt cannot assign to part of a value; build the whole of it with evt.where, "
        "evt.stack or evt.pad, or store rows by index with evt.scatter"
    )
    __matmul__ = __rmatmul__ = _refusal(
        "an epilogue holds only one matrix product, its first parameter; "
        "return this value, and multiply it in a second epilogue"
    )

    def __repr__(self) -> str:
        return f"Value({self.dtype}{describe(self.builder.sizes, self._node.shape)})"


def _method(value: object, name: str, *args: object) -> Any:
    return current().library.call_method(name, value, *args)


def constexpr_advice(value: Value) -> str:
    """The way out, if `value` comes only from arguments that are Python numbers."""
    if not value.is_number:
        return ""
    names = [f"`{node.name}`" for node in walk([value._node]) if isinstance(node.action, Scalar)]
    if not names:
        return ""
    return f"; to fix {' and '.join(names)} while tracing, annotate the parameter as evt.Constexpr"


def as_number(operand: object) -> bool | int | float | None:
    """The Python number that a constant stands for. None if it is no constant."""
    if isinstance(operand, bool | int | float):
        return operand
    if isinstance(operand, Value):
        return None
    if isinstance(operand, np.generic) or _is_host_scalar(operand):
        if getattr(operand, "requires_grad", False):
            current().learned.append((operand, find_location()))
        item = operand.item()  # type: ignore[attr-defined]
        return item if isinstance(item, bool | int | float) else None
    return float(operand) if isinstance(operand, Real) else None


def _is_host_scalar(array: Any) -> bool:
    is_scalar = hasattr(array, "__dlpack_device__") and getattr(array, "ndim", None) == 0
    return is_scalar and array.__dlpack_device__()[0] == _DLPACK_HOST


def as_value(operand: object) -> Value:
    if isinstance(operand, Value):
        return operand
    number = as_number(operand)
    if number is not None:
        return Value(current().constant(number), is_number=True)
    if hasattr(operand, "shape"):
        captured: Value = current().captures.value_of(operand)
        return captured
    if operand is None:
        raise TraceError("an operand is None; test an optional argument with `if x is not None`")
    raise TraceError(f"an operand must be a traced value or a number, not {type(operand).__name__}")


def new_value(action: Action, operands: Sequence[Value], dtype: DType, shape: Shape) -> Value:
    return Value(current().add(action, tuple(x.node for x in operands), dtype, shape))


@operation
def apply_op(op: Op, *operands: ValueLike) -> Value:
    """Apply a pointwise op to values and numbers, which broadcast against each other."""
    if len(operands) != op.arity:
        raise TraceError(f"the number of operands of {op.name} is {op.arity}, not {len(operands)}")
    builder = current()
    values = [as_value(operand) for operand in operands]
    is_number = all(value.is_number for value in values)
    types = [i32 if value.is_widened else value.dtype for value in values]
    if is_number and op is OPS["add"] and types[0] is boolean:
        types[0] = i32  # In Python, True + True is 2.
    is_narrow = op.result_type(types) is i32
    if is_number and is_narrow and op in _GROWING:
        values[0] = cast(values[0], i64)
    nodes = tuple(value.node for value in values)
    dtype = op.result_type([node.dtype for node in nodes])
    try:
        shape = builder.broadcast([node.shape for node in nodes])
    except ShapeError:
        if _meets_own_transpose(nodes, builder.sizes):
            raise FusionError(OTHER_TILE) from None
        raise
    result = Value(builder.add(Pointwise(op), nodes, dtype, shape), is_number=is_number)
    if is_narrow and dtype is i64:
        result.is_widened = is_number
        # As in PyTorch, a number does not change the type of an integer tensor.
        if not is_number and any(x.dtype.kind is Kind.INTEGER and not x.is_number for x in values):
            return cast(result, i32)
    return result


def _meets_own_transpose(operands: Sequence[Node], sizes: Sizes) -> bool:
    """As in `acc + acc.T`, which would not fuse at sizes that do broadcast either."""
    tiles = tile_values(walk(operands))
    shapes = {sizes.shape(node.shape) for node in operands if node in tiles}
    return any(Counter(x) == Counter(y) for x, y in combinations(shapes, 2))


def cast(value: Value, dtype: DType) -> Value:
    return new_value(Cast(), [value], dtype, value.node.shape)


def update(target: Value, result: Value) -> Value:
    """Write `result` into `target`, which keeps its shape and type, as `+=` does in NumPy."""
    if target.is_number:
        return result
    sizes, old, new = target.builder.sizes, target.node, result.node
    advice = "write `x = x + y` instead of `x += y`"
    if old.shape != new.shape and sizes.shape(old.shape) != sizes.shape(new.shape):
        raise ShapeError(
            f"an in-place update cannot grow shape {describe(sizes, old.shape)} "
            f"to {describe(sizes, new.shape)}; {advice}"
        )
    if new.dtype.kind > old.dtype.kind:
        raise TraceError(f"an in-place update cannot turn {old.dtype} into {new.dtype}; {advice}")
    target._node = new if new.dtype is old.dtype else cast(result, old.dtype).node
    target._version = target.storage.version = target.storage.version + 1
    target.storage.written_at = target.builder.location
    return target
