"""The nodes of `cutlass::epilogue::threadblock`, for `DefaultGemmWithVisitor`."""

from dataclasses import replace
from functools import cached_property

from evt.backend.plan.checks import Check
from evt.backend.ports import absent_element
from evt.backend.stock.family import Family, Reduction, loading, storing, wide_type
from evt.backend.stock.tensors import Tensor
from evt.backend.stock.visitor import NEAREST, Visitor, refusal
from evt.ir import nodes
from evt.ir.reducers import SUM
from evt.ir.spec import VECTOR_BYTES

_LONGEST_RUN = 8


class Sm80(Family):
    accumulator, scalar = "visitor::VisitorAccFetch", "visitor::VisitorScalarBroadcast"
    compute, tree = "visitor::VisitorCompute", "visitor::Sm80EVT"
    dag = "visitor::Sm80TopologicalVisitor"

    @cached_property
    def run(self) -> int:
        """How many columns a thread holds. Every tile and row moves them in aligned pieces."""
        pieces = [
            (self._piece(x), x.dtype.size) for x in self.tensors.values() if self._moves_runs(x)
        ]
        short = (count for count, size in pieces if count * size < VECTOR_BYTES)
        return min(_LONGEST_RUN, max((count for count, _ in pieces), default=1), *short)

    def load_scalar(self, tensor: Tensor) -> Visitor:
        parameters, arguments = [tensor.dtype.cpp], {"scalar_ptrs[0]": tensor.address}
        if "l" in tensor.axes:
            layout, arguments["dScalar"] = self._scalar_layout(tensor)
            parameters.append(layout)
        return loading(tensor, self.scalar, tuple(parameters), arguments)

    def load(self, tensor: Tensor) -> Visitor:
        element = tensor.dtype.cpp
        if tensor.is_vector:
            kind, types = (
                ("Row", ("_0", "_1")) if tensor.contiguous == "n" else ("Col", ("_1", "_0"))
            )
            layout, strides = tensor.layout(*types)
            may_be_null = tensor.is_optional or tensor.may_be_one_value
            parameters = (
                "ThreadMap",
                element,
                layout,
                f"/*EnableNullptr=*/{str(may_be_null).lower()}",
            )
            pointer, run = f"ptr_{kind.lower()}", self._moved(tensor) if kind == "Row" else 1
            arguments = {pointer: tensor.address, f"d{kind}": strides}
            vector = loading(tensor, f"visitor::Visitor{kind}Broadcast", parameters, arguments, run)
            return self._or_scalar(tensor, vector, pointer) if tensor.may_be_one_value else vector
        if tensor.is_optional:
            name = tensor.port.parameter.name
            raise refusal(
                tensor.node, f"`{name}` is optional, but SM80's would read a null pointer"
            )
        layout, strides = self._tile_layout(tensor)
        # The node only reads, but its pointer is not const.
        arguments = {"ptr_aux": f"const_cast<{element}*>({tensor.address})", "dAux": strides}
        template = "visitor::VisitorAuxLoad"
        return loading(
            tensor, template, ("ThreadMap", element, layout), arguments, self._moved(tensor)
        )

    def store(self, tensor: Tensor, operand: Visitor) -> Visitor:
        layout, strides = self._tile_layout(tensor)
        parameters = "ThreadMap", tensor.dtype.cpp, NEAREST, layout
        arguments = {"ptr_aux": tensor.address, "dAux": strides}
        return storing(
            tensor, "visitor::VisitorAuxStore", parameters, arguments, operand, self._moved(tensor)
        )

    def reduce(self, reduction: Reduction) -> Visitor:
        tensor = reduction.tensor
        if self.run > 1:  # A run counts as a whole if its first column lies in the product.
            self.checks.append(
                Check(f"args.n % {self.run} == 0", f"n must be a multiple of {self.run}")
            )
        # In the scalar node, all 32 lanes of a warp add its sum. The node for columns does not.
        is_scalar = not reduction.kept and reduction.reducer is not SUM
        kind = "Scalar" if is_scalar else "Row" if reduction.kept == "n" else "Col"
        layout, strides = (
            self._scalar_layout(tensor) if is_scalar else tensor.layout(*reduction.strides)
        )
        types = tensor.dtype.cpp, reduction.dtype.cpp, NEAREST, layout
        return reduction.visitor(
            f"visitor::Visitor{kind}Reduction",
            (reduction.combine, self.atomic(reduction), "ThreadMap", *types),
            **{f"ptr_{kind.lower()}": tensor.address, f"d{kind}": strides},
        )

    @staticmethod
    def _piece(tensor: Tensor) -> int:
        is_steady = tensor.is_vector or not tensor.may_be_one_value
        return tensor.alignment if tensor.contiguous == "n" and is_steady else 1

    def _moved(self, tensor: Tensor) -> int:
        return min(self._piece(tensor), self.run)

    def _moves_runs(self, tensor: Tensor) -> bool:
        if isinstance(action := tensor.node.action, nodes.Store):
            return action.domain is None
        is_column = tensor.is_vector and tensor.contiguous == "m"
        return not (tensor.is_scalar or is_column)

    def _tile_layout(self, tensor: Tensor) -> tuple[str, str]:
        """Runs of one column can have any stride."""
        return tensor.layout(n="_1" if tensor.stride("n") == "1" else "int64_t")

    def _scalar_layout(self, tensor: Tensor) -> tuple[str, str]:
        return tensor.layout("_0", "_0", "int" if "l" in tensor.axes else "_0")

    def _or_scalar(self, tensor: Tensor, vector: Visitor, pointer: str) -> Visitor:
        """No node takes both forms. So there are two, and the one that is not in use gives 1."""
        is_single = f"{tensor.stride(tensor.contiguous or '')} == 0"
        one, address = f"{tensor.dtype.cpp}(1)", tensor.address
        scalar = self.load_scalar(tensor)
        fallback = one
        if tensor.is_optional:
            fallback = f"args.{tensor.port.member.name} ? {one} : {absent_element(tensor.port)}"
        as_scalar = {"scalar_ptrs[0]": f"{is_single} ? {address} : nullptr", "scalars[0]": fallback}
        as_vector = {pointer: f"{is_single} ? nullptr : {address}", "null_default": one}
        forms = tuple(
            replace(x, name=x.name + suffix, arguments={**x.arguments, **own}, checks=vector.checks)
            for x, suffix, own in ((vector, "AsVector", as_vector), (scalar, "AsScalar", as_scalar))
        )
        wide = wide_type(tensor.dtype)
        parameters = "cutlass::multiplies", wide.cpp, wide.cpp, NEAREST
        return Visitor(
            tensor.name, self.compute, parameters, {}, forms, tensor.dtype, wide, is_cheap=True
        )
