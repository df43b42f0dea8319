"""A call that `torch.autograd` records."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from evt.api.derived import Derivative, Derived, Gradients
from evt.api.inputs import Inputs, Leaf, facts
from evt.api.launchable import Launchable, Match, needs_gradient
from evt.api.memo import Memo
from evt.api.stages import Trace
from evt.api.write_back import write_back
from evt.autodiff.differentiate import Term
from evt.frontend.arguments.call import flatten_results
from evt.frontend.arguments.tensors import Tensor
from evt.ir.binding import check_guards
from evt.ir.dims import Dim
from evt.ir.errors import ArgumentError, ShapeError, TraceError
from evt.ir.spec import Parameter
from evt.ir.target import Target
from evt.ir.views import View
from evt.runtime.frameworks.torch import TORCH_DTYPES
from evt.torch.no_gradient import refuse_gradient

Size = Callable[[Dim], Any]


class Runtime(NamedTuple):
    """What differs between an eager call and one that `torch.compile` traces."""

    size: Size
    launch: Callable[[Derived, Sequence[Any]], list[Any]]  # On a, b and the arguments.


class Autograd:
    """Differentiates the calls of one epilogue or kernel."""

    def __init__(self, owner: Launchable) -> None:
        self._owner = owner
        self._derivatives: Memo[tuple[Trace, Target, Hashable], Derivative] = Memo(256)
        self._known: Memo[Hashable, tuple[Derivative, Match]] = Memo(4096)

    def call(self, inputs: Inputs, out: Any) -> Any:
        derivative, match = self.prepare(inputs, out)
        sizes = match.sizes

        def launch_own() -> list[Any]:
            return flatten_results(self._owner._run(inputs, None, match)[0])[0]

        runtime = Runtime(lambda dim: dim.evaluate(sizes), lambda kernel, given: kernel(*given))
        operands = [leaf.owner if isinstance(leaf, Tensor) else leaf for leaf in inputs.leaves]
        launch = partial(record, derivative, runtime, launch_own, operands)
        return match.trace.results.unflatten(launch_with_learned(match.trace, launch, None))

    def prepare(self, inputs: Inputs, out: Any) -> tuple[Derivative, Match]:
        """A call's derivative, and the trace that it is of. Raises if it has no gradient."""
        _check_call(inputs, out)
        positions = (None, None, *range(len(inputs.arguments)))
        leaves = zip(positions, inputs.leaves, strict=True)
        wanted = frozenset(position for position, leaf in leaves if needs_gradient([leaf]))

        key = inputs.structure, facts(inputs.leaves), wanted
        known = self._known.get(key)
        if known is not None and self._owner._is_current(known[0].trace):
            return known
        match, target = self._match(inputs)
        trace = match.trace
        _check_function(trace)
        derivative = self._derivatives.obtain(
            (trace, target, wanted), lambda: Derivative(trace, target, wanted)
        )
        return self._known.remember(key, (derivative, match))

    def _match(self, inputs: Inputs) -> tuple[Match, Target]:
        """The trace and the target of a call without gradients, which need not be built."""
        misfit: ShapeError | None = None
        device: Any = getattr(inputs.a, "device", None)
        for match in self._owner._matches(inputs):
            out = [None] * len(match.graph.results)
            lowered = self._owner._program(match, inputs, out, device).lowered
            try:
                check_guards(lowered.graph.guards, match.sizes)
            except ShapeError as error:
                misfit = error
            else:
                return match, lowered.target
        assert misfit is not None
        raise misfit


def record(
    derivative: Derivative,
    runtime: Runtime,
    launch_own: Callable[[], list[Any]],
    operands: Sequence[Any],
) -> list[Any]:
    """The results for a, b and the arguments. `launch_own` makes the call without gradients."""
    apply: Callable[..., Sequence[Any]] = _Call.apply
    # The backward pass needs the old values of what is about to be updated.
    updated = {2 + update.argument for update in derivative.trace.updates}
    kept = (x.clone() if j in updated and x is not None else x for j, x in enumerate(operands))
    results = list(apply(derivative, runtime, launch_own, *kept))
    write_back(derivative.trace, operands[2:], (), results)
    return results


def launch_with_learned(trace: Trace, launch: Callable[[], list[Any]], out: Any) -> list[Any]:
    """Launch so that a constant that requires grad does not silently go without."""
    error = learned_error(trace)
    if error is not None and out is not None:
        raise error
    results = launch()
    if error is not None:
        refuse_gradient(results, [tensor for tensor, _ in trace.watch.learned], error)
    return results


def learned_error(trace: Trace) -> TraceError | None:
    """What to raise if autograd now expects a gradient for one of the trace's constants."""
    lines = [line for tensor, line in trace.watch.learned if tensor.requires_grad]
    if not (lines and torch.is_grad_enabled()):
        return None
    return TraceError(
        f"this tensor requires grad, but was not passed to `{trace.name}`, so it is a constant "
        "and gets no gradient; pass it as an argument, or use its `.detach()`",
        lines[0],
    )


def _check_call(inputs: Inputs, out: Any) -> None:
    for name, leaf in inputs.named():
        if isinstance(leaf, Tensor) and forward_ad.unpack_dual(leaf.owner).tangent is not None:
            raise ArgumentError(
                f"`{name}` is a dual tensor, but evt has no forward-mode derivatives; "
                "use reverse mode, or pass its primal"
            )
    needy = [(name, leaf) for name, leaf in inputs.named() if needs_gradient([leaf])]
    for name, leaf in needy or [("out", None)]:
        if obstacle := _obstacle(inputs, leaf, out):
            raise ArgumentError(
                f"`{name}` requires grad, but {obstacle}, call under `torch.no_grad()`, "
                f"or pass `{name}.detach()`"
            )


def _obstacle(inputs: Inputs, leaf: Leaf, out: Any) -> str | None:
    if out is not None:
        return "a call with `out=` records no gradient; drop `out=`"
    if inputs.offsets is not None:
        return "a grouped product has no gradient; make one call for each group"
    if isinstance(leaf, Tensor) and leaf.dtype.size == 1:
        return f"a tensor of {leaf.dtype} has no gradient; pass it as bf16 or f16"
    return None


def _check_function(trace: Trace) -> None:
    if trace.watch.switches_grad_mode:
        raise TraceError(
            f"`{trace.name}` changes PyTorch's grad mode, which a trace does not record; "
            "stop the gradient with `.detach()` instead"
        )


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any,
        derivative: Derivative,
        runtime: Runtime,
        launch_own: Callable[[], list[Any]],
        *operands: Any,
    ) -> tuple[Any, ...]:
        a, b, *arguments = operands
        if derivative.saved:
            parameters = derivative.graph.arguments
            full = (_in_full(*pair, a, runtime) for pair in zip(parameters, arguments, strict=True))
            results = runtime.launch(derivative.forward, (a, b, *full))
        else:
            results = launch_own()
        count = len(derivative.graph.results)
        results, reductions = results[:count], results[count:]

        backward, _, multiplies = derivative.complete
        needs_a, needs_b = ctx.needs_input_grad[3:5]
        is_read = [multiplies or needs_b, multiplies or needs_a]
        is_read += (position in backward.arguments for position in range(len(arguments)))
        tensors = [x if isinstance(x, torch.Tensor) else None for x in operands]
        kept = (x if read else None for x, read in zip(tensors, is_read, strict=True))
        ctx.save_for_backward(*kept, *reductions)
        ctx.operands = [_Like.of(x) if isinstance(x, torch.Tensor) else x for x in operands]
        ctx.derivative, ctx.runtime = derivative, runtime
        ctx.set_materialize_grads(False)
        constant = (x for position, x in enumerate(results) if position not in derivative.results)
        ctx.mark_non_differentiable(*constant)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        derivative: Derivative = ctx.derivative
        if torch.is_grad_enabled():
            raise ArgumentError(
                f"`{derivative.trace.name}` has no second derivative, so its backward pass cannot "
                "run with `create_graph=True`; write this layer in PyTorch for that"
            )
        likes, saved = ctx.operands, ctx.saved_tensors
        a, b, *arguments = (like if x is None else x for like, x in zip(likes, saved, strict=False))
        reductions = dict(zip(derivative.saved, saved[len(likes) :], strict=True))
        given = frozenset(j for j in derivative.results if cotangents[j] is not None)
        gradients = derivative.gradients(given)
        # In one layout, since each other one, as that of a `.sum()`, would be a new kernel.
        cotangents = tuple(x.contiguous() if j in given else None for j, x in enumerate(cotangents))

        backward, runtime, parameters = gradients.backward, ctx.runtime, derivative.graph.arguments
        read = (
            *(_in_full(parameters[j], arguments[j], likes[0], runtime) for j in backward.arguments),
            *(cotangents[j] for j in backward.cotangents),
            *(reductions[j] for j in backward.saved),
        )
        results = _run_backward(gradients, runtime, a, b, read)

        totals: dict[int | None, Any] = {}
        for term in backward.terms:
            value = (cotangents if term.is_cotangent else results)[term.position]
            value = _finished(derivative, term, value, runtime.size)
            totals[term.argument] = (
                totals[term.argument] + value if term.argument in totals else value
            )

        def gradient(position: int, like: _Like) -> Any:
            total = totals.get(None if position < 2 else position - 2)
            if total is None:
                return like.zeros(like.shape)
            if position >= 2:
                return total.sum_to_size(like.shape).to(like.dtype)
            total = total.to(like.dtype)
            return _product(total, b.mT, like) if position == 0 else _product(a.mT, total, like)

        needs = enumerate(zip(likes, ctx.needs_input_grad[3:], strict=True))
        return None, None, None, *(gradient(j, like) if need else None for j, (like, need) in needs)


class _Like(NamedTuple):
    """What the backward pass has to know of a tensor, without keeping it alive."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    is_transposed: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Like":
        is_transposed = tensor.ndim > 1 and bool(tensor.stride(-1) != 1)
        return cls(tensor.shape, tensor.dtype, tensor.device, is_transposed)

    def zeros(self, shape: Sequence[int]) -> torch.Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)


def _in_full(parameter: Parameter, argument: Any, a: Any, runtime: Runtime) -> Any:
    """An argument as derived kernels take it: present, and with all its axes."""
    spec = parameter.spec
    if argument is None:
        assert spec.default is not None
        argument = torch.full((), spec.default, dtype=TORCH_DTYPES[spec.dtype], device=a.device)
    elif not spec.flexible:
        return argument
    return argument.expand([runtime.size(dim) for dim in spec.shape])


def _run_backward(
    gradients: Gradients, runtime: Runtime, a: Any, b: Any, read: Sequence[Any]
) -> list[Any]:
    backward, kernel, multiplies = gradients
    if kernel is None:
        return []
    if not multiplies:
        a, b = (
            torch.empty((*x.shape[:-2], x.shape[axis], 0), dtype=x.dtype, device=x.device)
            for x, axis in ((a, -2), (b, -1))
        )
        b = b.mT
    carried = [
        torch.zeros(
            [runtime.size(dim) for dim in parameter.spec.shape],
            dtype=TORCH_DTYPES[parameter.spec.dtype],
            device=a.device,
        )
        for parameter in kernel.graph.arguments[len(read) :]
    ]
    results = []
    for _ in range(backward.runs):
        results = runtime.launch(kernel, (a, b, *read, *carried))
        carried = results[len(results) - len(carried) :]
    return results


def _finished(derivative: Derivative, term: Term, value: Any, size: Size) -> Any:
    """A term, in the shape of its argument."""
    if term.scatter is None:
        return value
    assert term.argument is not None
    shape = [size(dim) for dim in derivative.graph.arguments[term.argument].spec.shape]
    total = value.new_zeros(math.prod(shape))
    if total.numel() and value.numel():
        # Out of bounds the term is zero, so any place will do. Unlike `index_add_`, this gives the
        # same bits on every run.
        places = _places(term.scatter, value, size).clamp(0, total.numel() - 1)
        total.index_put_((places.flatten(),), value.flatten(), accumulate=True)
    return total.view(shape)


def _places(view: View, value: Any, size: Size) -> Any:
    """The view's one coordinate, for each element of `value`."""
    coordinates = {
        axis.name: torch.arange(extent, device=value.device).view(-1, *[1] * (value.ndim - 1 - j))
        for j, (axis, extent) in enumerate(zip(view.axes, value.shape, strict=True))
    }
    places = view.coordinates[0].compute(lambda axis: coordinates[axis.name], size)
    return (value.new_zeros((), dtype=torch.int64) + places).expand(value.shape)


def _product(left: Any, right: Any, like: _Like) -> Any:
    """`left @ right` in the shape and memory order of `like`, which spares autograd a copy."""
    if like.is_transposed:
        left, right = right.mT, left.mT
    if left.ndim == right.ndim == 3 and (len(like.shape) == 2 or like.shape[0] == 1):
        # The sum over the batch, as part of one deeper product.
        left, right = left.movedim(0, 1).flatten(1), right.flatten(0, 1)
    product = left @ right
    return (product.mT if like.is_transposed else product).expand(like.shape)
