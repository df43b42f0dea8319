"""Gives the caller's tensors what a function has written into its arguments.

A kernel writes only its results. So unless `out=` says where an updated argument goes, the call
copies that result into it.
"""

from collections.abc import Sequence
from typing import Any

from evt.api.stages import Trace
from evt.ir.errors import ArgumentError


def write_back(
    trace: Trace, arguments: Sequence[Any], given: Sequence[object], results: Sequence[Any]
) -> bool:
    """`arguments` and `results` are a framework's arrays. Tells whether there was work to do."""
    pending = [x for x in trace.updates if not given or all(given[j] is None for j in x.results)]
    for argument, _, whole, location in pending:
        parameter, tensor = trace.graph.arguments[argument], arguments[argument]
        if tensor is None:
            continue
        name, dtype = parameter.name, parameter.spec.dtype
        if whole is None or trace.graph.results[whole].spec.dtype is not dtype:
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
