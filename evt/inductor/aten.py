"""What the back end knows of the nodes of an ATen graph."""

import operator
from typing import Any

import torch

from evt.ir.dtypes import DType, as_dtype, bf16, boolean, f16, f32, i32, i64
from evt.torch import internals

SCALED = frozenset({"_scaled_mm", "_scaled_mm_v2"})
PRODUCTS = SCALED | {"mm", "addmm", "bmm", "_int_mm", "_grouped_mm"}
RESHAPES = frozenset({"view", "reshape", "_unsafe_view", "squeeze", "unsqueeze"})
SPLITS = frozenset({"split", "split_with_sizes"})
VIEWS = RESHAPES | SPLITS | {"getitem", "permute", "slice", "select", "expand"}
REDUCTIONS = frozenset({"sum", "mean", "amax", "amin"})
CONSTANTS = frozenset({"full", "scalar_tensor"})
# evt traces methods of these names, with the same arguments.
POINTWISE = frozenset(
    {
        *("add", "sub", "mul", "div", "neg", "abs", "pow", "reciprocal", "sqrt", "rsqrt", "fma"),
        *("exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "erf", "tanh", "sigmoid"),
        *("relu", "gelu", "silu", "maximum", "minimum", "clamp", "clamp_min", "clamp_max", "where"),
        *("lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or", "logical_not"),
        *("bitwise_and", "bitwise_or", "bitwise_not"),
    }
)
_OTHERS = frozenset({"convert_element_type", "clone", "cat", "glu"})
_FUSABLE = VIEWS | REDUCTIONS | CONSTANTS | POINTWISE | _OTHERS
# PyTorch's 8-bit types wrap or overflow where evt's saturate.
_COMPUTED_TYPES = f32, f16, bf16, i32, i64, boolean


def name_of(node: Any) -> str:
    """As in "add" for `aten.add.Tensor`. Empty for what is no op of PyTorch's own."""
    if node.target is operator.getitem:
        return "getitem"
    is_own = getattr(node.target, "namespace", None) in ("aten", "prims")
    return str(node.target.__name__).partition(".")[0] if is_own else ""


def value_of(node: Any) -> Any:
    """A fake tensor, a list of them, or a symbolic number."""
    return node.meta.get("val")


def is_tensor(node: Any) -> bool:
    return isinstance(value_of(node), torch.Tensor)


def dtype_of(node: Any) -> DType:
    return as_dtype(value_of(node).dtype)


def example(size: Any) -> int:
    """Its value in the call that is being compiled. 0 where that depends on data."""
    return size if isinstance(size, int) else internals.example_of(size) or 0


def elements_of(node: Any) -> int:
    return example(value_of(node).numel())


def bytes_of(node: Any) -> int:
    return elements_of(node) * int(value_of(node).element_size())


def is_fusable(node: Any) -> bool:
    name = name_of(node)
    if name == "getitem":
        return name_of(node.args[0]) in SPLITS
    if name not in _FUSABLE or not (is_tensor(node) or name in SPLITS):
        return False
    if name in VIEWS:
        return node.target is not torch.ops.aten.view.dtype
    has_tensors = name in CONSTANTS or all(map(is_tensor, node.all_input_nodes))
    return has_tensors and value_of(node).dtype in _COMPUTED_TYPES


def is_free(node: Any) -> bool:
    """Whether Inductor does it in passing, in whatever kernel reads it."""
    if name_of(node) == "convert_element_type":
        return bytes_of(node) >= bytes_of(node.args[0])
    if name_of(node) == "clone":
        return str(value_of(node).stride()) == str(value_of(node.args[0]).stride())
    return name_of(node) in VIEWS | CONSTANTS


def inductor_fuses(node: Any) -> bool:
    """Whether Inductor writes its kernel, and can put the pointwise steps before it there."""
    if name_of(node) in VIEWS:
        return all(map(inductor_fuses, node.users))
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or is_fusable(node) or name_of(node) in ("var", "var_mean")


def operands_of(product: Any) -> tuple[Any, Any]:
    a, b = product.args[1:3] if name_of(product) == "addmm" else product.args[:2]
    return a, b


def arguments_of(node: Any) -> dict[str, Any]:
    """By their names in the op's schema, with its defaults."""
    named = torch.fx.operator_schemas.normalize_function(
        node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True
    )
    return dict(named.kwargs)


def gathered_from(product: Any) -> tuple[Any, Any]:
    """x and the rows, where only grouped products read `x[rows]`. Otherwise a, and None."""
    a = operands_of(product)[0]
    if name_of(a) != "index" or any(name_of(user) != "_grouped_mm" for user in a.users):
        return a, None
    source, (rows, *others) = a.args
    if others or value_of(rows).ndim != 1 or value_of(rows).dtype not in (torch.int32, torch.int64):
        return a, None
    x = value_of(source)
    is_aligned = not any(example(n) * x.itemsize % 16 for n in (x.stride(0), x.storage_offset()))
    return (
        (source, rows)
        if x.itemsize <= 2 and example(x.stride(1)) == 1 and is_aligned
        else (a, None)
    )
