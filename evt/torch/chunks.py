"""Computes a loss together with its gradients, a chunk of the product's rows at a time.

That is three products, and the memory of one chunk. Under PyTorch's tracers it is the op
`evt::call_with_gradients`, since they would unroll the loop, and copy what it updates in place.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from evt.autodiff.row_sums import row_axis
from evt.call import saved
from evt.call.executable import Executable
from evt.compiler.derivative import Keeping
from evt.frontend.arguments.adapters import adapt
from evt.frontend.arguments.tensors import Tensor
from evt.ir.binding import extents, solve_sizes
from evt.ir.spec import Parameter
from evt.torch import modes, op
from evt.torch.products import Like
from evt.torch.training import Record, training_of, without_depth

# Each chunk rounds b's gradient once more, and reads and writes all of it. With this many rows the
# product hides that traffic, and with this many elements a chunk outlasts its launches.
MOST_CHUNKS, LEAST_ROWS, LEAST_ELEMENTS = 8, 512, 1 << 22
_TILE_ROWS = 128


def has_several(rows: Any, n: Any) -> bool:
    return bool(rows > LEAST_ROWS and rows * n > LEAST_ELEMENTS)


def call_with_gradients(
    executable: Executable, values: Sequence[Any], needs: Sequence[bool], given: Mapping[int, Any]
) -> tuple[list[Any], list[Any]]:
    """The results, and for the `given` cotangents the gradient of each value that `needs` one.

    The gradients are contiguous, with their axes in the order of the values' memory.
    """
    rest = list(needs), list(given), list(given.values()), executable.traced.options.chunk_rows
    if modes.is_traced():
        both = torch.ops.evt.call_with_gradients(saved.save(executable), *op.sort(values), *rest)
    else:
        both = _compute(executable, values, *rest)
    return both[: len(executable.results)], both[len(executable.results) :]


def _compute(executable: Executable, values: Sequence[Any], *rest: Any) -> list[Any]:
    with torch.autocast(values[0].device.type, enabled=False):
        return _by_chunks(executable, values, *rest)


def _by_chunks(
    executable: Executable,
    values: Sequence[Any],
    needs: Sequence[bool],
    results: Sequence[int],
    cotangents: Sequence[Any],
    chunk_rows: int,
) -> list[Any]:
    a = adapt(values[0], "a")
    assert isinstance(a, Tensor)
    whole = training_of(executable, a.device, needs, Keeping.NEVER)
    chunks = whole.derivative.chunks
    assert chunks
    graph, training, unflattened = chunks.derivative.graph, whole.of_chunk, values
    sizes = solve_sizes(whole.derivative.graph, [tuple(getattr(x, "shape", ())) for x in values])
    inputs = graph.inputs[: len(values)]
    values = [
        x.reshape(extents(y.spec, sizes)) if getattr(x, "ndim", 0) > len(y.spec.shape) else x
        for x, y in zip(values, inputs, strict=True)
    ]
    first, factors = training.first_argument, []
    if chunks.factors:
        factors = whole.launch(chunks.factors, (*without_depth(values[:first]), *values[first:]))
    m, totals = sizes["m"], [None] * len(values)
    pieces: list[list[Any]] = []  # For each chunk, its results and then its gradients.

    def take(rows: slice) -> list[Any]:
        own = [_cut(x, y, m, rows) for x, y in zip(inputs, values, strict=True)]
        likes = [Like.of(x) if need else None for x, need in zip(own, needs, strict=True)]
        own_sizes = {**sizes, "m": own[0].shape[-2]}
        record = Record((*own, *factors), likes, (), lambda dim: dim.evaluate(own_sizes))
        pairs = zip(results, cotangents, strict=True)
        given = {j: _cut(graph.results[j], x, m, rows) for j, x in pairs}
        outcomes, kept = training.forward(record.operands, record.size)
        return [*outcomes, *training.backward(record._replace(saved=kept), given, totals)]

    count = len(graph.results)
    l, n = (x.evaluate(sizes) for x in (graph.product.l, graph.product.n))
    step = _rows_in_chunk(m, l, n, chunk_rows)
    for start in range(0, max(m, 1), step):
        pieces.append(take(slice(start, start + step)))
        totals = pieces[-1][count:]

    parameters, parts = (*graph.results, *inputs), range(1, first)
    whole_ones = [
        own[-1] if own[0] is None or j - count in parts else _joined(parameter, own, sizes)
        for j, (parameter, *own) in enumerate(zip(parameters, *pieces, strict=True))
    ]
    pairs = ((x, y) for x, y in zip(whole_ones[count:], unflattened, strict=True) if x is not None)
    gradients = (Like.of(y).turned(x.reshape(y.shape)).contiguous() for x, y in pairs)
    return [*whole_ones[:count], *gradients]


def _rows_in_chunk(m: int, l: int, n: int, wanted: int) -> int:
    """Of each of the l matrices. Whatever is `wanted`, many rows make at least two chunks."""
    count = math.ceil(l * m / max(LEAST_ROWS, LEAST_ELEMENTS / max(n, 1)))
    count = min(count, max(math.ceil(l * m / wanted), 2)) if wanted else count
    # Chunks that are nearly equal share their kernels.
    tiles = math.ceil(l * m / min(count, MOST_CHUNKS) / _TILE_ROWS) if count else 1
    return math.ceil(tiles * _TILE_ROWS / max(l, 1))


def _cut(parameter: Parameter, value: Any, m: int, rows: slice) -> Any:
    if (axis := row_axis(parameter.spec.shape)) is None or m == 0:
        return value
    own = value.unflatten(axis, (-1, m))[(slice(None),) * (axis + 1) + (rows,)]
    return own.flatten(axis, axis + 1).contiguous()


def _joined(parameter: Parameter, pieces: Sequence[Any], sizes: dict[str, int]) -> Any:
    shape = parameter.spec.shape
    if len(pieces) == 1:
        return pieces[0]
    if (axis := row_axis(shape)) is None:
        return torch.stack(pieces).sum(0)
    outer = shape[axis].evaluate({**sizes, "m": 1})
    split = [x.unflatten(axis, (outer, x.shape[axis] // max(outer, 1))) for x in pieces]
    return torch.cat(split, axis + 1).flatten(axis, axis + 1)


def _call(*arguments: Any) -> list[Any]:
    return _compute(*op.unsort(*arguments[:-4]), *arguments[-4:])


def _fake_call(*arguments: Any) -> list[Any]:
    *inputs, needs, _, _, _ = arguments
    _, values = op.unsort(*inputs, is_fake=True)
    wanted = (Like.of(x).turned(x) for x, need in zip(values, needs, strict=True) if need)
    return [*op.fake_call(*inputs), *(x.new_empty(x.shape) for x in wanted)]


_SCHEMA = f"({op.INPUTS}, bool[] needs, int[] results, Tensor[] cotangents, int rows) -> Tensor[]"
op.define("call_with_gradients", _SCHEMA, _call, _fake_call)
