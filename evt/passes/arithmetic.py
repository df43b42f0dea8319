"""Makes nodes of the element form: by an op's name, or with Python's operators."""

from collections.abc import Callable
from typing import Any

from evt.ir import OPS, Node, nodes
from evt.ir.dtypes import DType, boolean, f32, i32
from evt.ir.errors import TraceError
from evt.passes.propagate import cast


def constant(value: bool | int | float, dtype: DType) -> Node:
    return Node(nodes.Constant(value), (), dtype)


def apply(name: str, *operands: Node) -> Node:
    op, dtypes = OPS[name], [operand.dtype for operand in operands]
    promoted = tuple(map(cast, operands, op.operand_types(dtypes)))
    return Node(nodes.Pointwise(op), promoted, op.result_type(dtypes))


def select(condition: Node, chosen: Node, other: Node) -> Node:
    return cast(apply("where", condition, chosen, other), chosen.dtype)


def as_node(value: Any) -> Node:
    if isinstance(value, Formula):
        return value.node
    if isinstance(value, bool):
        return constant(value, boolean)
    if isinstance(value, int) and -(2**31) <= value < 2**31:
        return constant(value, i32)
    return constant(float(value), f32)


def formula(name: str, *operands: Any) -> "Formula":
    if len(operands) != OPS[name].arity:
        raise TraceError(f"the number of operands of f.{name} is {OPS[name].arity}")
    return Formula(apply(name, *map(as_node, operands)))


def _operator(name: str) -> Callable[..., Any]:
    return lambda *operands: formula(name, *operands)


def _with_reflection(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name), lambda right, left: formula(name, left, right)


class Formula:
    """A node with Python's operators."""

    __array_ufunc__ = None  # So that NumPy's scalars leave their operators to this class.

    def __init__(self, node: Node) -> None:
        self.node = node

    __add__, __radd__ = _with_reflection("add")
    __sub__, __rsub__ = _with_reflection("sub")
    __mul__, __rmul__ = _with_reflection("mul")
    __truediv__, __rtruediv__ = _with_reflection("div")
    __floordiv__, __rfloordiv__ = _with_reflection("floordiv")
    __mod__, __rmod__ = _with_reflection("mod")
    __pow__, __rpow__ = _with_reflection("pow")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__, __eq__ = _operator("lt"), _operator("le"), _operator("eq")
    __gt__, __ge__, __ne__ = _operator("gt"), _operator("ge"), _operator("ne")
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("invert")

    def __bool__(self) -> bool:
        raise TraceError("a gradient rule cannot decide on a value with `if`; use f.where")
