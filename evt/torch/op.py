"""The custom ops by which PyTorch's graphs call a kernel.

Each call carries the kernel's text, so a graph means the same in any process and in any cache.
`evt::call` returns its results, and `evt::call_out` writes into those that it is given.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from evt.call import saved
from evt.call.executable import Executable
from evt.ir import Graph
from evt.ir.binding import solve_sizes
from evt.ir.dims import Dim
from evt.ir.errors import ArgumentError
from evt.ir.spec import Spec
from evt.torch import internals, modes
from evt.torch.fast_path import execute
from evt.torch.launch import TORCH_DTYPES
from evt.torch.no_gradient import refuse_gradient

# `kinds` has a letter for each of the graph's inputs, which says where in the lists it is.
INPUTS = "str kernel, str kinds, Tensor[] tensors, SymInt[] integers, float[] floats"


def launch(executable: Executable, values: Sequence[Any], out: Sequence[Any] = ()) -> list[Any]:
    return (add_call if modes.is_traced() else execute)(executable, values, out)


def add_call(executable: Executable, values: Sequence[Any], out: Sequence[Any] = ()) -> list[Any]:
    """Call the op on tensors and numbers, any of which may be symbolic."""
    inputs = saved.save(executable), *sort(values)
    fresh = [place for place, tensor in enumerate(out) if tensor is None]
    if len(fresh) == len(out):
        return list(torch.ops.evt.call(*inputs))
    sizes = symbolic_sizes(executable.graph, values)
    pairs = zip(executable.results, out, strict=True)
    results = [_empty(values[0], x.spec, sizes) if given is None else given for x, given in pairs]
    torch.ops.evt.call_out(*inputs, fresh, results)
    return results


def symbolic_sizes(graph: Graph, values: Sequence[Any]) -> Mapping[str, Any]:
    """Also has Dynamo compile again for sizes at which the function may trace otherwise."""
    shapes = [None if x is None else tuple(getattr(x, "shape", ())) for x in values]
    sizes = solve_sizes(graph, shapes)
    for guard in graph.guards:
        left, right = evaluate(guard.left, sizes), evaluate(guard.right, sizes)
        if guard.relation == "%":
            internals.assume(left % right == 0)
        else:
            internals.assume(left == right if guard.relation == "==" else left >= right)
    for parameter, shape in zip(graph.inputs, shapes, strict=True):
        if shape is not None and not parameter.spec.flexible:
            for size, dim in zip(shape, parameter.spec.shape, strict=True):
                internals.assume(size == evaluate(dim, sizes))
    return sizes


def evaluate(dim: Dim, sizes: Mapping[str, Any]) -> Any:
    """`Dim.evaluate` for symbolic integers, which do not mix with fractions."""
    numerator, denominator = (
        sum(
            math.prod((sizes[name] for name, power in term for _ in range(power)), start=int(scale))
            for term, scale in whole.terms
        )
        for whole in dim.fraction()
    )
    return numerator // denominator


def _empty(like: Any, spec: Spec, sizes: Mapping[str, Any]) -> Any:
    return like.new_empty([evaluate(x, sizes) for x in spec.shape], dtype=TORCH_DTYPES[spec.dtype])


def sort(values: Sequence[Any]) -> tuple[str, list[Any], list[Any], list[float]]:
    kinds, tensors, integers, floats = "", [], [], []
    for value in values:
        match value:
            case None:
                kinds += "n"
            case torch.Tensor():
                kinds += "t"
                tensors.append(value)
            case torch.SymFloat():
                # As an op's `float` it would be compiled in, and each new value compiled anew.
                kinds += "h"
                tensors.append(torch.ones((), dtype=torch.float64, device="cpu") * value)
            case float():
                kinds += "f"
                floats.append(value)
            case bool() | torch.SymBool():
                kinds += "b"
                integers.append(int(bool(value)))
            case _:
                kinds += "i"
                integers.append(value)
    return kinds, tensors, integers, floats


def unsort(kernel: str, kinds: str, *lists: Any, is_fake: bool = False) -> tuple[Executable, Any]:
    executable = saved.load(kernel)
    count = len(executable.graph.inputs)
    if kinds == "t" * count and len(lists[0]) == count and not (lists[1] or lists[2]):
        return executable, lists[0]  # The usual call has nothing to merge.
    tensors, integers, floats = map(iter, lists)
    sources = {"t": tensors, "h": tensors, "i": integers, "b": integers, "f": floats}
    counts = [sum(map(kinds.count, letters)) for letters in ("th", "ib", "f", "thibfn")]
    if counts != [*map(len, lists), count] or counts[-1] != len(kinds):
        raise ArgumentError(f"this call of `{executable.traced.name}` is damaged: it has {kinds!r}")
    values = []
    for kind in kinds:
        value: Any = None if kind == "n" else next(sources[kind])
        is_read = kind == "h" and not is_fake
        values.append(value.item() if is_read else bool(value) if kind == "b" else value)
    return executable, values


def _call(*inputs: Any) -> list[Any]:
    return execute(*unsort(*inputs))


def call_from_inductor(*inputs: Any) -> list[Any]:
    """`evt::call` without the dispatcher. Code in Inductor's cache has this function's name."""
    if torch.is_grad_enabled() or internals.is_observed():
        return list(torch.ops.evt.call.default(*inputs))
    return _call(*inputs)


def _call_out(*arguments: Any) -> None:
    *inputs, fresh, out = arguments
    execute(*unsort(*inputs), out, frozenset(fresh))


def fake_call(*inputs: Any) -> list[Any]:
    executable, values = unsort(*inputs, is_fake=True)
    sizes = symbolic_sizes(executable.graph, values)
    return [_empty(values[0], result.spec, sizes) for result in executable.results]


def define(name: str, schema: str, real: Any, fake: Any) -> None:
    def under_autograd(kernel: str, kinds: str, tensors: Sequence[Any], *rest: Any) -> Any:
        """A graph that was recorded without a backward pass may run where one is expected."""
        with internals.below_autograd():
            results = getattr(torch.ops.evt, name).default(kernel, kinds, tensors, *rest)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            called = saved.load(kernel).traced.name
            error = ArgumentError(
                f"a recorded graph has no gradient for its call of `{called}`; "
                "train the model itself, eagerly or under `torch.compile`"
            )
            refuse_gradient(results or rest[-1], tensors, error)
        return results

    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, real, "CompositeExplicitAutograd")
    library.impl(name, under_autograd, "Autograd")
    torch.library.register_fake(f"evt::{name}", fake, lib=library)


library = torch.library.Library("evt", "FRAGMENT")
define("call", f"({INPUTS}) -> Tensor[]", _call, fake_call)
internals.DIRECT_CALLS["torch.ops.evt.call.default"] = call_from_inductor
# The results in `fresh` were allocated for this call, and get the zeros of such.
define("call_out", f"({INPUTS}, int[] fresh, Tensor(a!)[] out) -> ()", _call_out, lambda *_: None)
