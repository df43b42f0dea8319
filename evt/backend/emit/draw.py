"""A picture of the graph as traced, beside the visitor trees that it became."""

import shutil
import subprocess

import pydot

from evt.backend.plan.planner import Plan
from evt.backend.visitors.tree import Phase
from evt.ir import Graph, nodes
from evt.ir.dims import format_shape
from evt.ir.errors import BuildError
from evt.ir.printer import describe

_SOURCE, _MATH, _SINK = "lightblue", "white", "palegreen"
_TYPE_WIDTH = 48


def find_graphviz() -> str | None:
    return shutil.which("dot")


def draw(traced: Graph, plan: Plan, file_format: str) -> bytes:
    """In any format of Graphviz's. "dot" is the only one that does not need it installed."""
    text = _picture(traced, plan).to_string().encode()
    if file_format == "dot":
        return text
    program = find_graphviz()
    if program is None:
        raise BuildError(
            f"a .{file_format} picture needs Graphviz's `dot` on PATH; install Graphviz, "
            "or ask for a .dot file"
        )
    # pydot's own `create` prints a failure, and raises an AssertionError.
    result = subprocess.run([program, f"-T{file_format}"], input=text, capture_output=True)
    if result.returncode != 0:
        raise BuildError(f"Graphviz failed: {result.stderr.decode(errors='replace').strip()}")
    return result.stdout


def _picture(traced: Graph, plan: Plan) -> pydot.Dot:
    title = _label(f"{plan.interface.name} for {plan.target.name}")
    picture = pydot.Dot("evt", label=title, labelloc="t", fontname="sans")
    picture.set_node_defaults(shape="box", style='"rounded,filled"', fontname="sans", fontsize=11)
    picture.set_edge_defaults(fontname="sans", fontsize=9)
    picture.add_subgraph(_graph_cluster(traced))
    for phase in plan.phases:
        picture.add_subgraph(_phase_cluster(phase))
    return picture


def _graph_cluster(graph: Graph) -> pydot.Subgraph:
    cluster = pydot.Subgraph("cluster_graph", label=_label("Graph"), color="gray")
    bindings = dict(graph.bindings)
    names = {node: f"node{number}" for number, node in enumerate(graph.nodes)}
    for node, name in names.items():
        is_output = isinstance(node.action, nodes.Output)
        variable = f"{node.name} = " if node.name and node.operands and not is_output else ""
        shape = format_shape([dim.substitute(bindings) for dim in node.shape]) if node.shape else ""
        label = _label(variable + describe(graph, node), f"{node.dtype}{shape}")
        color = _SINK if is_output else _MATH if node.operands else _SOURCE
        cluster.add_node(pydot.Node(name, label=label, fillcolor=color))
        for position, operand in enumerate(node.operands, 1):
            number = _label(f" {position}" if len(node.operands) > 1 else "")
            cluster.add_edge(pydot.Edge(names[operand], name, label=number))
    return cluster


def _phase_cluster(phase: Phase) -> pydot.Subgraph:
    domain = phase.domain
    title = "Visitor tree" if domain is None else f"Finisher over ({', '.join(domain)})"
    cluster = pydot.Subgraph(f"cluster_{phase.name}", label=_label(title), color="gray")
    used = {edge.step for step in phase.steps for edge in step.edges}

    def name(alias: str) -> str:
        return f"{phase.name}_{alias}"

    for step in phase.steps:
        trees = [step.tree]
        for tree in trees:
            trees += tree.children
            is_root = tree is step.tree
            color = _MATH if tree.children or (is_root and step.edges) else _SOURCE
            label = _label(tree.alias, _shortened(phase.visitors[tree.alias].type))
            fill = _SINK if is_root and tree.alias not in used else color
            cluster.add_node(pydot.Node(name(tree.alias), label=label, fillcolor=fill))
            for child in tree.children:
                cluster.add_edge(pydot.Edge(name(child.alias), name(tree.alias)))
        for edge in step.edges:
            label = _label((edge.member or "").rpartition("::")[2])
            source = name(edge.step)
            cluster.add_edge(pydot.Edge(source, name(step.tree.alias), label=label, style="dashed"))
    return cluster


def _shortened(cpp_type: str) -> str:
    return cpp_type if len(cpp_type) <= _TYPE_WIDTH else cpp_type.partition("<")[0] + "<...>"


def _label(*lines: str) -> str:
    """A quoted string in which Graphviz finds no escape, entity or markup of the text's own."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    printable = ("".join(c if c.isprintable() else " " for c in line) for line in lines)
    return '"' + "\\n".join(line.translate(escapes) for line in printable) + '"'
