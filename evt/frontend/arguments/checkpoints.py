"""The formats in which checkpoints hold 4-bit weights, and what their tensors' shapes say."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from evt.ir.dims import Dim, Shape, format_shape
from evt.ir.dtypes import DType, bf16, f16, i32, i64, u8
from evt.ir.errors import ArgumentError, ShapeError
from evt.ir.spec import Spec
from evt.ir.variants import GROUPS, PACKED_RUN

GROUP_RULE = "32 or 64 long, a multiple of 128, or a whole row"
_HALVES, _INDICES = (f16, bf16), (i32, i64)


class Field(NamedTuple):
    """One tensor of a layer. Each axis is a number, or a size that may be divided by one."""

    name: str
    dtypes: tuple[DType, ...]
    axes: str
    is_optional: bool = False

    @property
    def has_n_first(self) -> bool:
        return self.axes.startswith("n")

    @property
    def has_nibbles_along_n(self) -> bool:
        return "n/8" in self.axes


@dataclass(frozen=True)
class Format:
    codes: Field
    scales: Field
    zeros: Field | None = None
    group_indices: Field | None = None
    shape: Field | None = None  # It holds the numbers n and k.
    # Where a word has eight columns, the one that each nibble belongs to.
    columns: tuple[int, ...] = tuple(range(8))
    zero_bias: int = 0  # What a stored zero point lacks.
    other_version: str | None = None  # A format with the same tensors, but another bias.
    has_partial_groups: bool = False

    @property
    def fields(self) -> list[Field]:
        return [x for x in vars(self).values() if isinstance(x, Field)]


def _gptq(zero_bias: int, other_version: str) -> Format:
    return Format(
        Field("qweight", (i32,), "k/8, n"),
        Field("scales", _HALVES, "groups, n"),
        Field("qzeros", (i32,), "groups, n/8"),
        Field("g_idx", _INDICES, "k", is_optional=True),
        zero_bias=zero_bias,
        other_version=other_version,
        has_partial_groups=True,
    )


FORMATS = {
    "awq": Format(
        Field("qweight", (i32,), "k, n/8"),
        Field("scales", _HALVES, "groups, n"),
        Field("qzeros", (i32,), "groups, n/8"),
        columns=(0, 2, 4, 6, 1, 3, 5, 7),
    ),
    "gptq": _gptq(zero_bias=1, other_version="gptq_v2"),
    "gptq_v2": _gptq(zero_bias=0, other_version="gptq"),
    "compressed-tensors": Format(
        Field("weight_packed", (i32,), "n, k/8"),
        Field("weight_scale", _HALVES, "n, groups"),
        Field("weight_zero_point", (i32,), "n/8, groups", is_optional=True),
        Field("weight_g_idx", _INDICES, "k", is_optional=True),
        Field("weight_shape", _INDICES, "", is_optional=True),
    ),
    "mxfp4": Format(Field("blocks", (u8,), "n, k/32, 16"), Field("scales", (u8,), "n, k/32")),
}


class Layer(NamedTuple):
    experts: Shape  # One size, or none.
    k: Dim
    n: Dim
    groups: Dim


def measure(fields: list[Field], given: Mapping[str, Spec], title: str) -> dict[str, Dim]:
    """The sizes in the axes of `fields`. The first tensor that has a size decides it."""
    check_names(fields, given, title)
    sizes: dict[str, Dim] = {}
    first = fields[0]
    if len(shape := given[first.name].shape) == len(first.axes.split(",")) + 1:
        sizes["experts"] = shape[0]
    for field in (x for x in fields if x.name in given):
        spec, axes = given[field.name], field.axes.split(", ")
        # Experts may share a vector.
        if "experts" in sizes and (len(axes), len(spec.shape)) != (1, 1):
            axes.insert(0, "experts")
        fits = not field.axes or (
            len(axes) == len(spec.shape)
            and all(_fits(*pair, sizes) for pair in zip(axes, spec.shape, strict=True))
        )
        if not fits or spec.dtype not in field.dtypes or spec.flexible or spec.default is not None:
            wanted = " or ".join(map(str, field.dtypes))
            if field.axes:
                wanted += f" of shape {format_shape(axes)}"
            if field is first:
                wanted += ", with or without a leading axis of experts"
            elif not fits:
                wanted += f", which is {format_shape(_length(x, sizes) or x for x in axes)}"
                wanted += f" for 4-bit weights in a `{first.name}` of {given[first.name]}"
            raise ShapeError(f"`{field.name}` is {spec}, but in {title} it must be {wanted}")
    return sizes


def check_names(fields: list[Field], given: Collection[str], title: str) -> None:
    takes = ", ".join(f"`{x.name}`" + " (optional)" * x.is_optional for x in fields)
    for name in sorted(set(given) - {x.name for x in fields}):
        advice = "; give the bias to the epilogue" * name.endswith("bias")
        raise ArgumentError(f"{title} has no tensor `{name}`; it has {takes}{advice}")
    for name in (x.name for x in fields if not x.is_optional and x.name not in given):
        raise ArgumentError(f"`{name}` is missing; {title} has {takes}")


def _fits(axis: str, length: Dim, sizes: dict[str, Dim]) -> bool:
    name, _, divisor = axis.partition("/")
    if not name.isdigit():
        sizes.setdefault(name, length * int(divisor or 1))
    return _length(axis, sizes) == length


def _length(axis: str, sizes: Mapping[str, Dim]) -> Dim | None:
    name, _, divisor = axis.partition("/")
    if name.isdigit():
        return Dim.of(int(name))
    if name not in sizes:
        return None
    size, count = sizes[name], int(divisor or 1)
    return size / count if size.constant is None else Dim.of(-(-size.constant // count))


def layer_of(form: Format, given: Mapping[str, Spec], title: str) -> Layer:
    sizes = measure(form.fields, given, title)
    k = sizes["k"]
    check_depth(k, f"`{form.codes.name}` is {given[form.codes.name]}")
    experts = (sizes["experts"],) if "experts" in sizes else ()
    return Layer(experts, k, sizes["n"], sizes.get("groups", k / PACKED_RUN))


def check_depth(k: Dim, source: str) -> None:
    if k.constant is not None and (k.constant % PACKED_RUN or not k.constant):
        raise ShapeError(
            f"{source}, so k is {k}, but it must be a positive multiple of {PACKED_RUN}"
        )


def group_size(form: Format, layer: Layer, first_group: int | None) -> int | None:
    """None for a whole row. `first_group` is its length, where the group indices tell."""
    if layer.groups == 1:
        return None
    k, groups = layer.k.constant, layer.groups.constant
    ratio = (layer.k / layer.groups).constant if len(layer.groups.terms) == 1 else None
    sizes = {ratio} if ratio else set()
    if form.has_partial_groups and k and groups:
        power = 1 << ((k - 1) // groups).bit_length()
        sizes |= {x for x in (power, first_group) if x and -(-k // x) == groups}
        sizes = sizes & {first_group} or sizes
    if len(sizes) > 1:
        assert form.group_indices
        raise ShapeError(
            f"`{form.scales.name}` has {groups} groups for k = {k}, which fits groups of "
            f"{' and of '.join(map(str, sorted(sizes)))}; pass a `{form.group_indices.name}` "
            "with values that tell which"
        )
    size = next(iter(sizes), None)
    if size is None or not is_supported(size):
        raise ShapeError(
            f"`{form.scales.name}` has {layer.groups} groups for k = {layer.k}, but a group must "
            f"be {GROUP_RULE}"
        )
    return size


def is_supported(group: int | None) -> bool:
    return group is None or group in GROUPS or (group > 0 and group % GROUPS[-1] == 0)
