"""Builds, ahead of time, the kernels that calls with many values of m will choose."""

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from evt.api.inputs import Inputs, Leaf, shape_of
from evt.api.launchable import Match
from evt.api.layouts import check_result, choose_specs
from evt.api.stages import Lowered, Program
from evt.backend.config import Config
from evt.build.parallel import build_each
from evt.build.progress import progress
from evt.frontend.arguments.call import flatten_out
from evt.frontend.arguments.tensors import Tensor, dense_strides
from evt.ir.binding import Extents, check_guards, extents
from evt.ir.dims import Dim
from evt.ir.errors import ArgumentError, ShapeError
from evt.ir.spec import VECTOR_BYTES, Parameter, Spec
from evt.ir.target import Target
from evt.tuning import autotune, reuse, spills

Matches = Callable[[Inputs], Iterator[Match]]


def prebuild(
    matches: Matches, inputs: Inputs, out: Any, m: Any, target: Target, device: int | None
) -> list[Program]:
    """The programs that the calls will run. Under `tune`, all that they will try."""
    # For each first choice, the lists of those that may take its place.
    choices: dict[Program, dict[tuple[Config, ...], None]] = {}
    counts = _row_counts(m)
    # Calls that have the same options are planned once.
    wishes: dict[tuple[reuse.Equals, tuple[Config, ...]], None] = {}
    with progress(f"planning for {len(counts)} values of m"):
        for lowered, sizes in _calls(matches, inputs, out, counts, target):
            if lowered.trace.options.tune:
                for config in autotune.candidates(lowered, sizes):
                    choices[lowered.program_with(config)] = {(): None}
            else:
                equals = reuse.Equals(lowered, lowered.equals(sizes))
                wishes[equals, tuple(lowered.rank(sizes)[: spills.MAX_TRIED])] = None
        covering = reuse.cover([equals for equals, _ in wishes], device)
    for equals, ranked in wishes:
        first = covering[equals]
        choices.setdefault(first, {})[spills.next_choices(ranked, first)] = None

    chosen: dict[Program, list[Program]] = {program: [] for program in choices}

    def build(first: Program) -> None:
        chosen[first] += [spills.least_spilling(first, others, device) for others in choices[first]]

    build_each(build, list(choices), f"prebuilding {next(iter(choices)).lowered.trace.name}")
    return list(dict.fromkeys(program for programs in chosen.values() for program in programs))


def _row_counts(m: Any) -> list[int]:
    try:
        counts = sorted(set(map(operator.index, m if isinstance(m, Iterable) else [m])))
    except TypeError:
        counts = []
    if not counts or counts[0] < 0:
        raise ArgumentError(f"`m` must be numbers of rows, such as range(1, 4097), not {m!r}")
    return counts


def _calls(
    matches: Matches, inputs: Inputs, out: Any, counts: Sequence[int], target: Target
) -> Iterator[tuple[Lowered, Mapping[str, int]]]:
    """Takes the steps of a real call with each m, so that the sources are the very same."""
    shape = shape_of(inputs.a)  # A spec has none.
    rows = shape[-2] if len(shape) > 1 else counts[-1]
    inputs = inputs.map(partial(_stand_in, m=rows))
    trace, graph, example = next(matches(inputs))
    given = [_stand_in(leaf, rows) for leaf in flatten_out(out, trace.results)]
    for parameter, leaf in zip(trace.named_results, given, strict=True):
        if leaf is not None:
            check_result(parameter, leaf, example)

    assert isinstance(inputs.a, Tensor)
    *batch, _, depth = inputs.a.shape
    # Layouts depend on a size only through these facts of it, so most calls need no steps.
    parameters = (*graph.arguments, *graph.results)
    changing = {Dim.of("m"), *(x for p in parameters for x in p.spec.shape if "m" in x.symbols)}
    known: dict[Hashable, Lowered] = {}
    for count in counts:
        sizes = {**example, "m": count}
        lengths = (size.evaluate(sizes) for size in changing)
        facts = tuple((min(length, 2), length % VECTOR_BYTES) for length in lengths)
        if facts in known and known[facts].trace is trace:
            with suppress(ShapeError):
                check_guards(known[facts].graph.guards, sizes)
                yield known[facts], sizes
                continue
        resize = partial(_with_sizes, sizes)
        resized = inputs._replace(
            a=_with_shape(inputs.a, (*batch, count, depth)),
            arguments=list(map(resize, graph.arguments, inputs.arguments)),
        )
        match = next(matches(resized))
        results = list(map(resize, graph.results, given))
        specs = choose_specs(match.trace, resized, results, match.sizes)
        lowered = known[facts] = match.trace.lower(specs, target)
        check_guards(lowered.graph.guards, match.sizes)
        yield lowered, match.sizes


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
