"""Recognises the terms of an entropy, whose sum then needs no feedback from the softmax."""

from typing import NamedTuple

from evt.ir import OPS, Node, nodes
from evt.ir.dtypes import f32
from evt.ir.graph import walk
from evt.ir.ops import DETACH
from evt.ir.reducers import AMAX, MAX, SHIFTED_LOGSUMEXP, Axes


class Terms(NamedTuple):
    """`sign * p * log(p)` or `sign * p * logits`, where p is the softmax of the logits."""

    logits: Node
    sign: int
    is_of_logits: bool


def find_entropy(node: Node, axes: Axes) -> Terms | None:
    product, sign = _unsigned(node)
    factors = [_unsigned(factor) for factor in _operands(product, "mul")]
    for (p, first), (other, second) in zip(factors, factors[::-1], strict=True):
        if logits := _softmax_of(p, axes):
            logged = [_softmax_of(x, axes) for x in _operands(other, "log")]
            for candidate in (_log_softmax_of(other, axes), *logged, other):
                if candidate and _are_same(candidate, logits):
                    return Terms(logits, sign * first * second, candidate is other)
    return None


def _plain(node: Node) -> Node:
    """Without conversions that change nothing."""
    while isinstance(node.action, nodes.Cast) and node.dtype is node.operands[0].dtype is f32:
        node = node.operands[0]
    return node


def _operands(node: Node, op: str) -> tuple[Node, ...]:
    node = _plain(node)
    return tuple(map(_plain, node.operands)) if node.action == nodes.Pointwise(OPS[op]) else ()


def _unsigned(node: Node) -> tuple[Node, int]:
    return next(((x, -1) for x in _operands(node, "neg")), (_plain(node), 1))


def _softmax_of(node: Node, axes: Axes) -> Node | None:
    return next((_log_softmax_of(x, axes) for x in _operands(node, "exp")), None)


def _log_softmax_of(node: Node, axes: Axes) -> Node | None:
    """It is `x - detach(amax(x)) - log_sum(x)`."""
    match _operands(node, "sub"):
        case shifted, log_sum if log_sum.action == nodes.Reduce(SHIFTED_LOGSUMEXP, axes):
            match _operands(shifted, "sub"):
                case x, peak if peak.action == nodes.Pointwise(DETACH):
                    reductions = peak.operands[0], log_sum
                    is_peak = reductions[0].action in [nodes.Reduce(r, axes) for r in (AMAX, MAX)]
                    if is_peak and all(_plain(each.operands[0]) is x for each in reductions):
                        return x
    return None


def _are_same(first: Node, second: Node) -> bool:
    """Also where the function computes one value twice."""
    numbers: dict[Node, int] = {}
    known: dict[object, int] = {}
    for node in walk((first, second)) if first is not second else ():
        key = node.action, node.dtype, node.shape, *(numbers[_plain(x)] for x in node.operands)
        numbers[node] = known.setdefault(key, len(known))
    return numbers.get(first) == numbers.get(second)
