"""Subscripts, coordinates, and access by tensors of indices."""

from collections.abc import Sequence
from typing import Any

from evt.frontend.ops.slicing import select, slice_axis
from evt.frontend.ops.views import expand, movedim, shape_of, unify_shapes, unsqueeze
from evt.frontend.trace.builder import current
from evt.frontend.trace.integers import LARGEST_I32, check_positions, stored_as_i32
from evt.frontend.trace.size import as_axis, as_dim, as_size, either
from evt.frontend.trace.size_guards import assume_at_least, describe
from evt.frontend.trace.value import Value, apply_op, as_value, cast, new_value, operation
from evt.ir import OPS
from evt.ir.dims import ONE, ZERO, volume
from evt.ir.dtypes import Kind, boolean, i32, i64
from evt.ir.errors import ShapeError, TraceError
from evt.ir.graph import walk
from evt.ir.nodes import Accumulator, Cast, Gather, GroupOf, Iota, Node, Pointwise, Reduce, Scatter

# Of one row, by `topk` or by its indices. Each takes a few reductions.
MOST_TAKEN = 16


def getitem(x: Value, key: Any) -> Value:
    items = _expand_ellipsis(x, key if isinstance(key, tuple) else (key,))
    result, axis = Value(x.node, view_of=x), 0
    gathers: list[tuple[int, Value]] = []
    has_integer = False
    for item in items:
        if item is None:
            result = unsqueeze(result, axis)
        elif isinstance(item, slice):
            result = slice_axis(result, axis, item)
        elif isinstance(item, bool | list | tuple):
            raise TraceError(
                f"a {type(item).__name__} cannot be an index; use a slice, evt.stack, "
                "or an integer tensor that is passed as an argument"
            )
        elif _is_tensor(item):
            gathers.append((axis, as_value(item)))
        else:
            result, has_integer = select(result, axis, item), True
            continue
        axis += 1
    if not gathers:
        return result
    axis, indices = gathers[0]
    # With an integer too, NumPy and PyTorch can disagree on where the gathered axes go.
    if len(gathers) > 1 or (has_integer and axis > 0):
        raise TraceError(
            "a tensor index combines only with slices; index in two steps, "
            "or pick one element of each row with `x.gather(-1, labels[:, None])`"
        )
    rows = gather_rows(movedim(result, axis, 0), indices)
    return movedim(rows, range(indices.ndim), range(axis, axis + indices.ndim))


def _is_tensor(item: object) -> bool:
    return not item.is_number if isinstance(item, Value) else getattr(item, "ndim", 0) > 0


def _expand_ellipsis(x: Value, items: tuple[Any, ...]) -> tuple[Any, ...]:
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    used = sum(item is not None for item in items) - len(ellipses)
    if len(ellipses) > 1:
        raise ShapeError("a subscript can hold only one `...`")
    if used > x.ndim:
        raise ShapeError(
            f"{used} indices are too many for shape {describe(x.builder.sizes, x.node.shape)}"
        )
    if not ellipses:
        return items
    return (*items[: ellipses[0]], *[slice(None)] * (x.ndim - used), *items[ellipses[0] + 1 :])


def _as_indices(indices: object) -> Value:
    value = as_value(indices)
    if value.dtype.kind is Kind.BOOL:
        raise TraceError("a mask as an index gives a shape that depends on data; use evt.where")
    if value.dtype.kind is Kind.FLOAT:
        raise TraceError(f"indices must be integers, not {value.dtype}; use `.to(evt.i32)`")
    return value


def gather_rows(table: Value, indices: Value) -> Value:
    table, indices = as_value(table), _as_indices(indices)
    as_axis(0, table.ndim)
    shape = (*indices.node.shape, *table.node.shape[1:])
    return new_value(Gather(), [table, indices], table.dtype, shape)


def take_along_dim(x: Value, indices: Value, dim: Any = None, *, axis: Any = None) -> Value:
    """A negative index counts from the end."""
    x, indices = as_value(x), _as_indices(indices)
    axis = as_axis(either(dim, axis), x.ndim)
    from_end = indices + as_size(x.node.shape[axis])
    return _take_one(x, apply_op(OPS["where"], indices < 0, from_end, indices), axis)


def _take_one(x: Value, indices: Value, axis: int) -> Value:
    """One element of each row. An index out of range selects nothing, which is zero."""
    sizes = x.builder.sizes
    count = indices.node.shape[axis] if indices.ndim == x.ndim else ZERO
    is_computed = any(isinstance(each.action, Accumulator) for each in walk([indices.node]))
    if is_computed and 1 < (few := sizes.resolve(count).constant or 0) <= MOST_TAKEN:
        return _take_few(x, indices, axis, few)
    if sizes.example(count) != 1 or not sizes.unify(count, ONE):
        raise ShapeError(
            f"evt gathers one element along dim {axis} of {describe(sizes, x.node.shape)}, so the "
            f"indices need size 1 there, as in `labels[:, None]`, but their shape is "
            f"{describe(sizes, indices.node.shape)}; `table[indices]` gathers whole rows"
        )
    steps = _math_on_reductions(x.node, axis - x.ndim)
    if not steps:
        return take_by_sum(x, indices, axis)

    # The element is taken first, and then meets the row's reductions, which need not feed back.
    taken: dict[Node, Value] = {}
    for step in steps:
        for operand in (each for each in step.operands if each not in taken):
            value = Value(operand)
            if _spans(operand, axis - x.ndim):
                value = cast(take_by_sum(expand(value, x.shape), indices, axis), operand.dtype)
            taken[operand] = value
        operands = [taken[operand] for operand in step.operands]
        shape = x.builder.broadcast([operand.node.shape for operand in operands])
        taken[step] = new_value(step.action, operands, step.dtype, shape)
    is_outside = (indices < 0) | (indices >= as_size(x.node.shape[axis]))
    return apply_op(OPS["where"], is_outside, cast(as_value(0), x.dtype), taken[x.node])


def _spans(node: Node, from_end: int) -> bool:
    return len(node.shape) >= -from_end and current().sizes.resolve(node.shape[from_end]) != ONE


def _math_on_reductions(root: Node, from_end: int) -> list[Node]:
    """The last pointwise steps to `root`, from where whole rows first meet a reduction."""

    def is_step(node: Node) -> bool:
        return isinstance(node.action, Pointwise | Cast) and _spans(node, from_end)

    candidates = set(filter(is_step, walk([root], is_step)))
    reduced: set[Node] = set()
    steps: dict[Node, None] = {}
    for node in walk([root]):
        if isinstance(node.action, Reduce) or not reduced.isdisjoint(node.operands):
            reduced.add(node)
        meets = (x in steps or (x in reduced and not _spans(x, from_end)) for x in node.operands)
        if node in candidates and any(meets):
            steps[node] = None
    return list(steps)


def take_by_sum(x: Value, indices: Value, axis: int) -> Value:
    if indices.dtype is i64:  # Narrowed once for each row, they are quicker to compare.
        indices = cast(indices.clamp(-1, LARGEST_I32), i32)
    chosen = apply_op(OPS["where"], iota(x, axis) == indices, x, 0)
    # A sum of one integer needs no wider type.
    dtype = None if x.dtype.kind is Kind.FLOAT else chosen.dtype
    taken: Value = chosen.sum(axis, keepdim=True, dtype=dtype)
    return stored_as_i32(taken, boolean) if x.dtype is boolean else taken


def _take_few(x: Value, indices: Value, axis: int, count: int) -> Value:
    """By indices such as `topk` gives, each of which only one column holds."""
    each = (take_by_sum(indices, as_value(j), axis) for j in range(count))
    taken = side_by_side([take_by_sum(x, index, axis) for index in each], indices, axis)
    return taken if taken.dtype is x.dtype else cast(taken, x.dtype)


def side_by_side(parts: Sequence[Value], row: Value, axis: int) -> Value:
    """Reductions of `row`, joined along `axis`. The row's first columns hold one each."""
    places = slice_axis(row, axis, slice(len(parts)))
    joined = apply_op(OPS["where"], True, parts[0], cast(places, parts[0].dtype))
    for position, part in enumerate(parts[1:], start=1):
        joined = apply_op(OPS["where"], iota(places, axis) == position, part, joined)
    return joined


def gather(x: Value, dim: int, index: Value) -> Value:
    x, index = as_value(x), _as_indices(index)
    result = _take_one(x, index, as_axis(dim, x.ndim))
    # Unlike take_along_dim, PyTorch's gather does not broadcast.
    if not unify_shapes(result.node.shape, index.node.shape):
        raise ShapeError("gather needs one index for each row; take_along_dim broadcasts them")
    return result


@operation
def iota(x: Value, dim: int | None = None, *, axis: int | None = None) -> Value:
    """Each element's coordinate along an axis of `x`, as i32. It broadcasts against `x`."""
    shape = shape_of(as_value(x))
    chosen = as_axis(either(dim, axis), len(shape))
    check_positions(shape[chosen])
    line = tuple(size if axis == chosen else ONE for axis, size in enumerate(shape))
    return new_value(Iota(chosen), [], i32, line)


@operation
def scatter(values: Value, indices: Value, rows: Any = None) -> Value:
    """A result with `result[indices] = values`. An index out of range is skipped.

    It has `rows` rows, by default as many as there are indices, and can only be returned. Where
    an index repeats, each element comes from one of its rows, and which may vary from run to run.
    """
    values, indices = as_value(values), _as_indices(indices)
    sizes, shape = values.builder.sizes, values.node.shape
    if not indices.ndim or not unify_shapes(shape[: indices.ndim], indices.node.shape):
        raise ShapeError(
            f"scatter needs one index for each row of {describe(sizes, shape)}, "
            f"but the indices have shape {describe(sizes, indices.node.shape)}"
        )
    count = volume(indices.node.shape) if rows is None else as_dim(rows)
    if not assume_at_least(sizes, count, ZERO):
        raise ShapeError(f"scatter's result cannot have {rows} rows")
    return new_value(Scatter(), [values, indices], values.dtype, (count, *shape[indices.ndim :]))


@operation
def group(acc: Value) -> Value:
    """The group of each row of a grouped product, so `bias[evt.group(acc)]` is each row's bias."""
    product = as_value(acc).builder.product
    _ = as_value(acc).node  # Refuses a value from another trace.
    if not product.grouped:
        raise TraceError("evt.group needs a grouped product; pass `evt.grouped(w, offsets)` as b")
    return new_value(GroupOf(), [], i32, (product.m,))
