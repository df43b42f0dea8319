"""The ways in which a product can be more than `a @ b`.

Calls, the C struct and the text form go by `Product.operands`. So a new kind of operand needs only:

- a `Variant` here, and its meaning in `ir/operands.py`;
- the function that users call, and its case in `split_operands`, which names the tensors that it
  adds (`frontend/arguments/operands.py`);
- those tensors' types and shapes (`frontend/trace/operands.py`);
- their way into the `Problem` of `core/launch.hpp` (`backend/plan/problem.py`);
- a loader, multiplier or scheduler in `cutlass_library/evt/sm90`, and in `backend/sm90` its C++
  type and shared memory (`main_loop.py`), tiles (`candidates.py`) and costs (`cost_model.py`);
- what autocast does to it (`torch/modes.py`), and its flag (`cli/request.py`).

Other targets and `--types-only` refuse every variant, and gradients those without `has_gradient`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, TypeVar

from evt.ir.dtypes import DType

SCALE_BLOCK = 128  # So many steps along k share a scale of `Scaled`.
PACKED_RUN = 32  # So many codes of a column are shuffled among themselves.
GROUPS = (32, 64, 128)


@dataclass(frozen=True)
class Variant:
    """Its fields are fixed in the kernel. The tensors that it adds are the product's `extras`."""

    noun: ClassVar[str]  # What messages call such a product.
    spelling: ClassVar[str]  # How a caller asks for it.
    has_gradient: ClassVar[bool] = False


@dataclass(frozen=True)
class Grouped(Variant):
    """Each group of a's rows has a matrix of its own. l counts them, and only b has that axis.

    It adds `offsets`.
    """

    noun = "a grouped product"
    spelling = "`evt.grouped(weights, offsets)` as `b`"
    has_gradient = True


@dataclass(frozen=True)
class Concatenated(Variant):
    """b is several tensors side by side: the product's `parts`."""

    noun = "a product with concatenated weights"
    spelling = "`evt.concatenated` of as many parts as `b`"
    has_gradient = True

    count: int


@dataclass(frozen=True)
class Gathered(Variant):
    """Row i of the product takes row `a.rows[i]` of a, or zeros if there is no such row."""

    noun = "a product with gathered rows"
    spelling = "`evt.gathered(x, rows)` as `a`"
    has_gradient = True


@dataclass(frozen=True)
class Scaled(Variant):
    """Each block of an operand is multiplied by an f32. Each of its matrices adds `NAME.scales`."""

    noun = "a product with block scales"
    spelling = "`evt.scaled` with the same blocks"

    operand: str  # "a" or "b".
    lines: int  # The rows of a, or columns of b, in a block.


class Code(Enum):
    """What the four bits of a packed weight are, and what an i32 word of its scales holds."""

    INT4 = auto()  # Less 8. The word has two groups' scales, the first in its low half.
    INT4_WITH_ZERO = auto()  # Less the integer in the word's high half. The low half is the scale.
    E2M1 = auto()  # A float. The word has four groups' scales, as biased exponents.

    @property
    def groups_in_word(self) -> int:
        return {Code.INT4: 2, Code.INT4_WITH_ZERO: 1, Code.E2M1: 4}[self]


@dataclass(frozen=True)
class Packed(Variant):
    """b has two weights in each byte, as `evt.ir.packing` lays out, so it is k / 2 deep.

    Each of its matrices adds `NAME.scales`. If the weights are reordered, their step j along k goes
    with column `b.order[j]` of a.
    """

    noun = "a product with packed weights"
    spelling = "`evt.packed` of the same format and group size as `b`"

    code: Code
    group: int  # So many steps along k share a scale.
    dtype: DType  # Of the scales, and of a decoded weight.
    is_reordered: bool = False

    @property
    def span(self) -> int:
        """The steps along k that share a word of scales."""
        return self.group * self.code.groups_in_word


V = TypeVar("V", bound=Variant)


def find_variant(variants: Iterable[Variant], cls: type[V]) -> V | None:
    return next((x for x in variants if isinstance(x, cls)), None)


def scale_block(variants: Iterable[Variant], operand: str) -> tuple[int, int] | None:
    """The lines, and the steps along k, of a or b that share an element of its scales."""
    for variant in variants:
        if isinstance(variant, Scaled) and variant.operand == operand:
            return variant.lines, SCALE_BLOCK
        if isinstance(variant, Packed) and operand == "b":
            return 1, variant.span
    return None


def block_shape(variants: Iterable[Variant], matrix: str) -> tuple[int, int] | None:
    """`scale_block` in the order of the last two axes of one of `Product.matrices`."""
    block = scale_block(variants, matrix[0])
    return block if block is None or matrix == "a" else (block[1], block[0])
