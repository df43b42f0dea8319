"""A call under `torch.compile`: the graph allocates the results, and a custom op fills them.

Dynamo follows only `call`. What an op cannot take, such as the epilogue and the nesting of its
arguments, is kept in a *site*, which the op names. When the graph runs, the op makes an ordinary
call with `out=`, so it checks all that an eager call checks.
"""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch._dynamo.comptime import comptime

from evt.api.autograd import Runtime, Size, record
from evt.api.derived import Derived
from evt.api.inputs import Inputs, Leaf, shape_of
from evt.api.launchable import Launchable, needs_gradient
from evt.api.layouts import check_result
from evt.api.outline import put_together, take_apart
from evt.api.stages import Trace
from evt.frontend.call import flatten_out
from evt.frontend.structure import Structure
from evt.frontend.tensors import Tensor
from evt.ir.binding import solve_sizes
from evt.ir.dims import Dim
from evt.ir.errors import ArgumentError
from evt.ir.graph import Graph
from evt.runtime.frameworks.torch import TORCH_DTYPES


@dataclass
class _Site:
    # Dynamo's guards stop the graph from running once the epilogue is gone.
    owner: "weakref.ref[Any]"
    inputs: Sequence[Any]  # The outline of (a, b, args, kwargs).
    out: Sequence[Any]
    results: Structure = field(init=False)

    def unpack(self, leaves: Sequence[Any]) -> Any:
        return put_together(iter(self.inputs), iter(leaves))


class _ResultOutlines:
    """An attribute for each site. Dynamo would guard the length of a list, and so all of them."""


_sites: list[_Site] = []
# These keep their kernels alive, since no guard knows of them.
_derived_sites: dict[Derived, int] = {}
_result_outlines = _ResultOutlines()


def call(
    owner: Launchable, instance: Any, a: Any, b: Any, /, *args: Any, out: Any = None, **kwargs: Any
) -> Any:
    """`instance` is what `owner` is a method of, if it is not yet bound."""
    binding = [owner, instance]  # noqa: F841 (read by `_add_site`)
    outline: list[Any] = []
    out_outline: list[Any] = []
    leaves: list[Any] = []
    given: list[Any] = []
    take_apart((a, b, args, kwargs), outline, leaves)
    take_apart(out, out_outline, given)
    comptime(_add_site)
    site = _newest_site()
    results = _add_to_graph(site, leaves, given)
    return put_together(iter(getattr(_result_outlines, f"site{site}")), iter(results))


def _add_site(context: Any) -> None:
    """Runs while Dynamo compiles `call`, and reads its variables."""

    def constants(name: str) -> list[Any]:
        # `assume_constant_result` would do, but takes arbitrary objects only from PyTorch 2.13 on.
        variable = context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
        return [item.realize().guard_as_python_constant() for item in variable.items]

    owner, instance = constants("binding")
    owner = owner if instance is None else owner.__get__(instance, type(instance))
    _sites.append(_Site(weakref.ref(owner), constants("outline"), constants("out_outline")))


def _newest_site() -> int:
    return len(_sites) - 1


def _set_results(index: int, results: Structure) -> None:
    outline: list[Any] = []
    take_apart(results.unflatten([0] * len(results.paths)), outline, [])
    _sites[index].results = results
    vars(_result_outlines).setdefault(f"site{index}", tuple(outline))


def _add_to_graph(index: int, leaves: list[Any], out_leaves: list[Any]) -> list[Any]:
    """Runs on fake tensors, whose sizes may be symbolic, as may the numbers."""
    site = _sites[index]
    owner: Any = site.owner()
    leaves = _specialize_constants(site, leaves)
    inputs = owner._inputs(*site.unpack(list(map(_example, leaves))))
    examples = inputs.map(_with_example_sizes)
    trace, graph, example_sizes = next(owner._matches(examples))
    _set_results(index, trace.results)
    out = put_together(iter(site.out), iter(out_leaves))
    given = flatten_out(out, trace.results)
    derivative = None
    if needs_gradient((*inputs.leaves, *given)):
        derivative, _ = owner._autograd.prepare(examples, out)
    for parameter, leaf in zip(trace.named_results, given, strict=True):
        if leaf is not None:
            check_result(parameter, _with_example_sizes(leaf), example_sizes)

    size = partial(_evaluate, sizes=_symbolic_sizes(graph, inputs))
    launch = partial(_add_launch, index, trace, size, inputs.a.owner, leaves, given)
    if derivative is None:
        return launch()
    runtime = Runtime(size, partial(_add_derived_launch, size))
    return record(derivative, runtime, launch, _operands(site, inputs, leaves))


def _add_launch(
    site: int, trace: Trace, size: Size, like: Any, leaves: Sequence[Any], given: Sequence[Leaf]
) -> list[Any]:
    results = []
    for position, (parameter, leaf) in enumerate(zip(trace.named_results, given, strict=True)):
        allocate = like.new_zeros if position in trace.scattered else like.new_empty
        shape, dtype = list(map(size, parameter.spec.shape)), TORCH_DTYPES[parameter.spec.dtype]
        results.append(leaf.owner if isinstance(leaf, Tensor) else allocate(shape, dtype=dtype))
    torch.ops.evt.launch(site, *_sort_leaves(leaves), results)
    return results


def _add_derived_launch(size: Size, kernel: Derived, leaves: Sequence[Any]) -> list[Any]:
    """A kernel that only training has, on a, b and its arguments."""
    if kernel not in _derived_sites:
        outline: list[Any] = []
        take_apart((0, 0, [0] * (len(leaves) - 2), {}), outline, [])
        _sites.append(_Site(weakref.ref(kernel), outline, ()))
        _sites[-1].results = kernel.trace.results
        _derived_sites[kernel] = len(_sites) - 1
    given = [None] * len(kernel.graph.results)
    return _add_launch(_derived_sites[kernel], kernel.trace, size, leaves[0], leaves, given)


def _operands(site: _Site, inputs: Inputs, leaves: Sequence[Any]) -> list[Any]:
    """a, b and the arguments, with the symbolic numbers for which `inputs` has examples."""
    operands = [leaf.owner if isinstance(leaf, Tensor) else leaf for leaf in inputs.leaves]
    owner: Any = site.owner()
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool):
            examples, mark = list(map(_example, leaves)), float(position)
            examples[position] = mark
            marked = owner._inputs(*site.unpack(examples)).leaves
            found = [place for place, x in enumerate(marked) if x is mark]
            if not found:
                raise ArgumentError(
                    "a number that changes between calls goes through an adapter, so the backward "
                    "pass cannot follow it under `torch.compile`; pass it as a 0-d tensor"
                )
            operands = [leaf if place in found else x for place, x in enumerate(operands)]
    return operands


def _launch(
    site: int,
    kinds: str,
    tensors: Sequence[torch.Tensor],
    integers: Sequence[int],
    floats: Sequence[float],
    results: Sequence[torch.Tensor],
) -> None:
    tensor, integer, number = iter(tensors), iter(integers), iter(floats)
    readers: dict[str, Callable[[], Any]] = {
        "t": lambda: next(tensor),
        "i": lambda: next(integer),
        "b": lambda: bool(next(integer)),
        "f": lambda: next(number),
        "h": lambda: next(tensor).item(),
    }
    a, b, args, kwargs = _sites[site].unpack([readers[kind]() for kind in kinds])
    owner: Any = _sites[site].owner()
    owner(a, b, *args, out=_sites[site].results.unflatten(results), **kwargs)


def _sort_leaves(leaves: Sequence[Any]) -> tuple[str, list[Any], list[Any], list[float]]:
    """Into the lists that an op can take, with a letter for each leaf that says where it went."""
    kinds, tensors, integers, floats = "", [], [], []
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            kinds += "t"
            tensors.append(leaf)
        elif isinstance(leaf, torch.SymFloat):
            # As an op's `float` it would be compiled in, and each new value compiled anew.
            kinds += "h"
            tensors.append(torch.ones((), dtype=torch.float64, device="cpu") * leaf)
        elif isinstance(leaf, float):
            kinds += "f"
            floats.append(leaf)
        elif isinstance(leaf, bool | torch.SymBool):
            kinds += "b"
            integers.append(int(bool(leaf)))
        else:
            kinds += "i"
            integers.append(leaf)
    return kinds, tensors, integers, floats


def _specialize_constants(site: _Site, leaves: Sequence[Any]) -> list[Any]:
    """Have Dynamo compile again when a symbolic number in a `Constexpr` place changes."""
    owner: Any = site.owner()
    leaves, examples = list(leaves), list(map(_example, leaves))

    def structure(values: Sequence[Any]) -> object:
        return owner._signature.bind(*site.unpack(values)[2:]).structure

    for position, leaf in enumerate(leaves):
        if isinstance(leaf, torch.SymInt | torch.SymFloat):
            changed = examples.copy()
            changed[position] = int(not examples[position])
            if structure(changed) != structure(examples):
                leaves[position] = int(leaf) if isinstance(leaf, torch.SymInt) else float(leaf)
    return leaves


def _example(value: Any) -> Any:
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    if value.node.hint is None:
        raise ArgumentError(
            "a size or number of this call depends on a tensor's data, so there is no example to "
            "trace with; make the call outside `torch.compile`"
        )
    return value.node.hint


def _with_example_sizes(leaf: Leaf) -> Leaf:
    if not isinstance(leaf, Tensor):
        return leaf
    shape, strides = tuple(map(_example, leaf.shape)), tuple(map(_example, leaf.strides))
    return replace(leaf, shape=shape, strides=strides)


def _symbolic_sizes(graph: Graph, inputs: Inputs) -> Mapping[str, Any]:
    """Also has Dynamo compile again for sizes at which the function may trace otherwise."""
    shapes = [None if leaf is None else shape_of(leaf) for leaf in inputs.arguments]
    sizes = solve_sizes(graph, shape_of(inputs.a), shape_of(inputs.b), shapes)
    for guard in graph.guards:
        left, right = _evaluate(guard.left, sizes), _evaluate(guard.right, sizes)
        if guard.relation == "%":
            torch._check(left % right == 0)
        else:
            torch._check(left == right if guard.relation == "==" else left >= right)
    for parameter, shape in zip(graph.arguments, shapes, strict=True):
        if shape is not None and not parameter.spec.flexible:
            for size, dim in zip(shape, parameter.spec.shape, strict=True):
                torch._check(size == _evaluate(dim, sizes))
    return sizes


def _evaluate(dim: Dim, sizes: Mapping[str, Any]) -> Any:
    """`Dim.evaluate` for symbolic integers, which do not mix with fractions."""
    numerator, denominator = (
        sum(
            math.prod((sizes[name] for name, power in term for _ in range(power)), start=int(scale))
            for term, scale in whole.terms
        )
        for whole in dim.fraction()
    )
    return numerator // denominator


torch.compiler.assume_constant_result(_newest_site)
torch.compiler.allow_in_graph(_add_to_graph)
torch.library.custom_op("evt::launch", _launch, mutates_args=("results",)).register_fake(
    lambda *arguments: None
)
