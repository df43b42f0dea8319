"""What a graph means, in NumPy. Each float operation is done in f64 and rounded to f32."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from evt.ir import nodes
from evt.ir.dims import Shape
from evt.ir.dtypes import Array, DType, Kind, convert
from evt.ir.graph import Form, Graph, count_uses, walk, within_phase
from evt.ir.nodes import Node
from evt.ir.operands import plain_matrices
from evt.ir.ops import Typing
from evt.ir.pairing import Pairing
from evt.ir.reducers import AMAX, NOWHERE, Reducer
from evt.ir.spec import Parameter
from evt.ir.views import View


def evaluate(
    graph: Graph,
    inputs: Sequence[Array | bool | int | float | None],
    sizes: Mapping[str, int],
    out: Sequence[Array | None] = (),
) -> list[Array]:
    """The results of a graph in any form. `out` gives the elements that are not written.

    Only the element form knows which row of a grouped product writes an element, and so only it
    leaves out those of the rows past the last offset.
    """
    sizes = {**sizes, **{name: dim.evaluate(sizes) for name, dim in graph.bindings}}
    evaluator = _TensorForm if graph.form is Form.TENSOR else _ElementForm
    with np.errstate(all="ignore"):
        return evaluator(graph, inputs, sizes, out).run()


def leaves_rows_out(graph: Graph, inputs: Sequence[Any]) -> bool:
    """Whether some of a's rows belong to no group."""
    given = {x.name: value for x, value in zip(graph.product.operands, inputs, strict=False)}
    rows = given.get("a.rows", given["a"])
    return graph.product.grouped and rows_in_groups(given["offsets"]) < len(rows)


def rows_in_groups(offsets: Array) -> int:
    return max(int(offsets[-1]), 0) if len(offsets) else 0


def evaluate_math(node: Node, operands: Sequence[Array]) -> Array:
    """The value of a constant, a cast or a pointwise op."""
    match node.action:
        case nodes.Constant(value):
            return convert(value, node.dtype)
        case nodes.Cast():
            return convert(operands[0], node.dtype)
        case nodes.Pointwise(op):
            dtypes = op.operand_types([operand.dtype for operand in node.operands])
            # On its way through f64, a NaN may change its bits.
            promote = convert if op.typing is Typing.TO_BITS else _promote
            return convert(op.numpy(*map(promote, operands, dtypes)), node.dtype)
    raise AssertionError(f"{node.action} has no value here")


def _promote(values: Array, dtype: DType) -> Array:
    converted = convert(values, dtype)
    return converted.astype(np.float64) if dtype.kind is Kind.FLOAT else converted


def _reduce(node: Node, reducer: Reducer, operands: list[Array], axes: tuple[int, ...]) -> Array:
    values = _promote(operands[0], reducer.operand_type(node.operands[0].dtype))
    if reducer.with_positions and len(operands) == 2:
        return convert(reducer.with_positions(values, operands[1], axes), node.dtype)
    return convert(reducer.numpy(values, axes), node.dtype)


class _Evaluator:
    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Any],
        sizes: Mapping[str, int],
        out: Sequence[Array | None],
    ) -> None:
        self.graph, self.sizes = graph, sizes
        operands = {x.name: value for x, value in zip(graph.product.operands, inputs, strict=False)}
        self.arguments = list(map(self._argument, graph.arguments, inputs[len(operands) :]))
        self.results = [
            np.zeros(self.shape(r.spec.shape), r.spec.dtype.numpy) for r in graph.results
        ]
        for result, initial in zip(self.results, out, strict=False):
            if initial is not None:
                result[...] = initial

        a, b = plain_matrices(graph.product, operands)
        shape = self.shape(graph.product.shape)
        offsets = operands.get("offsets")
        self.groups = np.zeros(shape[-2], np.int64)
        self.group_rows: list[slice] = []
        self.written_rows = shape[-2] if offsets is None else rows_in_groups(offsets)
        if offsets is None:
            product = (a @ b).reshape(shape)
        else:
            product = np.zeros((a.shape[0], b.shape[-1]))
            ends = np.maximum(offsets, 0)
            self.group_rows = list(map(slice, [0, *ends], ends))
            for group, rows in enumerate(self.group_rows):
                product[rows] = a[rows] @ b[group]
                self.groups[rows] = group
        dtype = graph.product.accumulator
        self.product = convert(product if dtype.kind is Kind.FLOAT else product.astype(int), dtype)

    def _argument(self, parameter: Parameter, value: Any) -> Array:
        spec = parameter.spec
        given: Any = spec.default if value is None else value
        return np.broadcast_to(convert(given, spec.dtype), self.shape(spec.shape))

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(dim.evaluate(self.sizes) for dim in shape)

    def reduce_by_group(
        self, node: Node, reducer: Reducer, operands: list[Array], axes: tuple[int, ...]
    ) -> Array:
        """The first of `axes` has the rows, and in the result the groups."""
        before = (slice(None),) * axes[0]
        each = [
            _reduce(node, reducer, [x[(*before, rows)] for x in operands], axes)
            for rows in (*self.group_rows, slice(0))  # The last gives the shape if it is alone.
        ]
        return np.concatenate(each, axes[0])[(*before, slice(-1))]

    def run(self) -> list[Array]:
        values: dict[Node, Any] = {}
        uses = count_uses(self.graph.nodes)
        for node in self.graph.nodes:
            values[node] = self.visit(node, [values[operand] for operand in node.operands])
            for operand in node.operands:
                uses[operand] -= 1
                if not uses[operand]:
                    del values[operand]  # A long chain would otherwise keep every tile.
        return self.results

    def visit(self, node: Node, operands: list[Any]) -> Any:
        match node.action:
            case nodes.Scalar(argument) | nodes.Argument(argument):
                return self.arguments[argument]
            case nodes.SizeOf(size):
                return convert(size.evaluate(self.sizes), node.dtype)
        return evaluate_math(node, operands)


class _TensorForm(_Evaluator):
    def visit(self, node: Node, operands: list[Any]) -> Any:
        shape = self.shape(node.shape)
        match node.action:
            case nodes.Accumulator():
                return self.product
            case nodes.Iota(axis):
                return np.indices(shape, np.int32)[axis]
            case nodes.GroupOf():
                return convert(self.groups, node.dtype)
            case nodes.Reduce(reducer, axes, by_group):
                return (self.reduce_by_group if by_group else _reduce)(
                    node, reducer, operands, axes
                )
            case nodes.Reshape():
                return operands[0].reshape(shape)
            case nodes.Expand():
                return np.broadcast_to(operands[0], shape)
            case nodes.Permute(order):
                return operands[0].transpose(order)
            case nodes.Slice(axis, start, step):
                positions = start.evaluate(self.sizes) + step * np.arange(shape[axis])
                return operands[0].take(positions, axis)
            case nodes.Pad(axis, before):
                values, fill = operands
                padded = np.full(shape, convert(fill, node.dtype))
                inside = before.evaluate(self.sizes) + np.arange(values.shape[axis])
                padded[(slice(None),) * axis + (inside,)] = values
                return padded
            case nodes.Concatenate(axis):
                return np.concatenate(operands, axis)
            case nodes.Stack(axis):
                return np.stack(operands, axis)
            case nodes.Gather():
                table, indices = operands
                inside = (indices >= 0) & (indices < len(table))
                gathered = np.zeros(shape, node.dtype.numpy)
                gathered[inside] = table[indices[inside]]
                return gathered
            case nodes.Scatter():
                values, indices = operands
                inside = (indices >= 0) & (indices < shape[0])
                return indices[inside], values[inside]
            case nodes.Output(result):
                is_scatter = isinstance(node.operands[0].action, nodes.Scatter)
                where, values = operands[0] if is_scatter else (..., operands[0])
                self.results[result][where] = values
                return None
        return super().visit(node, operands)


class _ElementForm(_Evaluator):
    """Every value is an array that broadcasts to (l, m, n).

    In a grouped product, l is each row's group. It is an axis only in a phase that runs over it.
    """

    def run(self) -> list[Array]:
        product = self.graph.product
        self.product = self.product if product.is_batched else self.product[np.newaxis]
        self.coordinates: dict[str, Array] = dict(
            zip("lmn", np.indices(self.product.shape, sparse=True), strict=True)
        )
        if product.pairing:
            self.product = self._paired(product.pairing)
        self.over_groups: set[Node] = set()
        if product.grouped:
            self.graph = self.graph.rewrite(self._set_apart)
        # Then there are rows, but no l at which to load.
        self.lacks_groups = product.grouped and not product.l.evaluate(self.sizes)
        self.slots: dict[int, tuple[Node, nodes.ReduceAxes, list[Array]]] = {}
        # A phase with no points is not launched, so its loads need not be in bounds.
        phases = self.graph.find(nodes.Phase)
        self.idle = set(walk(x for x, phase in phases if not self._spread(0, phase.domain).size))
        return super().run()

    def _set_apart(self, node: Node) -> Node:
        """With copies of its operands if it is in a phase over groups, since l differs there."""
        action = node.action.reduction if isinstance(node.action, nodes.Partial) else node.action
        if not isinstance(action, nodes.Store | nodes.ReduceAxes) or "l" not in (
            action.domain or ""
        ):
            return node
        copies: dict[Node, Node] = {}
        for old in (*within_phase(node.operands), node):
            copies[old] = old.derive(old.action, *(copies.get(x, x) for x in old.operands))
        self.over_groups.update(copies.values())
        return copies[node]

    def visit(self, node: Node, operands: list[Any]) -> Any:
        if node in self.over_groups:
            self.coordinates["l"] = np.arange(len(self.group_rows)).reshape(-1, 1, 1)
        elif self.graph.product.grouped:
            self.coordinates["l"] = self.groups.reshape(1, -1, 1)
        columns = self.coordinates["n"].ravel()
        match node.action:
            case nodes.Accumulator():
                return self.product
            case nodes.Coordinate(axis):
                return convert(self.coordinates[axis], node.dtype)
            case nodes.Load(argument, view):
                is_idle = node in self.idle or (self.lacks_groups and "l" in view.variables)
                where, inside = self._locate(view, operands, np.bool_(not is_idle))
                loaded = np.zeros(inside.shape, node.dtype.numpy)
                loaded[inside] = self.arguments[argument][where]
                return loaded
            case nodes.Store(result, view, width, domain):
                values = self._spread(operands[0], domain)
                is_first = self.coordinates["n"] % width == 0 if width > 1 else True
                writes = np.full(values.shape, is_first)
                if "m" in self.graph.product.axes_of(domain):
                    writes[:, self.written_rows :] = False
                where, inside = self._locate(view, operands[1:], writes)
                stored = convert(values[inside], node.dtype)
                if stored.size:
                    self.results[result][where] = stored if where else stored[0]
                return None
            case nodes.Pick(parity):
                partners = np.minimum(columns // 2 * 2 + parity, len(columns) - 1)
                return self._spread(operands[0], None)[..., partners]
            case nodes.Interleave():
                return np.where(columns % 2, operands[1], operands[0])
            case nodes.ReduceGroup(reducer, width):
                padding = ((0, 0), (0, 0), (0, -len(columns) % width))
                shape = (*self.product.shape[:2], -(-len(columns) // width), width)
                wide = reducer.operand_type(node.operands[0].dtype)
                operands = [convert(operands[0], wide), *operands[1:]]
                groups = [
                    np.pad(self._spread(x, None), padding, constant_values=fill).reshape(shape)
                    for x, fill in zip(operands, (reducer.identity_of(wide), NOWHERE), strict=False)
                ]
                return _reduce(node, reducer, groups, (3,))[..., columns // width, 0]
            case nodes.ReduceAxes() as reduction:
                return self._reduce_axes(node, reduction, operands)
            case nodes.Partial(slot, reduction):
                self.slots[slot] = node, reduction, operands
                return None
            case nodes.Finish(slot, peak):
                partial, reduction, inputs = self.slots[slot]
                reduction = replace(reduction, reducer=AMAX) if peak else reduction
                return self._reduce_axes(partial, reduction, inputs)
            case nodes.Fused(inputs, outputs):
                known = dict(zip(inputs, operands, strict=True))
                for inner in walk(outputs):
                    if inner not in known:
                        known[inner] = evaluate_math(inner, [known[x] for x in inner.operands])
                return known[outputs[0]] if len(outputs) == 1 else [known[x] for x in outputs]
            case nodes.Field(position):
                return operands[0][position]
            case nodes.Phase():
                return None
        return super().visit(node, operands)

    def _paired(self, pairing: Pairing) -> Array:
        columns, paired = self.coordinates["n"], np.empty_like(self.product)
        for parity, view in pairing.sources(self.graph.product.plain_view("n")):
            (sources,), inside = self._locate(view, [], columns % 2 == parity)
            paired[..., inside.ravel()] = self.product[..., sources]
        return paired

    def _spread(self, values: Array | int, domain: str | None) -> Array:
        sizes = dict(zip("lmn", self.product.shape, strict=True))
        if self.graph.product.grouped and domain is not None:
            sizes["l"] = len(self.group_rows)
        return np.broadcast_to(
            values, [n if domain is None or x in domain else 1 for x, n in sizes.items()]
        )

    def _reduce_axes(self, node: Node, reduction: nodes.ReduceAxes, operands: list[Array]) -> Array:
        spread = [self._spread(operand, reduction.domain) for operand in operands]
        if block := reduction.block:
            blocks = [x.reshape(len(x), x.shape[1] // block, block, x.shape[2]) for x in spread]
            return _reduce(node, reduction.reducer, blocks, (2,))[:, :, 0].repeat(block, 1)
        axes = tuple(map("lmn".index, reduction.axes))
        if reduction.by_group:
            return self.reduce_by_group(node, reduction.reducer, spread, axes).swapaxes(0, 1)
        return _reduce(node, reduction.reducer, spread, axes)

    def _locate(self, view: View, lookups: list[Array], mask: Any) -> tuple[tuple[Array, ...], Any]:
        """The source coordinates of the points that are in bounds, and which points those are."""
        variables = self.coordinates | {f"i{j}": x.astype(np.int64) for j, x in enumerate(lookups)}
        for index, limit in view.bounds:
            position = index.evaluate(variables, self.sizes)
            mask = mask & (position >= 0) & (position < limit.evaluate(self.sizes))
        source = [index.evaluate(variables, self.sizes) for index in view.coordinates]
        mask, *source = np.broadcast_arrays(mask, *source)
        return tuple(coordinate[mask] for coordinate in source), mask
