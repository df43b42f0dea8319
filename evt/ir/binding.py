"""Finds the value of each size from the shapes of a call, and checks the call against them."""

import math
from collections.abc import Iterable, Mapping, Sequence

from evt.ir.dims import Dim, Guard, format_shape
from evt.ir.errors import ShapeError
from evt.ir.graph import Graph
from evt.ir.sizes import PRODUCT_SIZES
from evt.ir.spec import Parameter, Spec

Extents = tuple[int, ...]


def bind_sizes(graph: Graph, shapes: Sequence[Extents | None]) -> dict[str, int]:
    """The sizes of a call whose inputs have these shapes. None is an argument that was left out."""
    sizes = solve_sizes(graph, shapes)
    for parameter, shape in zip(graph.inputs, shapes, strict=True):
        if shape is not None:
            check_shape(parameter, shape, sizes)
    check_guards(graph.guards, sizes)
    return sizes


def solve_sizes(graph: Graph, shapes: Sequence[Extents | None]) -> dict[str, int]:
    """Give each symbol the size of the first axis at which it stands alone. Checks only ranks."""
    sizes: dict[str, int] = {}
    for parameter, shape in zip(graph.inputs, shapes, strict=True):
        if shape is None:
            continue
        spec = parameter.spec
        full = _with_full_rank(spec, shape)
        if len(full) != len(spec.shape):
            raise ShapeError(_wrong_shape(parameter, shape))
        for axis, (size, dim) in enumerate(zip(full, spec.shape, strict=True)):
            if dim.symbol and not (axis in spec.flexible and size == 1):
                sizes.setdefault(dim.symbol, size)

    # The product's sizes need not stand alone: they may be fixed, or follow from others.
    given = {x.name: shape or () for x, shape in zip(graph.product.operands, shapes, strict=False)}
    a, *parts = (given[x.name] for x in graph.product.matrices)
    batches = (math.prod(shape[:-2]) for shape in (a, parts[0]))
    l, m = next((size for size in batches if size != 1), 1), given.get("a.rows", a[-2:])[0]
    l, m = (1, l * m) if graph.product.merges_rows else (l, m)
    for name, size in (("l", l), ("m", m), ("n", sum(x[-1] for x in parts)), ("k", a[-1])):
        sizes.setdefault(name, size)

    # What remains is named only by axes that broadcast, or by arguments that were left out.
    for parameter in graph.inputs:
        for dim in parameter.spec.shape:
            sizes.update(dict.fromkeys(dim.symbols.difference(sizes), 1))
    return sizes


def extents(spec: Spec, sizes: Mapping[str, int]) -> Extents:
    return tuple(dim.evaluate(sizes) for dim in spec.shape)


def check_shape(parameter: Parameter, shape: Extents, sizes: Mapping[str, int]) -> None:
    spec = parameter.spec
    full = _with_full_rank(spec, shape)
    if len(full) == len(spec.shape) and all(
        size == dim.exact(sizes) or (size == 1 and axis in spec.flexible)
        for axis, (size, dim) in enumerate(zip(full, spec.shape, strict=True))
    ):
        return
    symbols = (symbol for dim in spec.shape for symbol in dim.symbols)
    raise ShapeError(_wrong_shape(parameter, shape) + _where(symbols, sizes))


def check_guards(guards: Iterable[Guard], sizes: Mapping[str, int]) -> None:
    for guard in guards:
        if guard.holds(sizes):
            continue
        if guard.reason:
            # The reason names an argument's axis better than its symbol does.
            own = guard.symbols.difference(PRODUCT_SIZES)
            guard = guard.substitute({name: Dim.of(sizes[name]) for name in own})
        problem = f"{guard}{_where(guard.symbols, sizes)}"
        problem = f"{guard.reason} ({problem})" if guard.reason else problem
        raise ShapeError(f"the sizes do not fit: {problem}", guard.location)


def _with_full_rank(spec: Spec, shape: Extents) -> Extents:
    """`shape` with the leading axes that it may leave out because they broadcast."""
    missing = range(len(spec.shape) - len(shape))
    if spec.flexible and all(axis in spec.flexible or spec.shape[axis] == 1 for axis in missing):
        return (1,) * len(missing) + shape
    return shape


def _wrong_shape(parameter: Parameter, shape: Extents) -> str:
    spec = parameter.spec
    axes = (f"{dim}|1" if axis in spec.flexible else dim for axis, dim in enumerate(spec.shape))
    return f"`{parameter.name}` has shape {format_shape(shape)}, but must be {format_shape(axes)}"


def _where(symbols: Iterable[str], sizes: Mapping[str, int]) -> str:
    values = ", ".join(f"{name} = {sizes[name]}" for name in sorted(set(symbols)))
    return f", where {values}" if values else ""
