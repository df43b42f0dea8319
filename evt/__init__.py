"""A compiler from Python functions to fused CUTLASS GEMM epilogues."""

import contextlib as _contextlib
import importlib as _importlib
import sys as _sys
import typing as _typing

from evt import ir as ir
from evt.api.epilogue import Epilogue, epilogue
from evt.api.interleave import interleave
from evt.api.kernel import Kernel
from evt.api.packed import packed
from evt.backend.config import Config
from evt.frontend.arguments.adapters import register_adapter
from evt.frontend.arguments.constexpr import Constexpr
from evt.frontend.arguments.containers import register_pytree_node
from evt.frontend.arguments.operands import concatenated, gathered, grouped, scaled
from evt.frontend.arguments.specs import spec
from evt.frontend.ops.define_op import define_op
from evt.frontend.ops.functions import (
    abs,
    clamp,
    cos,
    erf,
    exp,
    exp2,
    floor,
    gelu,
    hardswish,
    leaky_relu,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    relu,
    round,
    rsqrt,
    sigmoid,
    silu,
    sin,
    softplus,
    sqrt,
    tanh,
    where,
)
from evt.frontend.ops.indexing import group, iota, scatter
from evt.frontend.ops.random import random
from evt.frontend.ops.reductions import argmax, logsumexp
from evt.frontend.ops.views import pad, stack
from evt.ir.dtypes import bf16, e4m3, e5m2, f16, f32, i8, i32, i64, u8
from evt.ir.dtypes import boolean as bool
from evt.ir.errors import Error
from evt.passes.manager import Pass
from evt.version import VERSION as _VERSION

__version__ = _VERSION

__all__ = [
    "Config",
    "Constexpr",
    "Epilogue",
    "Error",
    "Kernel",
    "Pass",
    "abs",
    "argmax",
    "bf16",
    "bool",
    "clamp",
    "concatenated",
    "cos",
    "define_op",
    "e4m3",
    "e5m2",
    "epilogue",
    "erf",
    "exp",
    "exp2",
    "f16",
    "f32",
    "floor",
    "gathered",
    "gelu",
    "group",
    "grouped",
    "hardswish",
    "i8",
    "i32",
    "i64",
    "interleave",
    "iota",
    "leaky_relu",
    "log",
    "log1p",
    "log2",
    "logsumexp",
    "maximum",
    "minimum",
    "packed",
    "pad",
    "random",
    "register_adapter",
    "register_pytree_node",
    "relu",
    "round",
    "rsqrt",
    "scaled",
    "scatter",
    "sigmoid",
    "silu",
    "sin",
    "softplus",
    "spec",
    "sqrt",
    "stack",
    "tanh",
    "u8",
    "where",
]

# The recipes are written in the names above, and PyTorch is optional, so these load on first use.
if _typing.TYPE_CHECKING:
    from evt import recipes as recipes
else:

    def __getattr__(name):
        if name not in ("recipes", "torch"):
            raise AttributeError(f"module 'evt' has no attribute {name!r}")
        return _importlib.import_module(f"evt.{name}")


# A pickle, as of a model that holds `evt.gelu`, names the file in which a release had it.
_sys.modules["evt.frontend.tensors"] = _sys.modules[grouped.__module__]
for _name, _module in list(_sys.modules.items()):
    if _name.startswith(("evt.frontend.arguments.", "evt.frontend.ops.")):
        _sys.modules.setdefault(f"evt.frontend.{_name.rpartition('.')[2]}", _module)

# A saved program calls evt's ops before any epilogue does. Emitting C++ needs none of this.
if _sys.modules.get("torch"):
    with _contextlib.suppress(Exception):  # The first call raises it again.
        _importlib.import_module("evt.torch")
