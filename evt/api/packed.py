"""Turns a checkpoint's 4-bit weights into the layout that kernels read."""

import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from evt.frontend.arguments.adapters import adapt
from evt.frontend.arguments.arrays import from_host, meta_tensor, transposed
from evt.frontend.arguments.checkpoints import (
    FORMATS,
    GROUP_RULE,
    Field,
    Format,
    Layer,
    check_depth,
    check_names,
    group_size,
    is_supported,
    layer_of,
    measure,
)
from evt.frontend.arguments.operands import PackedWeights, register_with_jax
from evt.frontend.arguments.tensors import Tensor
from evt.ir.dims import ONE, Dim, as_shape
from evt.ir.dtypes import Array, DType, bf16, f16, i32, u8
from evt.ir.errors import ArgumentError, ShapeError
from evt.ir.packing import layout_text, pack_codes, pack_scales, read_layout
from evt.ir.spec import Spec
from evt.ir.variants import GROUPS, PACKED_RUN, Code, Packed

_SAVED = "evt"  # The format of `PackedWeights.state_dict`.
_SAVED_FIELDS = [
    Field("codes", (u8,), "n, k/2"),
    Field("scales", (i32,), "words, n"),
    Field("order", (i32,), "k", is_optional=True),
    Field("layout", (u8,), "characters"),
]
_WEIGHTS_AT_ONCE = 1 << 18  # Their temporaries stay in the processor's cache.

Leaves = Mapping[str, Tensor | Spec]


def packed(format: str, **tensors: object) -> PackedWeights:
    """Stands where `b` stands, and means a layer's 4-bit weights as a [k, n] matrix.

    `format` is "awq", "gptq", "gptq_v2", "compressed-tensors" or "mxfp4", and `tensors` have the
    names and shapes that they have in such a checkpoint, or a leading axis of experts too.

    Each call copies the weights into another order, so make it once and keep the result. To save
    that, save its `.state_dict()`, which `evt.packed("evt", **state)` takes back with no copy.
    """
    if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
        eager: Callable[..., PackedWeights] = torch.compiler.disable(packed)
        return eager(format, **tensors)
    leaves = {name: _leaf(x, name) for name, x in tensors.items() if x is not None}
    if format == _SAVED:
        return _load(leaves)
    form, specs = _format(format), _specs(leaves)
    layer = layer_of(form, specs, f"the format {format!r}")
    _check_stated_shape(form, layer, leaves)
    indices = _group_indices(form, layer, leaves)
    group = group_size(form, layer, None if indices is None else int(np.sum(indices[0] == 0)))
    order = None if indices is None else _sorting_order(form, layer, indices, group)

    layout = _layout(form, leaves, group, specs[form.scales.name].dtype)
    # The stated shape is no data, and is often on the host where the rest are stand-ins.
    data = {x: y for x, y in leaves.items() if x != (form.shape and form.shape.name)}
    like = leaves[form.codes.name]
    if isinstance(like, Tensor) and all(map(_has_values, data.values())):
        arrays = {name: x.numpy() for name, x in data.items() if isinstance(x, Tensor)}
        found = *_pack(form, layer, layout, group, order, arrays), order
        return _weights(layout, *(None if x is None else from_host(x, like) for x in found))
    is_reordered = _may_reorder(form, layer, leaves) if indices is None else order is not None
    stand_ins = _packed_specs(layer, layout, is_reordered)
    is_meta = isinstance(like, Tensor) and not _has_values(like)
    return _weights(layout, *(meta_tensor(x) if is_meta else x for x in stand_ins))


def packed_like(
    weights: Spec, format: str, group: int | None, optional: Collection[str]
) -> PackedWeights:
    """The specs that `packed` gives for such weights, if they have these optional tensors."""
    form = _format(format)
    is_mxfp4, names = u8 in form.scales.dtypes, [x.name for x in form.fields if not x.is_optional]
    check_names(form.fields, [*names, *optional], f"the format {format!r}")
    if weights.dtype not in (f16, bf16) or len(weights.shape) not in (2, 3):
        raise ArgumentError(
            f"b is {weights}, but must be what the weights decode to, such as bf16[n,k].T"
        )
    if not (group == PACKED_RUN if is_mxfp4 else is_supported(group)):
        rule = f"{PACKED_RUN} long" if is_mxfp4 else GROUP_RULE
        raise ArgumentError(f"a group of {format} must be {rule}")
    *experts, k, n = weights.shape
    check_depth(k, f"b is {weights}")
    layout = _layout(form, [*names, *optional], group, u8 if is_mxfp4 else weights.dtype)
    layer = Layer(tuple(experts), k, n, k / group if group else ONE)
    return _weights(layout, *_packed_specs(layer, layout, _may_reorder(form, layer, optional)))


def _format(name: object) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        known = ", ".join(map(repr, FORMATS))
        raise ArgumentError(f"packed weights have no format {name!r:.40}; they have {known}")
    return FORMATS[name]


def _layout(form: Format, names: Collection[str], group: int | None, scales: DType) -> Packed:
    own_group = min(group or GROUPS[-1], GROUPS[-1])
    if scales is u8:
        return Packed(Code.E2M1, own_group, bf16)
    has_zeros = form.zeros is not None and form.zeros.name in names
    return Packed(Code.INT4_WITH_ZERO if has_zeros else Code.INT4, own_group, scales)


def _may_reorder(form: Format, layer: Layer, names: Collection[str]) -> bool:
    """Group indices without values count as out of order, wherever they can be."""
    has_indices = form.group_indices is not None and form.group_indices.name in names
    return has_indices and layer.groups != 1 and not layer.experts


def _weights(layout: Packed, rows: Any, scales: Any, order: Any = None) -> PackedWeights:
    """`rows` has the codes of each column."""
    codes = _leaf(rows, "codes")
    if isinstance(codes, Tensor) and codes.framework == "jax":
        register_with_jax()
    return PackedWeights(transposed(codes), scales, order, layout_text(layout))


def _leaf(value: object, name: str) -> Tensor | Spec:
    leaf = adapt(value, name)
    if isinstance(leaf, Spec):
        return leaf
    if not isinstance(leaf, Tensor) or leaf.framework == "dlpack":
        raise ArgumentError(
            f"`{name}` must be a spec, or an array of PyTorch, NumPy, JAX or CuPy, "
            f"not {type(value).__name__}"
        )
    if not (_has_values(leaf) or getattr(leaf.owner, "is_meta", False)):
        raise ArgumentError(
            f"`{name}` is being traced, and has no values to pack; call evt.packed once, outside "
            "the compiled function, and keep the result"
        )
    return leaf


def _has_values(leaf: Tensor | Spec) -> bool:
    return isinstance(leaf, Tensor) and (leaf.address != 0 or 0 in leaf.shape)


def _values(field: Field | None, leaves: Leaves) -> Array | None:
    leaf = leaves.get(field.name) if field else None
    return leaf.numpy() if isinstance(leaf, Tensor) and _has_values(leaf) else None


def _specs(leaves: Leaves) -> dict[str, Spec]:
    return {
        name: x if isinstance(x, Spec) else Spec.dense(x.dtype, as_shape(x.shape))
        for name, x in leaves.items()
    }


def _check_stated_shape(form: Format, layer: Layer, leaves: Leaves) -> None:
    if form.shape is None or (stated := _values(form.shape, leaves)) is None:
        return
    own = [layer.n, layer.k]
    for row in np.atleast_2d(stated).tolist():
        if row not in (own, [*layer.experts, *own]):
            raise ShapeError(
                f"`{form.shape.name}` is {row!s:.60}, but `{form.codes.name}` holds {own} weights "
                "of 4 bits; no other width is supported"
            )


def _group_indices(form: Format, layer: Layer, leaves: Leaves) -> Array | None:
    """With a row for each expert, or one for all."""
    if (indices := _values(form.group_indices, leaves)) is None or not indices.size:
        return None
    return np.atleast_2d(indices)


def _sorting_order(form: Format, layer: Layer, indices: Array, group: int | None) -> Array | None:
    """The steps along k, group by group. None if they lie so already."""
    assert form.group_indices
    name, k = form.group_indices.name, indices.shape[-1]
    plain = np.arange(k) // (group or k)
    # compressed-tensors fills it with -1 until a calibration sets it.
    if (indices == plain).all() or (not form.has_partial_groups and (indices == -1).all()):
        return None
    if (np.sort(indices) != plain).any():
        raise ArgumentError(
            f"`{name}` must give each of the groups 0 to {plain[-1]} its {group or k} inputs"
        )
    if layer.experts:
        raise ArgumentError(
            f"`{name}` reorders k, which weights with an axis of experts cannot; pack each expert "
            "alone, and multiply by them one by one"
        )
    return np.argsort(indices[0], kind="stable").astype(np.int32)


def _pack(
    form: Format,
    layer: Layer,
    layout: Packed,
    group: int | None,
    order: Array | None,
    arrays: Mapping[str, Array],
) -> tuple[Array, Array]:
    *experts, k, n = (size.evaluate({}) for size in (*layer.experts, layer.k, layer.n))
    codes = np.empty((*experts, n, k // 2), np.uint8)
    words = np.empty((*experts, -(-k // layout.span), n), np.int32)
    groups = np.arange(0, k, layout.group) // (group or k)
    step = max(_WEIGHTS_AT_ONCE // k // 8, 2) * 8
    for expert in np.ndindex(*experts):
        stored, scales = arrays[form.codes.name][expert], arrays[form.scales.name][expert]
        for first in range(0, n, step):
            columns = slice(first, min(first + step, n))
            values = _nibbles(form, form.codes, stored, columns)
            values = values if order is None else values.take(order, -1)
            codes[expert][columns] = pack_codes(values.T).T
        zeros = None
        if form.zeros and form.zeros.name in arrays:
            zeros = _zero_points(form, form.zeros, arrays[form.zeros.name][expert], n)[groups]
        scales = scales.T if form.scales.has_n_first else scales
        words[expert] = pack_scales(layout.code, scales[groups], zeros)
    return codes, words


def _zero_points(form: Format, field: Field, stored: Array, n: int) -> Array:
    """As (groups, n)."""
    # GPTQModel takes the bias off whole words, so a zero point of 0 has borrowed from the next.
    zeros = _nibbles(form, field, stored + form.zero_bias * 0x11111111, slice(0, n)).T
    # Symmetric weights have 8 throughout, so this is the other version's, off by one.
    if form.other_version and zeros.size and (zeros == 7 + 2 * form.zero_bias).all():
        raise ArgumentError(
            f"every zero point in `{field.name}` is {zeros[0, 0]}, as when symmetric weights are "
            f"read in the wrong version; use the format {form.other_version!r}"
        )
    return zeros


def _nibbles(form: Format, field: Field, stored: Array, columns: slice) -> Array:
    """A row for each of these columns of the weights, with a u8 for each of its 4-bit values."""
    stored = stored if field.has_n_first else stored.T
    if field.has_nibbles_along_n:
        words = np.ascontiguousarray(stored[columns.start // 8 : -(-columns.stop // 8)])
        values = np.empty((len(words), 8, words.shape[1]), np.uint8)
        for place, column in enumerate(form.columns):
            values[:, column] = words >> 4 * place
        return values.reshape(-1, words.shape[1])[: columns.stop - columns.start] & 15
    pairs = np.ascontiguousarray(stored[columns]).view(np.uint8).astype(np.uint16)
    return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8).reshape(len(pairs), -1)


def _packed_specs(layer: Layer, layout: Packed, is_reordered: bool) -> list[Spec]:
    experts, k, n, groups = layer
    if k.constant is not None:
        words = Dim.of(-(-k.constant // layout.span))
    else:  # No polynomial rounds up, so a last word that may be partial takes a size of its own.
        words = groups if groups * layout.span == k else Dim.of("words")
    specs = [Spec.dense(u8, (*experts, n, k / 2)), Spec.dense(i32, (*experts, words, n))]
    return specs + [Spec.dense(i32, (k,))] * is_reordered


def _load(leaves: Leaves) -> PackedWeights:
    text = _values(_SAVED_FIELDS[-1], leaves)
    if text is None:
        raise ArgumentError("`layout` is missing, or has no values; pass all of `.state_dict()`")
    # First, since another version may have other tensors.
    description = text.tobytes().decode(errors="replace")
    layout = read_layout(description, is_reordered="order" in leaves)
    sizes = measure(_SAVED_FIELDS, _specs(leaves), f"the format {_SAVED!r}")
    if (k := sizes["k"].constant) is not None and sizes["words"] != -(-k // layout.span):
        raise ShapeError(
            f"`scales` has {sizes['words']} rows, but {description!r} needs "
            f"{-(-k // layout.span)} for k = {k}"
        )
    arrays: dict[str, Any] = {x: y.owner if isinstance(y, Tensor) else y for x, y in leaves.items()}
    return _weights(layout, arrays["codes"], arrays["scales"], arrays.get("order"))
