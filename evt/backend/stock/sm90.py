"""The nodes of `cutlass::epilogue::fusion`, for the TMA epilogues of SM90."""

from functools import cached_property
from typing import NamedTuple

from evt.backend.plan.checks import Check
from evt.backend.stock.family import Family, Reduction, loading, storing, wide_type
from evt.backend.stock.tensors import Tensor, is_whole_tile
from evt.backend.stock.visitor import NEAREST, Visitor
from evt.ir import Node, nodes
from evt.ir.spec import VECTOR_BYTES

# For auxiliary tiles: bytes for each element of an epilogue tile, over all stages. With the largest
# that the builder chooses, this leaves a main loop of 128×128 two stages or more.
_BUFFER_BYTES = 24
_MOST_LOAD_STAGES, _MOST_STORE_STAGES = 4, 2


class CollectiveTile(NamedTuple):
    """C or D."""

    element: str = "void"
    stride_type: str = "cute::Stride<int64_t, _1, int64_t>"
    strides: str = "{}"
    address: str = "nullptr"
    alignment: int = VECTOR_BYTES


class Sm90(Family):
    accumulator, scalar = "fusion::Sm90AccFetch", "fusion::Sm90ScalarBroadcast"
    compute, tree, dag = "fusion::Sm90Compute", "fusion::Sm90EVT", "fusion::Sm90TopologicalVisitor"

    @cached_property
    def _c(self) -> Tensor | None:
        # The collective may hold any other C in the accumulator's type, and so change its values.
        suitable = (
            x
            for x in self._whole_tiles(nodes.Load)
            if x.dtype is self.graph.product.accumulator or (x.dtype.size, x.contiguous) == (2, "n")
        )
        return next(suitable, None)

    @cached_property
    def _d(self) -> Tensor | None:
        return next(iter(self._whole_tiles(nodes.Store)), None)

    @cached_property
    def _buffered(self) -> set[Node]:
        """The other tiles that go by TMA. Where there is no more room, threads go by themselves."""
        chosen, room = set(), _BUFFER_BYTES
        for kind, stages in ((nodes.Store, _MOST_STORE_STAGES), (nodes.Load, _MOST_LOAD_STAGES)):
            for tensor in self._tma_tiles(kind):
                if tensor not in (self._c, self._d) and stages * tensor.dtype.size <= room:
                    chosen.add(tensor.node)
                    room -= stages * tensor.dtype.size
        return chosen

    @property
    def collective_tiles(self) -> dict[str, CollectiveTile]:
        return {
            letter: CollectiveTile(x.dtype.cpp, *self._tma_layout(x), x.address, x.alignment)
            if x
            else CollectiveTile()
            for letter, x in (("C", self._c), ("D", self._d))
        }

    def sinks(self) -> list[Visitor]:
        """What the last one returns goes to D, and has to have its type, or the product's."""
        for tensor in self.tensors.values():
            if tensor in (self._c, self._d) or tensor.node in self._buffered:
                strides = (tensor.stride(x) for x in tensor.axes if x != tensor.contiguous)
                condition = " && ".join(f"0 <= {x} && {x} < 1LL << 38" for x in strides)
                message = f"the strides of {tensor.port.parameter.name} are out of TMA's range"
                self.checks.append(Check(condition, message))
        by_root = dict(zip(self.graph.roots, super().sinks(), strict=True))
        last = by_root.pop(self._d.node) if self._d else self.product()
        return [*by_root.values(), last]

    def load_scalar(self, tensor: Tensor) -> Visitor:
        parameters, arguments = [tensor.dtype.cpp], {"scalar_ptrs[0]": tensor.address}
        if tensor.axes:
            layout, arguments["dScalar[0]"] = tensor.layout("_0", "_0")
            parameters.append(layout)
        return loading(tensor, self.scalar, tuple(parameters), arguments)

    def load(self, tensor: Tensor) -> Visitor:
        element = tensor.dtype.cpp
        if tensor is self._c:
            return loading(tensor, "fusion::Sm90SrcFetch", ("ElementC",), {}, tensor.alignment)
        if tensor.is_vector:
            own = "bool" if tensor.may_be_one_value else "_1"
            kind, types = ("Row", ("_0", own)) if tensor.contiguous == "n" else ("Col", (own, "_0"))
            layout, strides = tensor.layout(*types)
            broadcast = "0", "TileShape", element, element, layout, *_options(tensor)
            arguments = {f"ptr_{kind.lower()}": tensor.address, f"d{kind}": strides}
            return loading(tensor, f"fusion::Sm90{kind}Broadcast", broadcast, arguments)
        if tensor.node in self._buffered:
            layout, strides = self._tma_layout(tensor)
            arguments = {"ptr_aux": tensor.address, "dAux": strides}
            return loading(tensor, "TmaLoad", (element, layout), arguments, tensor.alignment)
        layout, strides = tensor.layout()
        parameters = "0", "void", element, layout, "void", "void", *_options(tensor)
        arguments = {"ptr_aux": tensor.address, "dAux": strides}
        return loading(tensor, "fusion::Sm90AuxLoad", parameters, arguments)

    def store(self, tensor: Tensor, operand: Visitor) -> Visitor:
        element, run = tensor.dtype.cpp, tensor.alignment
        if tensor is self._d:
            wide = wide_type(tensor.dtype).cpp
            conversion = "cutlass::epilogue::thread::Identity", "ElementD", wide, NEAREST
            return storing(tensor, self.compute, conversion, {}, operand, run)
        if tensor.node in self._buffered:
            layout, strides = self._tma_layout(tensor)
            arguments = {"ptr_aux": tensor.address, "dAux": strides}
            return storing(tensor, "TmaStore", (element, layout), arguments, operand, run)
        layout, strides = tensor.layout()
        parameters = "0", "void", element, NEAREST, layout, "void", "void", *_options(tensor)
        arguments = {"ptr_aux": tensor.address, "dAux": strides}
        return storing(tensor, "fusion::Sm90AuxStore", parameters, arguments, operand)

    def reduce(self, reduction: Reduction) -> Visitor:
        """A vector's parts meet in the workspace, in a fixed order. A scalar has only atomics."""
        tensor, combine = reduction.tensor, reduction.combine
        layout, strides = tensor.layout(*reduction.strides)
        types = tensor.dtype.cpp, reduction.dtype.cpp, NEAREST, layout
        if not reduction.kept:
            parameters = combine, self.atomic(reduction), *types
            return reduction.visitor(
                "fusion::Sm90ScalarReduction",
                parameters,
                ptr_scalar=tensor.address,
                dScalar=strides,
            )
        kind = "Row" if reduction.kept == "n" else "Col"
        return reduction.visitor(
            f"fusion::Sm90{kind}Reduction",
            (combine, combine, combine, "0", "TileShape", *types),
            **{f"ptr_{kind.lower()}": tensor.address, f"d{kind}": strides},
        )

    def _tma_tiles(self, kind: type[nodes.Action]) -> list[Tensor]:
        return [
            x
            for x in self.tensors.values()
            if isinstance(x.node.action, kind)
            and {"m", "n"} <= x.axes.keys()
            and x.contiguous in ("m", "n")
            and x.port.spec.is_vector_aligned
            and not x.is_optional
        ]

    def _whole_tiles(self, kind: type[nodes.Action]) -> list[Tensor]:
        return [x for x in self._tma_tiles(kind) if is_whole_tile(self.graph, x)]

    def _tma_layout(self, tensor: Tensor) -> tuple[str, str]:
        m, n = ("_1" if axis == tensor.contiguous else "int64_t" for axis in "mn")
        return tensor.layout(m, n, "int64_t" if is_whole_tile(self.graph, tensor) else "_0")


def _options(tensor: Tensor) -> tuple[str, str]:
    return "/*Alignment=*/1", f"/*EnableNullptr=*/{str(tensor.is_optional).lower()}"
