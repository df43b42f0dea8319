"""The plan: everything about a kernel, decided. Templates only print it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from evt.backend.config import Config
from evt.backend.cpp import c_literal
from evt.backend.families import FAMILIES
from evt.backend.family import GemmPlan
from evt.backend.interface import Interface, Port
from evt.backend.plan import checks, problem
from evt.backend.plan.batch_merge import RowStrides, mergeable_strides
from evt.backend.plan.checks import Check
from evt.backend.ports import Braces, address
from evt.backend.sm90.nodes import STRIDE_TYPES, tile_layout
from evt.backend.visitors.functors import Functor
from evt.backend.visitors.implementations import Alignment, Context, Move, ViewStruct, reducer_type
from evt.backend.visitors.tree import Phase, make_phases
from evt.ir import Graph, Target, nodes
from evt.ir.nodes import Access


class Slot(NamedTuple):
    """A reduction's partial results in the workspace."""

    member: str
    reducer: str
    extents: tuple[str, ...]  # Along l, rows and columns, and then the groups of rows, if any.


class CollectiveTile(NamedTuple):
    """C or D."""

    element: str = "void"
    contiguous: str = "n"  # The axis along which it is.
    address: str = "nullptr"
    strides: Braces = ()

    @property
    def layout(self) -> str:
        return STRIDE_TYPES[self.contiguous]


@dataclass(frozen=True)
class Plan:
    graph: Graph
    target: Target
    tiling: GemmPlan
    interface: Interface
    python_source: str
    reason: str  # Which kernel this is, and why.

    functors: tuple[Functor, ...]
    views: Mapping[ViewStruct, tuple[str, list[str]]]
    gemm: Phase | None  # None where no result depends on the product.
    finishers: tuple[Phase, ...]
    slots: tuple[Slot, ...]
    c: CollectiveTile
    d: CollectiveTile

    operands: Mapping[str, Braces | str]  # By member of `evt::Problem`.
    merged_strides: tuple[RowStrides, ...]  # Empty where a batch cannot run as one product.
    dense_strides: tuple[tuple[str, str], ...]
    # Those that always apply, those for a product that is not empty, and those for k > 0.
    checks: tuple[Check, ...]
    tile_checks: tuple[Check, ...]
    operand_checks: tuple[Check, ...]

    # By member, the literals that a C program starts from. None for a launch from Python, which
    # sets every member, and whose build must not depend on the numbers of one call.
    defaults: Mapping[str, str] | None = None

    @property
    def config(self) -> Config:
        return self.tiling.config

    @property
    def offset_type(self) -> str | None:
        """In C++, for a grouped product."""
        offsets = self.graph.product.extra("offsets")
        return offsets.dtype.cpp if offsets else None

    @property
    def phases(self) -> tuple[Phase, ...]:
        return (self.gemm, *self.finishers) if self.gemm else self.finishers


def make_plan(
    tiling: GemmPlan, name: str, *, fast_math: bool, python_source: str, reason: str
) -> Plan:
    graph, target, *_ = tiling.workload
    implementations = FAMILIES[target.family].implementations
    context, phases = make_phases(graph, implementations, name=name, fast_math=fast_math)
    interface = context.interface
    alignments = _alignments(phases)
    merged = mergeable_strides(graph, interface) if tiling.may_merge_batch else None
    return Plan(
        graph,
        target,
        tiling,
        interface,
        python_source,
        reason,
        functors=tuple(context.functors.values()),
        views=context.views,
        gemm=next((phase for phase in phases if phase.domain is None), None),
        finishers=tuple(phase for phase in phases if phase.domain is not None),
        slots=tuple(_slots(context)),
        c=_collective_tile(context, Access.C),
        d=_collective_tile(context, Access.D),
        operands=dict(problem.members(graph.product, interface)),
        merged_strides=tuple(merged or ()),
        dense_strides=tuple(x for port in interface.ports for x in checks.dense_strides(port)),
        checks=(
            *checks.size_checks(graph, interface),
            *checks.address_checks((*interface.operands, *alignments)),
        ),
        tile_checks=tuple(x for item in alignments.items() for x in checks.alignment_checks(*item)),
        operand_checks=tuple(problem.operand_checks(graph.product, target, interface)),
    )


def with_defaults(plan: Plan, numbers: Mapping[int, float]) -> Plan:
    """`numbers` has the arguments that are passed by value, by their positions."""
    ports = plan.interface.arguments
    defaults = {
        ports[position].member.name: c_literal(number, ports[position].spec.dtype)
        for position, number in numbers.items()
    }
    return replace(plan, defaults=defaults)


def _alignments(phases: tuple[Phase, ...]) -> dict[Port, Alignment]:
    """For each tensor that is used, the most that any of its nodes asks."""
    alignments: dict[Port, Alignment] = {}
    for visitor in (visitor for phase in phases for visitor in phase.visitors.values()):
        if visitor.port is not None:
            own, known = visitor.alignment, alignments.get(visitor.port, Alignment())
            whole_runs = known.whole_runs or (own.whole_runs and own.elements > 1)
            alignments[visitor.port] = Alignment(
                max(own.elements, known.elements), whole_runs, own.uses_tma or known.uses_tma
            )
    return alignments


def _slots(context: Context) -> Iterator[Slot]:
    in_tiles = {
        "l": "args.l",
        "m": "evt::row_bands<Tiling>(args.m)",
        "n": "evt::column_bands<Tiling>(args.n)",
    }
    for node, partial in context.graph.find(nodes.Partial):
        reduction = partial.reduction
        axes = context.graph.product.axes_of(reduction.domain)
        reduced = reduction.axes if reduction.domain is None else ""
        bands = in_tiles
        if reduction.block:
            bands = {"m": f"evt::partial_rows<Tiling, {reduction.block}>(args.m)"}
        if reduction.by_group:
            bands = in_tiles | {"m": "evt::row_bands<Tiling>(args.m, args.l)"}
        extents = [bands[x] if x in reduced else f"args.{x}" if x in axes else "1" for x in "lmn"]
        extents += ["/*groups=*/args.l"] * reduction.by_group
        reducer = reducer_type(reduction.reducer, node)
        yield Slot(context.slots[partial.slot], reducer, tuple(extents))


def _collective_tile(context: Context, access: Access) -> CollectiveTile:
    for node in context.graph.nodes:
        if isinstance(action := node.action, nodes.Load | nodes.Store) and action.access is access:
            port = context.interface.port_of(action)
            contiguous, strides = tile_layout(Move(context, node, action, port))
            return CollectiveTile(node.dtype.cpp, contiguous, address(port), strides)
    return CollectiveTile()
