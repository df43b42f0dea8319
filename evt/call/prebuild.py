"""Builds, ahead of time, the kernels that calls with many values of m will choose."""

import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from typing import Any

from evt.backend.config import Config
from evt.build.parallel import build_each
from evt.build.progress import progress
from evt.call.function import Function
from evt.call.inputs import Inputs, Leaf
from evt.call.layouts import lower_for
from evt.call.trace import Trace
from evt.compiler.lowering import Compiled, Lowered
from evt.frontend.arguments.call import flatten_out
from evt.frontend.arguments.tensors import Tensor, dense_strides
from evt.ir.binding import Extents, check_guards, extents
from evt.ir.dims import Dim
from evt.ir.errors import ArgumentError, ShapeError
from evt.ir.spec import VECTOR_BYTES, Parameter, Spec
from evt.ir.variants import scale_block
from evt.tuning import autotune, reuse, spills


def prebuild(function: Function, inputs: Inputs, out: Any, m: Any) -> dict[Compiled, Trace]:
    """The kernels that the calls will run. Under `tune`, all that they will try."""
    # For each first choice, the lists of those that may take its place.
    choices: dict[Compiled, dict[tuple[Config, ...], None]] = {}
    counts, device = row_counts(m), inputs.device
    traces: dict[Lowered, Trace] = {}
    # Calls that have the same options are planned once.
    wishes: dict[tuple[reuse.Equals, tuple[Config, ...]], None] = {}
    with progress(f"planning for {len(counts)} values of m"):
        for trace, lowered, sizes in _calls(function, inputs, out, counts):
            traces[lowered] = trace
            if lowered.traced.options.tune:
                for config in autotune.candidates(lowered, sizes):
                    choices[lowered.compile(config)] = {(): None}
            else:
                equals = reuse.Equals(lowered, lowered.chooser.equals(sizes))
                wishes[equals, spills.shortlist(lowered.chooser.rank(sizes))] = None
        covering = reuse.cover([equals for equals, _ in wishes], device)
    for equals, ranked in wishes:
        first = covering[equals]
        choices.setdefault(first, {})[spills.next_choices(ranked, first)] = None

    chosen: dict[Compiled, list[Compiled]] = {kernel: [] for kernel in choices}

    def build(first: Compiled) -> None:
        chosen[first] += [spills.least_spilling(first, others, device) for others in choices[first]]

    build_each(build, list(choices), f"prebuilding {next(iter(choices)).lowered.traced.name}")
    return {x: traces[x.lowered] for kernels in chosen.values() for x in kernels}


def row_counts(m: Any, most: int | None = None) -> list[int]:
    try:
        given = list(islice(m, most and most + 1)) if isinstance(m, Iterable) else [m]
        counts = sorted(set(map(operator.index, given)))
    except TypeError:
        given = counts = []
    if most and len(given) > most:
        raise ArgumentError(
            f"give at most {most} values of m; any larger m gets the last one's kernel"
        )
    if not counts or counts[0] < 0:
        raise ArgumentError(f"`m` must be numbers of rows, such as range(1, 4097), not {m!r:.60}")
    if counts[-1] >= 2**31:
        raise ArgumentError(f"m must be below 2^31, not {counts[-1]}")
    return counts


def _calls(
    function: Function, inputs: Inputs, out: Any, counts: Sequence[int]
) -> Iterator[tuple[Trace, Lowered, Mapping[str, int]]]:
    """Takes the steps of a real call with each m, so that the sources are the very same."""
    name, axis = ("a.rows", -1) if "a.rows" in inputs.operands else ("a", -2)
    a, device = inputs.operands[name], inputs.device
    rows = a.shape[axis] if isinstance(a, Tensor) and len(a.shape) >= -axis else counts[-1]
    inputs = inputs.map(partial(_stand_in, m=rows))
    first, _, example = function.match(inputs)
    graph = first.executable.graph
    given = [_stand_in(leaf, rows) for leaf in flatten_out(out, first.results)]
    first.executable.check_out(given, example)

    # Layouts depend on a size only through these facts of it, so most calls need no steps.
    parameters = (*graph.arguments, *graph.results)
    changing = {Dim.of("m"), *(x for p in parameters for x in p.spec.shape if "m" in x.symbols)}
    known: dict[Hashable, Lowered] = {}
    for count in counts:
        sizes = {**example, "m": count}
        lengths = (size.evaluate(sizes) for size in changing)
        facts = tuple((min(length, 2), length % VECTOR_BYTES) for length in lengths)
        if facts in known:
            with suppress(ShapeError):
                check_guards(known[facts].graph.guards, sizes)
                yield first, known[facts], sizes
                continue
        resize = partial(_with_sizes, sizes)
        resized = inputs._replace(
            operands={**inputs.operands, **_with_rows(inputs, count)},
            arguments=list(map(resize, graph.arguments, inputs.arguments)),
        )
        trace, resized, own = function.match(resized)
        traced, results = trace.executable.traced, list(map(resize, graph.results, given))
        lowered, own = lower_for(traced, resized.leaves, results, own, device)
        if trace is first and lowered.traced is traced:
            known[facts] = lowered
        yield trace, lowered, own


def _with_rows(inputs: Inputs, m: int) -> dict[str, Tensor]:
    """The operands that change with m."""
    block = scale_block(inputs.variants, "a")
    lengths = {"a": m} | ({"a.scales": -(-m // block[0])} if block else {})
    resized = {}
    for name, length in ({"a.rows": m} if "a.rows" in inputs.operands else lengths).items():
        tensor = inputs.operands[name]
        assert isinstance(tensor, Tensor)
        resized[name] = _with_shape(tensor, (*tensor.shape[:-2], length, *tensor.shape[1:][-1:]))
    return resized


def _stand_in(leaf: Leaf, m: int) -> Leaf:
    """A spec as a dense tensor without memory. Its own sizes would be fixed in the source."""
    if not isinstance(leaf, Spec):
        return leaf
    if unknown := sorted({name for size in leaf.shape for name in size.symbols} - {"m"}):
        raise ArgumentError(
            f"the choice of kernels depends on the sizes, so write a number for "
            f"{' and '.join(unknown)} in {leaf}; only m may be left open"
        )
    shape = extents(leaf, {"m": m})
    order = sorted(range(len(shape)), key=lambda axis: axis == leaf.unit_axis)
    address = leaf.align * leaf.dtype.size
    return Tensor(leaf.dtype, shape, dense_strides(shape, order), address, 0, "dlpack", None)


def _with_sizes(sizes: Mapping[str, int], parameter: Parameter, leaf: Leaf) -> Leaf:
    if not isinstance(leaf, Tensor):
        return leaf
    return _with_shape(leaf, extents(parameter.spec, sizes))


def _with_shape(tensor: Tensor, shape: Extents) -> Tensor:
    """An axis that is packed against the next inner one stays so. Others keep their strides."""
    if shape == tensor.shape:
        return tensor
    old, strides = tensor.strides, list(tensor.strides)
    axes = sorted(range(len(shape)), key=lambda axis: (old[axis], tensor.shape[axis], -axis))
    for inner, outer in pairwise(axes):
        if old[outer] == old[inner] * tensor.shape[inner]:
            strides[outer] = strides[inner] * max(shape[inner], 1)
    return replace(tensor, shape=shape, strides=tuple(strides))
