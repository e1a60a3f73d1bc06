"""Caches that threads can share: a bounded dict for hot paths, and values that are made once."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar, cast

K = TypeVar("K")
V = TypeVar("V")
P = ParamSpec("P")

_making: dict[Hashable, threading.RLock] = {}
os.register_at_fork(after_in_child=_making.clear)  # the threads that hold them are not in the child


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


def once(make: Callable[P, V]) -> Callable[P, V]:
    """As `functools.cache`, which would let threads that ask at the same moment each make a value of their own."""
    made = functools.cache(make)

    def in_turn(*args: Hashable, **kwargs: Hashable) -> V:
        with _making.setdefault((make, args, *kwargs.items()), threading.RLock()):
            return made(*args, **kwargs)

    front = functools.cache(in_turn)  # so that a hit takes no lock
    clears = front.cache_clear, made.cache_clear
    vars(front)["cache_clear"] = lambda: [clear() for clear in clears]
    return cast(Callable[P, V], functools.update_wrapper(front, make, updated=()))
