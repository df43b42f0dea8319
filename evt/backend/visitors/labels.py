"""A name in C++ for every value: the user's, or else one that says how it is computed."""

from evt.backend.names import identifier
from evt.ir import Node, nodes
from evt.ir.graph import Graph, walk

_LONGEST = 28
_INFIX = {"add": "plus", "sub": "minus", "mul": "times", "div": "over"}
_NOUNS = {"add": "sum", "sub": "difference", "mul": "product", "div": "quotient", "fma": "sum"}
_NOUNS |= {"where": "chosen", **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne"), "condition")}
_OVER = {"n": "row_", "m": "column_"}


def label_values(graph: Graph) -> dict[Node, str]:
    """For the nodes inside functors too."""
    labels: dict[Node, str] = {}
    partials = {action.slot: node for node, action in graph.find(nodes.Partial)}
    # A value that the function returns under a key or a field has that name.
    returned = {
        _inside_functor(node.operands[0]): name
        for node, store in graph.find(nodes.Store)
        if not (name := graph.results[store.result].name).startswith("out")
    }

    def label(node: Node) -> None:
        operands = [labels[x] for x in node.operands if not isinstance(x.action, nodes.Constant)]
        is_math = isinstance(node.action, nodes.Pointwise | nodes.Cast)
        name = node.name or (returned.get(node) if is_math else None)
        labels[node] = identifier(_describe(node, name, operands))

    for node in graph.nodes:
        match node.action:
            case nodes.Fused(inputs, outputs):
                labels.update(zip(inputs, map(labels.__getitem__, node.operands), strict=True))
                for inner in walk(outputs):
                    if inner not in labels:
                        label(inner)
                every = "_and_".join(labels[x] for x in outputs)
                is_short = len(every) <= _LONGEST or len(outputs) == 1
                labels[node] = every if is_short else f"{labels[outputs[0]]}_and_others"
            case nodes.Store():
                labels[node] = labels[node.operands[0]]
            case nodes.Field():
                labels[node] = labels[_inside_functor(node)]
            case nodes.Finish(slot, peak):
                labels[node] = "peak_of_" * peak + labels[partials[slot]]
            case _:
                label(node)
    return labels


def _inside_functor(node: Node) -> Node:
    """The node that computes this one's value."""
    position = 0
    if isinstance(node.action, nodes.Field):
        position, node = node.action.position, node.operands[0]
    return node.action.outputs[position] if isinstance(node.action, nodes.Fused) else node


def _describe(node: Node, name: str | None, operands: list[str]) -> str:
    def first_short(*choices: str) -> str:
        return next((x for x in choices if len(x) <= _LONGEST), choices[-1])

    match node.action, operands:
        case nodes.Partial(_, reduction), [value, *_] if not reduction.axes:
            return f"kept_{value}"
        # Passes name a reduction after its reducer where the user gave it no name.
        case nodes.Partial(_, reduction), [value, *_] if name in (None, reduction.reducer.name):
            over = _OVER.get(reduction.axes, "") if reduction.domain is None else ""
            verb = ("group_" if reduction.by_group else over) + reduction.reducer.name
            return first_short(f"{verb}_of_{value}", verb)
        case nodes.ReduceGroup(reducer), [value, *_] if name in (None, reducer.name):
            return first_short(f"{reducer}_of_{value}", reducer.name)
        case nodes.Pick(parity), [value] if name in (None, "even", "odd"):
            return f"{value}_{('even', 'odd')[parity]}"
        case nodes.SizeOf(size), _ if name in (None, "size"):
            return f"size_{size}"
        case nodes.Constant(), _:
            return name or "constant"
        case _ if name:
            return name
        case nodes.Cast(), [value]:
            return first_short(f"{value}_as_{node.dtype}", value)
        case nodes.Pointwise(op), [left, right] if op.name in _INFIX:
            whole = f"{left}_{_INFIX[op.name]}_{right}"
            is_square = op.name == "mul" and node.operands[0] is node.operands[1]
            return first_short(f"{left}_squared" if is_square else whole, _NOUNS[op.name])
        case nodes.Pointwise(op), [*_, last]:
            noun = _NOUNS.get(op.name, op.name)
            is_plain = len(operands) == 1 and op.name not in _NOUNS
            if op.name == "where" or is_plain:
                return first_short(f"{noun}_{'of_' * is_plain}{last}", noun)
            return noun
        case nodes.Interleave(), [even, odd]:
            return first_short(f"{even}_and_{odd}", "pairs")
    return operands[0] if operands else "value"
