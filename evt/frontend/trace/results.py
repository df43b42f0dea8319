"""Turns what a function returned into the graph's results: their types and their names."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from evt.frontend.trace.value import Value
from evt.ir import Node, nodes
from evt.ir.dtypes import DType, Kind, i32
from evt.ir.errors import TraceError
from evt.ir.graph import tile_values, walk
from evt.ir.ops import STORE_AS_I32
from evt.ir.outputs import cast_result, output

# These move the elements of their first operand, and do not compute.
_MOVES = (
    nodes.Reshape,
    nodes.Expand,
    nodes.Permute,
    nodes.Slice,
    nodes.Pad,
    nodes.Gather,
    nodes.Scatter,
)


def returned_nodes(leaves: Sequence[tuple[str, object]]) -> list[Node]:
    if not leaves:
        raise TraceError("the function returned nothing; `return` the values to store")
    found = []
    for path, leaf in leaves:
        if not isinstance(leaf, Value):
            what = "None" if leaf is None else f"a plain {type(leaf).__name__}"
            raise TraceError(
                f"the function returned {what} as `{path}`; "
                "each result must be computed from the product or from an argument"
            )
        try:
            found.append(leaf.final_node)
        except TraceError as error:
            error.location = leaf.storage.written_at
            raise
    return found


def make_outputs(returned: Sequence[Node], out_dtype: DType) -> tuple[Node, ...]:
    """One `Output` for each result, after a cast to `out_dtype` where nothing chose a type."""
    typed, small = _with_own_type(returned), _stored_as_i32(returned)
    outputs = []
    for position, node in enumerate(returned):
        if node.dtype.kind is Kind.FLOAT and node not in typed and node.dtype is not out_dtype:
            node = cast_result(node, out_dtype)
        elif node in small:
            node = cast_result(node, i32)
        outputs.append(output(position, node))
    return tuple(outputs)


def _with_own_type(roots: Sequence[Node]) -> set[Node]:
    """Casts, reductions, math that sees the product only through reductions, and views of those."""
    tiles = tile_values(walk(roots))
    reduced: set[Node] = set()
    typed: set[Node] = set()
    for node in walk(roots):
        action, operands = node.action, node.operands
        if node not in tiles and (
            isinstance(action, nodes.Reduce) or not reduced.isdisjoint(operands)
        ):
            reduced.add(node)
        if node in reduced or isinstance(action, nodes.Cast) or _only_moves(node, typed):
            typed.add(node)
    return typed


def _stored_as_i32(roots: Sequence[Node]) -> set[Node]:
    small: set[Node] = set()
    for node in walk(roots):
        if node.action == nodes.Pointwise(STORE_AS_I32) or _only_moves(node, small):
            small.add(node)
    return small


def _only_moves(node: Node, sources: set[Node]) -> bool:
    if isinstance(node.action, nodes.Stack | nodes.Concatenate):
        return sources.issuperset(node.operands)
    return isinstance(node.action, _MOVES) and node.operands[0] in sources


def name_results(
    paths: Sequence[str], returned: Sequence[Node], taken: Collection[str]
) -> list[str]:
    """Each result's key, field or variable, and its whole path where that would be ambiguous."""
    wanted = [_short_name(path, node) for path, node in zip(paths, returned, strict=True)]
    uses = Counter([*wanted, *taken])
    return [name if uses[name] == 1 else path for name, path in zip(wanted, paths, strict=True)]


def _short_name(path: str, node: Node) -> str:
    if re.fullmatch(r"out(\[\d+\])+", path):
        return node.name or path
    keyed = re.fullmatch(r"""out\[(['"])(.+?)\1\](.*)""", path)
    return keyed[2] + keyed[3] if keyed else path.removeprefix("out.")
