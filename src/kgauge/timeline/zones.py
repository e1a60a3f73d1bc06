"""`zone`: a named stretch of host code."""

import array
import contextlib
import functools
import inspect
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar, overload

from kgauge.errors import InputError
from kgauge.timeline import nvtx

F = TypeVar("F", bound=Callable[..., Any])
MAX_ZONES = 1 << 22


class Span(NamedTuple):
    name: str
    thread: int  # the system's id, as CUPTI gives it
    start_ns: int
    end_ns: int


class Listener(Protocol):
    def push(self, name: str) -> None: ...
    def pop(self) -> None: ...


class _Thread(threading.local):
    def __init__(self, known: dict[int, str], stacks: list[tuple[int, list[Any]]]) -> None:
        self.id = threading.get_native_id()
        self.open: list[tuple[Zone, int, Listener | None]] = []
        known[self.id] = threading.current_thread().name
        stacks.append((self.id, self.open))


class ZoneLog:
    """The zones of one trace, from all threads."""

    def __init__(self) -> None:
        self.words = array.array(
            "q"
        )  # for each zone that has ended: its name's number, its thread, its start and its end
        self.names: dict[str, int] = {}
        self._numbers = itertools.count()
        self.own: list[Span] = []  # kgauge's own work, whose CUDA calls are no part of the program
        self.thread_names: dict[int, str] = {}
        self.lost = 0
        self.listener: Listener | None = None
        self.call_listener: Callable[[int], None] | None = None  # told when a launch on sim begins
        self._stacks: list[tuple[int, list[Any]]] = []
        self.thread = _Thread(self.thread_names, self._stacks)

    def enter(self, zone: "Zone") -> None:
        if (listener := self.listener) is not None:
            listener.push(zone.name)
        self.thread.open.append((zone, time.monotonic_ns(), listener))

    def leave(self, zone: "Zone") -> None:
        now, thread = time.monotonic_ns(), self.thread
        # Coroutines and generators may leave in any order, and a zone may have begun before the trace.
        for at in range(len(thread.open) - 1, -1, -1):
            if thread.open[at][0] is zone:
                _, start_ns, listener = thread.open.pop(at)
                if listener is not None:
                    listener.pop()
                if len(self.words) < 4 * MAX_ZONES:
                    if (number := self.names.get(zone.name)) is None:
                        number = self.names.setdefault(zone.name, next(self._numbers))
                    self.words.extend((number, thread.id, start_ns, now))
                else:
                    self.lost += 1
                return

    @contextlib.contextmanager
    def own_work(self, what: str) -> Iterator[None]:
        thread, start_ns = self.thread.id, time.monotonic_ns()
        try:
            yield
        finally:
            self.own.append(Span(f"kgauge: {what}", thread, start_ns, time.monotonic_ns()))

    def still_open(self, end_ns: int) -> list[Span]:
        stacks = [(thread, list(stack)) for thread, stack in self._stacks]
        return [Span(zone.name, id_, start, max(start, end_ns)) for id_, stack in stacks for zone, start, _ in stack]


log: ZoneLog | None = None
"""Set by a trace while it records."""

_nvtx = nvtx.attached_library()


class Zone:
    __slots__ = ("name",)
    name: str

    def __enter__(self) -> None:
        if _nvtx is not None:
            _nvtx.nvtxRangePushA(self.name.encode(errors="backslashreplace"))
        if (current := log) is not None:
            current.enter(self)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if (current := log) is not None:
            current.leave(self)
        if _nvtx is not None:
            _nvtx.nvtxRangePop()

    def __call__(self, fn: F) -> F:
        name = self.name or getattr(fn, "__qualname__", type(fn).__name__)

        # Each call has a zone of its own, so that interleaved coroutines do not close each other's.
        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            with zone(name):
                return await fn(*args, **kwargs)

        def iterating(*args: Any, **kwargs: Any) -> Any:
            with zone(name):
                return (yield from fn(*args, **kwargs))

        def calling(*args: Any, **kwargs: Any) -> Any:
            with zone(name):
                return fn(*args, **kwargs)

        wrapper: Any = (
            awaiting if inspect.iscoroutinefunction(fn) else iterating if inspect.isgeneratorfunction(fn) else calling
        )
        return functools.wraps(fn)(wrapper)  # type: ignore[return-value]


@overload
def zone(name: str = "") -> Zone: ...
@overload
def zone(name: F) -> F: ...
def zone(name: Any = "") -> Any:
    """Mark host code for `trace`: `with zone("step"):`, `@zone("step")`, or `@zone` for the function's own name."""
    # torch.compile cannot put a zone in its graph, and would break the graph at it.
    if (compiler := sys.modules.get("torch.compiler")) is not None and compiler.is_dynamo_compiling():
        return contextlib.nullcontext() if isinstance(name, str) else name
    made = Zone()
    if isinstance(name, str):
        made.name = name
        return made
    if not callable(name):
        raise InputError(f"A zone's name must be a string, but is {name!r}.")
    made.name = ""
    return made(name)
