"""A call under PyTorch's tracers: the graph allocates the results, and a custom op fills them.

Dynamo follows only `call`. What an op cannot take, such as the epilogue and the nesting of its
arguments, is kept in a *site*, which the op names. When the graph runs, the op makes an ordinary
call with `out=`, so it checks all that an eager call checks.
"""

import hashlib
import math
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch.utils._python_dispatch import _disable_current_modes

from evt.api.derived import Derivative, Derived
from evt.api.inputs import Inputs, Leaf, shape_of
from evt.api.launchable import Fresh, Launchable, Match, needs_gradient
from evt.api.layouts import check_result
from evt.api.stages import Trace
from evt.api.write_back import write_back
from evt.frontend.arguments.call import flatten_out
from evt.frontend.arguments.structure import Structure
from evt.frontend.arguments.tensors import Tensor
from evt.ir.binding import solve_sizes
from evt.ir.dims import Dim
from evt.ir.errors import ArgumentError, TraceError
from evt.ir.graph import Graph
from evt.ir.printer import format_graph
from evt.runtime.frameworks.torch import TORCH_DTYPES
from evt.torch.autograd import Runtime, Size, learned_error, record
from evt.torch.modes import autocast, check_autocast, is_recorded
from evt.torch.no_gradient import refuse_gradient
from evt.torch.outline import put_together, take_apart


@dataclass
class _Site:
    # Weak where Dynamo's guards stop the graph from running once the epilogue is gone.
    owner: Callable[[], Any]
    inputs: Sequence[Any]  # The outline of (a, b, args, kwargs).
    out: Sequence[Any]
    # Whether the graph is handed to the user. It then keeps the trace that it was made with.
    is_exported: bool = False
    # The site whose trace a backward pass was derived from, if that pass relies on this launch.
    origin: "_Site | None" = None
    # What the graph was made with. It holds the function's `self`, so it is as weak as `owner`.
    trace: Callable[[], Trace | None] = lambda: None
    results: Structure = field(init=False)
    fresh: frozenset[int] = frozenset()  # The results that the graph allocates.
    name: str = ""  # By which the op finds this site.

    def unpack(self, leaves: Sequence[Any]) -> Any:
        return put_together(iter(self.inputs), iter(leaves))


class _ResultOutlines:
    """An attribute for each site. Dynamo would guard the length of a list, and so all of them."""


_sites: list[_Site] = []
_named_sites: dict[str, _Site] = {}
_derived_sites: dict[tuple[Derived, int], _Site] = {}
_result_outlines = _ResultOutlines()


def call(
    owner: Launchable, instance: Any, a: Any, b: Any, /, *args: Any, out: Any = None, **kwargs: Any
) -> Any:
    """`instance` is what `owner` is a method of, if it is not yet bound."""
    if owner._follows_autocast and out is None:
        a, b = autocast(a), autocast(b)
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


def call_as_op(
    owner: Launchable, a: Any, b: Any, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any
) -> Any:
    """`call` for the tracers that run Python as it is, and see only PyTorch's ops."""
    if owner._follows_autocast and out is None:
        a, b = autocast(a), autocast(b)
    outline: list[Any] = []
    out_outline: list[Any] = []
    leaves: list[Any] = []
    given: list[Any] = []
    take_apart((a, b, args, kwargs), outline, leaves)
    take_apart(out, out_outline, given)
    is_exported = is_recorded()
    site = _Site(_hold(owner, is_exported), outline, out_outline, is_exported)
    _sites.append(site)
    results = _add_to_graph(_newest_site(), leaves, given)
    return site.results.unflatten(results)


def _hold(value: object, is_kept_alive: bool) -> Callable[[], Any]:
    return (lambda: value) if is_kept_alive else weakref.ref(value)


def _add_site(context: Any) -> None:
    """Runs while Dynamo compiles `call`, and reads its variables."""

    def constants(name: str) -> list[Any]:
        # `assume_constant_result` would do, but takes arbitrary objects only from PyTorch 2.13 on.
        variable = context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
        return [item.realize().guard_as_python_constant() for item in variable.items]

    owner, instance = constants("binding")
    owner = owner if instance is None else owner.__get__(instance, type(instance))
    is_exported = torch.compiler.is_exporting()
    outlines = constants("outline"), constants("out_outline")
    _sites.append(_Site(_hold(owner, is_exported), *outlines, is_exported))


def _newest_site() -> int:
    return len(_sites) - 1


def _set_trace(index: int, trace: Trace) -> None:
    site = _sites[index]
    if site.trace() is trace:
        return
    outline: list[Any] = []
    take_apart(trace.results.unflatten([0] * len(trace.results.paths)), outline, [])
    vars(_result_outlines).setdefault(f"site{index}", tuple(outline))
    site.trace, site.results = _hold(trace, site.is_exported), trace.results
    # An index alone would name some other site in another process. Inductor's cache needs the same
    # name in each run of a program, and a saved graph one that no other process has.
    site.name = f"{trace.name}:{index}:{uuid.uuid4().hex if site.is_exported else _digest(trace)}"
    _named_sites[site.name] = site


def _digest(trace: Trace) -> str:
    return hashlib.sha256(format_graph(trace.graph).encode()).hexdigest()[:32]


def _add_to_graph(index: int, leaves: list[Any], out_leaves: list[Any]) -> list[Any]:
    """Runs on fake tensors, whose sizes may be symbolic, as may the numbers."""
    site = _sites[index]
    owner: Any = site.owner()
    leaves = _specialize_constants(site, leaves)
    inputs = owner._inputs(*site.unpack(list(map(_example, leaves))))
    examples = inputs.map(_with_example_sizes)
    out = put_together(iter(site.out), iter(out_leaves))
    if owner._follows_autocast and out is None:
        check_autocast(inputs)
    derivative, is_needed = None, needs_gradient(inputs.leaves)
    with _disable_current_modes():  # The tensors that the function closes over are real.
        if is_needed:
            derivative, match = owner._autograd.prepare(examples, out)
        else:
            match = next(owner._matches(examples))
    trace, graph, example_sizes = match
    if error := learned_error(trace):
        raise error
    _set_trace(index, trace)
    given = flatten_out(out, trace.results)
    if needs_gradient(given):
        owner._autograd.prepare(examples, out)  # It says why not.
    for parameter, leaf in zip(trace.named_results, given, strict=True):
        if leaf is not None:
            check_result(parameter, _with_example_sizes(leaf), example_sizes)

    size = partial(_evaluate, sizes=_symbolic_sizes(graph, inputs))
    launch = partial(_add_launch, site, trace, size, inputs.a.owner, leaves, given)
    if derivative is None:
        results = launch()
        write_back(trace, [getattr(x, "owner", None) for x in inputs.arguments], given, results)
        return results
    site.origin = site
    runtime = Runtime(size, partial(_add_derived_launch, index, derivative, size))
    return record(derivative, runtime, launch, _operands(site, inputs, leaves))


def _add_launch(
    site: _Site, trace: Trace, size: Size, like: Any, leaves: Sequence[Any], given: Sequence[Leaf]
) -> list[Any]:
    results = []
    for parameter, leaf in zip(trace.named_results, given, strict=True):
        shape, dtype = list(map(size, parameter.spec.shape)), TORCH_DTYPES[parameter.spec.dtype]
        results.append(
            leaf.owner if isinstance(leaf, Tensor) else like.new_empty(shape, dtype=dtype)
        )
    site.fresh = frozenset(position for position, leaf in enumerate(given) if leaf is None)
    torch.ops.evt.launch(site.name, *_sort_leaves(leaves), results)
    return results


def _add_derived_launch(
    index: int, derivative: Derivative, size: Size, kernel: Derived, leaves: Sequence[Any]
) -> list[Any]:
    """A kernel that only the training of site `index` has, on a, b and its arguments."""
    if (kernel, index) not in _derived_sites:
        outline: list[Any] = []
        take_apart((0, 0, [0] * (len(leaves) - 2), {}), outline, [])
        site = _Site(lambda: kernel, outline, (), _sites[index].is_exported)
        if derivative.saved and kernel is derivative.forward:
            site.origin = _sites[index]
        _sites.append(site)
        _set_trace(_newest_site(), kernel.trace)
        _derived_sites[kernel, index] = site
    given = [None] * len(kernel.graph.results)
    return _add_launch(_derived_sites[kernel, index], kernel.trace, size, leaves[0], leaves, given)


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
    name: str,
    kinds: str,
    tensors: Sequence[torch.Tensor],
    integers: Sequence[int],
    floats: Sequence[float],
    results: Sequence[torch.Tensor],
) -> None:
    site = _named_sites.get(name)
    if site is None or (owner := site.owner()) is None:
        raise ArgumentError(
            f"this graph calls the epilogue `{name.partition(':')[0]}` of another process, which "
            "a saved graph cannot hold; trace or export the model again in this process"
        )
    tensor, integer, number = iter(tensors), iter(integers), iter(floats)
    readers: dict[str, Callable[[], Any]] = {
        "t": lambda: next(tensor),
        "i": lambda: next(integer),
        "b": lambda: bool(next(integer)),
        "f": lambda: next(number),
        "h": lambda: next(tensor).item(),
    }
    a, b, args, kwargs = site.unpack([readers[kind]() for kind in kinds])
    out = Fresh(site.results.unflatten(results), site.fresh)
    # Nothing else holds a graph to its trace: an ordinary call follows what the function reads.
    bound = site if site.is_exported else site.origin
    with torch.no_grad():
        if bound is not None and not _is_current(bound):
            inputs = owner._inputs(a, b, args, kwargs)
            match = _recorded_match(bound, inputs)
            if bound is site:
                owner._run(inputs, out, match)
                return
        owner(a, b, *args, out=out, **kwargs)


def _is_current(site: _Site) -> bool:
    trace = site.trace()
    return trace is not None and bool(site.owner()._is_current(trace))


def _recorded_match(site: _Site, inputs: Inputs) -> Match:
    """The site's own trace if it is exported. Otherwise a new one, which has to say the same."""
    trace = site.trace()
    if trace is not None and site.is_exported:
        return Match(trace, trace.graph, inputs.bind(trace.graph))
    if trace is not None:
        match: Match = next(site.owner()._matches(inputs._replace(structure=trace.arguments)))
        if match.trace is trace or _digest(match.trace) == _digest(trace):
            return match
    # Dynamo does not know what the function reads, and would keep its old backward pass.
    raise TraceError(
        f"`{site.name.partition(':')[0]}` reads something that has changed since `torch.compile` "
        "derived its backward pass; pass that value as an argument, or call "
        "`torch.compiler.reset()`"
    )


def _launch_for_autograd(name: str, kinds: str, tensors: Sequence[Any], *rest: Any) -> None:
    """A graph that was recorded without a backward pass may later run where one is expected."""
    with torch._C._AutoDispatchBelowAutograd():
        torch.ops.evt.launch.default(name, kinds, tensors, *rest)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        error = ArgumentError(
            f"a recorded graph has no gradient for its call of `{name.partition(':')[0]}`; "
            "train the model itself, eagerly or under `torch.compile`"
        )
        refuse_gradient(rest[-1], tensors, error)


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
    shapes = [None if leaf is None else shape_of(leaf) for leaf in inputs.leaves]
    sizes = solve_sizes(graph, shapes)
    for guard in graph.guards:
        left, right = _evaluate(guard.left, sizes), _evaluate(guard.right, sizes)
        if guard.relation == "%":
            torch._check(left % right == 0)
        else:
            torch._check(left == right if guard.relation == "==" else left >= right)
    for parameter, shape in zip(graph.inputs, shapes, strict=True):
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
_library = torch.library.Library("evt", "FRAGMENT")
_library.define(
    "launch(str site, str kinds, Tensor[] tensors, SymInt[] integers, float[] floats, "
    "Tensor(a!)[] results) -> ()",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.impl("launch", _launch, "CompositeExplicitAutograd")
_library.impl("launch", _launch_for_autograd, "Autograd")
torch.library.register_fake("evt::launch", lambda *arguments: None, lib=_library)
