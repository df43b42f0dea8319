"""A call that `torch.autograd` records."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.autograd import forward_ad

from evt.autodiff.differentiate import Term
from evt.call.executable import Executable
from evt.call.inputs import Inputs, dtype_of, owners_of
from evt.call.trace import Trace
from evt.compiler.derivative import Derivative, Gradients
from evt.compiler.lowering import Traced
from evt.ir.dims import Dim
from evt.ir.errors import ArgumentError, TraceError
from evt.ir.spec import Parameter
from evt.ir.views import View
from evt.torch import modes, op
from evt.torch.launch import TORCH_DTYPES, execute

Size = Callable[[Dim], Any]  # Gives an integer, which under a tracer may be symbolic.


class _Kernels:
    """Those that train one executable."""

    def __init__(self, own: Executable, derivative: Derivative) -> None:
        self.own, self.derivative = own, derivative
        self._derived: dict[Traced, Executable] = {}

    def launch(self, traced: Traced | None, values: Sequence[Any]) -> list[Any]:
        """One of the derivative's graphs, or for None the executable itself."""
        if traced and traced not in self._derived:
            self._derived[traced] = Executable(traced)
        executable = self._derived[traced] if traced else self.own
        return (op.add_call if modes.is_traced() else execute)(executable, values)


# By the device, and by the inputs that require grad.
_known: WeakKeyDictionary[Trace, dict[Hashable, _Kernels]] = WeakKeyDictionary()


def is_recorded(values: Sequence[Any]) -> bool:
    return any(map(_is_differentiated, values))


def record(trace: Trace, inputs: Inputs, out: Any, size: Size) -> list[Any]:
    """The results of a call, with their gradient. Raises before any launch if there is none."""
    _check(trace, inputs, out)
    values, traced = owners_of(inputs.leaves), trace.executable.traced
    first = len(inputs.operands)  # The place of the first argument.
    wanted = frozenset(
        None if j < first else j - first for j, x in enumerate(values) if _is_differentiated(x)
    )
    known, key = _known.setdefault(trace, {}), (inputs.device, wanted)
    if key not in known:
        derivative = Derivative(traced, traced.target(inputs.device), wanted)
        known[key] = _Kernels(trace.executable, derivative)

    apply: Callable[..., Sequence[Any]] = _Call.apply
    # The backward pass needs the old values of what is about to be updated.
    updated = {first + update.argument for update in trace.updates}
    kept = (x.clone() if j in updated and x is not None else x for j, x in enumerate(values))
    results = list(apply(known[key], size, *kept))
    trace.write_back(values[first:], (), results)
    return results


def _is_differentiated(x: Any) -> bool:
    if not isinstance(x, torch.Tensor):
        return False
    is_recorded = x.requires_grad and torch.is_grad_enabled()
    return is_recorded or forward_ad.unpack_dual(x).tangent is not None


def _check(trace: Trace, inputs: Inputs, out: Any) -> None:
    named: list[tuple[str, Any]] = list(inputs.named())
    needy = [(name, x) for name, x in named if _is_differentiated(getattr(x, "owner", None))]
    for name, leaf in needy:
        if forward_ad.unpack_dual(leaf.owner).tangent is not None:
            raise ArgumentError(
                f"`{name}` is a dual tensor, but evt has no forward-mode derivatives; "
                "use reverse mode, or pass its primal"
            )
    for name, leaf in needy or [("out", None)]:
        if out is not None:
            obstacle = "a call with `out=` records no gradient; drop `out=`"
        elif lacking := [x.noun for x in inputs.variants if not x.has_gradient]:
            obstacle = f"{lacking[0]} has no gradient; make calls with plain matrices"
        elif dtype_of(leaf).size == 1:
            obstacle = f"a tensor of {dtype_of(leaf)} has no gradient; pass it as bf16 or f16"
        else:
            continue
        raise ArgumentError(
            f"`{name}` requires grad, but {obstacle}, call under `torch.no_grad()`, "
            f"or pass `{name}.detach()`"
        )
    if trace.watch.switches_grad_mode:
        raise TraceError(
            f"`{trace.name}` changes PyTorch's grad mode, which a trace does not record; "
            "stop the gradient with `.detach()` instead"
        )


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, kernels: _Kernels, size: Size, *operands: Any) -> tuple[Any, ...]:
        derivative, first = kernels.derivative, len(kernels.own.graph.product.operands)
        a, matrices, arguments = operands[0], operands[:first], operands[first:]
        if derivative.saved:
            parameters = derivative.graph.arguments
            full = (_in_full(*pair, a, size) for pair in zip(parameters, arguments, strict=True))
            results = kernels.launch(derivative.forward, (*matrices, *full))
        else:
            results = kernels.launch(None, operands)
        count = len(derivative.graph.results)
        results, reductions = results[:count], results[count:]

        backward, _, multiplies = derivative.complete
        needs_a, *needs_b = ctx.needs_input_grad[2 : 2 + first]
        is_read = [multiplies or any(needs_b), *[multiplies or needs_a] * len(needs_b)]
        is_read += (position in backward.arguments for position in range(len(arguments)))
        tensors = [x if isinstance(x, torch.Tensor) else None for x in operands]
        kept = (x if read else None for x, read in zip(tensors, is_read, strict=True))
        ctx.save_for_backward(*kept, *reductions)
        ctx.operands = [_Like.of(x) if isinstance(x, torch.Tensor) else x for x in operands]
        ctx.kernels, ctx.size = kernels, size
        ctx.set_materialize_grads(False)
        constant = (x for position, x in enumerate(results) if position not in derivative.results)
        ctx.mark_non_differentiable(*constant)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        kernels, size, derivative = ctx.kernels, ctx.size, ctx.kernels.derivative
        if torch.is_grad_enabled():
            raise ArgumentError(
                f"`{kernels.own.traced.name}` has no second derivative, so its backward pass "
                "cannot run with `create_graph=True`; write this layer in PyTorch for that"
            )
        likes, saved = ctx.operands, ctx.saved_tensors
        kept = [like if x is None else x for like, x in zip(likes, saved, strict=False)]
        first = len(derivative.graph.product.operands)
        (a, *parts), arguments = kept[:first], kept[first:]
        reductions = dict(zip(derivative.saved, saved[len(likes) :], strict=True))
        given = frozenset(j for j in derivative.results if cotangents[j] is not None)
        gradients = derivative.gradients(given)
        # In one layout, since each other one, as that of a `.sum()`, would be a new kernel.
        cotangents = tuple(x.contiguous() if j in given else None for j, x in enumerate(cotangents))

        backward, parameters = gradients.backward, derivative.graph.arguments
        read = (
            *(_in_full(parameters[j], arguments[j], likes[0], size) for j in backward.arguments),
            *(cotangents[j] for j in backward.cotangents),
            *(reductions[j] for j in backward.saved),
        )
        results = _run_backward(gradients, kernels, size, a, parts, read)

        totals: dict[int | None, Any] = {}
        for term in backward.terms:
            value = (cotangents if term.is_cotangent else results)[term.position]
            value = _finished(derivative, term, value, size)
            totals[term.argument] = (
                totals[term.argument] + value if term.argument in totals else value
            )

        def gradient(position: int, like: _Like) -> Any:
            total = totals.get(None if position < first else position - first)
            if total is None:
                return like.zeros(like.shape)
            if position >= first:
                return total.sum_to_size(like.shape).to(like.dtype)
            total = total.to(like.dtype).reshape([*map(size, derivative.graph.product.full_shape)])
            totals_by_part = total.split([part.shape[-1] for part in parts], -1)
            if position:
                return _product(a.mT, totals_by_part[position - 1], like)
            pairs = zip(totals_by_part, parts, strict=True)
            return reduce(torch.add, (_product(x, part.mT, like) for x, part in pairs))

        needs = enumerate(zip(likes, ctx.needs_input_grad[2:], strict=True))
        return None, None, *(gradient(j, like) if need else None for j, (like, need) in needs)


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


def _in_full(parameter: Parameter, argument: Any, a: Any, size: Size) -> Any:
    """An argument as derived kernels take it: present, and with all its axes."""
    spec = parameter.spec
    if argument is None:
        assert spec.default is not None
        argument = torch.full((), spec.default, dtype=TORCH_DTYPES[spec.dtype], device=a.device)
    elif not spec.flexible:
        return argument
    return argument.expand([size(dim) for dim in spec.shape])


def _run_backward(
    gradients: Gradients, kernels: _Kernels, size: Size, a: Any, parts: Any, read: Sequence[Any]
) -> list[Any]:
    backward, kernel, multiplies = gradients
    if kernel is None:
        return []
    if not multiplies:
        a = torch.empty((*a.shape[:-1], 0), dtype=a.dtype, device=a.device)
        parts = [a.new_empty((*x.shape[:-2], x.shape[-1], 0), dtype=x.dtype).mT for x in parts]
    carried = [
        torch.zeros(
            [size(dim) for dim in parameter.spec.shape],
            dtype=TORCH_DTYPES[parameter.spec.dtype],
            device=a.device,
        )
        for parameter in kernel.graph.arguments[len(read) :]
    ]
    results = []
    for _ in range(backward.runs):
        results = kernels.launch(kernel, (a, *parts, *read, *carried))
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
    left, right = (x.flatten(0, -3) if x.ndim > 3 else x for x in (left, right))
    if left.ndim == right.ndim == 3 and math.prod(like.shape[:-2]) == 1:
        # The sum over the batch, as part of one deeper product.
        left, right = left.movedim(0, 1).flatten(1), right.flatten(0, 1)
    product = left @ right
    return (product.mT if like.is_transposed else product).reshape(like.shape)
