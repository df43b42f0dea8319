"""One of CUTLASS's own nodes, with its operands and its arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from evt.backend.plan.checks import Check
from evt.ir import Node
from evt.ir.dtypes import DType
from evt.ir.errors import FusionError

NEAREST = "kNearest"  # The header's name for that `FloatRoundStyle`.


@dataclass(frozen=True, eq=False)
class Visitor:
    name: str  # What its alias would like to be called.
    template: str
    parameters: tuple[str, ...] = ()
    # The members of its `Arguments` that are set, by CUTLASS's names.
    arguments: Mapping[str, str] = field(default_factory=dict)
    operands: tuple["Visitor", ...] = ()
    gives: DType | None = None  # A type that holds each of its values, if anything uses them.
    takes: DType | None = None  # The type to which it converts its operands.
    # Whether each user may as well have a copy of it.
    is_cheap: bool = False
    checks: tuple[Check, ...] = ()

    @property
    def type(self) -> str:
        return self.template + (f"<{', '.join(self.parameters)}>" if self.parameters else "")


def refusal(node: Node, reason: str) -> FusionError:
    return FusionError(
        f"CUTLASS's own nodes cannot compute this: {reason}. Without `stock`, evt's nodes can",
        node.location,
    )
