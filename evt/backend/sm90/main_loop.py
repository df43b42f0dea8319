"""The loaders and the multiplier of the SM90 kernel, as C++ types."""

import math
from typing import NamedTuple

from evt.backend import tma
from evt.backend.sm90.runs import runs_of
from evt.ir.dtypes import f32, i8
from evt.ir.product import Product
from evt.ir.spec import VECTOR_BYTES
from evt.ir.variants import Code, scale_block

_WGMMA_TYPES = {f32: "tf32", i8: "s8"}


class MainLoop(NamedTuple):
    product: Product
    rows: int
    columns: int
    depth: int
    is_swapped: bool
    promotes: bool

    @property
    def stage_bytes(self) -> int:
        values = self.rows * self.product.a.dtype.size + self.columns * weight_size(self.product)
        return int(values * self.depth) + self._scale_bytes("a") + self._scale_bytes("b")

    @property
    def width(self) -> int:
        """The instruction's. The widest band leaves room to promote only half of it at once."""
        whole = self.rows if self.is_swapped else self.columns
        return whole // 2 if self.promotes and whole == 256 else whole

    @property
    def instruction(self) -> str:
        """The macro that declares it."""
        a, b, order = self.product.a.dtype, self.product.b.dtype, -1 if self.is_swapped else 1
        decodes, width = self.product.decodes, self.width
        types = (_WGMMA_TYPES.get(x, x.name) for x in (a, a if decodes else b)[::order])
        opcode = f"k{32 // a.size}.{'s32' if a is i8 else 'f32'}.{'.'.join(types)}"
        signs = [] if a is i8 else [1, 1]
        majors = tma.majors(self.product)[::order][decodes:] if a.size == 2 else ()
        flags = "".join(f", {flag}" for flag in (*signs, *(int(x != "K") for x in majors)))
        rest = f'{width}, "{opcode}", "{flags}"'
        if not decodes:
            return f"EVT_WGMMA(Instruction, {self.product.accumulator.cpp}, {rest})"
        left = ", ".join(f"%{3 + width // 2 + i}" for i in range(4))
        return f'EVT_WGMMA_FROM_REGISTERS(Instruction, {rest},\n    /*left=*/"{left}")'

    @property
    def row_alignment(self) -> int:
        """A group's first tile starts at a multiple of this, since TMA's boxes have to."""
        is_along_m = self.product.grouped and tma.majors(self.product)[0] != "K"
        return VECTOR_BYTES // self.product.a.dtype.size if is_along_m else 1

    @property
    def loader_of_a(self) -> str:
        product, sizes = self.product, "Tile::kRows, Tile::kDepth"
        element, major = product.a.dtype.cpp, tma.majors(product)[0]
        if rows := product.extra("a.rows"):
            loader = f"sm90::GatherLoader<{element}, {sizes}, /*Index=*/{rows.dtype.cpp}>"
        else:
            start = ", /*kFromAnyRow=*/true" * product.grouped
            loader = f"sm90::Loader<{element}, sm90::Major::k{major}, {sizes}{start}>"
        return self._with_scales("a", loader)

    @property
    def loader_of_b(self) -> str:
        product, depth = self.product, "Tile::kDepth" + " / 2" * bool(self.product.packed)
        stage = f"{product.b.dtype.cpp}, sm90::Major::k{tma.majors(product)[1]}, Tile::kColumns"
        loader = f"sm90::Loader<{stage}, {depth}>"
        if runs := runs_of(product):
            parts = f", /*kParts=*/{len(product.parts)}" * bool(product.parts)
            loader = f"sm90::RunLoader<{stage}, {depth}, Tile::kRun, sm90::{runs.order}{parts}>"
        return self._with_scales("b", f"sm90::Nibbles<{loader}>" if product.packed else loader)

    @property
    def multiplier(self) -> str:
        half, packed = self.product.a.dtype.cpp, self.product.packed
        if not self.product.decodes:
            return f"sm90::Multiply{'AndPromote' * self.promotes}<Instruction>"
        if packed is None:
            decoder = f"Bytes<{half}, {self.product.b.dtype.cpp}>"
        elif packed.code is Code.E2M1:
            decoder = f"E2m1<{half}>"
        else:
            has_zeros = str(packed.code is Code.INT4_WITH_ZERO).lower()
            decoder = f"Int4<{half}, /*kGroup=*/{packed.group}, /*kHasZeros=*/{has_zeros}>"
        return f"sm90::DecodeAndMultiply<Instruction, sm90::{decoder}>"

    def _with_scales(self, operand: str, loader: str) -> str:
        if not (block := scale_block(self.product.variants, operand)):
            return loader
        return (
            f"sm90::WithScales<{loader}, Tile::kDepth, /*kBlockRows=*/{block[0]}, "
            f"/*kBlockDepth=*/{block[1]}, /*kUnit=*/{self._unit(operand, block[0])}>"
        )

    def _unit(self, operand: str, lines: int) -> int:
        """How many rows of a stage surely lie in one block. A group of a's starts anywhere."""
        runs = runs_of(self.product)
        return 1 if operand == "a" else math.gcd(lines, self.columns, runs.length if runs else 0)

    def _scale_bytes(self, operand: str) -> int:
        if not (block := scale_block(self.product.variants, operand)):
            return 0
        count = (self.rows if operand == "a" else self.columns) // self._unit(operand, block[0])
        return -(-count * max(self.depth // block[1], 1) // 2) * 8


def weight_size(product: Product) -> float:
    """The bytes of an element of b."""
    return 0.5 if product.packed else product.b.dtype.size


def headers(product: Product) -> list[str]:
    """Those that the kernel needs beside its own."""
    wanted = {
        "run_loader": runs_of(product),
        "gather_loader": product.gathers,
        "scales": any(scale_block(product.variants, operand) for operand in "ab"),
        "decode_and_multiply": product.decodes,
        "reordered": product.extra("b.order"),
    }
    return [f"sm90/{name}.hpp" for name, is_wanted in wanted.items() if is_wanted]
