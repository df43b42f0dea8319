"""The two things that can be done with a call's inputs: a launch, or the same in NumPy."""

from contextlib import suppress
from typing import Any

import numpy as np

from evt.call.function import Function
from evt.call.inputs import Inputs, Leaf, owners_of, shapes_of
from evt.frontend.arguments.call import flatten_out
from evt.frontend.arguments.tensors import Tensor
from evt.ir.binding import bind_sizes
from evt.ir.errors import FusionError, ShapeError
from evt.ir.evaluate import evaluate, leaves_rows_out
from evt.runtime.frameworks.dispatch import runner


def launch(function: Function, inputs: Inputs, out: Any) -> Any:
    """On the arrays of any framework but PyTorch, whose modes need `evt.torch.eager`."""
    trace, inputs, _ = function.match(inputs)
    given = flatten_out(out, trace.results)
    prepared = trace.executable.prepare(inputs.leaves, given)
    results = runner(inputs.framework)(prepared, inputs.leaves, given)
    if inputs.framework != "jax":  # Its `+=` changes nothing for the caller.
        trace.write_back(owners_of(inputs.arguments), given, results)
    return trace.results.unflatten(results) if prepared.allocates else out


def reference(function: Function, inputs: Inputs, out: Any) -> Any:
    trace, inputs, sizes = function.match(inputs)
    executable, given = trace.executable, flatten_out(out, trace.results)
    executable.check_out(given, sizes)
    graph, values = executable.graph, list(map(_to_numpy, inputs.leaves))
    if not executable.pinned and leaves_rows_out(graph, values):
        # What no kernel can compute has no unwritten rows either.
        with suppress(FusionError, ShapeError):
            placed = executable.traced.element_form
            graph, sizes = placed, bind_sizes(placed, shapes_of(inputs.leaves))
    results = evaluate(graph, values, sizes, list(map(_to_numpy, given)))
    return trace.results.unflatten(list(map(np.asarray, results)))


def _to_numpy(leaf: Leaf) -> Any:
    return leaf.numpy() if isinstance(leaf, Tensor) else leaf
