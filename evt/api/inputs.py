"""The operands and arguments of one call, flattened."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from evt.frontend.arguments.adapters import adapt
from evt.frontend.arguments.operands import GroupedWeights
from evt.frontend.arguments.structure import Structure
from evt.frontend.arguments.tensors import Tensor, dense_strides
from evt.ir.binding import Extents, bind_sizes
from evt.ir.dims import ONE, Dim, as_shape
from evt.ir.dtypes import DType, boolean, f32, i32, i64
from evt.ir.errors import ArgumentError
from evt.ir.graph import Graph
from evt.ir.spec import VECTOR_BYTES, Spec
from evt.runtime.layout import Layout

# None is an optional tensor that was left out, or a result that `out=` does not give.
Leaf = Tensor | Spec | bool | int | float | None


class Inputs(NamedTuple):
    a: Tensor | Spec
    b: Tensor | Spec
    offsets: Tensor | Spec | None  # Of a grouped product.
    arguments: Sequence[Leaf]
    structure: Structure  # Of the arguments.

    @classmethod
    def of(cls, a: object, b: object, arguments: Sequence[Leaf], structure: Structure) -> "Inputs":
        offsets = None
        if isinstance(b, GroupedWeights):
            b, offsets = b.weights, _tensor(b.offsets, "offsets")
            if offsets.dtype is not i32:
                raise ArgumentError(f"`offsets` must be i32, not {offsets.dtype}")
            if not _is_contiguous(offsets):
                raise ArgumentError("`offsets` must be contiguous; pass a copy of it that is")
        return cls(_tensor(a, "a"), _tensor(b, "b"), offsets, arguments, structure)

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        """In the order of a kernel's ports."""
        offsets = () if self.offsets is None else (self.offsets,)
        return self.a, self.b, *offsets, *self.arguments

    def named(self) -> Iterator[tuple[str, Leaf]]:
        offsets = () if self.offsets is None else ("offsets",)
        return zip(("a", "b", *offsets, *self.structure.paths), self.leaves, strict=True)

    def map(self, change: Callable[[Any], Any]) -> "Inputs":
        a, b, offsets = map(change, self[:3])
        return Inputs(a, b, offsets, list(map(change, self.arguments)), self.structure)

    def with_k_major_b_if_free(self) -> "Inputs":
        """A JAX user cannot choose strides. XLA gives a custom call the ones that it asks for."""
        b = self.b
        if not isinstance(b, Tensor) or b.framework != "jax" or len(b.shape) < 2:
            return self
        *batch, k, n = range(len(b.shape))
        return self._replace(b=replace(b, strides=dense_strides(b.shape, (*batch, n, k))))

    def bind(self, graph: Graph) -> dict[str, int]:
        """The sizes at which these inputs, none of them a spec, run `graph`."""
        return bind_sizes(graph, [None if x is None else shape_of(x) for x in self.leaves])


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


def _is_contiguous(vector: Tensor | Spec) -> bool:
    """Another rank is refused later, with the shape that it must have."""
    if len(vector.shape) != 1:
        return True
    if isinstance(vector, Tensor):
        return layout_of(vector).is_contiguous_along(0)
    return vector.unit_axis == 0 or vector.shape == (ONE,)


def shape_of(leaf: Leaf) -> Extents:
    return leaf.shape if isinstance(leaf, Tensor) else ()
