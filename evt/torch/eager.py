"""The general way of a call once PyTorch is imported: as its modes and autograd have it."""

from collections.abc import Hashable
from typing import Any

from evt.call import run
from evt.call.function import Function
from evt.call.inputs import owners_of
from evt.compiler.memo import Memo
from evt.frontend.arguments.call import flatten_out
from evt.torch import autograd, launch, modes
from evt.torch.fast_path import TorchCall, make_shortcut
from evt.torch.no_gradient import learned_error, refuse_gradient

_MAX_SHORTCUTS = 32  # For one pair of shapes. They are tried in turn, the newest first.


def call(
    function: Function, given: TorchCall, shortcuts: Memo[Hashable, Any], key: Hashable
) -> Any:
    """It leaves a shortcut under `key`, if a launch was all that it did."""
    a, b, args, kwargs, out = given
    # As in PyTorch, a call with `out=` is left alone.
    if is_autocast := function.follows_autocast and out is None:
        a, b = modes.autocast(a), modes.autocast(b)
    if modes.is_traced():
        from evt.torch.tracers import call_as_op

        return call_as_op(function, (a, b, args, kwargs, out))
    inputs = function.bind(a, b, args, kwargs)
    if inputs.framework != "torch":
        return run.launch(function, inputs, out)
    if is_autocast:
        modes.check_autocast(inputs)

    trace, inputs, sizes = function.match(inputs)
    if (error := learned_error(trace)) and out is not None:
        raise error
    leaves = flatten_out(out, trace.results)
    values, tensors = owners_of(inputs.leaves), owners_of(leaves)
    if autograd.is_recorded([*values, *tensors]):
        results = autograd.record(trace, inputs, out, lambda dim: dim.evaluate(sizes))
    else:
        prepared = trace.executable.prepare(inputs.leaves, leaves)
        results = launch.run(prepared, values, tensors)
        has_copied = trace.write_back(owners_of(inputs.arguments), leaves, results)
        is_all = key and a is given[0] and b is given[1] and not has_copied and trace.is_current()
        if is_all and (new := make_shortcut(function.signature, given, inputs, prepared, trace)):
            kept = (x for x in shortcuts.get(key, ()) if x[1].is_current())
            shortcuts.remember(key, ((new, trace), *kept)[:_MAX_SHORTCUTS])
        if not prepared.allocates:
            return out
    if error:  # A constant that requires grad must not silently go without.
        refuse_gradient(results, [tensor for tensor, _ in trace.learned], error)
    return trace.results.unflatten(results)
