"""Makes scaled and packed operands from plain specs and the words of their options."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import evt
from evt.api.packed import packed_like
from evt.cli.values import read_spec
from evt.ir.dims import Dim
from evt.ir.dtypes import f32
from evt.ir.errors import ArgumentError
from evt.ir.spec import Spec

_SCALED = re.compile(r"\s*([ab])\s*=\s*(\d{1,9})\s*[xX×,]\s*(\d{1,9})\s*(?::(.*))?", re.DOTALL)


class Scaling(NamedTuple):
    block: tuple[int, int]
    scales: Spec | None

    def apply(self, values: Spec) -> object:
        return evt.scaled(values, self.scales or self._scales_of(values), self.block)

    def _scales_of(self, values: Spec) -> Spec:
        """They lie in memory as the values do."""
        counts = map(_count, values.shape[-2:], self.block)
        scales = Spec.dense(f32, (*values.shape[:-2], *counts))
        is_transposed = values.unit_axis == len(values.shape) - 2
        return Spec.dense(f32, scales.T.shape).T if is_transposed else scales


def _count(size: Dim, block: int) -> Dim:
    if block <= 1:
        return size
    return Dim.of(f"{size} blocks" if size.constant is None else -(-size.constant // block))


def read_scalings(words: Sequence[str]) -> dict[str, Scaling]:
    scalings = {}
    for word in words:
        if not (match := _SCALED.fullmatch(word)) or match[1] in scalings:
            raise ArgumentError(
                f"cannot read --scaled {word!r}; write it once for each operand, as in a=1x128 or "
                "b=128x128. The scales' spec may follow a colon"
            )
        scales = None if match[4] is None else read_spec(match[4])
        scalings[match[1]] = Scaling((int(match[2]), int(match[3])), scales)
    return scalings


def read_packed(text: str, weights: Spec) -> object:
    """The format, the group size, and those of its optional tensors that the checkpoint has."""
    format, *names = (word.strip() for word in text.split(","))
    size = names.pop(0) if names else "32" * (format == "mxfp4")
    if not re.fullmatch(r"\d{1,9}|row", size):
        raise ArgumentError(
            f"cannot read --packed {text!r}; give the format, the group size or `row`, and any "
            "optional tensors, as in awq,128 or gptq,64,g_idx"
        )
    return packed_like(weights, format, None if size == "row" else int(size), names)
