"""The files that go into a C++ project: a kernel, one kernel for each card, or just the types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from evt.backend import tma
from evt.backend.emit.render import (
    library_headers,
    node_headers,
    render,
    render_header,
    render_template,
)
from evt.backend.families import FAMILIES
from evt.backend.plan.planner import Plan
from evt.ir import Target
from evt.ir.errors import TargetError


@dataclass(frozen=True)
class Bundle:
    files: Mapping[str, str]  # By relative path.
    header: str  # The one that users include.
    # The files to compile, each with its target. One that has no device code has none.
    sources: Mapping[str, Target | None]


def bundle_kernel(plan: Plan) -> Bundle:
    rendered = render(plan)
    header, source = f"{rendered.name}.h", f"{rendered.name}.cu"
    files = {**rendered.includes, header: rendered.header, source: rendered.source}
    return Bundle(files, header, {source: plan.target})


def bundle_dispatch(plans: Sequence[Plan]) -> Bundle:
    """Plans of one function, as `NAME_sm80.cu` and so on, behind the entry points of `NAME.h`."""
    plans = sorted(plans, key=lambda plan: plan.target.architectures[0][0])
    first, name = plans[0], plans[0].interface.name
    targets = ", ".join(plan.target.name for plan in plans)
    if any(plan.interface.members != first.interface.members for plan in plans):
        raise TargetError(
            f"the passes give {name} different arguments on {targets}; emit each target by itself"
        )
    kernels = [_renamed(plan, f"{name}_{plan.target.name}") for plan in plans]
    common = replace(first, target=replace(first.target, name=targets))
    choices = [(plan.interface.name, _card_test(plan.target)) for plan in reversed(kernels)]
    header, source = f"{name}.h", f"{name}.cu"
    files = {
        **library_headers("core/launch.hpp"),
        header: render_header(common),
        source: render_template("dispatch.cu.j2", plan=common, choices=choices),
    }
    sources: dict[str, Target | None] = {source: None}
    for part in map(bundle_kernel, kernels):
        files |= part.files
        sources |= part.sources
    return Bundle(files, header, sources)


def bundle_types(plan: Plan) -> Bundle:
    """`NAME.hpp`, for a kernel of the user's own."""
    for noun in plan.graph.product.peculiarities:
        raise TargetError(
            f"the types of {noun} work only in evt's own kernel; emit the whole kernel"
        )
    family = plan.target.family
    includes = sorted(["core/launch.hpp", FAMILIES[family].tiling_header, *node_headers(plan)])
    widths = [] if family == "sm80" else _subtile_widths(plan)
    header = f"{plan.interface.name}.hpp"
    text = render_template("types.hpp.j2", plan=plan, includes=includes, subtile_widths=widths)
    return Bundle({**library_headers(*includes), header: text}, header, {})


def gencode_flags(target: Target) -> list[str]:
    """nvcc's flags for all the cards on which a kernel may be chosen."""
    names = [name for _, name in target.architectures]
    if _runs_on_later_cards(target):
        return [
            f"-gencode=arch=compute_{names[0]},code={kind}_{names[0]}" for kind in ("sm", "compute")
        ]
    return [f"-gencode=arch=compute_{name},code=sm_{name}" for name in names]


def _subtile_widths(plan: Plan) -> list[int]:
    return [width for width in (32, 64, 128, 256) if tma.can_have_subtiles(plan.graph, width)]


def _runs_on_later_cards(target: Target) -> bool:
    return not target.architectures[0][1].endswith("a")


def _card_test(target: Target) -> str:
    if _runs_on_later_cards(target):
        return f"capability >= {target.architectures[0][0]}"
    return " || ".join(f"capability == {capability}" for capability, _ in target.architectures)


def _renamed(plan: Plan, name: str) -> Plan:
    return replace(plan, interface=replace(plan.interface, name=name))
