"""Finds, for a product of an ATen graph, the largest region that evt fuses without a slow part."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any, NamedTuple

import torch

from evt.api.kernel import Kernel
from evt.backend.config import Config
from evt.backend.plan.slow import slow_main_loop, slow_moves
from evt.backend.targets import SM90
from evt.call.function import Function
from evt.call.inputs import Inputs, Leaf
from evt.call.layouts import lower_for
from evt.call.trace import Example, Trace
from evt.compiler.lowering import Compiled
from evt.compiler.options import Options
from evt.frontend.arguments.call import Signature
from evt.frontend.arguments.operands import concatenated, gathered, grouped
from evt.frontend.arguments.tensors import Tensor, dense_strides
from evt.inductor import aten
from evt.inductor.program import FILE, Program
from evt.inductor.regions import Region, find_region, siblings_of
from evt.inductor.scales import BlockScales, with_scales
from evt.inductor.shapes import Flat
from evt.inductor.translate import Translation
from evt.ir import nodes
from evt.ir.dtypes import bf16, f32, i32, u8
from evt.ir.errors import Error
from evt.ir.spec import VECTOR_BYTES, Spec
from evt.torch import internals
from evt.tuning.reuse import Equals

_LEAST_UNALIGNED_COLUMNS = 1024  # A narrower product is over too soon to repay a build.
# Within these sizes, evt's plain product was measured to be faster than cuBLAS's.
_FEW_ROWS, _LEAST_N_AND_K = 64, 512


class TracedProgram(NamedTuple):
    function: Function
    inputs: Inputs
    trace: Trace


@dataclass(frozen=True)
class Fusion:
    translation: Translation
    traced: TracedProgram
    compiled: Compiled  # What a call at the example sizes runs.

    @property
    def kernel(self) -> Kernel:
        function, inputs, trace = self.traced
        return Kernel(function, trace, self.compiled, inputs)


class _SetbackError(Exception):
    """Without `culprit` the region may do. If that is a product, none will."""

    def __init__(self, culprit: Any, reason: str) -> None:
        self.culprit, self.reason = culprit, reason


class Search:
    """For one graph."""

    def __init__(self, graph: Any) -> None:
        values = ((aten.value_of(x), x) for x in graph.find_nodes(op="placeholder"))
        self._symbols = {str(x): node for x, node in values if isinstance(x, torch.SymInt)}
        self._traces: dict[str, TracedProgram | Error] = {}

    def find(self, product: Any) -> Fusion | str:
        """Or else why it stays with Inductor."""
        if reason := _obstacle(product):
            return reason
        try:
            siblings = siblings_of(product)
            found = self._largest(siblings)
            return self._largest([product]) if isinstance(found, str) and siblings[1:] else found
        except Error as error:
            return error.message
        except Exception as error:  # A search changes nothing, so the model can do without it.
            reason = f"evt failed on a product, and leaves it to Inductor: {error!r}"
            warnings.warn(reason, RuntimeWarning, stacklevel=1)
            return reason

    def _largest(self, products: Sequence[Any]) -> Fusion | str:
        banned: set[Any] = set()
        reason = "nothing that evt would gain on, without losing accuracy, follows it"
        while _gains(region := find_region(products, banned)):
            try:
                return self._fuse(region)
            except _SetbackError as setback:
                culprits, reason = _to_ban(region, setback.culprit), setback.reason
                if not culprits.isdisjoint(products) or culprits <= banned:
                    break
                banned |= culprits
        return reason

    def _fuse(self, region: Region) -> Fusion:
        translation = Translation(region, self._symbols)
        try:
            traced = self._trace(translation.program())
            executable, leaves = traced.trace.executable, _examples(translation)
            out = [None] * len(region.results)
            lowered, sizes = lower_for(
                executable.traced, leaves, out, executable.sizes(leaves), None
            )
        except Error as error:
            is_step = error.location is not None and error.location.file == FILE
            at = translation.origins[error.location.line] if error.location and is_step else None
            raise _SetbackError(at or translation.culprit, error.message) from None

        for reason in slow_main_loop(lowered.graph, lowered.target):
            raise _SetbackError(region.following[-1], reason)
        for move, reason in slow_moves(lowered.graph, lowered.target):
            if isinstance(move, nodes.Load):
                culprit = list(translation.tensors)[move.argument]
                raise _SetbackError(culprit, f"it would be slow: {reason}")
            if not _has_unaligned_rows(region):  # Else it is still the faster way.
                raise _SetbackError(region.results[move.result], f"it would be slow: {reason}")
        compiled = Equals(lowered, lowered.chooser.equals(sizes)).prefer_built(None)
        return Fusion(translation, traced, compiled)

    def _trace(self, program: Program) -> TracedProgram:
        if (key := repr(program)) not in self._traces:
            try:
                with internals.without_modes():
                    self._traces[key] = _trace(program)
            except Error as error:
                self._traces[key] = error
        if isinstance(known := self._traces[key], Error):
            raise known
        return known


def _trace(program: Program) -> TracedProgram:
    a, *parts = with_scales((program.a, *program.parts), program.lines)
    dtype, b = program.a.dtype, concatenated(parts)
    options = Options(
        target=SM90,
        name=program.name,
        config=Config(fast_accum=program.fast_accum or None),
        fast_math=dtype is bf16 or dtype.size == 1,  # Their errors are as large as f16's rounding.
        tf32=dtype is f32,
    )
    function = Function(Signature(program), options)
    a = gathered(a, program.rows) if program.rows else a
    offsets = Spec.dense(i32, program.parts[0].shape[:1])
    inputs = function.bind(
        a, grouped(b, offsets) if program.is_grouped else b, program.arguments, {}
    )
    return TracedProgram(function, inputs, Trace(function.signature, options, Example.of(inputs)))


def _obstacle(product: Any) -> str | None:
    a, b = map(aten.value_of, aten.operands_of(product))
    if a.dtype is torch.float32 and not internals.allows_tf32():
        return "its operands are float32, and PyTorch is not set to multiply them as TF32"
    if a.dtype.itemsize > 4 or a.is_complex():
        return f"its operands are {a.dtype}"
    if not all(map(aten.example, (*a.shape, *b.shape))):
        return "it is empty, or its size depends on data"
    if aten.name_of(product) == "_grouped_mm" and (a.ndim, b.ndim) != (2, 3):
        return "it does not group the rows of one matrix"
    return None


def _gains(region: Region) -> bool:
    """cuBLAS adds a bias by itself, and so does any kernel of Inductor's that follows."""

    def is_bias(node: Any) -> bool:
        if aten.name_of(node) != "add":
            return False
        smallest = min(map(aten.elements_of, node.all_input_nodes))
        return smallest <= aten.example(aten.value_of(node).shape[-1])

    steps = (x for x in region.following if x not in region.products and not aten.is_free(x))
    is_faster_alone = _has_unaligned_rows(region) or _has_few_rows(region)
    return len(region.products) > 1 or not all(map(is_bias, steps)) or is_faster_alone


def _has_unaligned_rows(region: Region) -> bool:
    """For those, as in GPT-2's head, cuBLAS falls back on a kernel that is several times slower."""
    value = aten.value_of(region.products[0])
    n = aten.example(value.shape[-1])
    is_unaligned = n * value.itemsize % VECTOR_BYTES != 0
    return _is_plain(region) and n >= _LEAST_UNALIGNED_COLUMNS and is_unaligned


def _has_few_rows(region: Region) -> bool:
    """As in decoding. The gradient of a low weight has few too, but its `a` is transposed."""
    a, b = map(aten.value_of, aten.operands_of(region.products[0]))
    is_low = aten.example(a.shape[0]) <= _FEW_ROWS and aten.example(a.stride(-1)) == 1
    return _is_plain(region) and is_low and min(map(aten.example, b.shape)) >= _LEAST_N_AND_K


def _is_plain(region: Region) -> bool:
    product = region.products[0]
    return aten.name_of(product) in ("mm", "addmm") and aten.value_of(product).itemsize == 2


def _to_ban(region: Region, culprit: Any) -> set[Any]:
    """Reductions go first. Mostly one feeds back, and then Inductor does them all in one pass."""
    members = region.members
    if reductions := {node for node in members if aten.name_of(node) in aten.REDUCTIONS}:
        return reductions
    users = (user for user in culprit.users if user in members)
    return {culprit if culprit in members else max(users, default=region.products[0])}


def _examples(translation: Translation) -> list[Leaf]:
    """The kernel's inputs in the call that is being compiled, with no memory."""

    def leaf(node: Any, flat: Flat | None = None) -> Tensor:
        fake, dtype = aten.value_of(node), aten.dtype_of(node)
        shape, strides = (tuple(map(aten.example, x)) for x in (fake.shape, fake.stride()))
        if flat and (flat.is_permuted or flat.is_reshaped):
            strides = dense_strides(shape := tuple(map(aten.example, flat.sizes)))
        address = aten.example(fake.storage_offset()) * dtype.size
        return Tensor(dtype, shape, strides, address, 0, "torch", None)

    def turned(node: Any) -> Tensor:
        *batch, k, n = (plain := leaf(node)).shape
        return replace(plain, strides=(*dense_strides((*batch, n, k))[:-2], 1, k), address=0)

    def rows(node: Any) -> Tensor:
        return replace(leaf(node), strides=(1,), address=0)

    def scales(given: BlockScales, is_swapped: bool) -> Tensor:
        own, step = leaf(given.node), -1 if is_swapped else 1
        shape = (leaf(given.unpadded).shape[1], own.shape[1]) if given.unpadded else own.shape
        return replace(own, shape=shape[::step], strides=own.strides[::step])

    leaves: list[Leaf] = [*translation.operands(leaf, turned, rows, scales)]
    leaves += starmap(leaf, translation.tensors.items())
    if sizes := [aten.example(aten.value_of(x)) for x in translation.names.words.values()]:
        leaves.append(Tensor(u8, (*sizes, 0), dense_strides((*sizes, 0)), 0, 0, "torch", None))
    return leaves
