"""How 4-bit weights lie in memory, so that each thread of a kernel finds its own in one word.

Of each 32 steps along k, word c of a column holds the 8 that thread c of a quad gives to `wgmma`.
Its nibbles i and i + 4 are steps 8i + 2c and 8i + 2c + 1, so one mask takes out a pair.
"""

import re

import numpy as np

from evt.ir.dtypes import Array, bf16, convert, f16
from evt.ir.errors import ArgumentError
from evt.ir.variants import GROUPS, PACKED_RUN, Code, Packed

VERSION = 1

# The step that each nibble of a run holds, from the lowest on.
_STEPS = np.array([8 * (i % 4) + 2 * c + i // 4 for c in range(4) for i in range(8)])
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_LAYOUT = re.compile(r"evt packed (\d{1,9}): (.*)")


def layout_text(packed: Packed) -> str:
    """What is saved beside the tensors."""
    return f"evt packed {VERSION}: {packed.code.name.lower()}, {packed.group}, {packed.dtype}"


def read_layout(text: object, *, is_reordered: bool) -> Packed:
    match = _LAYOUT.fullmatch(text) if isinstance(text, str) else None
    if match and int(match[1]) != VERSION:
        raise ArgumentError(
            f"these packed weights have layout {match[1]}, but this evt reads {VERSION}; "
            "upgrade evt, or pack the checkpoint again"
        )
    if match and (packed := _KNOWN.get(match[0])):
        return Packed(packed.code, packed.group, packed.dtype, is_reordered)
    raise ArgumentError(f"{text!r:.80} is no layout of packed weights")


_KNOWN = {
    layout_text(packed): packed
    for packed in (
        Packed(Code.E2M1, 32, bf16),
        *(
            Packed(code, group, dtype)
            for code in (Code.INT4, Code.INT4_WITH_ZERO)
            for group in GROUPS
            for dtype in (f16, bf16)
        ),
    )
}


def pack_codes(codes: Array) -> Array:
    """From a u8 for each weight, (..., k, n), to two in each, contiguous along k."""
    eights = np.ascontiguousarray(codes.swapaxes(-1, -2)).view(np.uint64)
    # Steps 8 apart share a byte. The bytes of a run's two halves then alternate.
    first, second = (
        (eights[..., start::4] | eights[..., start + 1 :: 4] << 4).view(np.uint8).astype(np.uint16)
        for start in (0, 2)
    )
    packed: Array = (first | second << 8).view(np.uint8)
    return packed.swapaxes(-1, -2)


def pack_scales(code: Code, scales: Array, zeros: Array | None = None) -> Array:
    """From (..., groups, n) to i32 words. The scales have 16 bits, or for `E2M1` 8."""
    fields = scales.view(f"u{scales.itemsize}")
    if zeros is not None:
        return (fields.astype(np.uint32) | zeros.astype(np.uint32) << 16).view(np.int32)
    count = code.groups_in_word
    words = np.zeros((*fields.shape[:-2], -(-fields.shape[-2] // count), fields.shape[-1]), "u4")
    for place in range(count):
        own = fields[..., place::count, :]
        words[..., : own.shape[-2], :] |= own.astype(np.uint32) << (32 // count * place)
    return words.view(np.int32)


def unpack(packed: Packed, codes: Array, words: Array) -> Array:
    """The weights, (..., k, n), each rounded once to `packed.dtype`. They are not reordered."""
    *batch, depth, n = codes.shape
    steps = np.arange(2 * depth)
    nibbles = np.stack([codes & 15, codes >> 4], -2).reshape(*batch, 2 * depth, n)
    values = nibbles.take(
        steps // PACKED_RUN * PACKED_RUN + _STEPS.argsort()[steps % PACKED_RUN], -2
    )
    count = packed.code.groups_in_word
    shifts = (steps // packed.group % count * (32 // count)).astype(np.uint32)
    fields = words.astype(np.uint32).take(steps // packed.span, -2) >> shifts[:, None]
    if packed.code is Code.E2M1:
        exponents = (fields & 255).astype(np.int32)
        scales = np.where(exponents == 255, np.nan, np.ldexp(1.0, exponents - 127))
        return convert(np.concatenate([_E2M1, -_E2M1])[values] * scales, packed.dtype)
    zeros = fields >> 16 if packed.code is Code.INT4_WITH_ZERO else 8
    scales = fields.astype(np.uint16).view(packed.dtype.numpy).astype(np.float32)
    return convert((values.astype(np.float32) - zeros) * scales, packed.dtype)
