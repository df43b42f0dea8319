"""A tensor as CUTLASS's nodes know it: an address, and a stride along each of m, n and l."""

import math
from dataclasses import dataclass
from itertools import pairwise

from evt.backend import cpp
from evt.backend.interface import Interface, Port
from evt.backend.names import type_name
from evt.backend.plan.checks import Check, address_checks
from evt.backend.ports import address, stride
from evt.backend.stock.visitor import refusal
from evt.ir import Graph, Node, nodes
from evt.ir.dims import ONE
from evt.ir.dtypes import DType
from evt.ir.index import Index
from evt.ir.spec import VECTOR_BYTES

_DYNAMIC = "int64_t"


@dataclass(frozen=True)
class Tensor:
    node: Node  # The load or the store.
    port: Port
    axes: dict[str, int]  # For each of the product's axes along which it varies, its own innermost.
    checks: tuple[Check, ...]

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def name(self) -> str:
        return type_name(type(self.node.action).__name__, self.port.member.name)

    @property
    def address(self) -> str:
        return address(self.port)

    @property
    def is_optional(self) -> bool:
        return self.port.spec.default is not None

    @property
    def contiguous(self) -> str | None:
        """The product's axis along which its stride is 1, or where it is flexible, maybe 0."""
        return next((x for x, own in self.axes.items() if own == self.port.spec.unit_axis), None)

    @property
    def is_scalar(self) -> bool:
        """Within each matrix of a batch, as for `is_vector`."""
        return self.axes.keys() <= {"l"}

    @property
    def is_vector(self) -> bool:
        return self.axes.keys() - {"l"} == {self.contiguous}

    @property
    def may_be_one_value(self) -> bool:
        """Along its contiguous axis."""
        return self.port.spec.unit_axis in self.port.spec.flexible

    @property
    def alignment(self) -> int:
        """In elements, where it is not one value."""
        spec = self.port.spec
        if spec.unit_axis is None:
            return 1
        extent = spec.shape[spec.unit_axis].constant or 0
        return math.gcd(spec.align, extent, VECTOR_BYTES // self.dtype.size)

    def stride(self, axis: str) -> str:
        return stride(self.port, self.axes.get(axis))

    def layout(self, m: str = _DYNAMIC, n: str = _DYNAMIC, l: str = "") -> tuple[str, str]:
        """The type and the value of a CuTe stride whose members have these types."""
        types = m, n, l or (_DYNAMIC if "l" in self.axes else "_0")
        spellings = {
            "_0": "{{}}",
            "_1": "{{}}",
            "bool": "{} != 0",
            "int": "int({})",
            _DYNAMIC: "{}",
        }
        values = (spellings[x].format(self.stride(y)) for x, y in zip(types, "mnl", strict=True))
        return f"cute::Stride<{', '.join(types)}>", f"{{{', '.join(values)}}}"

    def aligned(self, count: int) -> tuple[Check, ...]:
        """Its checks, if it moves in runs of this many elements along its contiguous axis."""
        name, size = self.port.parameter.name, count * self.dtype.size
        lengths = [self.stride(x) for x in self.axes if x != self.contiguous]
        lengths += [f"args.{self.contiguous}"]
        parts = [f"uintptr_t(args.{self.port.member.name}) % {size} == 0"]
        parts += [f"{x} % {count} == 0" for x in lengths if count > 1]
        condition = " && ".join(parts)
        if self.may_be_one_value and self.contiguous:
            condition = f"{self.stride(self.contiguous)} == 0 || ({condition})"
        what = "the address, the strides and the length" if count > 1 else "the address"
        check = Check(condition, f"{what} of {name} must be aligned to {size} bytes")
        return (*self.checks, check) if size > 1 else self.checks


def tensor_of(graph: Graph, interface: Interface, node: Node) -> Tensor:
    action = node.action
    assert isinstance(action, nodes.Load | nodes.Store)
    port, view = interface.port_of(action), action.view
    name, shape = port.parameter.name, port.spec.shape
    axes, checks = {}, [*address_checks([port], may_be_empty=False)]
    left = {axis for axis, index in enumerate(view.coordinates) if index != Index()}
    for variable in graph.product.axes:
        # A reshape may have cut the axis into several, which are one if they have no gaps.
        digits = sorted(x for x in left if view.coordinates[x].variables == {variable.name})
        flat = Index()
        for axis in digits:
            flat = flat * shape[axis] + view.coordinates[axis]
        if not digits or flat != Index.of(variable):
            continue
        axes[variable.name] = digits[-1]
        left.difference_update(digits)
        for outer, inner in pairwise(digits):
            span = f"({cpp.size(shape[inner], 'args')}) * {stride(port, inner)}"
            message = f"axes {outer} and {inner} of {name} must lie in memory as one axis"
            checks.append(Check(f"{stride(port, outer)} == {span}", message))
    if "l" in axes and (len(axes) == 1 or port.spec.flexible):
        # The nodes for scalars work out their offsets in 32 bits.
        span = f"args.l * {stride(port, axes['l'])}"
        checks.append(Check(f"{span} <= INT32_MAX", f"the entries of {name} lie too far apart"))
    if left or view.bounds:
        raise refusal(
            node,
            f"they know a tensor by one stride along each axis of the product, which does not "
            f"describe `{name}{view}`",
        )
    return Tensor(node, port, axes, tuple(checks))


def is_whole_tile(graph: Graph, tensor: Tensor) -> bool:
    """Whether it has an element for each point of the product."""
    return all(x.name in tensor.axes or x.extent == ONE for x in graph.product.axes)
