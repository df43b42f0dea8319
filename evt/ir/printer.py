"""A graph as a listing for people: in dumps, explanations and tests."""

from collections.abc import Iterable, Iterator

from evt.ir import nodes
from evt.ir.dims import format_shape
from evt.ir.graph import Graph, walk
from evt.ir.nodes import Node


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph, graph.nodes, "%"))


def describe(graph: Graph, node: Node) -> str:
    """What a node does, with parameters by name."""
    match action := node.action:
        case nodes.Argument(index) | nodes.Scalar(index):
            return f"{type(action).__name__.lower()} {graph.arguments[index].name}"
        case nodes.Output(index):
            return f"output {graph.results[index].name}"
        case nodes.Load(index, view, access):
            return f"load{f'<{access}>' if access else ''} {graph.arguments[index].name}{view}"
        case nodes.Store(index, view, _, _, access):
            return f"store{f'<{access}>' if access else ''} {graph.results[index].name}{view}"
        case nodes.Partial(slot, reduction):
            over = f"{reduction.block} rows" if reduction.block else reduction.axes or "nothing"
            over += " by group" * reduction.by_group
            return f"partial<{slot}, {reduction.reducer} over {over}>"
    return str(action)


def _lines(graph: Graph, order: Iterable[Node], sigil: str) -> Iterator[str]:
    numbers: dict[Node, str] = {}
    for node in order:
        numbers[node] = f"{sigil}{len(numbers)}"
        operands = ", ".join(numbers[operand] for operand in node.operands)
        line = describe(graph, node) + (f" ({operands})" if operands else "")
        if not isinstance(node.action, nodes.Phase):
            line += f" : {node.dtype}{format_shape(node.shape) if node.shape else ''}"
        yield f"{numbers[node]} = {line}" + (f"  # {node.name}" if node.name else "")
        if isinstance(node.action, nodes.Fused):
            body = list(walk((*node.action.inputs, *node.action.outputs)))
            yield from (f"    {line}" for line in _lines(graph, body, "$"))
            places = {inner: place for place, inner in enumerate(body)}
            yield "    yield " + ", ".join(f"${places[inner]}" for inner in node.action.outputs)
