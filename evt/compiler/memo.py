"""A cache of bounded size."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_lock = threading.Lock()


class Memo(dict[K, V]):
    """Forgets its oldest entry when full. Reading it is as fast as reading any dict."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def remember(self, key: K, value: V) -> V:
        with _lock:
            self[key] = value
            if len(self) > self._capacity:
                del self[next(iter(self))]
        return value

    def obtain(self, key: K, make: Callable[[], V]) -> V:
        """Threads that miss at the same time may each call `make`."""
        value = self.get(key)
        return self.remember(key, make()) if value is None else value

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self._capacity,)
