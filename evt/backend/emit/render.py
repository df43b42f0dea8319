"""Prints a plan through the templates."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from evt.backend import names, resources
from evt.backend.emit.notes import notes_on
from evt.backend.plan.planner import Plan
from evt.backend.plan.slow import slow_parts
from evt.backend.ports import Braces
from evt.backend.sm90 import main_loop
from evt.ir import nodes
from evt.ir.printer import format_graph
from evt.version import VERSION

if TYPE_CHECKING:
    import jinja2

_LINE_WIDTH = 100


@dataclass(frozen=True)
class Sources:
    name: str
    source: str  # NAME.cu
    header: str  # NAME.h
    includes: Mapping[str, str]  # evt's own headers, by path.


def render(plan: Plan) -> Sources:
    loaders = main_loop.headers(plan.graph.product)
    includes = sorted([f"{plan.target.family}/gemm.hpp", *loaders, *node_headers(plan)])
    return Sources(
        plan.interface.name,
        render_template("kernel.cu.j2", plan=plan, includes=includes),
        render_header(plan),
        library_headers(*includes),
    )


def render_header(plan: Plan) -> str:
    return render_template("kernel.h.j2", plan=plan)


def explain(plan: Plan) -> str:
    slow = slow_parts(plan.graph, plan.target, plan.interface)
    return render_template("explain.txt.j2", plan=plan, graph=format_graph(plan.graph), slow=slow)


def node_headers(plan: Plan) -> list[str]:
    """Only those that are used, so that a change to one rebuilds few kernels."""
    accesses = {getattr(node.action, "access", None) for node in plan.graph.nodes}
    wanted = {
        "ops/direct.hpp": nodes.Access.DIRECT in accesses,
        "core/finish.hpp": bool(plan.finishers),
        "ops/reduce.hpp": bool(plan.graph.find(nodes.ReduceGroup)),
        "core/sizes.hpp": True,
        "sm90/box.hpp": nodes.Access.BOX in accesses
        or (plan.target.family == "sm90" and nodes.Access.TILE in accesses),
        "sm90/rows.hpp": nodes.Access.ROWS in accesses,
        "sm90/vector.hpp": plan.target.viewed_vectors
        and not accesses.isdisjoint((nodes.Access.SCALAR, nodes.Access.ROW, nodes.Access.COLUMN)),
        "core/pack.hpp": bool(plan.graph.product.packed),
        "core/tail.hpp": plan.graph.product.grouped,
    }
    return [header for header, is_wanted in wanted.items() if is_wanted]


@cache
def library_headers(*paths: str) -> Mapping[str, str]:
    """These headers of ours and those that they include, by path, each with the version."""
    start = f"#pragma once\n\n{render_template('version.j2')}"
    texts = resources.headers(*paths)
    return {path: text.replace("#pragma once\n", start) for path, text in texts.items()}


def render_template(name: str, **variables: object) -> str:
    return _environment().get_template(name).render(variables)


@cache
def _environment() -> "jinja2.Environment":
    import jinja2  # Slow to import.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(resources.templates_dir()),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    major, minor, patch = map(int, VERSION.split("."))
    number = 10_000 * major + 100 * minor + patch
    environment.globals |= {"version": VERSION, "version_number": number, "notes_on": notes_on}
    environment.filters |= {
        "braces": _braces,
        "comment": names.comment,
        "string": names.string_literal,
        "boolean": lambda flag: "true" if flag else "false",
        "wrap": _wrap,
    }
    return environment


def _braces(items: Braces | str) -> str:
    return items if isinstance(items, str) else "{" + ", ".join(map(_braces, items)) + "}"


def _wrap(line: str, indent: int) -> str:
    """Break a line that starts `indent` columns in, at commas, and if it can, not in a `From`."""
    lines = [""]
    room = _LINE_WIDTH - indent
    whole = re.split(r", (?!&)", line)
    for part in (y for x in whole for y in (x.split(", ") if len(x) + 5 > room else [x])):
        room = _LINE_WIDTH - indent - (4 if len(lines) > 1 else 0)
        if lines[-1] and len(lines[-1]) + len(part) + 1 > room:
            lines.append("")
        lines[-1] += f"{part}, "
    separator = "\n" + " " * (indent + 4)
    return separator.join(text.rstrip() for text in lines).removesuffix(",")
