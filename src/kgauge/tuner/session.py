"""`kg.tuning()`: the stretch of a program in which a miss is tuned."""

import concurrent.futures
import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kgauge.tuner.options import check_executor
from kgauge.tuner.store.entries import Entry, Key
from kgauge.tuner.trials import TuneResult

_SHAPES_AT_ONCE = 8  # each holds a copy of its arguments


class Lookup(NamedTuple):
    """What became of one key."""

    key: Key
    outcome: str  # "stored", "tuned" or "miss"
    entry: Entry | None = None
    result: TuneResult | None = None


@dataclass
class Session:
    all_buckets: bool = False
    executor: str | None = None
    only_looks: bool = False  # report misses, and tune nothing
    report: Callable[[Lookup], None] | None = None
    resources: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # closed when all work is done
    _pending: dict[str, concurrent.futures.Future[object]] = field(default_factory=dict)
    _room: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(_SHAPES_AT_ONCE))

    def is_pending(self, digest: str) -> bool:
        return digest in self._pending

    def in_background(self, digest: str, work: Callable[[], object]) -> None:
        """Tune a shape on other machines while the program goes on to the next one."""
        self._room.acquire()
        future = self._pending[digest] = concurrent.futures.Future()

        def run() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
            finally:
                self._room.release()

        threading.Thread(target=run, name="kgauge-tune", daemon=True).start()

    def wait(self) -> list[BaseException]:
        errors = [error for future in list(self._pending.values()) if (error := future.exception())]
        self._pending.clear()
        return errors


_here: contextvars.ContextVar[Session | None] = contextvars.ContextVar("kgauge_tuning", default=None)
_everywhere: list[Session] = []

remembering: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""Autotuned functions. A call that they remember never reaches a session, so some sessions make them forget."""


def _forget_calls() -> None:
    for function in list(remembering):
        function._forget_calls()


def current_session() -> Session | None:
    return _here.get() or next(reversed(_everywhere), None)


@contextlib.contextmanager
def entered(session: Session, *, all_threads: bool) -> Iterator[None]:
    if session.all_buckets or session.report:
        _forget_calls()
    token = _here.set(session)
    _everywhere.extend([session] * all_threads)
    try:
        with session.resources:
            yield
            for error in session.wait():
                raise error
    finally:
        _here.reset(token)
        _everywhere[:] = [other for other in _everywhere if other is not session]


@contextlib.contextmanager
def tuning(*, all_buckets: bool = False, executor: str | None = None, all_threads: bool = False) -> Iterator[None]:
    """Inside this block an autotuned function tunes on a miss, whatever its `on_miss`.

    With `all_buckets`, one call tunes every bucket. `executor` replaces each function's own; with "ray", shapes are
    tuned side by side while their calls run the fallback, and the block ends when all are done. Other threads, such
    as autograd's, go on serving unless `all_threads` is set.
    """
    check_executor(executor)
    if (outer := current_session()) is not None and outer.report:  # a command's session decides
        before, outer.all_buckets = outer.all_buckets, outer.all_buckets or all_buckets
        _forget_calls()
        try:
            yield
        finally:
            outer.all_buckets = before
        return
    with entered(Session(all_buckets, executor), all_threads=all_threads):
        yield
