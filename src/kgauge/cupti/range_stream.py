"""Streams ranges out of a one-pass profiler. range_stream.c does the work, since it runs in launch callbacks."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kgauge.cupti import holder, library
from kgauge.cupti.profiler_calls import Call, error_for
from kgauge.cupti.range_profiler import RangeProfiler
from kgauge.runtime.cuda import driver

GRAPH_RANGE = -1
LOG_FULL = 12  # CUPTI_ERROR_MAX_LIMIT_REACHED
MAX_LOG_BYTES = 256 << 20
_BATCH_ENTRY, _MARK_ENTRY = 0, 1
_STEPS = ("start", "stop", "push", "pop", "decode", "tally", "evaluate", "clear", "configure")


class Mark(NamedTuple):
    """A user range, by the host's monotonic clock."""

    label: int  # GRAPH_RANGE, or what `push` was given
    start_ns: int
    end_ns: int
    correlation_id: int


class Batch(NamedTuple):
    """What the profiler gathered between one start and the next stop."""

    start_ns: int
    end_ns: int
    status: int
    dropped: int
    marks: list[Mark]
    rows: list[list[float]]
    overflowed: bool = False  # so that `rows` are those of the first ranges only


@functools.cache
def callbacks() -> ctypes.CDLL:
    return library.load_callbacks(Path(__file__).with_suffix(".c"), "Collecting counters in a trace")


@contextlib.contextmanager
def subscribed() -> Iterator[bool]:
    """Route launches through range_stream.c. It gives False if CUPTI's one subscription is taken."""
    with holder.subscription(callbacks().kg_on_call) as (status, subscriber):
        if not status:
            library.enable_hooks(subscriber, callbacks())
        yield not status


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _field(call: Call, name: str) -> int:
    return int(ctypes.addressof(call) + getattr(type(call), name).offset)


def _setup(profiler: RangeProfiler, batch_ranges: int) -> Any:
    """`struct setup`, whose fields are all one word."""
    cuda: Any = driver.library()
    steps: list[Call] = [getattr(profiler, name) for name in _STEPS]
    setup = [word for step in steps for word in (_address(step.function()), ctypes.addressof(step))]
    setup += [_field(profiler.tally, "numTotalRanges"), _field(profiler.decode, "numOfRangeDropped")]
    setup += [
        _field(profiler.evaluate, "rangeIndex"),
        _field(profiler.push, "pRangeName"),
        ctypes.addressof(profiler.values),
    ]
    setup += [profiler.context, _address(cuda.cuCtxPushCurrent_v2), _address(cuda.cuCtxPopCurrent_v2)]
    setup += [len(profiler.values), batch_ranges, profiler.automatic, MAX_LOG_BYTES]
    return (ctypes.c_size_t * len(setup))(*setup)


@contextlib.contextmanager
def window(
    context: int, profiler: RangeProfiler | None = None, first: int = 0, last: int | None = None
) -> Iterator[list[int]]:
    """Run one pass from the block's `first` kernel or graph launch to its `last`. It needs the subscription.

    Afterwards the list holds a signature of each launch, of those outside the pass too.
    """
    bounds = ctypes.c_size_t(first), ctypes.c_size_t(-1 if last is None else last)
    found, count = ctypes.POINTER(ctypes.c_uint64)(), ctypes.c_size_t()
    signatures: list[int] = []
    callbacks().kg_open_window(ctypes.c_void_p(context), _setup(profiler, 0) if profiler else None, *bounds)
    try:
        yield signatures
    finally:
        status = callbacks().kg_close_window(ctypes.byref(found), ctypes.byref(count))
    if status:
        raise error_for(status, "read the counters")
    signatures += found[: count.value]


def begin(profiler: RangeProfiler, batch_ranges: int) -> int:
    """Start a stream, and give CUPTI's status. `end` must follow."""
    return int(callbacks().kg_open(_setup(profiler, batch_ranges)))


def renew(older_than_s: float) -> None:
    """Empty the buffer now, if it has been filling for that long."""
    callbacks().kg_renew(ctypes.c_int64(int(older_than_s * 1e9)))


def push(label: int) -> bool:
    """Open a user range. It gives False if one is open already, or a graph is being captured."""
    return bool(callbacks().kg_push(ctypes.c_int64(label)))


def pop(label: int) -> None:
    callbacks().kg_pop(ctypes.c_int64(label))


def end(metrics: int) -> tuple[list[Batch], int]:
    """Stop collecting. It gives the batches, and the status that cut the collection short, if any."""
    log, words = ctypes.c_void_p(), ctypes.c_size_t()
    failure = callbacks().kg_close(ctypes.byref(log), ctypes.byref(words))
    return parse_log(ctypes.string_at(log, 8 * words.value) if words.value else b"", metrics), failure


def parse_log(log: bytes, metrics: int) -> list[Batch]:
    whole, real = np.frombuffer(log, np.int64), np.frombuffer(log, np.float64)
    batches: list[Batch] = []
    marks: list[Mark] = []
    rows: list[list[float]] = []
    at = 0
    while at < len(whole):
        entry, at = whole[at], at + 1
        if entry == _BATCH_ENTRY:
            start_ns, end_ns, status, dropped = whole[at : at + 4].tolist()
            batches.append(Batch(start_ns, end_ns, status, dropped, marks, rows))
            marks, rows = [], []
        elif entry == _MARK_ENTRY:
            marks.append(Mark(*whole[at : at + 4].tolist()))
        else:
            rows.append(real[at : at + metrics].tolist())
        at += 4 if entry in (_BATCH_ENTRY, _MARK_ENTRY) else metrics
    return batches
