"""The rules of each form of the graph."""

from collections.abc import Iterator

from evt.ir import nodes
from evt.ir.dims import ONE
from evt.ir.errors import PassError
from evt.ir.graph import Form, Graph, walk
from evt.ir.nodes import Action, Node
from evt.ir.spec import Spec

_MANY = 1 << 30


def _taking(least: int, most: int, *actions: type[Action]) -> dict[type[Action], range]:
    return dict.fromkeys(actions, range(least, most + 1))


_MATH = {
    **_taking(0, 0, nodes.Accumulator, nodes.Scalar, nodes.Constant, nodes.SizeOf),
    **_taking(1, 1, nodes.Cast),
    **_taking(1, _MANY, nodes.Pointwise),
}
_ON_ELEMENTS = {
    **_MATH,
    **_taking(0, 0, nodes.Coordinate),
    **_taking(0, _MANY, nodes.Load),
    **_taking(1, _MANY, nodes.Store),
    **_taking(1, 1, nodes.Pick),
    **_taking(1, 2, nodes.ReduceGroup),
    **_taking(2, 2, nodes.Interleave),
}
# The actions that a form allows, each with how many operands it may have.
_ACTIONS = {
    Form.TENSOR: {
        **_MATH,
        **_taking(0, 0, nodes.Argument, nodes.Iota, nodes.GroupOf),
        **_taking(1, 1, nodes.Reshape, nodes.Expand, nodes.Permute, nodes.Slice),
        **_taking(1, 1, nodes.Reduce, nodes.Output),
        **_taking(2, 2, nodes.Pad, nodes.Gather, nodes.Scatter),
        **_taking(1, _MANY, nodes.Stack, nodes.Concatenate),
    },
    Form.ELEMENT: _ON_ELEMENTS | _taking(1, 2, nodes.ReduceAxes),
    Form.PHASED: {
        **_ON_ELEMENTS,
        **_taking(0, 0, nodes.Finish, nodes.Input),
        **_taking(0, _MANY, nodes.Fused),
        **_taking(1, 1, nodes.Field),
        **_taking(1, 2, nodes.Partial),
        **_taking(1, _MANY, nodes.Phase),
    },
}
_ROOTS = {Form.TENSOR: nodes.Output, Form.ELEMENT: nodes.Store, Form.PHASED: nodes.Phase}
_SINKS = (nodes.Output, nodes.Store, nodes.Partial)
_BROADCASTING = (nodes.Pointwise, nodes.Expand)
_KEEP_TYPE = (nodes.Reshape, nodes.Expand, nodes.Permute, nodes.Slice, nodes.Gather, nodes.Pick)


def verify(graph: Graph, form: Form) -> None:
    """Raise a `PassError` for the first rule of `form` that the graph breaks."""
    for root in graph.roots:
        if not isinstance(root.action, _ROOTS[form]):
            raise PassError(f"{root.action} is no root of the {form.value} form", root.location)
    for guard in graph.guards:
        if guard.relation not in ("==", ">=", "%"):
            raise PassError(f"a guard has the unknown relation {guard.relation!r}")
    written: set[int] = set()
    filled: set[int] = set()
    for node in graph.nodes:
        for problem in _problems(graph, form, node):
            raise PassError(f"{node.action} {problem}", node.location)
        match node.action:
            case nodes.Output(result) | nodes.Store(result):
                written.add(result)
            case nodes.Partial(slot):
                filled.add(slot)
            case nodes.Finish(slot) if slot not in filled:
                raise PassError(f"slot {slot} is finished before it is filled", node.location)
    for result, parameter in enumerate(graph.results):
        if result not in written:
            raise PassError(f"nothing writes the result {parameter.name}")


def _problems(graph: Graph, form: Form, node: Node) -> Iterator[str]:
    action, operands = node.action, node.operands
    if type(action) not in _ACTIONS[form]:
        yield f"has no place in the {form.value} form"
    if len(operands) not in _ACTIONS[form][type(action)]:
        yield f"cannot have {len(operands)} operands"
    if node.shape and form is not Form.TENSOR:
        yield f"cannot have a shape in the {form.value} form"
    for operand in operands:
        if isinstance(operand.action, _SINKS) and not isinstance(action, nodes.Phase):
            yield f"uses {operand.action}, which has no value"
        if isinstance(action, _BROADCASTING) and not _broadcasts(graph, operand, node):
            yield "has an operand that does not broadcast to its shape"

    match action:
        case nodes.Scalar(index) | nodes.Argument(index) | nodes.Load(index) if (
            not 0 <= index < len(graph.arguments)
        ):
            yield "names no parameter"
        case nodes.Output(index) | nodes.Store(index) if not 0 <= index < len(graph.results):
            yield "names no parameter"
        case nodes.Argument(index) if not _has_shape(graph, node, graph.arguments[index].spec):
            yield f"does not fit {graph.arguments[index].spec}"
        case nodes.Output(index) if not _has_shape(graph, operands[0], graph.results[index].spec):
            yield f"does not fit {graph.results[index].spec}"
        case nodes.Permute(order) if sorted(order) != list(range(len(operands[0].shape))):
            yield "does not name each axis once"
        case _ if not all(0 <= axis < len(node.shape) for axis in _axes(action)):
            yield "names an axis that it does not have"
        case nodes.Reduce(by_group=True) if not graph.product.grouped:
            yield "needs a grouped product"
        case (nodes.ReduceAxes() as reduction) | nodes.Partial(_, reduction) if (
            reduction.by_group != (graph.product.grouped and "m" in reduction.axes)
        ):
            yield "must be by group if, and only if, it is over a grouped product's rows"
        case nodes.Accumulator() if node.dtype is not graph.product.accumulator:
            yield f"does not give {node.dtype}"
        case nodes.Pointwise(op):
            if len(operands) != op.arity:
                yield f"takes {op.arity} operands, not {len(operands)}"
            if node.dtype is not op.result_type([operand.dtype for operand in operands]):
                yield f"does not give {node.dtype}"
        case nodes.Load(argument, view):
            spec = graph.arguments[argument].spec
            if (node.dtype, len(view.coordinates)) != (spec.dtype, len(spec.shape)):
                yield f"does not fit {spec}"
        case nodes.Store(result, view):
            spec = graph.results[result].spec
            if (node.dtype, len(view.coordinates)) != (spec.dtype, len(spec.shape)):
                yield f"does not fit {spec}"
            if operands[0].dtype.wide is not node.dtype.wide:
                yield f"cannot store {operands[0].dtype} as {node.dtype}"
        case nodes.Fused(inputs, outputs):
            if [x.dtype for x in inputs] != [x.dtype for x in operands]:
                yield "has operands that differ from its inputs"
            for inner in walk(outputs):
                yield from _problems(graph, form, inner)
        case nodes.Field() if not isinstance(operands[0].action, nodes.Fused):
            yield "needs a fused operand"
        case _ if isinstance(action, _KEEP_TYPE) and node.dtype is not operands[0].dtype:
            yield "changes its operand's type"


def _axes(action: Action) -> tuple[int, ...]:
    if isinstance(action, nodes.Iota | nodes.Slice | nodes.Pad | nodes.Stack | nodes.Concatenate):
        return (action.axis,)
    return action.axes if isinstance(action, nodes.Reduce) else ()


def _has_shape(graph: Graph, node: Node, spec: Spec) -> bool:
    bindings = dict(graph.bindings)
    return tuple(size.substitute(bindings) for size in node.shape) == spec.shape


def _broadcasts(graph: Graph, operand: Node, node: Node) -> bool:
    """Whether each size is the node's, or is written as 1. Any other would be read past its end."""
    if not operand.shape or operand.shape == node.shape:
        return True
    bindings = dict(graph.bindings)
    own, full = ([size.substitute(bindings) for size in x.shape[::-1]] for x in (operand, node))
    pairs = zip(own, full, strict=False)
    return len(own) <= len(full) and all(x == ONE or x - y in graph.zeros for x, y in pairs)
