"""Operations that rearrange a value's elements."""

from collections.abc import Sequence
from typing import Any

from evt.frontend.trace.builder import current
from evt.frontend.trace.reshaping import infer_shape
from evt.frontend.trace.size import as_axes, as_axis, as_dim, as_sequence, either
from evt.frontend.trace.size_guards import assume_at_least, describe
from evt.frontend.trace.value import Value, ValueLike, as_value, cast, new_value, operation
from evt.ir.dims import ONE, ZERO, Dim, Shape, volume
from evt.ir.errors import ShapeError, TraceError
from evt.ir.nodes import Action, Concatenate, Expand, Pad, Permute, Reshape, Stack
from evt.ir.ops import common_type


def shape_of(x: Value) -> Shape:
    return x.builder.sizes.shape(x.node.shape)


def new_view(x: Value, action: Action, shape: Shape) -> Value:
    return Value(x.builder.add(action, (x.node,), x.dtype, shape), view_of=x)


def with_shape(x: Value, shape: Shape) -> Value:
    """Reshape to a shape that is known to fit."""
    if x.builder.sizes.shape(shape) == shape_of(x):
        return Value(x.node, view_of=x)
    return new_view(x, Reshape(), shape)


def _unpack(items: Sequence[Any], keyword: Any) -> Sequence[Any]:
    """Sizes or axes given one by one, as one sequence, or by keyword."""
    items = items if keyword is None else (*items, keyword)
    return as_sequence(items[0]) if len(items) == 1 else items


def reshape(x: Value, *sizes: Any, shape: Any = None) -> Value:
    target = tuple(map(as_dim, _unpack(sizes, shape)))
    return with_shape(x, infer_shape(x.builder.sizes, x.node.shape, target))


def flatten(x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    shape = shape_of(x) or (ONE,)
    start, end = as_axis(start_dim, len(shape)), as_axis(end_dim, len(shape)) + 1
    if start >= end:
        raise ShapeError(f"flatten's start_dim {start_dim} comes after its end_dim {end_dim}")
    return with_shape(x, (*shape[:start], volume(shape[start:end]), *shape[end:]))


def unflatten(x: Value, dim: int, sizes: Sequence[Any]) -> Value:
    shape, axis = shape_of(x), as_axis(dim, x.ndim)
    parts = infer_shape(x.builder.sizes, (shape[axis],), tuple(map(as_dim, as_sequence(sizes))))
    return with_shape(x, (*shape[:axis], *parts, *shape[axis + 1 :]))


def unsqueeze(x: Value, dim: Any = None, *, axis: Any = None) -> Value:
    dims = as_sequence(either(dim, axis))
    rank = x.ndim + len(dims)
    added, kept = as_axes(dims, rank), iter(shape_of(x))
    return with_shape(x, tuple(ONE if axis in added else next(kept) for axis in range(rank)))


def squeeze(x: Value, dim: Any = None, *, axis: Any = None) -> Value:
    dims, sizes = either(dim, axis), x.builder.sizes
    chosen = range(x.ndim) if dims is None else as_axes(dims, x.ndim)

    def stays(size: Dim) -> bool:
        return assume_at_least(sizes, size, Dim.of(2)) or sizes.specialize(size) != 1

    shape = enumerate(shape_of(x))
    return with_shape(x, tuple(size for axis, size in shape if axis not in chosen or stays(size)))


def permute(x: Value, *order: Any, dims: Any = None) -> Value:
    axes = as_axes(_unpack(order, dims), x.ndim)
    if len(axes) != x.ndim:
        raise ShapeError(f"a permutation must name each of the value's {x.ndim} axes once")
    if axes == tuple(range(x.ndim)):
        return Value(x.node, view_of=x)
    return new_view(x, Permute(axes), tuple(x.node.shape[axis] for axis in axes))


def swapaxes(x: Value, dim0: int, dim1: int) -> Value:
    first, second = as_axis(dim0, x.ndim), as_axis(dim1, x.ndim)
    return permute(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def transpose(x: Value, *axes: Any, **dims: int) -> Value:
    """Two axes swap, as in PyTorch. Anything else is a permutation, as in NumPy."""
    if len(axes) + len(dims) == 2 and dims.keys() <= {"dim0", "dim1"}:
        return swapaxes(x, *axes, *dims.values())
    if dims:
        raise TraceError(f"transpose takes two dims or an order of axes, not {', '.join(dims)}")
    return permute(x, *axes) if axes else permute(x, range(x.ndim)[::-1])


def movedim(x: Value, source: Any, destination: Any) -> Value:
    moved, places = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(moved) != len(places):
        raise ShapeError("source and destination must name equally many axes")
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return permute(x, order)


def expand(x: Value, *sizes: Any, shape: Any = None) -> Value:
    builder, own = x.builder, shape_of(x)
    target = [as_dim(size) for size in _unpack(sizes, shape)]
    for axis, size in zip(range(len(target))[::-1], own[::-1], strict=False):
        target[axis] = size if target[axis] == -1 else target[axis]
    is_valid = all(assume_at_least(builder.sizes, size, ZERO) for size in target)
    result = builder.broadcast([tuple(target), own]) if is_valid else None
    if result is None or not unify_shapes(result, tuple(target)):
        raise ShapeError(
            f"cannot expand {describe(builder.sizes, own)} to "
            f"{describe(builder.sizes, tuple(target))}; only axes of size 1 can grow"
        )
    if builder.sizes.shape(result) == shape_of(x):
        return Value(x.node, view_of=x)
    return new_view(x, Expand(), result)


def unify_shapes(left: Shape, right: Shape) -> bool:
    return len(left) == len(right) and all(map(current().sizes.unify, left, right))


@operation
def stack(tensors: Sequence[Value], dim: int | None = None, *, axis: int | None = None) -> Value:
    """Join values of one shape along a new axis. `stack([u, v], -1).flatten(-2)` interleaves."""
    if not isinstance(tensors, tuple | list) or not tensors:
        raise TraceError("stack takes a list of values, as in `evt.stack([u, v], -1)`")
    values = [as_value(tensor) for tensor in tensors]
    shape = values[0].node.shape
    if not all(unify_shapes(shape, value.node.shape) for value in values[1:]):
        listed = " and ".join(describe(current().sizes, value.node.shape) for value in values)
        raise ShapeError(f"stack needs equal shapes, not {listed}; `.expand_as` broadcasts one")
    values = _of_one_type(values)
    new = as_axis(either(dim, axis, 0), len(shape) + 1)
    shape = (*shape[:new], Dim.of(len(values)), *shape[new:])
    return new_value(Stack(new), values, values[0].dtype, shape)


def concatenate(tensors: Any, dim: int | None = None, *, axis: int | None = None) -> Value:
    if not isinstance(tensors, tuple | list) or not tensors:
        raise TraceError("cat takes a list of values, as in `torch.cat([u, v], -1)`")
    values = _of_one_type([as_value(tensor) for tensor in tensors])
    along = as_axis(either(dim, axis, 0), values[0].ndim)
    shapes = [value.node.shape for value in values]
    rest, *others = ((*shape[:along], *shape[along + 1 :]) for shape in shapes)
    if len(set(map(len, shapes))) > 1 or not all(unify_shapes(rest, other) for other in others):
        listed = " and ".join(describe(current().sizes, shape) for shape in shapes)
        raise ShapeError(f"cat needs shapes that differ only along axis {along}, not {listed}")
    length = sum((shape[along] for shape in shapes), ZERO)
    shape = (*rest[:along], length, *rest[along:])
    return new_value(Concatenate(along), values, values[0].dtype, shape)


def _of_one_type(values: Sequence[Value]) -> list[Value]:
    dtypes = [value.dtype for value in values]
    dtype = dtypes[0] if len(set(dtypes)) == 1 else common_type(dtypes)
    return [value if value.dtype is dtype else cast(value, dtype) for value in values]


@operation
def pad(x: Value, pad: Sequence[Any], value: ValueLike = 0) -> Value:
    """Surround `x` with `value`. `pad` is (before, after) for the last axis, then the next, ..."""
    x, fill = as_value(x), as_value(value)
    amounts = [as_dim(amount) for amount in as_sequence(pad)]
    if len(amounts) % 2 or len(amounts) > 2 * x.ndim:
        raise ShapeError(
            f"pad takes two amounts for each of up to {x.ndim} axes, the last axis first, "
            f"but got {len(amounts)}"
        )
    if not all(assume_at_least(x.builder.sizes, amount, ZERO) for amount in amounts):
        raise ShapeError("pad's amounts cannot be negative; slice the value to crop it")
    if fill.ndim:
        raise ShapeError("pad's fill value must be a scalar; choose others with evt.where")
    fill = fill if fill.dtype is x.dtype else cast(fill, x.dtype)
    result = +x
    for axis, before, after in zip(range(x.ndim)[::-1], amounts[::2], amounts[1::2], strict=False):
        if before != ZERO or after != ZERO:
            shape = shape_of(result)
            padded = (*shape[:axis], before + shape[axis] + after, *shape[axis + 1 :])
            result = new_value(Pad(axis, before), [result, fill], x.dtype, padded)
    return result
