"""The operands and arguments of one call, flattened."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from evt.frontend.arguments.adapters import adapt
from evt.frontend.arguments.operands import split_operands
from evt.frontend.arguments.structure import Structure
from evt.frontend.arguments.tensors import Tensor, dense_strides
from evt.ir.binding import Extents
from evt.ir.dims import Dim, as_shape
from evt.ir.dtypes import DType, boolean, f32, i32, i64
from evt.ir.errors import ArgumentError
from evt.ir.spec import VECTOR_BYTES, Spec
from evt.ir.variants import Variant
from evt.runtime.layout import Layout

# None is an optional tensor that was left out, or a result that `out=` does not give.
Leaf = Tensor | Spec | bool | int | float | None


class Inputs(NamedTuple):
    operands: Mapping[str, Leaf]  # The product's, by name.
    variants: tuple[Variant, ...]
    arguments: Sequence[Leaf]
    structure: Structure  # Of the arguments.
    captured: Sequence[tuple[str, Leaf]] = ()  # Only a trace knows them.

    @classmethod
    def of(cls, a: object, b: object, arguments: Sequence[Leaf], structure: Structure) -> "Inputs":
        given, variants = split_operands(a, b)
        operands = {name: _tensor(value, name) for name, value in given.items()}
        return cls(operands, variants, arguments, structure)

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        """In the order of a graph's inputs."""
        return *self.operands.values(), *self.arguments, *(leaf for _, leaf in self.captured)

    @property
    def weights(self) -> dict[str, Leaf]:
        """b, or its parts."""
        return {name: x for name, x in self.operands.items() if name[0] == "b" and "." not in name}

    @property
    def framework(self) -> str | None:
        return getattr(self.operands["a"], "framework", None)

    @property
    def device(self) -> int | None:
        devices = (leaf.device for leaf in self.leaves if isinstance(leaf, Tensor))
        return next((device for device in devices if device is not None), None)

    def named(self) -> Iterator[tuple[str, Leaf]]:
        names = *self.operands, *self.structure.paths, *(name for name, _ in self.captured)
        return zip(names, self.leaves, strict=True)

    def map(self, change: Callable[[Any], Any]) -> "Inputs":
        operands = {name: change(leaf) for name, leaf in self.operands.items()}
        return self._replace(operands=operands, arguments=list(map(change, self.arguments)))

    def with_k_major_b_if_free(self) -> "Inputs":
        """A JAX user cannot choose strides. XLA gives a custom call the ones that it asks for."""
        turned = {name: _k_major(x) for name, x in self.weights.items()}
        return self._replace(operands={**self.operands, **turned})


def _k_major(b: Leaf) -> Leaf:
    if not isinstance(b, Tensor) or b.framework != "jax" or len(b.shape) < 2:
        return b
    *batch, k, n = range(len(b.shape))
    return replace(b, strides=dense_strides(b.shape, (*batch, n, k)))


def dtype_of(leaf: Leaf) -> DType:
    match leaf:
        case Tensor() | Spec():
            return leaf.dtype
        case bool():
            return boolean
        case int():
            if not -(2**63) <= leaf < 2**63:
                raise ArgumentError(f"the argument {leaf} does not fit i64; pass it as a float")
            return i32 if -(2**31) <= leaf < 2**31 else i64
    return f32


def layout_of(tensor: Tensor) -> Layout:
    # An array on the host only stands in for one that will be allocated on a device.
    misalignment = 0 if tensor.device is None else tensor.address % VECTOR_BYTES
    return Layout(tensor.dtype, tensor.shape, tensor.strides, misalignment)


def spec_of(tensor: Tensor) -> Spec:
    """Its sizes, and the layout that it would have if they were free."""
    free = tuple(Dim.of(f"size{axis}") for axis in range(len(tensor.shape)))
    described = layout_of(tensor).describe(Spec.dense(tensor.dtype, free))
    return replace(described, shape=as_shape(map(int, tensor.shape)))


def facts(leaves: Sequence[Leaf]) -> Hashable:
    """All that a launch depends on, but for addresses and the values of numbers."""
    return tuple(
        (layout_of(leaf), leaf.device, leaf.framework, leaf.address == 0)
        if isinstance(leaf, Tensor)
        else leaf
        if leaf is None or isinstance(leaf, Spec)
        else dtype_of(leaf)
        for leaf in leaves
    )


def _tensor(value: object, name: str) -> Tensor | Spec:
    leaf = adapt(value, name)
    if not isinstance(leaf, Tensor | Spec):
        raise ArgumentError(f"`{name}` must be a tensor, not {type(value).__name__}")
    return leaf


def shapes_of(leaves: Iterable[Leaf]) -> list[Extents | None]:
    return [None if x is None else x.shape if isinstance(x, Tensor) else () for x in leaves]


def owners_of(leaves: Iterable[Leaf]) -> list[Any]:
    """The arrays and numbers, as the caller gave them."""
    return [leaf.owner if isinstance(leaf, Tensor) else leaf for leaf in leaves]
