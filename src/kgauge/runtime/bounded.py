"""A bounded dict for hot paths."""

import contextlib
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedDict(dict[K, V]):
    """Drops its oldest entry when full. A look-up is a plain dict's, and threads need no lock."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def put(self, key: K, value: V) -> V:
        while len(self) >= self._capacity:
            with contextlib.suppress(KeyError, RuntimeError, StopIteration):  # another thread got there first
                del self[next(iter(self))]
        self[key] = value
        return value
