"""Calls a function with stand-in values, and gives the graph of what it computed."""

import re
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from evt.frontend.ops import dispatch
from evt.frontend.trace.builder import Builder
from evt.frontend.trace.captures import Captures
from evt.frontend.trace.operands import trace_product
from evt.frontend.trace.results import make_outputs, name_results, returned_nodes
from evt.frontend.trace.source_lines import find_location, is_users
from evt.frontend.trace.symbols import Operand, Symbols
from evt.frontend.trace.type_lookups import with_type_lookups
from evt.frontend.trace.value import Value
from evt.ir import Graph
from evt.ir.dims import Guard
from evt.ir.dtypes import DType, bf16
from evt.ir.errors import Error, Location, ShapeError, TraceError
from evt.ir.nodes import Accumulator, Argument, Node, Reshape, Scalar
from evt.ir.product import Product
from evt.ir.sizes import PRODUCT_SIZES
from evt.ir.spec import Parameter, Spec
from evt.ir.variants import Variant

# Calls the user's function with the product and the arguments, and gives its results by path.
Body = Callable[[Value, Sequence[Value]], Sequence[tuple[str, object]]]


class _NeedsTorchTypesError(Exception):
    """PyTorch was handed `x.dtype`, as in `torch.finfo`, and takes only types of its own."""


def trace(
    body: Body,
    a: Operand,
    b: Operand | Sequence[Operand],
    arguments: Sequence[Operand],
    *,
    variants: tuple[Variant, ...] = (),
    extras: Sequence[Operand] = (),
    out_dtype: DType | None = None,
) -> Graph:
    """The tensor form of `body`, for all sizes that its guards allow. b may come in parts.

    The tensors that it captures follow `arguments`.
    """
    parts = [b] if isinstance(b, Operand) else b
    product = partial(trace_product, a=a, parts=parts, variants=variants, extras=extras)
    attempt = partial(_trace, body, product, arguments, out_dtype)
    with suppress(_NeedsTorchTypesError):
        return attempt(shows_torch_types=False)
    return attempt(shows_torch_types=True)


@with_type_lookups
def _trace(
    body: Body,
    make_product: Callable[[Symbols], Product],
    arguments: Sequence[Operand],
    out_dtype: DType | None,
    shows_torch_types: bool,
) -> Graph:
    location = find_location()
    try:
        symbols = Symbols()
        product = make_product(symbols)
        parameters = [symbols.argument(argument) for argument in arguments]
        out_dtype = out_dtype or (bf16 if product.a.dtype.size == 1 else product.a.dtype)
        captures = Captures(symbols, len(parameters))
        builder = Builder(
            product, symbols.sizes, out_dtype, location, dispatch, captures, shows_torch_types
        )
        with builder.tracing():
            paths, returned = _run(body, builder, parameters)
        parameters += captures.parameters
        names = name_results(paths, returned, [parameter.name for parameter in parameters])
        return _finish(builder, parameters, names, make_outputs(returned, out_dtype))
    except Error as error:
        error.location = error.location or _raised_at(error) or location
        raise
    except TypeError as error:
        # A library that cannot be told about evt's classes refuses them by their names.
        if re.search(r"\b(Value|Size)\b", str(error)):
            problem = (
                "traced values; use evt's, NumPy's or PyTorch's functions, "
                "and evt.Constexpr for a number that must be fixed"
            )
        elif re.search(r"\b(DType|Kind)\b", str(error)):
            if "torch" in sys.modules and "DType" in str(error) and not shows_torch_types:
                raise _NeedsTorchTypesError from error
            problem = "evt's types; name the library's own, or pass that as an argument"
        else:
            raise
        raise TraceError(
            f"this call does not take {problem} ({str(error).splitlines()[0]})",
            _raised_at(error) or location,
        ) from error


def _raised_at(error: Exception) -> Location | None:
    frames = traceback.walk_tb(error.__traceback__)
    lines = [Location(frame.f_code.co_filename, line) for frame, line in frames if is_users(frame)]
    return lines[-1] if lines else None


def _run(
    body: Body, builder: Builder, parameters: Sequence[Parameter]
) -> tuple[list[str], list[Node]]:
    product = builder.product
    sums = builder.add(Accumulator(), (), product.accumulator, product.shape, "acc")
    if product.full_shape != product.shape:
        sums = builder.add(Reshape(), (sums,), sums.dtype, product.full_shape, "acc")
    acc = Value(sums)
    values = []
    for position, parameter in enumerate(parameters):
        action = Scalar(position) if parameter.by_value else Argument(position)
        node = builder.add(action, (), parameter.spec.dtype, parameter.spec.shape, parameter.name)
        values.append(Value(node, is_number=parameter.by_value))
    builder.fresh.clear()

    leaves = body(acc, values)
    returned = returned_nodes(leaves)
    stored = {leaf.storage for _, leaf in leaves if isinstance(leaf, Value)}
    for parameter, value in zip(parameters, values, strict=True):
        if value.storage.written_at is not None and value.storage not in stored:
            raise TraceError(
                f"this would update the caller's `{parameter.name}`, but a kernel writes only its "
                "results; write `x = x + y` instead of `x += y`, or return the updated value",
                value.storage.written_at,
            )
    return [path for path, _ in leaves], returned


def _finish(
    builder: Builder,
    parameters: Sequence[Parameter],
    result_names: Sequence[str],
    outputs: tuple[Node, ...],
) -> Graph:
    sizes, product = builder.sizes, builder.product
    sizes.fix_free_ones()
    product = product.substitute(sizes.bindings)
    arguments = tuple(replace(x, spec=x.spec.substitute(sizes.bindings)) for x in parameters)
    results = tuple(
        Parameter(name, Spec.dense(output.dtype, sizes.shape(output.shape)))
        for name, output in zip(result_names, outputs, strict=True)
    )
    guards = sizes.guards()
    _check_sizes((*product.operands, *arguments), guards)
    bindings = tuple(sorted(sizes.bindings.items()))
    return Graph(product, arguments, results, outputs, guards, bindings)


def _check_sizes(arguments: Sequence[Parameter], guards: Sequence[Guard]) -> None:
    """Refuse a graph that no launch could run."""
    for guard in guards:
        if not guard.symbols and not guard.holds({}):
            raise ShapeError(
                f"the function's shapes contradict each other: {guard}", guard.location
            )
    extents = [size for argument in arguments for size in argument.spec.shape]
    readable = {size.symbol for size in extents}.union(PRODUCT_SIZES)
    for argument in arguments:
        if not all(size.symbols <= readable for size in argument.spec.shape):
            raise ShapeError(
                f"a launch cannot tell the sizes in `{argument.name}`, which is {argument.spec}; "
                "each name in a spec must be a whole axis of some argument"
            )
