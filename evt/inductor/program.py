"""A piece of an ATen graph as a list of steps, which can be traced as an epilogue.

It holds no node of that graph, so the identical layers of a model have equal programs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import optree

from evt.frontend.ops import dispatch, functions, slicing, views
from evt.frontend.trace.size import as_size
from evt.frontend.trace.value import Value, apply_op, as_value, cast
from evt.ir import OPS
from evt.ir.dims import Dim, Shape, as_shape
from evt.ir.dtypes import DType, Kind, u8
from evt.ir.errors import Error, Location
from evt.ir.spec import Spec

# An error's line in this file is the place of its step.
FILE = "<ATen graph>"


@dataclass(frozen=True)
class Ref:
    """The product, then each tensor, then each step."""

    place: int


class Step(NamedTuple):
    op: str  # ATen's name, or one of `_OWN`.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: DType


def _sizes(shape: Shape) -> list[Any]:
    return list(map(as_size, shape))


_OWN: dict[str, Callable[..., Value]] = {
    "cast": lambda x, dtype: cast(as_value(x), dtype),
    "reshape": lambda x, shape: views.reshape(x, _sizes(shape)),
    "expand": lambda x, shape: views.expand(x, _sizes(shape)),
    "window": slicing.window,
    "where": functions.where,
    "normal_cdf": lambda x: apply_op(OPS["normal_cdf"], x),
    "fma": lambda x, y, z: as_value(x) * y + z,
}
_UNNAMED = "cast", "reshape", "expand", "window", "permute"


@dataclass(frozen=True, eq=False)
class Program:
    a: Spec
    parts: tuple[Spec, ...]  # Of b.
    lines: tuple[int, ...]  # In a block of a, and of each part, if they have block scales.
    rows: Spec | None  # Those that are gathered from a.
    is_grouped: bool
    fast_accum: bool
    tensors: tuple[Spec, ...]
    # If there are any, a last, empty tensor has an axis for each, since no other may tell them.
    words: tuple[str, ...]
    steps: tuple[Step, ...]
    results: tuple[tuple[Ref, DType], ...]

    @property
    def arguments(self) -> tuple[Spec, ...]:
        empty = Spec.dense(u8, as_shape((*self.words, 0)))
        return (*self.tensors, empty) if self.words else self.tensors

    @property
    def name(self) -> str:
        """After the first few ops that its results need."""
        first, live = len(self.tensors) + 1, {ref for ref, _ in self.results}
        for place, step in reversed(list(enumerate(self.steps, first))):
            if Ref(place) in live:
                given: Any = step.args
                live.update(x for x in optree.tree_leaves(given) if isinstance(x, Ref))
        ops = (x.op for place, x in enumerate(self.steps, first) if Ref(place) in live)
        named = dict.fromkeys(op for op in ops if op not in _UNNAMED)
        return "_".join(["mm", *list(named)[:4]])

    def __call__(self, acc: Value, *tensors: Value) -> tuple[Value, ...]:
        builder, values = acc.builder, [acc, *tensors[: len(self.tensors)]]
        builder.is_busy = True  # So that no op looks for a line of Python.
        for place, step in enumerate(self.steps):
            builder.location = Location(FILE, place)
            try:
                values.append(_run(step, values))
            except Error as error:
                error.location = builder.location
                raise
        return tuple(cast(values[ref.place], dtype) for ref, dtype in self.results)


def _run(step: Step, values: list[Value]) -> Value:
    def resolved(x: Any) -> Any:
        if isinstance(x, Dim):  # As the trace names a spec's sizes.
            names = x.symbols.difference("lmnk")
            return x.substitute({name: Dim.of(f"{name}_size") for name in names})
        return values[x.place] if isinstance(x, Ref) else x

    given: Any = step.args
    args = optree.tree_map(resolved, given)
    own = _OWN.get(step.op)
    result = own(*args) if own else dispatch.call_method(step.op, *args, **step.kwargs)
    # Floats stay wide, as they do under Inductor.
    is_exact = result.dtype.kind is step.dtype.kind is Kind.FLOAT or result.dtype is step.dtype
    return result if is_exact else cast(result, step.dtype)
