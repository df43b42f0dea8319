"""From a graph's nodes to CUTLASS's, as far as SM80 and SM90 agree."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from evt.backend import cpp
from evt.backend.interface import Interface
from evt.backend.names import Scope, type_name
from evt.backend.plan.checks import Check
from evt.backend.ports import absent_element
from evt.backend.stock.functors import compute_type, with_functors
from evt.backend.stock.tensors import Tensor, tensor_of
from evt.backend.stock.visitor import NEAREST, Visitor, refusal
from evt.backend.visitors.functors import Functor, make_functor
from evt.backend.visitors.labels import label_values
from evt.backend.visitors.tree import MAX_VISITORS
from evt.ir import Graph, Node, nodes
from evt.ir.dims import ONE
from evt.ir.dtypes import DType, Kind, f32, i32, i64
from evt.ir.reducers import AMAX, AMIN, PROD, SUM, Reducer

# `maximum` would drop a NaN. This one gives the NaN that `atomic_maximum` ranks highest.
_COMBINE = {
    SUM: "cutlass::plus",
    PROD: "cutlass::multiplies",
    AMAX: "cutlass::maximum_with_nan_propagation",
    AMIN: "cutlass::minimum_with_nan_propagation",
}
_ATOMICS = {SUM: "cutlass::atomic_add", AMAX: "cutlass::atomic_maximum"}
_LACKING: dict[type[nodes.Action], str] = {
    nodes.Pick: "none pairs two columns",
    nodes.Interleave: "none pairs two columns",
    nodes.ReduceGroup: "none reduces a group of columns, or gives a reduction back to the tile",
    nodes.Coordinate: "none gives an element's coordinates",
}


class Reduction(NamedTuple):
    """A reduction, and the tensor that it goes to."""

    reducer: Reducer
    kept: str  # "m", "n" or neither. With no stride along l, the tensor takes the whole batch.
    dtype: DType
    tensor: Tensor
    operand: Visitor

    @property
    def combine(self) -> str:
        return _COMBINE[self.reducer]

    @property
    def identity(self) -> str:
        return cpp.literal(self.reducer.identity_of(self.dtype), self.dtype)

    @property
    def strides(self) -> tuple[str, ...]:
        """The types of those along m and n."""
        return tuple("_1" if axis == self.kept else "_0" for axis in "mn")

    @property
    def size(self) -> str:
        """How many results there are."""
        return " * ".join(f"args.{x}" for x in self.tensor.axes) or "1"

    def visitor(self, template: str, parameters: tuple[str, ...], **arguments: str) -> Visitor:
        return Visitor(
            type_name("reduce", self.tensor.port.member.name),
            template,
            parameters,
            {**arguments, "reduction_identity": self.identity},
            (self.operand,),
            takes=self.dtype,
            checks=self.tensor.aligned(1),
        )


class Family(ABC):
    """The visitors of one graph. `sinks` are those that write results."""

    # CUTLASS's names.
    accumulator: ClassVar[str]
    scalar: ClassVar[str]
    compute: ClassVar[str]
    tree: ClassVar[str]
    dag: ClassVar[str]

    def __init__(self, graph: Graph, interface: Interface, fast_math: bool) -> None:
        _check(graph)
        self.graph, self.interface, self.fast_math = with_functors(graph), interface, fast_math
        self.functors: dict[Visitor, Functor] = {}
        self.reductions: list[Reduction] = []
        self.atomics: list[Reduction] = []
        self.checks: list[Check] = []  # Beside those of the visitors.
        self._labels, self._functor_names = label_values(self.graph), Scope(separator="")
        if len(self.graph.nodes) > MAX_VISITORS:
            raise refusal(graph.roots[-1], f"it would take more than {MAX_VISITORS} of them")
        moves = (x for x in self.graph.nodes if isinstance(x.action, nodes.Load | nodes.Store))
        self.tensors = {node: tensor_of(self.graph, interface, node) for node in moves}

    def sinks(self) -> list[Visitor]:
        """In the order in which they run."""
        visitors: dict[Node, Visitor] = {}
        for node in self.graph.nodes:
            if not isinstance(node.action, nodes.ReduceAxes):
                visitors[node] = self._visitor(node, visitors)
        return [visitors[root] for root in self.graph.roots]

    @abstractmethod
    def load(self, tensor: Tensor) -> Visitor:
        """Of one that varies along m or n."""

    @abstractmethod
    def load_scalar(self, tensor: Tensor) -> Visitor: ...

    @abstractmethod
    def store(self, tensor: Tensor, operand: Visitor) -> Visitor: ...

    @abstractmethod
    def reduce(self, reduction: Reduction) -> Visitor: ...

    def product(self) -> Visitor:
        dtype = self.graph.product.accumulator
        return Visitor("Accumulator", self.accumulator, gives=dtype, is_cheap=True)

    def atomic(self, reduction: Reduction) -> str:
        """The functor with which blocks combine their parts in the result itself."""
        tensor, name = reduction.tensor, reduction.tensor.port.parameter.name
        if reduction.reducer not in _ATOMICS:
            raise refusal(tensor.node, f"it would take an atomic `{reduction.reducer}`")
        if tensor.dtype is not reduction.dtype:
            raise refusal(tensor.node, f"atomics would round `{name}` to {tensor.dtype} many times")
        if "l" in tensor.axes and tensor.stride("l") != "1":
            # It is filled from its first element to its last.
            length = f"args.{reduction.kept}" if reduction.kept else "1"
            condition = f"args.l == 1 || {tensor.stride('l')} == {length}"
            self.checks.append(Check(condition, f"{name} must have no gaps"))
        self.atomics.append(reduction)
        return _ATOMICS[reduction.reducer]

    def _visitor(self, node: Node, visitors: dict[Node, Visitor]) -> Visitor:
        match node.action:
            case nodes.Accumulator():
                return self.product()
            case nodes.Scalar(argument):
                member = self.interface.arguments[argument].member.name
                return self._number(node, type_name("scalar", member), f"args.{member}")
            case nodes.SizeOf(size):
                value = f"{cpp.fragment_type(node.dtype)}({cpp.size(size, 'args')})"
                return self._number(node, type_name("scalar", self._labels[node]), value)
            case nodes.Constant(value):
                return self._number(node, "Constant", cpp.literal(value, node.dtype))
            case nodes.Load():
                tensor = self.tensors[node]
                return self.load_scalar(tensor) if tensor.is_scalar else self.load(tensor)
            case nodes.Fused() as fused:
                return self._functor(node, fused, tuple(visitors[x] for x in node.operands))
        (source,) = node.operands
        if isinstance(source.action, nodes.ReduceAxes):
            return self._reduction(node, source.action, visitors[source.operands[0]])
        return self.store(self.tensors[node], visitors[source])

    def _reduction(self, store: Node, action: nodes.ReduceAxes, operand: Visitor) -> Visitor:
        tensor, kept = self.tensors[store], action.kept("mn")
        if kept == "mn":
            raise refusal(store, "none reduces over the batch alone")
        if kept not in ("", tensor.contiguous) and self.graph.product.extents(kept) != (ONE,):
            raise refusal(store, f"`{tensor.port.parameter.name}` is not contiguous along {kept}")
        dtype = store.operands[0].dtype
        self.reductions.append(Reduction(action.reducer, kept, dtype, tensor, operand))
        return self.reduce(self.reductions[-1])

    def _number(self, node: Node, name: str, value: str) -> Visitor:
        parameters, arguments = (cpp.fragment_type(node.dtype),), {"scalars[0]": value}
        return Visitor(name, self.scalar, parameters, arguments, gives=node.dtype, is_cheap=True)

    def _functor(self, node: Node, fused: nodes.Fused, operands: tuple[Visitor, ...]) -> Visitor:
        name = self._functor_names.claim(type_name(self._labels[node]))
        inputs = compute_type(fused)
        output = i32 if node.dtype is i32 else inputs
        parameters = f"Each<math::{name}>::Function", output.cpp, inputs.cpp, NEAREST
        visitor = Visitor(
            f"Compute{name}", self.compute, parameters, {}, operands, gives=node.dtype, takes=inputs
        )
        self.functors[visitor] = make_functor(name, fused, self._labels, fast_math=self.fast_math)
        return visitor


def loading(
    tensor: Tensor,
    template: str,
    parameters: tuple[str, ...],
    arguments: dict[str, str],
    run: int = 1,
) -> Visitor:
    """A load that moves `run` elements at a time. All but tiles are cheap."""
    if tensor.is_optional:
        absent = "scalars[0]" if "scalar_ptrs[0]" in arguments else "null_default"
        arguments = {absent: absent_element(tensor.port), **arguments}
    is_cheap, checks = "ptr_aux" not in arguments, tensor.aligned(run)
    return Visitor(
        tensor.name, template, parameters, arguments, (), tensor.dtype, None, is_cheap, checks
    )


def storing(
    tensor: Tensor,
    template: str,
    parameters: tuple[str, ...],
    arguments: dict[str, str],
    operand: Visitor,
    run: int = 1,
) -> Visitor:
    takes, checks = wide_type(tensor.dtype), tensor.aligned(run)
    return Visitor(
        tensor.name, template, parameters, arguments, (operand,), takes=takes, checks=checks
    )


def wide_type(dtype: DType) -> DType:
    return f32 if dtype.kind is Kind.FLOAT else i32


def _check(graph: Graph) -> None:
    """The plainest reasons first."""
    for node, reduction in graph.find(nodes.ReduceAxes):
        if (reducer := reduction.reducer) not in _COMBINE:
            raise refusal(node, f"they reduce by sum, prod, amax and amin, not by {reducer}")
        if reduction.block:
            raise refusal(node, "they reduce whole axes, not blocks of rows")
    for kind, reason in _LACKING.items():
        for node, _ in graph.find(kind):
            raise refusal(node, reason)
    for node in graph.nodes:
        if isinstance(action := node.action, nodes.Load | nodes.Store) and not (
            action.view.variables <= set("lmn")
        ):
            raise refusal(node, "none takes its addresses from a tensor of indices")
    for node in graph.nodes:
        if node.dtype is i64:
            raise refusal(node, "it needs 64-bit integers")
        if any(isinstance(x.action, nodes.ReduceAxes) for x in node.operands):
            if not isinstance(node.action, nodes.Store):
                raise refusal(node, "a reduction goes straight to memory, so no math can follow it")
        elif getattr(node.action, "domain", None) is not None:
            raise refusal(node, "they visit the whole product, and this lacks one of its axes")
