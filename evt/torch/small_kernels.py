"""The fixed epilogues that backward passes launch."""

from collections.abc import Callable
from functools import cache
from typing import Any

from evt.call.executable import Executable
from evt.call.function import Function
from evt.call.trace import Example, Trace
from evt.compiler.options import Options
from evt.frontend.arguments.call import Signature
from evt.frontend.arguments.operands import grouped
from evt.ir.dims import as_shape
from evt.ir.dtypes import DType, bf16, f32, i32
from evt.ir.spec import Spec
from evt.torch import internals


def grouped_products(dtype: DType) -> list[Executable]:
    """The plain one, and the one that is added to a tensor."""

    def grouped_product(acc: Any, *total: Any) -> Any:
        return acc + total[0] if total else acc

    a, b = _spec(dtype, "mk"), grouped(_spec(dtype, "lkn"), _spec(i32, "l"))
    return [_traced(grouped_product, a, b, *total) for total in ((), (_spec(dtype, "mn"),))]


@cache
def scaling() -> Executable:
    """For k = 0: a bf16 matrix times an f32 number on the device."""

    def scaled(acc: Any, matrix: Any, factor: Any) -> Any:
        return acc + matrix * factor

    return _traced(scaled, *(_spec(bf16, axes) for axes in ("mk", "kn", "mn")), _spec(f32, ""))


def _spec(dtype: DType, axes: str) -> Spec:
    return Spec.dense(dtype, as_shape(tuple(axes)))


def _traced(body: Callable[..., Any], a: Any, b: Any, *arguments: Spec) -> Executable:
    function = Function(Signature(body), Options(tf32=True))
    with internals.without_modes():
        example = Example.of(function.bind(a, b, arguments, {}))
        return Trace(function.signature, function.options, example).executable
