"""The tables that give NumPy's functions, PyTorch's functions and tensor methods their meaning.

They are keyed by name, so PyTorch is never imported.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from evt.frontend.ops import (
    by_group,
    composites,
    indexing,
    losses,
    norms,
    reductions,
    slicing,
    topk,
    views,
)
from evt.frontend.ops import functions as fn
from evt.frontend.ops.composites import truth
from evt.frontend.trace import advice
from evt.frontend.trace.source_lines import find_location
from evt.frontend.trace.value import Value, apply_op, as_value, call, operation, update
from evt.ir import dtypes
from evt.ir.errors import MissingAttributeError, TraceError
from evt.ir.ops import OPS, Op

Table = dict[str, Callable[..., Any]]


def _table(entries: Table) -> Table:
    """Each key lists the names of one function."""
    return {name: function for names, function in entries.items() for name in names.split()}


def _applying(op: Op) -> Callable[..., Value]:
    """With the names that PyTorch gives the operands."""
    if op.arity == 1:
        return lambda x: apply_op(op, x)
    return lambda x, other: apply_op(op, x, other)


def _conversion(dtype: dtypes.DType) -> Callable[..., Value]:
    return lambda x: composites.to(x, dtype)


def _is_exact(x: Value) -> bool:
    return x.dtype.kind is not dtypes.Kind.FLOAT


_SHARED = _table({op.traces: _applying(op) for op in OPS.values()}) | _table(
    {
        "add": composites.add,
        "sub subtract": composites.subtract,
        "div divide true_divide": composites.divide,
        "pow power": composites.power,
        "positive clone copy": lambda x: +x,
        "logical_and": lambda x, other: truth(x) & truth(other),
        "logical_or": lambda x, other: truth(x) | truth(other),
        "logical_xor": lambda x, other: truth(x) ^ truth(other),
        "logical_not": lambda x: ~truth(x),
        "isnan": lambda x: x != x,
        "isinf": lambda x: abs(x) == math.inf,
        "isfinite": lambda x: abs(x) < math.inf,
        "square": lambda x: x * x,
        "round around": composites.round_,
        "clamp clip": composites.clip,
        "where": lambda condition, x, other: fn.where(condition, x, other),
        "log10": lambda x: fn.log2(x) * math.log10(2),
        "zeros_like": lambda x, dtype=None: composites.full_like(x, 0, dtype),
        "ones_like": lambda x, dtype=None: composites.full_like(x, 1, dtype),
        "full_like": composites.full_like,
        "sum": reductions.sum_,
        "mean": reductions.mean,
        "prod": reductions.prod,
        "amax": reductions.amax,
        "amin": reductions.amin,
        "argmax": reductions.argmax,
        "argmin": reductions.argmin,
        "any": reductions.any_,
        "all": reductions.all_,
        "reshape": views.reshape,
        "ravel": lambda x: views.flatten(x),
        "squeeze": views.squeeze,
        "swapaxes swapdims": views.swapaxes,
        "moveaxis movedim": views.movedim,
        "broadcast_to": views.expand,
        "stack": views.stack,
        "cat concat concatenate": views.concatenate,
        "tril": partial(composites.triangle, True),
        "triu": partial(composites.triangle, False),
    }
)

NUMPY = _SHARED | _table(
    {
        "equal": _applying(OPS["eq"]),
        "sign": lambda x: fn.where(x != x, x, apply_op(OPS["sign"], x)),
        "nan_to_num": composites.numpy_nan_to_num,
        "reciprocal": lambda x: composites.to(1 / x, x.dtype) if _is_exact(x) else 1 / x,
        "var": norms.numpy_var,
        "std": lambda x, *args, **named: fn.sqrt(call("std", norms.numpy_var, (x, *args), named)),
        "norm": lambda x, ord=None, axis=None, keepdims=False: norms.linalg_norm(
            x, ord, axis, keepdims
        ),
        "max": reductions.amax,
        "min": reductions.amin,
        "astype": lambda x, dtype, copy=True: composites.to(x, dtype, copy=copy),
        "shape": lambda x: x.shape,
        "ndim": lambda x: x.ndim,
        "transpose": lambda x, axes=None: x.T if axes is None else views.permute(x, axes),
        "matrix_transpose": lambda x: x.mT,
        "expand_dims": views.unsqueeze,
        "split": composites.numpy_split,
        "unstack": slicing.unbind,
        "pad": composites.numpy_pad,
        "take_along_axis": lambda x, indices, axis=-1: indexing.take_along_dim(x, indices, axis),
    }
)

TORCH = _SHARED | _table(
    {
        "reciprocal": lambda x: 1 / x,
        "addcmul": composites.addcmul,
        "lerp": composites.lerp,
        "clamp_min": lambda x, min: fn.maximum(x, min),
        "clamp_max": lambda x, max: fn.minimum(x, max),
        "masked_fill": composites.masked_fill,
        "relu6": lambda x: fn.clamp(x, 0, 6),
        "leaky_relu": fn.leaky_relu,
        "prelu": composites.prelu,
        "elu": lambda x, alpha=1.0: fn.where(x > 0, x, alpha * apply_op(OPS["expm1"], x)),
        "nan_to_num": composites.nan_to_num,
        "gelu": fn.gelu,
        "glu": composites.glu,
        "mish": lambda x: x * fn.tanh(fn.softplus(x)),
        "hardsigmoid": lambda x: fn.clamp(x + 3, 0, 6) / 6,
        "hardtanh": lambda x, min_val=-1.0, max_val=1.0: fn.clamp(x, min_val, max_val),
        "softplus": fn.softplus,
        "log_sigmoid": lambda x: -fn.softplus(-x),
        "dropout": composites.dropout,
        "max": partial(composites.extreme, "max"),
        "min": partial(composites.extreme, "min"),
        "topk": topk.topk,
        "logsumexp": reductions.logsumexp,
        "softmax": norms.softmax,
        "log_softmax": norms.log_softmax,
        "norm": norms.norm,
        "linalg_norm": norms.linalg_norm,
        "linalg_vector_norm": norms.vector_norm,
        "normalize": norms.normalize,
        "var": norms.var,
        "std": norms.std,
        "rms_norm": norms.rms_norm,
        "layer_norm": norms.layer_norm,
        "cross_entropy": losses.cross_entropy,
        "nll_loss": losses.nll_loss,
        "mse_loss": losses.mse_loss,
        "l1_loss": losses.l1_loss,
        "binary_cross_entropy": losses.binary_cross_entropy,
        "binary_cross_entropy_with_logits": losses.binary_cross_entropy_with_logits,
        "numel": composites.numel,
        "detach": composites.detach,
        "contiguous": lambda x: Value(x.node, view_of=x),
        "permute": views.permute,
        "transpose": views.transpose,
        "t": lambda x: x.T,
        "flatten": views.flatten,
        "unflatten": views.unflatten,
        "unsqueeze": views.unsqueeze,
        "select": slicing.select,
        "narrow": slicing.narrow,
        "unbind": slicing.unbind,
        "chunk": slicing.chunk,
        "split": slicing.split,
        "pad": composites.torch_pad,
        "gather": indexing.gather,
        "take_along_dim": indexing.take_along_dim,
        "index_add": by_group.index_add,
        "index_reduce": by_group.index_reduce,
        "embedding": composites.embedding,
    }
)

METHODS = TORCH | _table(
    {
        "to": composites.torch_to,
        "type type_as": composites.to,
        "astype": NUMPY["astype"],
        "float": _conversion(dtypes.f32),
        "half": _conversion(dtypes.f16),
        "bfloat16": _conversion(dtypes.bf16),
        "int": _conversion(dtypes.i32),
        "long": _conversion(dtypes.i64),
        "bool": _conversion(dtypes.boolean),
        "size": composites.size,
        "dim": lambda x: x.ndim,
        "is_floating_point": lambda x: not _is_exact(x),
        "where": lambda x, condition, other: fn.where(condition, x, other),
        "max": partial(composites.extreme_method, "max"),
        "min": partial(composites.extreme_method, "min"),
        "new_zeros": composites.new_zeros,
        "view": composites.view,
        "view_as reshape_as": partial(composites.like, views.reshape),
        "expand": views.expand,
        "expand_as": partial(composites.like, views.expand),
        "__getitem__": lambda x, key: indexing.getitem(as_value(x), key),
    }
)

# With an underscore, these do not mean "write the result back": most change the tensor's shape.
_NO_IN_PLACE = frozenset({"copy", "squeeze", "swapaxes", "swapdims", "t", "transpose", "unsqueeze"})


def _explain_unknown(name: str, table: Table) -> str:
    return f"evt cannot trace `{name}`; {advice.for_unknown_function(name, table)}"


def _find(table: Table, name: str) -> tuple[Callable[..., Any] | None, bool]:
    """The function of that name, and whether the name is its in-place form, such as `add_`."""
    if name in table:
        return table[name], False
    plain = name.removesuffix("_")
    return (None if plain in _NO_IN_PLACE else table.get(plain)), True


@operation
def _call(table: Table, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    function, is_in_place = _find(table, name)
    if function is None:
        raise TraceError(_explain_unknown(name, table))
    options = dict(kwargs)
    if "input" in options:
        args = (*args, options.pop("input"))
    is_in_place |= bool(options.pop("inplace", False))
    if table is METHODS and not is_in_place and hasattr(args[0], "__dlpack__"):
        args = (as_value(args[0]), *args[1:])  # A real tensor's method, given something traced.
    result = call(name, function, args, options)
    if not is_in_place or result is args[0]:
        return result
    if not isinstance(args[0], Value):
        raise TraceError("cannot update a real tensor in place; write `x = x + y` instead")
    return update(args[0], result)


def call_numpy(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return _call(NUMPY, name, args, kwargs)


def call_torch(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    is_method = getattr(function, "__qualname__", "").startswith("Tensor")
    name = function.__name__.removeprefix("special_")
    return _call(METHODS if is_method else TORCH, name, args, kwargs)


def call_method(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _call(METHODS, name, args, kwargs)


class _Method(partial[Any]):
    """Refuses to pass for a number, as NumPy's `x.size` is one."""

    def _refuse(self, *other: object) -> NoReturn:
        advice = "; `.numel()` is the number of elements" * (self.args[0] == "size")
        raise TraceError(f"`.{self.args[0]}` is a method, so call it{advice}", find_location())

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __hash__ = partial.__hash__


def bind_method(value: Value, name: str) -> Callable[..., Any]:
    if _find(METHODS, name)[0] is None:
        raise MissingAttributeError(_explain_unknown(name, METHODS), find_location())
    return _Method(call_method, name, value)
