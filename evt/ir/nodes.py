"""Nodes, and every action that a node can have, by the forms of the graph that allow it.

A new action needs its forms in `verify.py` and its meaning in `evaluate.py`; a struct in
`cutlass_library/evt/ops`; and a function in `backend/visitors/implementations.py`, or in a family's
`nodes.py`, that gives its C++ type, arguments and shared memory.
"""

from dataclasses import dataclass, field, fields
from enum import Enum, auto

from evt.ir.dims import Dim, Shape
from evt.ir.dtypes import DType
from evt.ir.errors import Location
from evt.ir.ops import Op
from evt.ir.reducers import Reducer
from evt.ir.views import View

_FLAGS = ("by_group", "peak")  # Shown by name, and only if set.


@dataclass(frozen=True)
class Action:
    """What a node does. Equal actions on the same operands give the same value."""

    def __str__(self) -> str:
        values = {x.name: getattr(self, x.name) for x in fields(self) if x.repr}
        flags = [name for name in _FLAGS if values.pop(name, False)]
        shown = ", ".join(str(value) for value in (*values.values(), *flags) if value is not None)
        return type(self).__name__.lower() + (f"<{shown}>" if shown else "")


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Node:
    action: Action
    operands: tuple["Node", ...]
    dtype: DType
    shape: Shape = ()
    name: str | None = None  # The variable that the user gave this value to.
    location: Location | None = None

    def with_operands(self, operands: tuple["Node", ...]) -> "Node":
        if operands == self.operands:
            return self
        return Node(self.action, operands, self.dtype, self.shape, self.name, self.location)

    def derive(self, action: Action, *operands: "Node", dtype: DType | None = None) -> "Node":
        """A new node that stands for the same line of the user's function."""
        return Node(action, operands, dtype or self.dtype, self.shape, self.name, self.location)

    def __repr__(self) -> str:
        return f"Node({self.action}, {self.dtype})"


# Every form.


@dataclass(frozen=True)
class Accumulator(Action):
    """The product `a @ b`."""


@dataclass(frozen=True)
class Scalar(Action):
    """An argument that is a number, passed by value."""

    argument: int


@dataclass(frozen=True)
class Constant(Action):
    value: bool | int | float = field(compare=False)
    # By `==`, 0.0 would equal -0.0, and NaN would not equal itself.
    _text: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_text", repr(self.value))


@dataclass(frozen=True)
class SizeOf(Action):
    """A run-time size, as a number."""

    size: Dim


@dataclass(frozen=True)
class Pointwise(Action):
    op: Op

    def __str__(self) -> str:
        return self.op.name


@dataclass(frozen=True)
class Cast(Action):
    """The operand, converted to the node's type."""


# The tensor form.


@dataclass(frozen=True)
class Argument(Action):
    """An argument that is a tensor."""

    argument: int


@dataclass(frozen=True)
class Iota(Action):
    """Each element's own coordinate along an axis."""

    axis: int


@dataclass(frozen=True)
class GroupOf(Action):
    """The group to which each row of a grouped product belongs."""


@dataclass(frozen=True)
class Reduce(Action):
    """Reduces the operand over `axes`, which keep size 1."""

    reducer: Reducer
    axes: tuple[int, ...]
    # If so, the one axis has a grouped product's rows, and the result has its groups there.
    by_group: bool = False


@dataclass(frozen=True)
class Reshape(Action):
    """The operand's elements in row-major order, in the node's shape."""


@dataclass(frozen=True)
class Expand(Action):
    """The operand, broadcast to the node's shape."""


@dataclass(frozen=True)
class Permute(Action):
    order: tuple[int, ...]


@dataclass(frozen=True)
class Slice(Action):
    axis: int
    start: Dim
    step: int


@dataclass(frozen=True)
class Pad(Action):
    """The first operand, `before` places in along `axis`, and the second all around it."""

    axis: int
    before: Dim


@dataclass(frozen=True)
class Stack(Action):
    axis: int


@dataclass(frozen=True)
class Concatenate(Action):
    axis: int


@dataclass(frozen=True)
class Gather(Action):
    """`table[indices]`, for those two operands. An index out of range gives zeros."""


@dataclass(frozen=True)
class Scatter(Action):
    """`result[indices] = values`, for operands (values, indices). Only a result can be one."""


@dataclass(frozen=True)
class Output(Action):
    result: int


# The element form and the phased one. Nodes have no shape, and only loads and stores have views.


class Access(Enum):
    """How a load or a store reaches memory. `select_nodes` and `choose_c_and_d` decide."""

    DIRECT = auto()  # Each thread computes and checks its own addresses: fits any view.
    SCALAR = auto()  # One value for a whole batch entry.
    ROW = auto()  # A vector along n.
    COLUMN = auto()  # A vector along m.
    TILE = auto()  # An aligned matrix, indexed by m and n as they are.
    BOX = auto()  # A view under which each piece of a tile is one TMA box.
    ROWS = auto()  # A view under which each row of such a piece is one stretch of memory.
    C = auto()  # The TILE that the collective epilogue loads by itself.
    D = auto()  # The TILE that the collective epilogue stores by itself.

    def __str__(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Coordinate(Action):
    """The thread's own l, m or n."""

    axis: str


@dataclass(frozen=True)
class Load(Action):
    """An argument's element, or zero out of bounds. Operand j is the view's variable `i<j>`."""

    argument: int
    view: View
    access: Access | None = None


@dataclass(frozen=True)
class Store(Action):
    """Writes the first operand to a result. Operand j + 1 is the view's variable `i<j>`."""

    result: int
    view: View
    # This many neighbouring columns hold the same element, and the first of them writes it.
    width: int
    # The axes of the finishing phase that does the store, or None for the GEMM.
    domain: str | None
    access: Access | None = None


@dataclass(frozen=True)
class Pick(Action):
    """For both columns of a pair, the operand at the even (0) or the odd (1) one."""

    parity: int


@dataclass(frozen=True)
class Interleave(Action):
    """The first operand in even columns, and the second in odd ones."""


@dataclass(frozen=True)
class ReduceGroup(Action):
    """For all of `width` neighbouring columns, their reduction. Some take positions too.

    Where n is a number, one group may be wider than the product. The rest of it takes no part.
    """

    reducer: Reducer
    width: int


@dataclass(frozen=True)
class ReduceAxes(Action):
    """A reduction over whole axes of its operand's domain. Some take positions too."""

    reducer: Reducer
    axes: str
    domain: str | None  # As for `Store`.
    # If not 0, it is over aligned blocks of this many rows, and each row gets its block's result.
    block: int = 0
    # A grouped product's rows are reduced only so: group by group, which gives the result an l.
    by_group: bool = False

    def kept(self, all_axes: str) -> str:
        rest = "".join(x for x in all_axes if x not in self.axes)
        return all_axes if self.block else "l" * self.by_group + rest


# The phased form alone, in which these take the place of `ReduceAxes`.


@dataclass(frozen=True)
class Partial(Action):
    """The first half of a `ReduceAxes`: leaves partial results in a slot of the workspace."""

    slot: int
    reduction: ReduceAxes


@dataclass(frozen=True)
class Finish(Action):
    """The second half, in a later phase: combines the partial results of a slot."""

    slot: int
    # Those of a log-sum-exp hold the largest element too. If set, this gives that instead.
    peak: bool = False


@dataclass(frozen=True)
class Input(Action):
    """In the body of a `Fused` node, that node's operand."""

    position: int


@dataclass(frozen=True, eq=False)
class Fused(Action):
    """Pointwise math as one functor. With several outputs, only `Field` nodes may use it."""

    inputs: tuple[Node, ...] = field(repr=False)
    outputs: tuple[Node, ...] = field(repr=False)

    __eq__, __hash__ = object.__eq__, object.__hash__


@dataclass(frozen=True)
class Field(Action):
    position: int


@dataclass(frozen=True)
class Phase(Action):
    """One kernel launch, which runs its operands in order.

    After `form_trees`, every node that is not an operand of its phase has a single user, and is
    part of that user's tree.
    """

    domain: str | None  # As for `Store`.
