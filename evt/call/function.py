"""Finds the trace for a call of a Python function."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from evt.call.checks import refuse_specs
from evt.call.inputs import Inputs, dtype_of, shapes_of
from evt.call.trace import Example, Trace
from evt.compiler.memo import Memo
from evt.compiler.options import Options
from evt.frontend.arguments.call import Signature
from evt.ir.binding import check_guards
from evt.ir.errors import ArgumentError, FusionError, ShapeError

# Traces of one structure differ by a size that the function fixed, or by what else it read.
_MAX_TRACES = 32


class Match(NamedTuple):
    """A trace that fits a call, and the call's sizes and complete inputs."""

    trace: Trace
    inputs: Inputs
    sizes: Mapping[str, int]


class Function:
    """It is traced as its calls require."""

    follows_autocast = True

    def __init__(self, signature: Signature, options: Options) -> None:
        self.signature, self.options = signature, options
        self._matches: Memo[Hashable, tuple[Trace, Mapping[str, int]]] = Memo(4096)
        self._traces: Memo[Hashable, tuple[Trace, ...]] = Memo(256)

    def bind(self, a: Any, b: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Inputs:
        inputs = Inputs.of(a, b, *self.signature.bind(args, kwargs))
        # Tensor cores read 8-bit operands in no other order.
        is_narrow = any(dtype_of(x).size == 1 for x in inputs.weights.values())
        return inputs.with_k_major_b_if_free() if is_narrow else inputs

    def match(self, inputs: Inputs) -> Match:
        leaves = inputs.leaves
        kind = inputs.structure, inputs.variants, *map(type, leaves), *map(dtype_of, leaves)
        shapes = shapes_of(leaves)
        known = self._matches.get(key := (kind, *shapes))
        if known and known[0].is_current():
            return Match(known[0], known[0].complete(inputs), known[1])
        refuse_specs(inputs.named())
        trace = self._find(inputs, (kind, *(len(shape or ()) for shape in shapes)))
        inputs = trace.complete(inputs)
        _, sizes = self._matches.remember(key, (trace, trace.executable.sizes(inputs.leaves)))
        return Match(trace, inputs, sizes)

    def _find(self, inputs: Inputs, key: Hashable) -> Trace:
        traces = self._traces.get(key, ())
        for trace in filter(Trace.is_current, traces):
            with suppress(ShapeError):
                sizes = trace.executable.sizes(trace.complete(inputs).leaves)
                with suppress(FusionError):  # It has a reference all the same.
                    check_guards(trace.executable.traced.element_form.guards, sizes)
                return trace
        new = Trace(self.signature, self.options, Example.of(inputs))
        trace = next((old for old in traces if old.is_confirmed_by(new)), new)
        others = (old for old in traces if old is not trace)
        self._traces.remember(key, (trace, *others)[:_MAX_TRACES])
        return trace


class Snapshot(Function):
    """A function that has one trace, whatever happens to what it read."""

    follows_autocast = False  # The operands' types are fixed.

    def __init__(self, function: Function, trace: Trace) -> None:
        super().__init__(function.signature, function.options)
        self.trace = trace

    def bind(self, a: Any, b: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Inputs:
        structure, product = self.trace.arguments, self.trace.executable.graph.product
        leaves, given = self.signature.bind(args, kwargs)
        arguments = leaves if given is structure else structure.arrange(given, leaves)
        inputs = Inputs.of(a, b, arguments, structure)
        if inputs.variants != product.variants:
            wanted = " and ".join(dict.fromkeys(x.spelling for x in product.variants))
            raise ArgumentError(f"{self.trace.name} was lowered for {wanted or 'plain operands'}")
        is_k_major = product.b.unit_axis == len(product.b.shape) - 2
        return inputs.with_k_major_b_if_free() if is_k_major else inputs

    def _find(self, inputs: Inputs, key: Hashable) -> Trace:
        return self.trace
