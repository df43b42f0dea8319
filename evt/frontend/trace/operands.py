"""Checks that the operands of a call make a product, and ties their extras' sizes to it."""

from collections.abc import Sequence
from dataclasses import replace

from evt.frontend.trace.symbols import Operand, Symbols
from evt.ir.dims import Dim, format_shape
from evt.ir.dtypes import bf16, e4m3, e5m2, f16, f32, i8, i32, i64, u8
from evt.ir.errors import ArgumentError, ShapeError
from evt.ir.product import Product
from evt.ir.sizes import Sizes
from evt.ir.spec import Parameter, Spec
from evt.ir.variants import (
    PACKED_RUN,
    Code,
    Grouped,
    Packed,
    Scaled,
    Variant,
    block_shape,
    find_variant,
)

_FP8, _HALVES = (e4m3, e5m2), (f16, bf16)


def trace_product(
    symbols: Symbols,
    a: Operand,
    parts: Sequence[Operand],
    variants: tuple[Variant, ...],
    extras: Sequence[Operand],
) -> Product:
    rows = next((x for x in extras if x.parameter.name == "a.rows"), None)
    a_spec, b_spec = a.parameter.spec, parts[0].parameter.spec
    _check_ranks(a_spec, b_spec, Grouped() in variants, rows)
    _check_types(a_spec, b_spec, variants)
    packed = find_variant(variants, Packed)
    if packed:
        parts = [replace(x, parameter=_deeper(x.parameter, Dim.of(2))) for x in parts]
    product = logical = replace(symbols.product(a, parts, rows), variants=variants)
    if packed:
        if not symbols.sizes.require(product.k, "%", Dim.of(PACKED_RUN)):
            raise ShapeError(f"packed weights need k to be a multiple of {PACKED_RUN}")
        b, *stored = (_with_depth(x, product.k / 2) for x in (product.b, *product.parts))
        product = replace(product, b=b, parts=tuple(stored))
    counts: dict[tuple[Dim, int], Dim] = {}
    added = (
        _scales(symbols, logical, x, counts)
        if x.parameter.name.endswith(".scales")
        else _indices(logical, x.parameter)
        for x in extras
    )
    return replace(product, extras=tuple(added))


def _deeper(b: Parameter, factor: Dim) -> Parameter:
    return replace(b, spec=_with_depth(b.spec, b.spec.shape[-2] * factor))


def _with_depth(b: Spec, depth: Dim) -> Spec:
    return replace(b, shape=(*b.shape[:-2], depth, b.shape[-1]))


def _indices(product: Product, given: Parameter) -> Parameter:
    """A call is checked against this, as against any other parameter."""
    length = {"offsets": product.l, "a.rows": Dim.of("m"), "b.order": product.k}[given.name]
    dtype = i64 if given.spec.dtype is i64 and given.name != "b.order" else i32
    return Parameter(given.name, Spec(dtype, (length,), unit_axis=0, align=1))


def _scales(
    symbols: Symbols, product: Product, given: Operand, counts: dict[tuple[Dim, int], Dim]
) -> Parameter:
    """`counts` has the number of blocks along each axis so far, so that each has one symbol."""
    name, spec = given.parameter.name, symbols.argument(given).spec
    values = next(x for x in product.matrices if f"{x.name}.scales" == name)
    block = block_shape(product.variants, values.name)
    assert block is not None
    blocks = (*[1] * (len(values.spec.shape) - 2), *block)
    dtype = i32 if product.packed and values.name != "a" else f32
    if spec.dtype is not dtype or spec.flexible or spec.default is not None:
        raise ArgumentError(f"`{name}` is {given.parameter.spec}, but must be plain {dtype}")
    sizes, axes = symbols.sizes, list(zip(values.spec.shape, blocks, strict=True))
    if len(spec.shape) != len(axes) or not all(
        sizes.unify(own, counts[axis]) if axis in counts else _counts(sizes, own, *axis, counts)
        for own, axis in zip(spec.shape, axes, strict=True)
    ):
        wanted = format_shape(_expected(sizes, *axis) for axis in axes)
        raise ShapeError(
            f"`{name}` is {given.parameter.spec}, but must have shape {wanted}: a scale for each "
            f"block of {blocks[-2:]} in `{values.name}`. Scales are transposed with their values"
        )
    # Scales are read one by one, so a real tensor's order needs no kernel of its own.
    unit_axis = None if given.is_example else spec.unit_axis
    return Parameter(name, replace(spec, unit_axis=unit_axis, align=1))


def _counts(
    sizes: Sizes, count: Dim, size: Dim, block: int, counts: dict[tuple[Dim, int], Dim]
) -> bool:
    """Have `count` be the number of blocks that cover `size`."""
    counts[size, block] = count
    if block == 1:
        return sizes.unify(count, size)
    if (fixed := sizes.resolve(size).constant) is not None:
        return sizes.unify(count, Dim.of(-(-fixed // block)))
    numerator, denominator = count.fraction()
    return (
        sizes.require(numerator, "%", denominator)
        and sizes.require(count * block, ">=", size)
        and sizes.require(size + (block - 1), ">=", count * block)
    )


def _expected(sizes: Sizes, size: Dim, block: int) -> str:
    if (known := sizes.example(size)) is not None:
        return str(-(-known // block))
    return f"ceil({size}/{block})" if block > 1 else str(size)


def _check_ranks(a: Spec, b: Spec, is_grouped: bool, rows: Operand | None) -> None:
    if is_grouped and (len(a.shape), len(b.shape)) != (2, 3):
        raise ShapeError(
            f"a grouped product takes a as [m, k] and weights as [groups, k, n], not {a} and {b}"
        )
    for name, spec, axes in (("a", a, "m, k"), ("b", b, "k, n")):
        if len(spec.shape) < 2:
            raise ShapeError(
                f"{name} must be [..., {axes}], but it is {spec}; add an axis with `[None]`"
            )
    if rows and (len(a.shape), len(rows.parameter.spec.shape)) != (2, 1):
        raise ShapeError(
            f"evt.gathered takes a matrix and a vector of its rows, not {a} and "
            f"{rows.parameter.spec}; flatten the leading axes"
        )
    if rows and len(b.shape) != 2 + is_grouped:
        raise ShapeError(f"a gathered a takes one matrix as b, or grouped ones, not {b}")


def _check_types(a: Spec, b: Spec, variants: tuple[Variant, ...]) -> None:
    is_widened = a.dtype in _HALVES and b.dtype in (*_FP8, i8)
    for name in (x.operand for x in variants if isinstance(x, Scaled)):
        dtype = (a if name == "a" else b).dtype
        if dtype not in _FP8 and not (name == "b" and is_widened):
            raise ArgumentError(f"evt.scaled takes e4m3 or e5m2 values, but `{name}` is {dtype}")
    if packed := find_variant(variants, Packed):
        if b.dtype is not u8:
            raise ArgumentError(f"the codes of packed weights must be u8, not {b.dtype}")
        if a.dtype not in (_HALVES if packed.code is Code.E2M1 else (packed.dtype,)):
            raise ArgumentError(
                f"a is {a.dtype}, but these packed weights decode to {packed.dtype}; convert a"
                + ", or convert the scales before they are packed" * (a.dtype in _HALVES)
            )
    elif a.dtype is not b.dtype and {a.dtype, b.dtype} != {*_FP8} and not is_widened:
        raise ArgumentError(
            f"a is {a.dtype} and b is {b.dtype}, but they must have one type (only e4m3 and e5m2 "
            "mix, and an 8-bit b with a 16-bit a); convert one of them"
        )
