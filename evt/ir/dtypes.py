"""Element types, and the conversions between them."""

import sys
from contextvars import ContextVar
from dataclasses import dataclass
from enum import IntEnum
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from evt.ir.errors import ArgumentError, MissingAttributeError, TraceError

Array = NDArray[Any]
_finfo: Any = ml_dtypes.finfo  # It has no annotations.


class Kind(IntEnum):
    """In the order of promotion."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            raise TraceError(
                "the `kind` of evt's types is not NumPy's letter; "
                "use `dtype.is_floating_point`, or compare the type itself with `==`"
            )
        return int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


class Lookups(Protocol):
    """Chooses the hashes of types while a function is traced, and learns which found a key."""

    def hash_of(self, dtype: "DType", frame: FrameType) -> int: ...
    def matched(self, frame: FrameType) -> None: ...


LOOKUPS: ContextVar[Lookups | None] = ContextVar("lookups", default=None)


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: Kind
    numpy: np.dtype[Any]
    cpp: str  # The type of an element in memory.

    @property
    def size(self) -> int:
        """Bytes per element."""
        return self.numpy.itemsize

    itemsize = size

    @property
    def is_floating_point(self) -> bool:
        return self.kind is Kind.FLOAT

    @property
    def largest(self) -> float:
        """The largest finite value of a float type."""
        return float(_finfo(self.numpy).max)

    @property
    def dtype(self) -> np.dtype[Any]:
        """What NumPy reads, as in `np.finfo(x.dtype)`, or to compare one of its own types."""
        if lookups := LOOKUPS.get():
            lookups.matched(sys._getframe(1))
        return self.numpy

    @property
    def wide(self) -> "DType":
        """The type in which arithmetic on this one is done."""
        if self.kind is Kind.FLOAT:
            return f32
        return self if self is boolean or self is i64 else i32

    def __eq__(self, other: object) -> bool:
        """Under any spelling, so that `x.dtype == torch.bfloat16` holds in a traced function."""
        if isinstance(other, DType):
            return self is other
        is_same = self is _SPELLINGS.get(_name_of(other))
        if is_same and (lookups := LOOKUPS.get()):
            lookups.matched(sys._getframe(1))
        return is_same

    def __hash__(self) -> int:
        lookups = LOOKUPS.get()
        return lookups.hash_of(self, sys._getframe(1)) if lookups else object.__hash__(self)

    if not TYPE_CHECKING:  # mypy would take any name for an attribute.

        def __getattr__(self, name: str) -> NoReturn:
            raise MissingAttributeError(
                f"evt's types have no `{name}`; they have `is_floating_point` and `itemsize`, "
                "and compare with any library's types by `==`"
            )

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        # evt compares types by identity, so a copy has to be the original.
        return as_dtype, (self.name,)


f16 = DType("f16", Kind.FLOAT, np.dtype(np.float16), "cutlass::half_t")
bf16 = DType("bf16", Kind.FLOAT, np.dtype(ml_dtypes.bfloat16), "cutlass::bfloat16_t")
f32 = DType("f32", Kind.FLOAT, np.dtype(np.float32), "float")
e4m3 = DType("e4m3", Kind.FLOAT, np.dtype(ml_dtypes.float8_e4m3fn), "cutlass::float_e4m3_t")
e5m2 = DType("e5m2", Kind.FLOAT, np.dtype(ml_dtypes.float8_e5m2), "cutlass::float_e5m2_t")
i8 = DType("i8", Kind.INTEGER, np.dtype(np.int8), "int8_t")
u8 = DType("u8", Kind.INTEGER, np.dtype(np.uint8), "uint8_t")
i32 = DType("i32", Kind.INTEGER, np.dtype(np.int32), "int32_t")
i64 = DType("i64", Kind.INTEGER, np.dtype(np.int64), "int64_t")
boolean = DType("bool", Kind.BOOL, np.dtype(np.bool_), "uint8_t")

DTYPES = (f16, bf16, f32, e4m3, e5m2, i8, u8, i32, i64, boolean)

_SPELLINGS = {
    **{dtype.name: dtype for dtype in DTYPES},
    **{dtype.numpy.name: dtype for dtype in DTYPES},
    **dict.fromkeys(("half", "fp16"), f16),
    **dict.fromkeys(("float", "fp32"), f32),
    **dict.fromkeys(("int", "s32"), i32),
    **dict.fromkeys(("long", "s64"), i64),
    "s8": i8,
    "bool_": boolean,
}


def as_dtype(spelling: object) -> DType:
    """Accept a type as evt, Python, NumPy, JAX, PyTorch or `cutlass_library` spells it."""
    if isinstance(spelling, DType):
        return spelling
    name = _name_of(spelling)
    if name not in _SPELLINGS:
        raise ArgumentError(f"evt has no type {name}; it has {', '.join(map(str, DTYPES))}")
    return _SPELLINGS[name]


def _name_of(spelling: object) -> str:
    # `str` gives "torch.bfloat16", "DataType.f16" or "float16"; classes have a name instead.
    name = spelling.__name__ if isinstance(spelling, type) else str(spelling)
    return name.rpartition(".")[2].strip().lower()


def convert(values: ArrayLike, dtype: DType) -> Array:
    """Convert as `.to(dtype)` does.

    Floats round to nearest even. Float to integer truncates and saturates, with NaN as 0.
    8-bit types saturate, and i64 to i32 wraps.
    """
    array = np.asarray(values)
    if array.dtype == dtype.numpy:
        return array
    exact = array.dtype.kind in "biu"
    with np.errstate(all="ignore"):
        if dtype.kind is Kind.BOOL:
            return np.asarray(array != 0)
        if dtype.kind is Kind.FLOAT:
            array = array.astype(np.float32)
            if dtype.size == 1:
                array = np.clip(array, -dtype.largest, dtype.largest)
            return np.asarray(array.astype(dtype.numpy))
        limits = np.iinfo(dtype.numpy)
        if exact:
            array = array.astype(np.int64)
            saturated = np.clip(array, limits.min, limits.max) if dtype.size == 1 else array
            return np.asarray(saturated.astype(dtype.numpy))
        whole = np.clip(np.nan_to_num(array.astype(np.float64)), limits.min, limits.max)
        # The largest i64 rounds up to 2**63 as a float, which `astype` would wrap.
        return np.where(
            whole >= limits.max, dtype.numpy.type(limits.max), whole.astype(dtype.numpy)
        )
