"""A call that `torch.autograd` records."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from evt.call.executable import Executable
from evt.call.inputs import Inputs, dtype_of, owners_of
from evt.call.trace import Trace
from evt.compiler.derivative import Keeping, is_keeping_faster
from evt.ir.dtypes import bf16
from evt.ir.errors import ArgumentError, TraceError
from evt.torch import chunks, modes, op, small_kernels
from evt.torch.fast_path import Recorder
from evt.torch.products import Like
from evt.torch.training import Record, Size, Training, training_of, without_depth

_WORTH_A_KERNEL = 1 << 24  # Elements of a gradient that is to be scaled.


class _Plan(NamedTuple):
    """All that is the same for calls that differ only in addresses and numbers."""

    executable: Executable
    training: Training
    size: Size
    is_chunked: bool
    loss: int | None  # The result whose gradients the forward pass computes.
    # For each operand:
    likes: Sequence[Like | None]  # None if it is no tensor.
    wanted: Sequence[Like | None]  # None if it needs no gradient.
    is_saved: Sequence[bool]


def is_recorded(values: Sequence[Any]) -> bool:
    return any(map(_is_differentiated, values))


def record(trace: Trace, inputs: Inputs, out: Any, size: Size) -> tuple[list[Any], Recorder]:
    """The results of a call with their gradient, and what gave them.

    Raises before any launch if there is no gradient.
    """
    _check(trace, inputs, out)
    values, first = owners_of(inputs.leaves), len(inputs.operands)
    # The backward pass needs the old values of what is about to be updated.
    updated = {first + update.argument for update in trace.updates}
    kept = [x.clone() if j in updated and x is not None else x for j, x in enumerate(values)]
    recorder = partial(_Call.apply, _plan(trace.executable, inputs.device, kept, size))
    results = list(recorder(*kept))
    trace.write_back(values[first:], (), results)
    return results, recorder


def _plan(executable: Executable, device: int | None, values: Sequence[Any], size: Size) -> _Plan:
    needs = [*map(_is_differentiated, values)]
    training, is_chunked, loss = _choose(executable, device, needs, size)
    likes = [Like.of(x) if isinstance(x, torch.Tensor) else None for x in values]
    wanted = [like if need else None for like, need in zip(likes, needs, strict=True)]

    (backward, _, multiplies), first = training.derivative.complete, training.first_argument
    needs_a, *needs_b = needs[: training.matrices]
    is_read = [multiplies or any(needs_b), *[multiplies or needs_a] * len(needs_b)]
    is_read += [True] * (first - len(is_read))  # What the variants add, such as offsets.
    is_read += (j in backward.arguments for j in range(len(values) - first))
    is_saved = [bool(x) and (y or is_chunked) for x, y in zip(likes, is_read, strict=True)]
    return _Plan(executable, training, size, is_chunked, loss, likes, wanted, is_saved)


def _choose(
    executable: Executable, device: int | None, needs: list[bool], size: Size
) -> tuple[Training, bool, int | None]:
    """A plan's `training`, `is_chunked` and `loss`."""
    training = training_of(executable, device, needs, Keeping.NEVER)
    product = executable.graph.product
    # An exported program has no backward pass to prepare for.
    if executable.traced.options.recompute or torch.compiler.is_exporting():
        return training, False, None
    if (own := training.derivative.chunks) and own.loss is not None:
        return training, True, own.loss
    if own and training.derivative.complete.multiplies:
        return training, chunks.has_several(size(product.l * product.m), size(product.n)), None
    if is_keeping_faster(product, size(product.k)):
        training = training_of(executable, device, needs, Keeping.BESIDE_A_TILE)
    return training, False, None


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
        elif trace.graph.product.decodes:
            obstacle = "weights that are narrower than a give no gradient; widen them"
        elif dtype_of(leaf).size == 1:
            obstacle = f"a tensor of {dtype_of(leaf)} has no gradient; pass it as bf16 or f16"
        elif name in inputs.weights and dtype_of(leaf) is not bf16 and _is_traced_by_group(trace):
            obstacle = "a tracer has the gradient of grouped weights only in bf16; use that"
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


def _is_traced_by_group(trace: Trace) -> bool:
    return trace.executable.graph.product.grouped and modes.is_traced()


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, plan: _Plan, *operands: Any) -> tuple[Any, ...]:
        derivative, ctx.ahead = plan.training.derivative, None
        saved: Sequence[Any] = ()
        if plan.loss is not None:
            needs = ctx.needs_input_grad[1:]
            one = {plan.loss: operands[0].new_ones((), dtype=torch.float32)}
            results, ctx.ahead = chunks.call_with_gradients(plan.executable, operands, needs, one)
        elif derivative.saved and not plan.is_chunked:
            results, saved = plan.training.forward(operands, plan.size)
        else:
            results = op.launch(plan.executable, operands)

        pairs = zip(operands, plan.is_saved, strict=True)
        ctx.save_for_backward(*[x if is_saved else None for x, is_saved in pairs], *saved)
        ctx.likes = [like or x for like, x in zip(plan.likes, operands, strict=True)]
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        if len(derivative.results) < len(results):
            constant = (x for j, x in enumerate(results) if j not in derivative.results)
            ctx.mark_non_differentiable(*constant)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        executable, training, size, is_chunked, loss, _, wanted, _ = ctx.plan
        if torch.is_grad_enabled():
            raise ArgumentError(
                f"`{executable.traced.name}` has no second derivative, so its backward pass "
                "cannot run with `create_graph=True`; write this layer in PyTorch for that"
            )
        given = {j: cotangents[j] for j in training.derivative.results if cotangents[j] is not None}

        def restored(gradients: Iterator[Any]) -> tuple[Any, ...]:
            return None, *(like and like.turned(next(gradients)) for like in wanted)

        ahead, ctx.ahead = ctx.ahead, None  # They are scaled in place, and so serve once.
        if ahead and given.keys() == {loss}:
            return restored(_scaled(x, given[loss]) for x in ahead)
        del ahead

        tensors = ctx.saved_tensors
        operands = [like if x is None else x for like, x in zip(ctx.likes, tensors, strict=False)]
        if is_chunked:
            needs = ctx.needs_input_grad[1:]
            return restored(iter(chunks.call_with_gradients(executable, operands, needs, given)[1]))
        record = Record(operands, wanted, tensors[len(operands) :], size)
        return None, *training.backward(record, given)


def _scaled(gradient: Any, factor: Any) -> Any:
    """A copy of b's may be larger than all else. Inductor does without one by itself."""
    if modes.is_traced():
        return gradient * factor
    is_large = gradient.ndim == 2 and gradient.numel() >= _WORTH_A_KERNEL
    if not is_large or (gradient.dtype, factor.dtype) != (torch.bfloat16, torch.float32):
        return gradient.mul_(factor)
    # With these two types, PyTorch's own takes three times as long.
    nothing = without_depth([gradient, gradient])
    return op.launch(small_kernels.scaling(), (*nothing, gradient, factor), [gradient])[0]
