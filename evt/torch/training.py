"""The launches of a forward and a backward pass."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from evt.autodiff.differentiate import Term, overwritable
from evt.call.executable import Executable
from evt.compiler.derivative import Derivative, Gradients, Keeping
from evt.compiler.lowering import Traced
from evt.ir.dims import Dim
from evt.ir.index import Index
from evt.ir.spec import Parameter
from evt.ir.views import View
from evt.torch import internals, op
from evt.torch.launch import TORCH_DTYPES
from evt.torch.products import Like, Products, has_shape, shaped

Size = Callable[[Dim], Any]  # Gives an integer, which under a tracer may be symbolic.


class Record(NamedTuple):
    """What a forward pass leaves to its backward pass."""

    operands: Sequence[Any]  # A `Like` will do for a tensor that is not read.
    likes: Sequence[Any]  # None for those that need no gradient.
    saved: Sequence[Any]
    size: Size


class Training:
    """The kernels of one derivative."""

    def __init__(self, derivative: Derivative) -> None:
        self.derivative, self.first_argument = derivative, len(derivative.graph.product.operands)
        self.matrices = len(derivative.graph.product.matrices)
        self._products = Products(derivative.graph.product)
        self._product_shape = derivative.graph.product.full_shape
        self._executables: dict[Traced, Executable] = {}

    @cached_property
    def of_chunk(self) -> "Training":
        assert self.derivative.chunks
        return Training(self.derivative.chunks.derivative)

    def launch(self, traced: Traced, values: Sequence[Any], out: Sequence[Any] = ()) -> list[Any]:
        if traced not in self._executables:
            self._executables[traced] = Executable(traced)
        return op.launch(self._executables[traced], values, out)

    def forward(self, operands: Sequence[Any], size: Size) -> tuple[list[Any], list[Any]]:
        """The results, and what is saved."""
        graph, first = self.derivative.graph, self.first_argument
        pairs = zip(graph.arguments, operands[first:], strict=True)
        full = [_in_full(parameter, x, operands[0], size) for parameter, x in pairs]
        results = self.launch(self.derivative.forward, (*operands[:first], *full))
        return results[: len(graph.results)], results[len(graph.results) :]

    def backward(
        self, record: Record, cotangents: Mapping[int, Any], totals: Sequence[Any] | None = None
    ) -> list[Any]:
        """A gradient for each operand.

        `totals` is for a chunk of rows. It has the gradients so far, of which b's are added to in
        place. The kept product is then overwritten, too.
        """
        operands, likes, _, size = record
        first = self.first_argument
        sums = self._sum_terms(record, cotangents, overwrites=totals is not None)
        if (d_acc := sums.get(None)) is None:
            of_product = [like and like.zeros() for like in likes[:first]]
        else:
            d_acc = shaped(_typed(d_acc, operands[0].dtype), (*map(size, self._product_shape),))
            of_product = self._products.gradients(operands[:first], d_acc, likes[:first], totals)

        def of_argument(position: int, like: Like) -> Any:
            if (total := sums.get(position)) is None:
                return like.zeros()
            total = total if has_shape(total, like.shape) else total.sum_to_size(like.shape)
            return _typed(total, like.dtype)

        return of_product + [x and of_argument(j, x) for j, x in enumerate(likes[first:])]

    def _sum_terms(
        self, record: Record, cotangents: Mapping[int, Any], overwrites: bool
    ) -> dict[int | None, Any]:
        """By argument, with None for the product."""
        derivative, (operands, _, _, size) = self.derivative, record
        gradients, first = derivative.gradients(frozenset(cotangents)), self.first_argument
        backward, parameters = gradients.backward, derivative.graph.arguments
        saved = dict(zip(derivative.saved, record.saved, strict=True))
        # In one layout, since each other one, as that of a `.sum()`, would be a new kernel.
        cotangents = {j: x.contiguous() for j, x in cotangents.items()}
        read = (
            *(
                _in_full(parameters[j], operands[first + j], operands[0], size)
                for j in backward.arguments
            ),
            *(cotangents[j] for j in backward.cotangents),
            *(saved[j] for j in backward.saved),
        )
        out = [None] * len(backward.graph.results) if overwrites else []
        for result, argument in overwritable(backward).items() if overwrites else ():
            out[result] = read[argument]
        results = self._run(gradients, operands[:first], read, out, size)

        sums: dict[int | None, Any] = {}
        for term in backward.terms:
            value = (cotangents if term.is_cotangent else results)[term.position]
            value = _finished(derivative, term, value, size)
            sums[term.argument] = sums[term.argument] + value if term.argument in sums else value
        return sums

    def _run(
        self,
        gradients: Gradients,
        operands: Sequence[Any],
        read: Sequence[Any],
        out: Sequence[Any],
        size: Size,
    ) -> list[Any]:
        backward, kernel, multiplies = gradients
        if kernel is None:
            return []
        matrices, extras = operands[: self.matrices], operands[self.matrices :]
        a, *parts = matrices if multiplies else without_depth(matrices)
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
            results = self.launch(kernel, (a, *parts, *extras, *read, *carried), out)
            carried = results[len(results) - len(carried) :]
        return results


_known: WeakKeyDictionary[Executable, dict[object, Training]] = WeakKeyDictionary()


def training_of(
    executable: Executable, device: int | None, needs: Sequence[bool], keeping: Keeping
) -> Training:
    """`needs` says of each operand whether it needs a gradient."""
    traced, first = executable.traced, len(executable.graph.product.operands)
    wanted = frozenset(None if j < first else j - first for j, need in enumerate(needs) if need)
    known, key = _known.setdefault(executable, {}), (device, wanted, keeping)
    if key not in known:
        known[key] = Training(Derivative(traced, traced.target(device), wanted, keeping))
    return known[key]


def without_depth(matrices: Sequence[Any]) -> Sequence[Any]:
    """Stand-ins for a and b, or for their `Like`, with k = 0."""
    # Under a mode they may be fake, or of symbolic sizes.
    is_real = internals.is_plain() and not internals.is_traced()
    make = _stand_ins if is_real else _stand_ins.__wrapped__
    return make(matrices[0].device, *[(x.shape, x.dtype) for x in matrices])


@lru_cache(maxsize=256)  # They have no memory, so any stream or CUDA graph can share them.
def _stand_ins(device: Any, *matrices: tuple[Sequence[Any], Any]) -> tuple[Any, ...]:
    (shape, dtype), *parts = matrices
    a = torch.empty((*shape[:-1], 0), dtype=dtype, device=device)
    return a, *(a.new_empty((*shape[:-2], shape[-1], 0), dtype=dtype).mT for shape, dtype in parts)


def _typed(tensor: Any, dtype: Any) -> Any:
    return tensor if tensor.dtype is dtype else tensor.to(dtype=dtype)


def _in_full(parameter: Parameter, argument: Any, a: Any, size: Size) -> Any:
    """An argument as derived kernels take it: present, and with all its axes."""
    spec = parameter.spec
    if argument is None:
        assert spec.default is not None
        argument = torch.full((), spec.default, dtype=TORCH_DTYPES[spec.dtype], device=a.device)
    elif not spec.flexible:
        return argument
    shape = (*map(size, spec.shape),)
    return argument if has_shape(argument, shape) else argument.expand(shape)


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
        places = _places(term.scatter.coordinates[0], term.scatter, value, size)
        total.index_put_((places.clamp(0, total.numel() - 1).flatten(),), value.flatten(), True)
    return total.view(shape)


def _places(index: Index, view: View, value: Any, size: Size) -> Any:
    """A function of the view's axes, for each element of `value`."""
    coordinates = {
        axis.name: torch.arange(extent, device=value.device).view(-1, *[1] * (value.ndim - 1 - j))
        for j, (axis, extent) in enumerate(zip(view.axes, value.shape, strict=True))
    }
    places = index.compute(lambda axis: coordinates[axis.name], size)
    return (value.new_zeros((), dtype=torch.int64) + places).expand(value.shape)
