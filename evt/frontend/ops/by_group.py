"""Reductions over the rows of each group, as PyTorch spells them with `evt.group` as the index."""

from typing import Any

from evt.frontend.ops.composites import add
from evt.frontend.ops.views import shape_of, unify_shapes
from evt.frontend.trace.size import as_axis
from evt.frontend.trace.size_guards import describe
from evt.frontend.trace.value import Value, ValueLike, apply_op, as_value, cast, new_value
from evt.ir.dtypes import Kind, i32, i64
from evt.ir.errors import ShapeError, TraceError
from evt.ir.nodes import Cast, GroupOf, Reduce
from evt.ir.ops import OPS
from evt.ir.reducers import AMAX, AMIN, PROD, SUM, Reducer

# Each with the op that joins its result to what was there.
_REDUCERS = {"amax": (AMAX, "maximum"), "amin": (AMIN, "minimum"), "prod": (PROD, "mul")}


def index_add(x: Value, dim: int, index: Value, source: Value, *, alpha: ValueLike = 1) -> Value:
    return _like(x, add(x, _by_group(SUM, x, dim, index, source), alpha=alpha))


def index_reduce(
    x: Value, dim: int, index: Value, source: Value, reduce: Any, *, include_self: bool = True
) -> Value:
    if not isinstance(reduce, str) or reduce not in _REDUCERS or include_self is not True:
        raise TraceError(
            f"index_reduce takes {', '.join(map(repr, _REDUCERS))}, with include_self=True; "
            "for a mean, divide one index_add by another, of ones"
        )
    reducer, op = _REDUCERS[reduce]
    return _like(x, apply_op(OPS[op], x, _by_group(reducer, x, dim, index, source)))


def _by_group(reducer: Reducer, x: Value, dim: int, index: Value, source: Value) -> Value:
    x, source, given = as_value(x), as_value(source), as_value(index).node
    while isinstance(given.action, Cast) and given.dtype in (i32, i64):
        (given,) = given.operands
    if not isinstance(given.action, GroupOf):
        raise TraceError(
            "rows are combined only by group, so the index must be `evt.group(acc)` itself; for "
            "any other, return the rows, and combine them outside the epilogue"
        )
    if source.dtype.kind > x.dtype.kind:
        raise TraceError(f"{x.dtype} cannot hold a reduction of {source.dtype}; convert it first")
    product, axis, own = x.builder.product, as_axis(dim, source.ndim), shape_of(source)
    rows, groups = ((*own[:axis], size, *own[axis + 1 :]) for size in (product.m, product.l))
    for value, shape, line in ((source, rows, "row"), (x, groups, "group")):
        if not unify_shapes(value.node.shape, shape):
            found, wanted = (describe(x.builder.sizes, y) for y in (value.node.shape, shape))
            raise ShapeError(f"with an entry for each {line}, the shape is {wanted}, not {found}")
    if source.dtype.wide is not x.dtype.wide:
        source = cast(source, x.dtype.wide)
    action = Reduce(reducer, (axis,), by_group=True)
    return new_value(action, [source], reducer.result_type(source.dtype), groups)


def _like(x: Value, result: Value) -> Value:
    """Floats stay wide, as after any reduction."""
    dtype = as_value(x).dtype
    return result if dtype.kind is Kind.FLOAT or result.dtype is dtype else cast(result, dtype)
