"""Fused pointwise math as straight-line C++, under the user's names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from evt.backend import cpp
from evt.backend.names import Scope
from evt.ir import Node, nodes
from evt.ir.dtypes import DType, Kind, boolean, f32
from evt.ir.graph import count_uses, walk

# A value with no name of its own is written where it is used, if its text is no longer than this.
_LONGEST_INLINED = 56
# How tightly the operators bind whose order every reader knows. The others keep parentheses.
_RANKS = {
    **dict.fromkeys(("?", ":"), 1),
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), 2),
    **dict.fromkeys(("+", "-"), 3),
    **dict.fromkeys(("*", "/"), 4),
}
_UNQUALIFIED_NAME = re.compile(r"(?<![\w:.])[A-Za-z]\w*")


class Variable(NamedTuple):
    c_type: str
    name: str
    value: str = ""

    @property
    def declaration(self) -> str:
        return f"{self.c_type} {self.name}"


@dataclass(frozen=True)
class Functor:
    name: str
    parameters: tuple[Variable, ...]
    statements: tuple[Variable, ...]
    outputs: tuple[Variable, ...]  # Several are the members of a struct, `Outputs`.


def make_functor(
    name: str, fused: nodes.Fused, labels: Mapping[Node, str], *, fast_math: bool
) -> Functor:
    order = list(walk(fused.outputs))
    ops = {node.action.op for node in order if isinstance(node.action, nodes.Pointwise)}
    # A variable must not hide a function that a user's op calls.
    scope = Scope(word for op in ops for word in _UNQUALIFIED_NAME.findall(op.cpp))

    def variable(node: Node, value: str = "") -> Variable:
        return Variable(cpp.value_type(node.dtype), scope.claim(labels[node]), value)

    parameters = tuple(map(variable, fused.inputs))
    text = {node: parameter.name for node, parameter in zip(fused.inputs, parameters, strict=True)}
    uses = count_uses(order)
    uses.update(fused.outputs)
    statements = []
    for node in order:
        if node in text:
            continue
        value = _expression(node, [text[operand] for operand in node.operands], fast_math)
        is_atom = isinstance(node.action, nodes.Constant) or value.isidentifier()
        if is_atom or (uses[node] == 1 and not node.name and len(value) <= _LONGEST_INLINED):
            text[node] = value
        else:
            statements.append(variable(node, value))
            text[node] = statements[-1].name

    members = Scope()
    outputs = (
        Variable(cpp.value_type(x.dtype), members.claim(labels[x]), text[x]) for x in fused.outputs
    )
    return Functor(name, parameters, tuple(statements), tuple(outputs))


def _expression(node: Node, operands: list[str], fast_math: bool) -> str:
    match node.action:
        case nodes.Constant(value):
            return cpp.literal(value, node.dtype)
        case nodes.Cast():
            return _fill(_conversion(node.operands[0].dtype, node.dtype), operands)
        case nodes.Pointwise(op):
            return _fill(op.spelling(node.operands[-1].dtype, fast_math), operands)
    raise AssertionError(f"{node.action} cannot be part of a functor")


def _conversion(source: DType, target: DType) -> str:
    if target in (source, source.wide):
        return "{0}"
    if target is boolean:
        return "{0} != 0"
    if target is f32:
        return "float({0})"
    if target.kind is Kind.FLOAT and source.kind is not Kind.FLOAT:
        return f"evt::to_{target}(float({{0}}))"
    return f"evt::to_{target}({{0}})"


def _fill(spelling: str, operands: list[str]) -> str:
    """Put the operands in their places, in parentheses where a compiler or a reader needs them."""
    if spelling == "{0}":
        return operands[0]
    if re.fullmatch(r"\{0\}( \S+ \{\d\})+", spelling):
        rank = _rank(spelling)
        is_bare = [_is_primary(x) or (_rank(x) > rank > 0 and x[0] != "!") for x in operands]
    else:
        is_bare = list(map(_is_primary, operands))
    arguments = re.sub(r"(?<=[(,])( ?)\{(\d+)\}(?=[,)])", r"\1{bare[\2]}", spelling)
    wrapped = (x if bare else f"({x})" for x, bare in zip(operands, is_bare, strict=True))
    return arguments.format(*wrapped, bare=operands)


def _rank(text: str) -> int:
    """That of the loosest operator outside all parentheses."""
    operators = _outermost(text).split(" ")[1::2]
    return min(
        (_RANKS.get(operator, 0) for operator in operators), default=max(_RANKS.values()) + 1
    )


def _is_primary(text: str) -> bool:
    """Whether this is a name, an unsigned literal or a call."""
    return re.fullmatch(r"[\w:]+|\d[\d.]*(e[-+]\d+)?f", _outermost(text)) is not None


def _outermost(text: str) -> str:
    while "(" in text and (outer := re.sub(r"\([^()]*\)", "", text)) != text:
        text = outer
    return text
