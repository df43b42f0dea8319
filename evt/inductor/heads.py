"""Finds each linear layer that leads to nothing but a cross-entropy, and calls an epilogue instead.

This works on Dynamo's graph, before there is a backward graph: the epilogue's own autograd has the
gradients in the forward pass, and so never holds all the logits.
"""

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from evt.api.epilogue import Epilogue
from evt.compiler.options import Options
from evt.inductor import aten
from evt.ir.errors import Error
from evt.torch import internals

F = torch.nn.functional
_LEAST_CLASSES = 1024  # Below that, the logits are no larger than a layer's activations.
_ALIGNED_COLUMNS = 8
# With fewer, reading the weights and their gradient for each chunk makes it slower than Inductor.
_CHUNK_ROWS = 4096
_ARITHMETIC: dict[str, Any] = {
    **dict.fromkeys(("add", "iadd"), operator.add),
    **dict.fromkeys(("mul", "imul"), operator.mul),
    **dict.fromkeys(("div", "truediv", "itruediv"), operator.truediv),
    "tanh": lambda x, _: torch.tanh(x),
}
_RESHAPES = "view", "reshape", "flatten"
_MOVES_OF_CLASSES = ("transpose", 1, 2), ("transpose", 2, 1), ("permute", 0, 2, 1)


class Recipe(NamedTuple):
    """All that tells one head's epilogue from another's."""

    steps: tuple[str, ...]
    ignore_index: int
    reduction: str
    label_smoothing: float


class Head(NamedTuple):
    chain: list[Any]  # From the product to the loss. Each is all that uses the one before.
    recipe: Recipe
    operands: list[tuple[Any, Any]]  # Of each step, with the node that reads it.
    slices: list[Any]  # The nodes that choose rows.
    labels: Any
    weight: Any

    @property
    def product(self) -> Any:
        return self.chain[0]


def find_heads(graph: Any, is_eligible: Callable[[Any], bool]) -> Iterator[Head]:
    """Those whose logits `is_eligible` accepts."""
    for product in list(graph.nodes):
        if _is_product(product) and is_eligible(_value(product)) and (head := _follow(product)):
            yield head


def replace_head(head: Head) -> None:
    product, loss, graph = head.product, head.chain[-1], head.product.graph

    def as_read_by(reader: Any, x: Any, dtype: Any = None) -> Any:
        """The model may write to it before the loss. Inductor drops a copy that is not needed."""
        if not isinstance(_value(x), torch.Tensor):
            return x
        with graph.inserting_before(reader):
            return graph.call_method("to", (x, dtype or _value(x).dtype), {"copy": True})

    a, b = (as_read_by(product, x, torch.bfloat16) for x in product.args[:2])
    operands = [as_read_by(*pair) for pair in head.operands]
    with graph.inserting_before(loss):
        b = graph.call_method("t", (b,)) if _name(product) == "linear" else b
        for node in head.slices:
            a = graph.call_function(operator.getitem, (a, node.args[1]))
        given = tuple(head.recipe), a, b, head.labels, head.weight, *operands
        call = graph.call_function(head_loss, given)
        new = graph.call_method("to", (call, _value(loss).dtype))
    loss.replace_all_uses_with(new, propagate_meta=True)
    for node in reversed(head.chain):
        graph.erase_node(node)


def head_loss(recipe: Any, a: Any, b: Any, labels: Any, *rest: Any) -> Any:
    """What stands for a head while PyTorch traces the forward and the backward graph."""
    recipe, classes = Recipe(*recipe), int(b.shape[1])
    is_known = ((labels >= 0) & (labels < classes)) | (labels == recipe.ignore_index)
    internals.assert_on_device(is_known.all(), "a label of cross_entropy is out of range")
    fused, (a, b, *given) = _epilogue(recipe, classes), _as_called(a, b, labels, rest)
    with torch.autocast(a.device.type, enabled=False):
        try:
            loss = fused(a, b, *given)
        except Error:  # It is refused before anything is launched.
            loss = inspect.unwrap(fused)((a @ b).float(), *given)
    return loss.view(labels.shape) if recipe.reduction == "none" else loss


def example_call(head: Head) -> tuple[Epilogue, list[Any]]:
    """The epilogue, and fake arguments for it."""
    a, b = (_value(x).bfloat16() for x in head.product.args[:2])
    b = b.T if _name(head.product) == "linear" else b
    for node in head.slices:
        a = a[torch.fx.map_arg(node.args[1], _value)]
    operands = [_value(x) for _, x in head.operands]
    given = _as_called(a, b, _value(head.labels), [_value(head.weight), *operands])
    return _epilogue(head.recipe, b.shape[1]), given


def _as_called(a: Any, b: Any, labels: Any, rest: Sequence[Any]) -> list[Any]:
    # With rows of logits that are not aligned, all three products would be slow.
    if extra := -b.shape[1] % _ALIGNED_COLUMNS:
        b = F.pad(b.T, (0, 0, 0, extra)).T
        rest = [F.pad(x, (0, extra)) if getattr(x, "ndim", 0) else x for x in rest]
    return [a.reshape(-1, a.shape[-1]).contiguous(), b, labels.reshape(-1), *rest]


@cache
def _epilogue(recipe: Recipe, classes: int) -> Epilogue:
    steps, ignored, reduction, smoothing = recipe
    functions = tuple(_ARITHMETIC[name] for name in steps)

    def mm_cross_entropy(acc: Any, labels: Any, weight: Any, *operands: Any) -> Any:
        # Rounded as in the model, the loss shares its gradient's log-sum-exp. A bias comes first.
        if "add" not in steps:
            acc = acc.bfloat16().float()
        for function, operand in zip(functions, operands, strict=True):
            acc = function(acc, operand)
        if classes % _ALIGNED_COLUMNS:
            acc, weight = acc[:, :classes], None if weight is None else weight[:classes]
        return F.cross_entropy(acc, labels, weight, None, ignored, None, reduction, smoothing)

    return Epilogue(mm_cross_entropy, Options(chunk_rows=_CHUNK_ROWS))


def _value(x: Any) -> Any:
    return x.meta.get("example_value") if isinstance(x, torch.fx.Node) else x


def _name(node: Any) -> str:
    """Of a tensor's method, or of a function of PyTorch's or Python's own."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    return name if any(getattr(x, name, None) is node.target for x in (torch, F, operator)) else ""


def _is_product(node: Any) -> bool:
    if _name(node) not in ("linear", "matmul", "mm") or node.kwargs.keys() - {"bias"}:
        return False
    values = [_value(x) for x in (node, *node.args[:2])]
    if len(values) < 3 or not all(map(internals.is_plain_fake, values)):
        return False
    logits, a, b = values
    return bool(
        logits.dtype is torch.bfloat16
        and a.ndim >= b.ndim == 2
        and aten.example(logits.shape[-1]) >= _LEAST_CLASSES
        and aten.example(a.shape[-1]) % _ALIGNED_COLUMNS == 0
        and 1 in map(aten.example, b.stride())
    )


def _follow(product: Any) -> Head | None:
    chain, slices, steps = [product], list[Any](), list[tuple[str, Any, Any]]()
    if (bias := (*product.args[2:], product.kwargs.get("bias"))[0]) is not None:
        if not _is_by_class(bias, _value(product)):
            return None
        steps.append(("add", product, bias))
    while (node := _only_user(chain[-1])) and _name(node) != "cross_entropy":
        name, before, after = _name(node), _value(chain[-1]), _value(node)
        others = [x for x in node.args if x is not chain[-1]]
        # With a third argument, `add` scales one of the others.
        if name in _ARITHMETIC and not node.kwargs and len(node.args) - 1 == len(others) <= 1:
            is_in_order = node.args[0] is chain[-1] or name in ("add", "mul")
            if not is_in_order or not all(_is_by_class(x, before) for x in others):
                return None
            steps.append((name, node, others[0] if others else None))
        elif node.args[:1] != (chain[-1],):
            return None
        elif name == "getitem" and _chooses_rows(node.args[1], before.ndim):
            if any(_name(x) in _RESHAPES for x in chain):
                return None
            slices.append(node)
        elif _moves_classes(node, before) and (loss := _only_user(node)):
            return _finish([*chain, node, loss], steps, slices)
        elif not _keeps_rows(name, before, after):
            return None
        chain.append(node)
    return _finish([*chain, node], steps, slices) if node and _value(chain[-1]).ndim == 2 else None


def _only_user(node: Any) -> Any:
    user = next(iter(node.users)) if len(node.users) == 1 else None
    is_alike = internals.is_plain_fake(value := _value(user))
    return user if is_alike and value.requires_grad == _value(node).requires_grad else None


def _is_by_class(operand: Any, logits: Any) -> bool:
    value = _value(operand)
    if not internals.is_plain_fake(value):
        return isinstance(value, int | float | torch.SymFloat)
    is_fit = value.device == logits.device and value.dtype in (torch.bfloat16, torch.float32)
    return bool(is_fit and str([*value.shape]) in ("[]", str([logits.shape[-1]])))


def _chooses_rows(index: Any, ndim: int) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    if not all(x is ... or type(x) in (slice, int) for x in items):
        return False
    reaches_last = items and (... in items or len(items) == ndim)
    return not reaches_last or items[-1] in (..., slice(None))


def _keeps_rows(name: str, before: Any, after: Any) -> bool:
    """Whether it is a reshape of the leading axes, a copy, or a cast that loses nothing."""
    return bool(
        name in (*_RESHAPES, "contiguous", "float", "to")
        and after.device == before.device
        and after.dtype in (before.dtype, torch.float32)
        and after.ndim > 1
        and str(after.shape[-1]) == str(before.shape[-1])
    )


def _moves_classes(node: Any, before: Any) -> bool:
    """From the last of three axes to the second, where `cross_entropy` takes them."""
    move = _name(node), *(x % 3 if type(x) is int else x for x in node.args[1:])
    return before.ndim == 3 and move in _MOVES_OF_CLASSES


def _finish(chain: list[Any], steps: list[tuple[str, Any, Any]], slices: list[Any]) -> Head | None:
    loss = chain[-1]
    if loss.target is not F.cross_entropy:
        return None
    bound = inspect.signature(F.cross_entropy).bind(*loss.args, **loss.kwargs)
    bound.apply_defaults()
    logits, labels, weight, size_average, ignored, reduce, reduction, smoothing = bound.args
    is_fit = (
        logits is chain[-2]
        and internals.is_plain_fake(_value(labels))
        and _value(labels).dtype is torch.int64
        and size_average is reduce is None
        and all(isinstance(x, int | float) for x in (ignored, smoothing))
        # With a cotangent for each row, the gradients cannot be had in the forward pass.
        and not (reduction == "none" and _value(loss).requires_grad)
    )
    recipe = Recipe(tuple(name for name, *_ in steps), ignored, reduction, smoothing)
    operands = [(reader, operand) for _, reader, operand in steps]
    return Head(chain, recipe, operands, slices, labels, weight) if is_fit else None
