"""The matrix product that an epilogue follows, with all the tensors that its main loop reads."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from evt.ir.dims import ONE, Dim, Shape
from evt.ir.dtypes import DType, Kind, f32, i32
from evt.ir.index import Index, Var
from evt.ir.spec import Parameter, Spec
from evt.ir.views import View


@dataclass(frozen=True)
class Variant:
    """One way in which a product is more than `a @ b`. Its fields are fixed in the kernel."""

    noun: ClassVar[str]  # What messages call such a product.
    spelling: ClassVar[str]  # How a caller asks for it.

    def operands(self, product: "Product") -> tuple[Parameter, ...]:
        """The tensors that it adds to a and b."""
        return ()


@dataclass(frozen=True)
class Grouped(Variant):
    """Each group of a's rows has a matrix of its own. l counts them, and only b has that axis."""

    noun = "a grouped product"
    spelling = "`evt.grouped(weights, offsets)` as `b`"

    def operands(self, product: "Product") -> tuple[Parameter, ...]:
        return (Parameter("offsets", Spec(i32, (product.l,), unit_axis=0, align=1)),)


@dataclass(frozen=True)
class Product:
    a: Spec
    b: Spec
    variants: tuple[Variant, ...] = ()

    @cached_property
    def operands(self) -> tuple[Parameter, ...]:
        """In the order in which calls, the evaluator and the C struct have them."""
        added = (operand for variant in self.variants for operand in variant.operands(self))
        return Parameter("a", self.a), Parameter("b", self.b), *added

    @property
    def grouped(self) -> bool:
        return Grouped() in self.variants

    @property
    def l(self) -> Dim:
        batches = (*self.a.shape[:-2], *self.b.shape[:-2])
        return next((size for size in batches if size != ONE), ONE)

    @property
    def m(self) -> Dim:
        return self.a.shape[-2]

    @property
    def n(self) -> Dim:
        return self.b.shape[-1]

    @property
    def k(self) -> Dim:
        return self.a.shape[-1]

    @property
    def is_batched(self) -> bool:
        return not self.grouped and 3 in (len(self.a.shape), len(self.b.shape))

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

    def extents(self, axes: Iterable[str]) -> Shape:
        return tuple((self.l, self.m, self.n)["lmn".index(axis)] for axis in axes)

    def plain_view(self, axes: Iterable[str]) -> View:
        """Of a tensor that has just these axes."""
        return View(self.axes, tuple(Index.of(self.axes["lmn".index(axis)]) for axis in axes))
