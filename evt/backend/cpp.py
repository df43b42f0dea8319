"""Numbers, sizes and coordinates as C++ expressions."""

import math
import re

import numpy as np

from evt.ir.dims import ONE, ZERO, Dim, Guard
from evt.ir.dtypes import DType, Kind, boolean, i64
from evt.ir.index import Div, Index, Text, Var


def value_type(dtype: DType) -> str:
    """The type that holds a value inside a functor."""
    return "bool" if dtype is boolean else dtype.wide.cpp


def fragment_type(dtype: DType) -> str:
    """The type that holds it between nodes."""
    return "int32_t" if dtype is boolean else dtype.wide.cpp


def literal(value: float, dtype: DType) -> str:
    """Of exactly the type `value_type(dtype)`."""
    if dtype.kind is Kind.BOOL:
        return "true" if value else "false"
    if dtype.kind is Kind.INTEGER:
        # The lowest value has no literal: its magnitude does not fit.
        is_lowest = value == np.iinfo(dtype.wide.numpy).min
        digits = f"{int(value) + 1} - 1" if is_lowest else str(int(value))
        return f"int64_t({digits})" if dtype is i64 else digits
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if math.isnan(single):
        return "evt::kNaN"
    if math.isinf(single):
        return "evt::kInf" if single > 0 else "-evt::kInf"
    # The fewest digits that give this f32, in a form that no version or option of NumPy changes.
    return f"{float(np.format_float_scientific(single))!r}f"


def c_literal(value: float, dtype: DType) -> str:
    """For a member of the C struct. Infinity and NaN need <math.h>."""
    spellings = {"evt::kNaN": "NAN", "evt::kInf": "INFINITY", "-evt::kInf": "-INFINITY"}
    text = literal(value, i64 if dtype is boolean else dtype)
    return spellings.get(text, text.removeprefix("int64_t(").removesuffix(")"))


def size(dim: Dim, holder: str) -> str:
    """`holder` is the struct whose members the symbols are."""
    numerator, denominator = dim.fraction()
    if denominator.symbols:
        return f"evt::floordiv<int64_t>({size(numerator, holder)}, {size(denominator, holder)})"
    return re.sub(r"[A-Za-z_]\w*", rf"{holder}.\g<0>", str(dim))


def guard(condition: Guard, holder: str) -> str:
    left, relation, right = condition.left, condition.relation, condition.right
    if relation == "%":
        return f"evt::is_multiple({size(left, holder)}, {size(right, holder)})"
    _, scale = (left - right).fraction()
    return f"{size(left * scale, holder)} {relation} {size(right * scale, holder)}"


def index(expression: Index, holder: str) -> str:
    return str(_index(expression, holder))


def _index(expression: Index, holder: str) -> Text:
    terms = []
    for atom, coefficient in expression.terms:
        if isinstance(atom, Var):
            term = Text(atom.name)
        else:
            dividend, divisor = _index(atom.dividend, holder), Text.of(size(atom.divisor, holder))
            if atom.dividend.is_nonnegative:
                operator = "/" if isinstance(atom, Div) else "%"
                term = Text(f"{dividend.within(1)} {operator} {divisor.within(2)}", 1)
            else:
                function = "floordiv" if isinstance(atom, Div) else "mod"
                term = Text(f"evt::{function}<int64_t>({dividend}, {divisor})")
        if coefficient != ONE:
            # Coordinates are ints, and their products need not be.
            suffix = "" if coefficient.symbols else "LL"
            term *= Text.of(size(coefficient, holder) + suffix)
        terms.append(term)
    if expression.offset != ZERO or not terms:
        terms.append(Text.of(size(expression.offset, holder)))
    return sum(terms[1:], start=terms[0])
