"""The general way of a call once PyTorch is imported: as its modes and autograd have it."""

from collections.abc import Hashable
from functools import cache
from typing import Any

from evt.call import run
from evt.call.function import Function
from evt.call.inputs import owners_of
from evt.compiler.memo import Memo
from evt.frontend.arguments.call import flatten_out
from evt.runtime.launch import Launch
from evt.torch import autograd, launch, modes
from evt.torch.fast_path import MAX_SHORTCUTS, Recorder, TorchCall, make_shortcut
from evt.torch.no_gradient import learned_error, refuse_gradient


def call(
    function: Function, given: TorchCall, shortcuts: Memo[Hashable, Any], key: Hashable
) -> Any:
    """It leaves a shortcut under `key`, if one launch or one recorded call was all that it did."""
    a, b, args, kwargs, out = given
    # As in PyTorch, a call with `out=` is left alone.
    if is_autocast := function.follows_autocast and out is None:
        a, b = modes.autocast(a), modes.autocast(b)
    if modes.is_traced():
        from evt.torch.tracers import call_as_op

        return call_as_op(function, (a, b, args, kwargs, out))
    if a is not given[0] or b is not given[1]:  # Shortcuts start from what autocast gives.
        given = a, b, args, kwargs, out
        for shortcut, _ in shortcuts.get(key, ()):
            if (returned := shortcut(*given)) is not None:
                return returned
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
    action: Launch | Recorder
    if autograd.is_recorded([*values, *tensors]):
        size = cache(lambda dim: dim.evaluate(sizes))
        results, action = autograd.record(trace, inputs, out, size)
        has_copied = bool(trace.updates)
    else:
        action = trace.executable.prepare(inputs.leaves, leaves)
        results = launch.run(action, values, tensors)
        has_copied = trace.write_back(owners_of(inputs.arguments), leaves, results)
    is_all = key and not has_copied and trace.is_current()
    if is_all and (new := make_shortcut(function.signature, given, inputs, action, trace)):
        kept = (x for x in shortcuts.get(key, ()) if x[1].is_current())
        shortcuts.remember(key, ((new, trace), *kept)[:MAX_SHORTCUTS])
    if isinstance(action, Launch) and not action.allocates:
        return out
    if error:  # A constant that requires grad must not silently go without.
        refuse_gradient(results, [tensor for tensor, _ in trace.learned], error)
    return trace.results.unflatten(results)
