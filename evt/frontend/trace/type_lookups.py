"""Lets a traced function look `x.dtype` up in a set or a dict of PyTorch's or NumPy's types.

A type equals each library's spelling of it, but it can hash like only one, and `__hash__` is not
told who asks. So each look-up tries the libraries' hashes in turn, and keeps the one under which
it found a key, or else evt's own. After a try that found nothing, the function is traced again.
"""

import sys
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import ParamSpec, TypeVar

from evt.frontend.trace.source_lines import is_users
from evt.ir.dtypes import LOOKUPS, DType

P = ParamSpec("P")
R = TypeVar("R")


def _hashes(dtype: DType) -> list[int]:
    in_torch = getattr(sys.modules.get("torch"), dtype.numpy.name, dtype.numpy)
    return [hash(in_torch), hash(dtype.numpy), object.__hash__(dtype)]


class _Attempt:
    """One run of the function."""

    def __init__(self, choices: list[int]) -> None:
        # For each look-up, in order, which of `_hashes` it uses. Later attempts go on from these.
        self._choices = choices
        self._count = 0
        # The look-up that has found no key under another library's hash, and its instruction.
        self.missed: tuple[int, FrameType, int] | None = None

    def hash_of(self, dtype: DType, frame: FrameType) -> int:
        if self.missed or not is_users(frame):
            return object.__hash__(dtype)
        if self._count == len(self._choices):
            self._choices.append(0)
        chosen, *later = _hashes(dtype)[self._choices[self._count] :]
        if later:
            self.missed = self._count, frame, frame.f_lasti
        self._count += 1
        return chosen

    def matched(self, frame: FrameType) -> None:
        if self.missed and self.missed[1:] == (frame, frame.f_lasti):
            self.missed = None


def with_type_lookups(trace: Callable[P, R]) -> Callable[P, R]:
    """Repeat `trace` until no look-up has missed. Most functions have none, and run once."""

    @wraps(trace)
    def repeated(*args: P.args, **kwargs: P.kwargs) -> R:
        choices: list[int] = []
        while True:
            attempt = _Attempt(choices)
            token = LOOKUPS.set(attempt)
            try:
                result = trace(*args, **kwargs)
                if not attempt.missed:
                    return result
            except Exception:
                if not attempt.missed:
                    raise
            finally:
                LOOKUPS.reset(token)
            choices[attempt.missed[0]] += 1

    return repeated
