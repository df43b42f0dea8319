"""The matrix product that an epilogue follows, with all the tensors that its main loop reads."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

from evt.ir.dims import ONE, Dim, Shape, volume
from evt.ir.dtypes import DType, Kind, f32, i32
from evt.ir.index import Index, Var
from evt.ir.pairing import Pairing
from evt.ir.spec import Parameter, Spec
from evt.ir.variants import Gathered, Grouped, Packed, Scaled, Variant, find_variant
from evt.ir.views import View

# Where b is in parts or its columns pair up, it is loaded in runs of up to this many columns.
LONGEST_RUN = 32
MAX_PARTS = 8


@dataclass(frozen=True)
class Product:
    """Its leading axes are one batch, along l. An operand has all of them, or is shared.

    a and b are as they lie in memory: a gathered a has any number of rows.
    """

    a: Spec
    b: Spec
    variants: tuple[Variant, ...] = ()
    parts: tuple[Spec, ...] = ()  # If there are any, they take the place of b in memory.
    pairing: Pairing | None = None  # `fold_views` sets it, where columns that lie apart meet.
    merges_rows: bool = False  # If so, b is shared, and m counts the rows of the whole batch.
    extras: tuple[Parameter, ...] = ()  # What the variants add, such as offsets and scales.

    @cached_property
    def matrices(self) -> tuple[Parameter, ...]:
        """a, and then b or its parts."""
        parts = tuple(Parameter(f"b[{place}]", spec) for place, spec in enumerate(self.parts))
        return Parameter("a", self.a), *(parts or [Parameter("b", self.b)])

    @cached_property
    def operands(self) -> tuple[Parameter, ...]:
        """In the order in which calls, the evaluator and the C struct have them."""
        return *self.matrices, *self.extras

    def extra(self, name: str) -> Spec | None:
        return next((x.spec for x in self.extras if x.name == name), None)

    def with_matrices(self, specs: Sequence[Spec]) -> "Product":
        """The same product in other layouts."""
        a, first, *others = specs
        if not self.parts:
            return replace(self, a=a, b=first)
        align = min(part.alignment for part in specs[1:])
        b = replace(self.b, unit_axis=first.unit_axis, align=align)
        return replace(self, a=a, b=b, parts=(first, *others))

    def substitute(self, sizes: Mapping[str, Dim]) -> "Product":
        a, b, *parts = (
            replace(spec, shape=tuple(size.substitute(sizes) for size in spec.shape))
            for spec in (self.a, self.b, *self.parts)
        )
        extras = (replace(x, spec=x.spec.substitute(sizes)) for x in self.extras)
        return replace(self, a=a, b=b, parts=tuple(parts), extras=tuple(extras))

    def merged_axes(self, operand: Parameter) -> range:
        """Those of one of `operands` that the kernel walks with a single stride."""
        has_rows = self.merges_rows and operand.name == "a"
        return range(len(operand.spec.shape) - (1 if has_rows else 2))

    @property
    def grouped(self) -> bool:
        return Grouped() in self.variants

    @property
    def gathers(self) -> bool:
        return Gathered() in self.variants

    @property
    def is_scaled(self) -> bool:
        return find_variant(self.variants, Scaled) is not None

    @property
    def packed(self) -> Packed | None:
        return find_variant(self.variants, Packed)

    @property
    def decodes(self) -> bool:
        """Whether b is narrower than a, so that the main loop has to widen it."""
        return self.b.dtype.size < self.a.dtype.size

    @property
    def peculiarities(self) -> list[str]:
        """In words, each way in which its main loop is more than a plain GEMM's."""
        paired = ["a function in which columns that lie apart meet"] if self.pairing else []
        narrow = ["a product of 16 bits by 8"] if self.decodes and not self.packed else []
        return [*(variant.noun for variant in self.variants), *narrow, *paired]

    @cached_property
    def batch(self) -> Shape:
        """The leading axes of `a @ b`."""
        pairs = zip_longest(self.a.shape[-3::-1], self.b.shape[-3::-1], fillvalue=ONE)
        return tuple(theirs if own == ONE else own for own, theirs in pairs)[::-1]

    @property
    def full_shape(self) -> Shape:
        """As the user's function sees it. `shape` is the kernel's."""
        return *(() if self.grouped else self.batch), self._rows, self.n

    @property
    def l(self) -> Dim:
        return ONE if self.merges_rows else volume(self.batch)

    @property
    def m(self) -> Dim:
        return volume(self.a.shape[:-1]) if self.merges_rows else self._rows

    @property
    def _rows(self) -> Dim:
        rows = self.extra("a.rows")
        return rows.shape[0] if rows else self.a.shape[-2]

    @property
    def n(self) -> Dim:
        return self.b.shape[-1]

    @property
    def k(self) -> Dim:
        return self.a.shape[-1]

    @property
    def is_batched(self) -> bool:
        return bool(self.batch) and not (self.grouped or self.merges_rows)

    @property
    def shares_b(self) -> bool:
        """Whether all rows of all batch entries meet the same matrix."""
        return len(self.b.shape) == 2

    @property
    def shape(self) -> Shape:
        return self.extents(self.axes_of(None))

    @property
    def accumulator(self) -> DType:
        return i32 if self.a.dtype.kind is Kind.INTEGER else f32

    @property
    def axes(self) -> tuple[Var, ...]:
        """The variables of the element form."""
        return Var("l", self.l), Var("m", self.m), Var("n", self.n)

    def axes_of(self, domain: str | None) -> str:
        """Those over which a phase runs. None is the GEMM's domain."""
        return ("lmn" if self.is_batched else "mn") if domain is None else domain

    def lacks_group(self, domain: str | None) -> bool:
        """Whether a phase cannot tell the group: only a tile can, or a phase over the groups."""
        return self.grouped and domain is not None and "l" not in domain

    def extents(self, axes: Iterable[str]) -> Shape:
        return tuple((self.l, self.m, self.n)["lmn".index(axis)] for axis in axes)

    def plain_view(self, axes: Iterable[str]) -> View:
        """Of a tensor that has just these axes."""
        return View(self.axes, tuple(Index.of(self.axes["lmn".index(axis)]) for axis in axes))
