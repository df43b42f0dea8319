"""The files for a C++ project: a kernel, several behind one function, or just the types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from evt.backend import tma
from evt.backend.config import Config
from evt.backend.emit.render import (
    library_headers,
    node_headers,
    render,
    render_header,
    render_template,
)
from evt.backend.families import FAMILIES
from evt.backend.names import Scope
from evt.backend.plan.planner import Plan
from evt.ir import Target
from evt.ir.errors import TargetError


@dataclass(frozen=True)
class Bundle:
    files: Mapping[str, str]  # By relative path.
    header: str  # The one that users include.
    # The files to compile, each with its target. One that has no device code has none.
    sources: Mapping[str, Target | None]


@dataclass(frozen=True)
class Choice:
    """The kernels of one target."""

    plans: Mapping[int, Plan]  # By the most rows that each serves. The last serves any more, too.
    assumed: str = ""  # What the choice took the open sizes to be: "n = 4096, k = 4096".

    @property
    def first(self) -> Plan:
        return next(iter(self.plans.values()))


def bundle_kernel(plan: Plan) -> Bundle:
    rendered = render(plan)
    header, source = f"{rendered.name}.h", f"{rendered.name}.cu"
    files = {**rendered.includes, header: rendered.header, source: rendered.source}
    return Bundle(files, header, {source: plan.target})


def bundle_dispatch(choices: Sequence[Choice]) -> Bundle:
    """Plans of one function, as `NAME_sm80.cu` and so on, behind the entry points of `NAME.h`."""
    choices = sorted(choices, key=lambda choice: choice.first.target.architectures[0][0])
    first, name = choices[0].first, choices[0].first.interface.name
    targets = ", ".join(choice.first.target.name for choice in choices)
    if any(choice.first.interface.members != first.interface.members for choice in choices):
        raise TargetError(
            f"the passes give {name} different arguments on {targets}; emit each target by itself"
        )
    kernels: list[Plan] = []
    cards = []
    for choice in reversed(choices):
        own = _with_own_names(choice)
        kernels += own.values()
        ranges = [(rows, own[plan.config].interface.name) for rows, plan in choice.plans.items()]
        cards.append((_card_test(choice.first.target), ranges))
    common = replace(first, target=replace(first.target, name=targets))
    header, source = f"{name}.h", f"{name}.cu"
    dispatch = render_template(
        "dispatch.cu.j2",
        plan=common,
        kernels=[plan.interface.name for plan in kernels],
        cards=cards,
        by_rows=len(kernels) > len(cards),
        assumed=choices[0].assumed,
    )
    files = {**library_headers("core/launch.hpp"), header: render_header(common), source: dispatch}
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


def _with_own_names(choice: Choice) -> dict[Config, Plan]:
    """After their target, and if it has several, their tile."""
    plans, scope = {plan.config: plan for plan in choice.plans.values()}, Scope()

    def renamed(plan: Plan) -> Plan:
        tile = "_{}x{}".format(*plan.tiling.tile) if len(plans) > 1 else ""
        name = scope.claim(f"{plan.interface.name}_{plan.target.name}{tile}")
        return replace(plan, interface=replace(plan.interface, name=name))

    return {config: renamed(plan) for config, plan in plans.items()}
