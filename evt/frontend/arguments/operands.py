"""What can stand for a or b in a call, and the product that it asks for."""

from collections.abc import Sequence
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from evt.frontend.arguments.adapters import adapt
from evt.frontend.arguments.arrays import from_host, transposed
from evt.frontend.arguments.tensors import Tensor
from evt.ir import variants
from evt.ir.errors import ArgumentError
from evt.ir.packing import read_layout
from evt.ir.product import MAX_PARTS
from evt.ir.variants import SCALE_BLOCK, Variant


class Grouped(NamedTuple):
    weights: Any
    offsets: Any


def grouped(weights: object, offsets: object) -> Grouped:
    """Stands where `b` stands, and multiplies each group of `a`'s rows by a matrix of its own.

    `weights` has shape (groups, k, n). `offsets` is an i32 or i64 vector on the device that tells
    where each group's rows end.
    """
    return Grouped(weights, offsets)


class Concatenated(NamedTuple):
    parts: tuple[Any, ...]


def concatenated(parts: Sequence[object]) -> Concatenated:
    """Stands where `b` stands, and means `torch.cat(parts, -1)`, with no copy.

    So one kernel multiplies by separate weights, such as those of Q, K and V.
    """
    if (
        type(parts) in _CALLS
        or not isinstance(parts, list | tuple)
        or not 0 < len(parts) <= MAX_PARTS
    ):
        raise ArgumentError(f"evt.concatenated takes a list of 1 to {MAX_PARTS} matrices")
    return Concatenated(tuple(parts))


class Gathered(NamedTuple):
    source: Any
    rows: Any


def gathered(x: object, rows: object) -> Gathered:
    """Stands where `a` stands, and means `x[rows]`, with no copy.

    `rows` is an i32 or i64 vector. One that is negative or past the end reads zeros.
    """
    return Gathered(x, rows)


class Block(Enum):
    """No tuple of numbers, which a shortcut or Dynamo would take for values that may change."""

    ROW = 1, SCALE_BLOCK
    COLUMN = SCALE_BLOCK, 1
    SQUARE = SCALE_BLOCK, SCALE_BLOCK


class Scaled(NamedTuple):
    values: Any
    scales: Any
    block: Block


def scaled(values: object, scales: object, block: Sequence[int]) -> Scaled:
    """Stands where `a` or `b` stands, and means FP8 `values`, each block times its f32 scale.

    `block` is (128, 128), or (1, 128) for `a`, or (128, 1) for `b`. The last blocks may be partial.
    `scales` has the axes of `values`, in any order in memory.
    """
    if type(values).__module__.startswith(("jax.", "jaxlib.")):
        register_with_jax()
    for known in (Block.ROW, Block.COLUMN, Block.SQUARE):
        if isinstance(block, list | tuple) and tuple(block) == known.value:
            return Scaled(values, scales, known)
    raise ArgumentError(
        f"evt.scaled takes a block of (1, 128), (128, 1) or (128, 128), not {block!r:.40}"
    )


class PackedWeights(NamedTuple):
    """What `evt.packed` gives. `evt.ir.packing` describes the tensors."""

    codes: Any
    scales: Any
    order: Any  # None, unless the weights are reordered along k.
    layout: str

    def __repr__(self) -> str:
        return f"<{self.layout}; codes of shape {getattr(self.codes, 'shape', None)}>"

    def state_dict(self) -> dict[str, Any]:
        """Plain, contiguous tensors, to be saved. `evt.packed("evt", **state)` takes them back."""
        codes = adapt(self.codes, "codes")
        if not isinstance(codes, Tensor):
            raise ArgumentError("these packed weights are specs, and have nothing to save")
        text = from_host(np.frombuffer(bytearray(self.layout.encode()), np.uint8), codes)
        state = self._replace(codes=transposed(codes), layout=text)._asdict()
        return {name: tensor for name, tensor in state.items() if tensor is not None}


@cache
def register_with_jax() -> None:
    """`jax.jit` would take a block or a layout for an array."""
    import jax

    jax.tree_util.register_static(Block)
    jax.tree_util.register_pytree_node(
        PackedWeights,
        lambda x: (x[:-1], x.layout),
        lambda layout, tensors: PackedWeights._make((*tensors, layout)),
    )


_CALLS = {
    Grouped: "evt.grouped",
    Concatenated: "evt.concatenated",
    Gathered: "evt.gathered",
    Scaled: "evt.scaled",
    PackedWeights: "evt.packed",
}


class _Matrix(NamedTuple):
    tensor: Any
    extras: dict[str, Any]
    variants: tuple[Variant, ...]


def split_operands(a: Any, b: Any) -> tuple[dict[str, Any], tuple[Variant, ...]]:
    """What the caller gave for each of `Product.operands`, and the product's variants."""
    extras: dict[str, Any] = {}
    found: list[Variant] = []
    if isinstance(a, Gathered):
        a, extras["a.rows"] = a
        found.append(variants.Gathered())
    if isinstance(b, Grouped):
        b, extras["offsets"] = b
        found.append(variants.Grouped())
    given = b.parts if isinstance(b, Concatenated) else (b,)
    names = [f"b[{place}]" for place in range(len(given))] if given[1:] else ["b"]
    matrices = {x: _matrix(x, y) for x, y in zip(("a", *names), (a, *given), strict=True)}
    if given[1:]:
        if len({matrices[name].variants for name in names}) > 1:
            raise ArgumentError("the parts of evt.concatenated must all be quantised in one way")
        found.insert(0, variants.Concatenated(len(given)))
    extras = {x: y for each in matrices.values() for x, y in each.extras.items()} | extras
    if found and any(name.endswith(".order") for name in extras):
        raise ArgumentError(
            f"{found[0].noun} cannot have weights with a `g_idx` that reorders k"
            + "; join the checkpoint's tensors along n, and pack those" * bool(given[1:])
        )
    own = matrices["a"].variants + matrices[names[0]].variants
    return {name: x.tensor for name, x in matrices.items()} | extras, (*own, *found)


def _matrix(name: str, value: Any) -> _Matrix:
    operand, matrix = name[0], _Matrix(value, {}, ())
    if isinstance(value, Scaled):
        lines, depth = value.block.value[:: 1 if operand == "a" else -1]
        if depth != SCALE_BLOCK:
            raise ArgumentError(
                f"a block of `{name}` must be 128 long along k, as in {value.block.value[::-1]}; "
                "a is [m, k] and b is [k, n]"
            )
        variant = variants.Scaled(operand, lines)
        matrix = _Matrix(value.values, {f"{name}.scales": value.scales}, (variant,))
    elif isinstance(value, PackedWeights) and operand == "b":
        order = {} if value.order is None else {f"{name}.order": value.order}
        packed = read_layout(value.layout, is_reordered=bool(order))
        matrix = _Matrix(value.codes, {f"{name}.scales": value.scales, **order}, (packed,))
    if call := _CALLS.get(type(matrix.tensor)):
        raise ArgumentError(
            f"{call} cannot stand there in `{name}`. From the outside in, a may be gathered and "
            "scaled, and b grouped, concatenated, and scaled or packed"
        )
    return matrix


def leading_tensor(operand: Any) -> Any:
    """That of a's values."""
    while isinstance(operand, Gathered | Scaled):
        operand = operand[0]
    return operand
