"""For `transpose`: applies the gradient rules of ops and reductions to element-form nodes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from evt.ir import Node
from evt.ir.dtypes import f32
from evt.ir.errors import TraceError
from evt.ir.ops import OPS, Op
from evt.ir.reducers import (
    AMAX,
    AMIN,
    ARGMAX,
    ENTROPY,
    LOGSUMEXP,
    MAX,
    MIN,
    NOWHERE,
    PROD,
    SHIFTED_LOGSUMEXP,
    SPREAD,
    SUM,
    Reducer,
)
from evt.passes.arithmetic import Formula, as_node, formula
from evt.passes.propagate import cast


class Reduce(Protocol):
    """Reduces another value over the same elements, and gives the result to each of them."""

    def __call__(self, reducer: Reducer, value: Node, /, *positions: Node) -> Node: ...


def through_op(op: Op, cotangent: Node, node: Node) -> list[Node | None]:
    """The cotangent of each operand of `node`, or None where none flows."""
    if op.gradient is None:
        raise TraceError(
            f"`{op.name}` has no gradient; give evt.define_op a `gradient`, or detach the tensors "
            "that this value comes from",
            node.location,
        )
    given = op.gradient(_OPS, *map(Formula, (cotangent, node, *node.operands)))
    return [None if each is None else cast(as_node(each), f32) for each in given]


def through_reduction(
    reducer: Reducer, cotangent: Node, result: Node, operands: Sequence[Node], reduce: Reduce
) -> Node:
    """The cotangent of each element that was reduced."""
    if reducer is SUM:
        return cotangent

    def over(reducer: Reducer, formula: Any) -> Formula:
        return Formula(reduce(reducer, cast(as_node(formula), f32)))

    f, (g, y, x) = _OPS, map(Formula, (cotangent, result, operands[0]))
    if reducer is LOGSUMEXP:
        return as_node(g * f.exp(x - y))
    if reducer is SHIFTED_LOGSUMEXP:
        return as_node(g * f.exp(x - over(AMAX, x) - y))
    if reducer is ENTROPY:
        log_p = x - over(LOGSUMEXP, x)
        return as_node(f.where(f.exp(log_p) == 0, 0.0, -g * f.exp(log_p) * (log_p + y)))
    if reducer is SPREAD:
        mean = over(SUM, x) / over(SUM, Formula(operands[1]) != NOWHERE)
        return as_node(2 * g * (x - mean))
    if reducer is PROD:
        # The product of the other elements, which a division cannot give for one that is zero.
        factor = f.where(x == 0, 1.0, x)
        others_are_nonzero = over(SUM, x == 0) == (x == 0)
        return as_node(f.where(others_are_nonzero, g * (over(PROD, factor) / factor), 0.0))
    if reducer in (MAX, MIN):
        first = reduce(ARGMAX, as_node(x if reducer is MAX else -x), operands[1])
        return as_node(f.where(Formula(operands[1]) == Formula(first), g, 0.0))
    assert reducer in (AMAX, AMIN)
    # Not `y`: another kernel computed that, and may have rounded `x` otherwise.
    is_extreme = x == over(reducer, x)
    return as_node(g / over(SUM, is_extreme) * is_extreme)


class _Ops:
    """What a rule gets as `f`."""

    def __getattr__(self, name: str) -> Callable[..., Formula]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in OPS:
            raise TraceError(f"a gradient rule has no f.{name}; it has {', '.join(sorted(OPS))}")
        return partial(formula, name)


_OPS = _Ops()
