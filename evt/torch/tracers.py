"""A call under PyTorch's tracers: the function is traced then and there, and leaves an op.

Dynamo follows only `call`. What its graph cannot take, such as the function and the nesting of
its arguments, is kept in a *site*, which the graph names by a number.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import is_not
from typing import Any

import torch

from evt.call.function import Function
from evt.call.inputs import Leaf, owners_of
from evt.call.trace import Trace
from evt.frontend.arguments.adapters import adapt, claim_type
from evt.frontend.arguments.call import flatten_out
from evt.frontend.arguments.frameworks import from_torch
from evt.frontend.arguments.tensors import Tensor
from evt.ir.dtypes import f32
from evt.ir.errors import ArgumentError
from evt.torch import autograd, internals, op
from evt.torch.modes import autocast, check_autocast
from evt.torch.no_gradient import learned_error
from evt.torch.outline import put_together, take_apart

_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool


@dataclass
class _Site:
    # Weak, since it holds the function's `self`. Dynamo guards that the epilogue is alive.
    function: Callable[[], Any]
    outline: Sequence[Any]  # Of (a, b, args, kwargs, out).
    is_guarded: bool = False


class _BySite:
    """An attribute for each site. Dynamo would guard the length of a list, and so all of them."""


_sites: list[_Site] = []
_result_outlines, _captured = _BySite(), _BySite()
_comptime = internals.load_comptime()


def call(
    front: Any, instance: Any, a: Any, b: Any, /, *args: Any, out: Any = None, **kwargs: Any
) -> Any:
    """`instance` is what the epilogue `front` is a method of, if it is not yet bound."""
    if front._function.follows_autocast and out is None:
        a, b = autocast(a), autocast(b)
    # A tensor has to pass through here, for Dynamo to make it an input of its graph.
    kwargs.update(front._function.signature.left_out(len(args) + (instance is not None), kwargs))
    binding = [front, instance]  # noqa: F841 (read by `_add_site`)
    outline: list[Any] = []
    leaves: list[Any] = []
    take_apart((a, b, args, kwargs, out), outline, leaves)
    _comptime(_add_site)
    site = _newest_site()
    _find_captured(site, leaves)
    results = _call_site(site, leaves, list(getattr(_captured, f"site{site}")))
    return put_together(iter(getattr(_result_outlines, f"site{site}")), iter(results))


def call_as_op(function: Function, parts: Sequence[Any]) -> Any:
    """`call` for the tracers that run Python as it is, and see only PyTorch's ops."""
    outline: list[Any] = []
    leaves: list[Any] = []
    take_apart(parts, outline, leaves)
    trace, results = _record(function, outline, leaves, None)
    return trace.results.unflatten(results)


def _add_site(context: Any) -> None:
    """Runs while Dynamo compiles `call`, and reads its variables."""
    front, instance = internals.constants_in(context, "binding")
    front = front if instance is None else front.__get__(instance, type(instance))
    _sites.append(_Site(weakref.ref(front._function), internals.constants_in(context, "outline")))


def _newest_site() -> int:
    return len(_sites) - 1


def _find_captured(index: int, leaves: list[Any]) -> None:
    """Leaves them where Dynamo reads them next, and so makes them inputs of its graph."""
    site, name = _sites[index], f"site{index}"
    if not site.is_guarded:
        trace, *_ = _match(site.function(), site.outline, leaves)
        setattr(_captured, name, trace.captured)
        weakref.finalize(site.function(), setattr, _captured, name, ())


def _call_site(index: int, leaves: list[Any], captured: list[Any]) -> list[Any]:
    site = _sites[index]
    function = site.function()
    trace, results = _record(function, site.outline, leaves, captured)
    if not site.is_guarded:  # Only the first time is it Dynamo that calls.
        site.is_guarded = True
        outline: list[Any] = []
        take_apart(trace.results.unflatten([0] * len(results)), outline, [])
        setattr(_result_outlines, f"site{index}", tuple(outline))
        holds = partial(_holds, index, weakref.ref(trace), function.signature.defaults)
        internals.add_guard(holds, f"what `{trace.name}` reads has not changed")
    return results


def _holds(index: int, weak_trace: Any, defaults: Sequence[object]) -> bool:
    """Dynamo does not know what a function reads, and would go on with its old graph."""
    function, trace = _sites[index].function(), weak_trace()
    if function and trace and function.signature.has_defaults(defaults):
        with suppress(Exception):  # Compiling again raises it.
            is_same = trace.is_current() or trace.is_confirmed_by(trace.repeat())
            return bool(is_same and trace.captured is getattr(_captured, f"site{index}"))
    return False


def _match(function: Function, outline: Sequence[Any], leaves: list[Any]) -> tuple[Any, ...]:
    """The trace, the inputs, their sizes and `out`. The tensors are fake, and may be symbolic."""
    leaves = _specialize_constants(function, outline, leaves)
    *parts, out = put_together(iter(outline), iter(leaves))
    inputs = function.bind(*parts)
    if function.follows_autocast and out is None:
        check_autocast(inputs)
    with internals.without_modes():  # The tensors that the function closes over are real.
        trace, complete, sizes = function.match(inputs.map(_as_example))
        if trace.captured and not trace.is_current():
            _check_repeatable(trace)
    if error := learned_error(trace):
        raise error
    return trace, inputs._replace(captured=complete.captured), sizes, out


def _check_repeatable(trace: Trace) -> None:
    if trace.has_volatile_captures or any(map(is_not, trace.captured, trace.repeat().captured)):
        raise ArgumentError(
            f"`{trace.name}` makes a tensor in steps that evt cannot trace, and a compiled graph "
            "would not repeat them; make it outside the function, and pass it"
        )


def _record(
    function: Function, outline: Sequence[Any], leaves: list[Any], captured: list[Any] | None
) -> tuple[Trace, list[Any]]:
    """`captured` has the stand-ins of those tensors, if the function does not see them itself."""
    trace, inputs, sizes, out = _match(function, outline, leaves)
    if captured is not None:
        pairs = zip(inputs.captured, captured, strict=True)
        inputs = inputs._replace(captured=[(name, adapt(x, name)) for (name, _), x in pairs])
    given = flatten_out(out, trace.results)
    trace.executable.check_out(list(map(_as_example, given)), sizes)

    values = owners_of(inputs.leaves)
    for value in values:
        if isinstance(value, torch.SymInt) and not torch.compiler.is_exporting():
            bool(-(2**31) <= value < 2**31)  # A guard, since a wider one traces otherwise.
    if autograd.is_recorded([*values, *owners_of(given)]):
        size = partial(op.evaluate, sizes=op.symbolic_sizes(trace.executable.graph, values))
        return trace, autograd.record(trace, inputs, out, size)[0]
    results = op.add_call(trace.executable, values, owners_of(given))
    trace.write_back(owners_of(inputs.arguments), given, results)
    return trace, results


def _specialize_constants(function: Function, outline: Sequence[Any], leaves: list[Any]) -> Any:
    """Have Dynamo compile again when a symbolic number in a `Constexpr` place changes."""
    leaves, examples = list(leaves), list(map(_example, leaves))

    def structure(values: Sequence[Any]) -> object:
        return function.signature.bind(*put_together(iter(outline), iter(values))[2:4])[1]

    for position, leaf in enumerate(leaves):
        if isinstance(leaf, torch.SymInt | torch.SymFloat):
            changed = examples.copy()
            changed[position] = int(not examples[position])
            if structure(changed) != structure(examples):
                leaves[position] = int(leaf) if isinstance(leaf, torch.SymInt) else float(leaf)
    return leaves


def _example(value: Any) -> Any:
    if not isinstance(value, _SYMBOLS):
        return value
    if (example := internals.example_of(value)) is None:
        raise ArgumentError(
            "a size or number of this call depends on a tensor's data, so there is no example to "
            "trace with; make the call outside `torch.compile`"
        )
    return example


def _as_example(leaf: Leaf) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    if isinstance(leaf.owner, _SYMBOLS):
        return _example(leaf.owner)
    shape, strides = tuple(map(_example, leaf.shape)), tuple(map(_example, leaf.strides))
    return replace(leaf, shape=shape, strides=strides)


# A symbolic number passes through the arguments as a tensor, which keeps it as its owner.
for _symbol in _SYMBOLS:
    claim_type(_symbol, lambda number: Tensor(f32, (), (), 0, None, "torch", number))
claim_type(internals.FunctionalTensor, partial(from_torch, is_stand_in=True))
internals.install_direct_calls()
torch.compiler.assume_constant_result(_newest_site)
torch.compiler.allow_in_graph([_find_captured, _call_site])
