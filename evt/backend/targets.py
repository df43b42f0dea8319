"""The targets, and the names and cards that stand for each."""

import re
from collections.abc import Iterable
from dataclasses import replace

from evt.backend.cards import capability_of_card, split_cards
from evt.ir import Target
from evt.ir.dtypes import DType, bf16, e4m3, e5m2, f16, f32, i8
from evt.ir.errors import TargetError
from evt.ir.nodes import Access

_VECTORS = frozenset((Access.DIRECT, Access.SCALAR, Access.ROW, Access.COLUMN))
# Cards from 8.9 on. Those of 12.x have SM89's tensor instructions and its shared memory.
_FP8_CARDS = tuple((card, str(card)) for card in (89, 90, 100, 103, 107, 110, 120, 121))
# By family and card, the operands that the family's own instructions lack there.
_LACKS = {("sm100", 103): (i8,)}

SM80 = Target(
    name="sm80",
    family="sm80",
    architectures=((80, "80"), (86, "86"), (87, "87"), (88, "88"), *_FP8_CARDS),
    shared_memory=101_376,
    operand_types=(f16, bf16, f32, i8),
    loads=_VECTORS | {Access.TILE},
    stores=frozenset((Access.DIRECT, Access.TILE)),
    column_major_tiles=False,
    column_major_d=False,
    flexible_vectors=False,
    viewed_vectors=False,
    staged_row_bytes=None,
    widest_group=128,
)
SM89 = replace(
    SM80, name="sm89", architectures=_FP8_CARDS, operand_types=(*SM80.operand_types, e4m3, e5m2)
)
SM90 = Target(
    name="sm90",
    family="sm90",
    architectures=((90, "90a"),),
    shared_memory=232_448,
    operand_types=SM89.operand_types,
    loads=_VECTORS | {Access.TILE, Access.BOX, Access.ROWS, Access.C},
    stores=frozenset((Access.DIRECT, Access.TILE, Access.BOX, Access.ROWS, Access.D)),
    column_major_tiles=True,
    column_major_d=True,
    flexible_vectors=True,
    viewed_vectors=True,
    staged_row_bytes=768,
    widest_group=256,
    loads_runs=True,
)
SM100 = replace(
    SM90,
    name="sm100",
    family="sm100",
    architectures=((100, "100a"), (103, "103a")),
    loads=SM90.loads - {Access.ROWS},
    stores=SM90.stores - {Access.ROWS},
    column_major_d=False,
    viewed_vectors=False,
    staged_row_bytes=256,
    widest_group=128,
    loads_runs=False,
)

TARGETS = {target.name: target for target in (SM80, SM89, SM90, SM100)}


def get_target(name: object) -> Target:
    """Accept "sm90" as people write it: "SM90", "sm_90a", "90", 90, "9.0", "H100" or "Hopper"."""
    text = str(name).strip().lower()
    match = re.fullmatch(r"(?:sm|compute)?[-_ ]?(\d+)\.?(\d)[af]?(\+ptx|-real|-virtual)?", text)
    capability = int(match[1] + match[2]) if match else capability_of_card(text)
    if capability is None or _native_target(capability) is None:
        raise TargetError(
            f"evt has no target {name!r}; it has {', '.join(TARGETS)}, and takes any compute "
            "capability from 8.0 on, as `nvidia-smi --query-gpu=compute_cap --format=csv` prints it"
        )
    return target_for_capability(capability)


def get_targets(names: object) -> list[Target]:
    """Each once. A name may also be several, as in "80,90", "80;90" or "8.0 9.0"."""
    words = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    between = re.compile(r"[,;]|(?<=\d)\s+(?=sm|\d+\.\d)")
    parts = (part for word in words for part in between.split(str(word).strip(",; ")))
    return list(dict.fromkeys(get_target(name) for part in parts for name in split_cards(part)))


def target_for_capability(capability: int, operand: DType | None = None) -> Target:
    """The best target for a card, where 90 stands for compute capability 9.0."""
    target = _native_target(capability, operand)
    if target is None:
        cards = ", ".join(f"{number / 10}" for number, _ in SM80.architectures)
        raise TargetError(
            f"evt has no kernels for compute capability {capability / 10}; it has them for {cards}"
        )
    return target


def _native_target(capability: int, operand: DType | None = None) -> Target | None:
    newest_first = reversed(TARGETS.values())
    return next((x for x in newest_first if capability in dict(cards_for(x, operand))), None)


def cards_for(target: Target, operand: DType | None) -> tuple[tuple[int, str], ...]:
    """Those of its architectures on which it can multiply such operands."""
    return tuple(
        (card, name)
        for card, name in target.architectures
        if operand not in _LACKS.get((target.family, card), ())
    )
