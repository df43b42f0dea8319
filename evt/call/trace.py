"""One trace of a Python function: its graph, and what ties that to the function's calls."""

import inspect
import operator
import textwrap
import tokenize
from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property, partial
from itertools import starmap
from typing import Any, NamedTuple

from evt.call.executable import Executable
from evt.call.inputs import Inputs, Leaf, dtype_of, spec_of
from evt.compiler.lowering import Compiled, Traced
from evt.compiler.options import Options
from evt.compiler.specialise import with_fixed_distances
from evt.frontend.arguments.adapters import adapt
from evt.frontend.arguments.call import Signature, flatten_results
from evt.frontend.arguments.structure import Structure
from evt.frontend.arguments.tensors import Tensor
from evt.frontend.trace.symbols import Operand
from evt.frontend.trace.updates import find_updates
from evt.frontend.trace.value import Value
from evt.frontend.tracer import trace
from evt.frontend.watch.observe import observe
from evt.frontend.watch.staleness import Watch
from evt.ir.errors import ArgumentError
from evt.ir.nodes import Pointwise
from evt.ir.spec import Parameter, Spec
from evt.ir.text import to_text
from evt.ir.variants import Variant


class Example(NamedTuple):
    """All that a trace takes from a call. It holds no array."""

    a: Operand
    b: tuple[Operand, ...]  # Its parts, or itself.
    variants: tuple[Variant, ...]
    extras: tuple[Operand, ...]
    arguments: tuple[Operand, ...]
    structure: Structure

    @classmethod
    def of(cls, inputs: Inputs) -> "Example":
        a, *others = starmap(_operand, inputs.operands.items())
        b, extras = tuple(others[: len(inputs.weights)]), tuple(others[len(inputs.weights) :])
        arguments = tuple(map(_operand, inputs.structure.paths, inputs.arguments))
        return cls(a, b, inputs.variants, extras, arguments, inputs.structure)


class Trace:
    def __init__(self, signature: Signature, options: Options, example: Example) -> None:
        a, b, variants, extras, arguments, self.arguments = example
        self.repeat = partial(Trace, signature, options, example)
        examples: dict[str, int] = {}

        def body(acc: Value, values: Sequence[Value]) -> list[tuple[str, object]]:
            call = signature.call(acc, self.arguments, values)
            captures, constants = acc.builder.captures, self.arguments.skeleton
            returned, self.watch = observe(call, signature.function, constants, captures)
            self.captured: tuple[Any, ...] = tuple(captures.tensors)
            self._captured_shapes = [tuple(map(int, x.shape)) for x in self.captured]
            self.has_volatile_captures: bool = captures.is_volatile
            leaves, self.results = flatten_results(returned)
            self.updates = tuple(find_updates(values, leaves))
            self.learned = acc.builder.learned
            examples.update(acc.builder.sizes.examples)
            return list(zip(self.results.paths, leaves, strict=True))

        graph = trace(
            body, a, b, arguments, variants=variants, extras=extras, out_dtype=options.out_dtype
        )
        self.graph = with_fixed_distances(graph, examples, options.target)
        function = self._function = _innermost(signature.function)
        self.name: str = options.name or getattr(function, "__name__", type(function).__name__)
        self._options = options

    @cached_property
    def executable(self) -> Executable:
        source, paths = _source_of(self._function), self.results.paths
        return Executable(Traced(self.graph, self.name, self._options, paths, source))

    def complete(self, inputs: Inputs) -> Inputs:
        """With the tensors that the function captured, as they are now."""
        if not self.captured:
            return inputs
        names = [x.name for x in self.graph.arguments[-len(self.captured) :]]
        return inputs._replace(
            captured=[(x, adapt(y, x)) for x, y in zip(names, self.captured, strict=True)]
        )

    def is_current(self) -> bool:
        """Whether nothing that the function read has changed."""
        return not self.watch.is_stale()

    def is_confirmed_by(self, new: "Trace") -> bool:
        """If a later trace says the same, this one is current again, with all that it led to."""
        if self._contents() != new._contents():
            return False
        self.watch, self.learned = new.watch, new.learned
        if any(map(operator.is_not, self.captured, new.captured)):  # Shortcuts hold the old tuple.
            self.captured = new.captured
        return True

    def pin(self, compiled: Compiled) -> "Trace":
        """A snapshot, which has this one kernel and is never stale."""
        pinned = copy(self)
        pinned.watch = Watch(switches_grad_mode=self.watch.switches_grad_mode)
        pinned.executable = Executable(compiled.lowered.traced, compiled)
        return pinned

    def write_back(
        self, arguments: Sequence[Any], out: Sequence[Leaf], results: Sequence[Any]
    ) -> bool:
        """Copy results into the arguments that the function updated, and tell if there were any.

        A kernel writes only its results. `out` may have said where an update goes instead.
        """
        graph = self.graph
        pending = [x for x in self.updates if not out or all(out[j] is None for j in x.results)]
        for argument, _, whole, location in pending:
            parameter, tensor = graph.arguments[argument], arguments[argument]
            if tensor is None:
                continue
            name, dtype = parameter.name, parameter.spec.dtype
            if whole is None or graph.results[whole].spec.dtype is not dtype:
                raise ArgumentError(
                    f"this updates the caller's `{name}`, but no result is the whole of it, as "
                    f"{dtype}; return `{name}.to({name}.dtype)`, or write `x = x + y` instead",
                    location,
                )
            try:
                tensor[...] = results[whole]
            except (RuntimeError, TypeError, ValueError) as error:
                raise ArgumentError(
                    f"`{name}` cannot be updated in place ({error}); write `x = x + y` instead",
                    location,
                ) from None
        return bool(pending)

    def _contents(self) -> object:
        graph = self.graph
        # The text does not tell apart two users' ops that differ only in their gradients.
        ops = [action.op for _, action in graph.find(Pointwise)]
        for_autograd = self.watch.switches_grad_mode, len(self.learned), ops
        return for_autograd, self._captured_shapes, self.results, self.updates, to_text(graph)


def _operand(name: str, leaf: Leaf) -> Operand:
    if isinstance(leaf, Tensor):
        return Operand(Parameter(name, spec_of(leaf)), is_example=True)
    if isinstance(leaf, Spec):
        return Operand(Parameter(name, leaf), is_example=False)
    number = Spec(dtype_of(leaf), (), unit_axis=None, align=1)
    return Operand(Parameter(name, number, by_value=True), is_example=False)


def _innermost(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, partial):
        function = function.func
    return function


def _source_of(function: Callable[..., Any]) -> str:
    try:
        return textwrap.dedent(inspect.getsource(function))
    except (OSError, TypeError, tokenize.TokenError):  # A REPL, a builtin, or an edited file.
        return ""
