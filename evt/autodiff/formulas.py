"""For `transpose`: applies the gradient rules of ops and reductions to element-form nodes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from evt.ir.dtypes import boolean, f32, i32
from evt.ir.errors import TraceError
from evt.ir.nodes import Node
from evt.ir.ops import OPS, Op
from evt.ir.reducers import AMAX, AMIN, LOGSUMEXP, PROD, SHIFTED_LOGSUMEXP, SUM, Reducer
from evt.passes.fold_loads import apply, constant
from evt.passes.propagate import cast

# Reduces another value over the same elements, and gives the result to each of them.
Reduce = Callable[[Reducer, Node], Node]


def through_op(op: Op, cotangent: Node, node: Node) -> list[Node | None]:
    """The cotangent of each operand of `node`, or None where none flows."""
    if op.gradient is None:
        raise TraceError(
            f"`{op.name}` has no gradient; give evt.define_op a `gradient`, or detach the tensors "
            "that this value comes from",
            node.location,
        )
    given = op.gradient(_OPS, *map(_Formula, (cotangent, node, *node.operands)))
    return [None if each is None else cast(_node(each), f32) for each in given]


def through_reduction(
    reducer: Reducer, cotangent: Node, result: Node, operand: Node, reduce: Reduce
) -> Node:
    """The cotangent of each element that was reduced."""
    if reducer is SUM:
        return cotangent

    def over(reducer: Reducer, formula: Any) -> _Formula:
        return _Formula(reduce(reducer, cast(_node(formula), f32)))

    f, (g, y, x) = _OPS, map(_Formula, (cotangent, result, operand))
    if reducer is LOGSUMEXP:
        return _node(g * f.exp(x - y))
    if reducer is SHIFTED_LOGSUMEXP:
        return _node(g * f.exp(x - over(AMAX, x) - y))
    if reducer is PROD:
        # The product of the other elements, which a division cannot give for one that is zero.
        factor = f.where(x == 0, 1.0, x)
        others_are_nonzero = over(SUM, x == 0) == (x == 0)
        return _node(f.where(others_are_nonzero, g * (over(PROD, factor) / factor), 0.0))
    assert reducer in (AMAX, AMIN)
    # Not `y`: another kernel computed that, and may have rounded `x` otherwise.
    is_extreme = x == over(reducer, x)
    return _node(g / over(SUM, is_extreme) * is_extreme)


def _node(value: Any) -> Node:
    if isinstance(value, _Formula):
        return value.node
    if isinstance(value, bool):
        return constant(value, boolean)
    if isinstance(value, int) and -(2**31) <= value < 2**31:
        return constant(value, i32)
    return constant(float(value), f32)


def _apply(name: str, *operands: Any) -> "_Formula":
    if len(operands) != OPS[name].arity:
        raise TraceError(f"the number of operands of f.{name} is {OPS[name].arity}")
    return _Formula(apply(name, *map(_node, operands)))


def _operator(name: str) -> Callable[..., Any]:
    return lambda *operands: _apply(name, *operands)


def _with_reflection(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name), lambda right, left: _apply(name, left, right)


class _Formula:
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


class _Ops:
    """What a rule gets as `f`."""

    def __getattr__(self, name: str) -> Callable[..., _Formula]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in OPS:
            raise TraceError(f"a gradient rule has no f.{name}; it has {', '.join(sorted(OPS))}")
        return partial(_apply, name)


_OPS = _Ops()
