"""`trace`: zones, GPU activity and in-kernel scopes on one clock."""

import importlib
import logging
import math
import operator
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from kgauge.counters.live.placement import LiveRange
from kgauge.errors import InputError, TraceError, check_choice
from kgauge.runtime import observer
from kgauge.runtime.arrays.libraries import current_stream, view_of
from kgauge.runtime.registry import platform_on
from kgauge.runtime.selection import default_platform
from kgauge.storage.atomic import check_writable, write_output
from kgauge.timeline.analysis.summary import Summary
from kgauge.timeline.collectors.launches import LaunchRecorder
from kgauge.timeline.collectors.session import TraceSession
from kgauge.timeline.files.tracks import draw
from kgauge.timeline.recorded import Columns, Recorded, activity_columns, scope_columns
from kgauge.timeline.scopes.arena import ScopeBuffer
from kgauge.timeline.scopes.layout import ScopeOptions

MAX_SCOPES = 100_000
_EXPORTERS = {".pftrace": "perfetto", ".perfetto-trace": "perfetto", ".json": "chrome"}
_log = logging.getLogger("kgauge")

FilePath = str | os.PathLike[str]


def check_output(path: FilePath) -> Path:
    """The absolute path of a trace file that can be written."""
    target = Path(path).absolute()
    if target.suffix not in _EXPORTERS:
        raise InputError(f"Cannot tell the format of {path}. Use .pftrace for Perfetto, or .json for Chrome and Tracy.")
    check_writable(Path(path))
    return target


def _whole(name: str, value: Any, low: int, high: int) -> int:
    try:
        if not isinstance(value, bool) and low <= (number := operator.index(value)) <= high:
            return number
    except TypeError:
        pass
    raise InputError(f"{name} must be a whole number from {low:,} to {high:,}, but is {value!r}.")


class Trace:
    """Records inside its `with` block, and holds the result after it, also if the block raised."""

    def __init__(
        self, options: ScopeOptions, metrics: str | list[str] | None, ranges: str, output: Path | None
    ) -> None:
        self._options, self._metrics, self._ranges, self._output = options, metrics, ranges, output
        self._session: TraceSession | None = None
        self._recorded: Recorded | None = None
        self._summary: Summary | None = None

    def __enter__(self) -> "Trace":
        if self._session is not None or self._recorded is not None:
            raise TraceError("A trace records once. Call kg.trace() again for another.")
        session = TraceSession(default_platform(), self._options)
        try:
            if self._metrics is not None:
                session.enable_metrics(self._metrics, self._ranges)
        except BaseException:
            session.stop()
            raise
        self._session, self._pid = session, os.getpid()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        session, self._session = self._running(), None
        self._recorded = session.recorded
        try:
            session.stop()
        finally:
            if self._output is not None and os.getpid() == self._pid:
                self.save(self._output)
        if session.failure is not None and kind is None:
            raise session.failure

    def _running(self) -> TraceSession:
        if self._session is None:
            raise TraceError("The trace is not running. Do this inside its `with` block.")
        return self._session

    def _result(self) -> Recorded:
        if self._recorded is None:
            raise TraceError("The trace has not ended yet. Read it after its `with` block.")
        return self._recorded

    def enable_metrics(self) -> None:
        """Start reading hardware counters: the trace's `metrics`, else the "live" set. Doing it twice does nothing."""
        self._running().enable_metrics(self._metrics or "live", self._ranges)

    def disable_metrics(self) -> None:
        """Stop reading hardware counters, if they are being read."""
        if self._session is not None:
            self._session.disable_metrics()

    @property
    def notes(self) -> tuple[str, ...]:
        """What was lost, sampled or changed by recording."""
        return tuple(self._result().notes)

    @property
    def lost_records(self) -> int:
        """How many scope records and activity records are missing."""
        recorded = self._result()
        lost = sum(launch.decoded.lost for launch in recorded.launches)
        return lost + sum(found.dropped + found.untimed for found in recorded.activity.values())

    def summary(self) -> Summary:
        """Statistics by name, over all records. Print it for a table."""
        if self._summary is None:
            self._summary = Summary(self._result())
        return self._summary

    def scopes(self) -> Columns:
        """Every in-kernel scope, as columns of equal length. Times count from the trace's start."""
        return scope_columns(self._result())

    def activity(self) -> Columns:
        """Every kernel, copy, memset and CUDA call, as columns of equal length."""
        return activity_columns(self._result())

    def counters(self) -> list[LiveRange]:
        """Every range of live counters, each with .name, .kind, .start_ns, .end_ns and .values[metric]."""
        origin = self._result().start_ns
        return [
            r._replace(start_ns=r.start_ns - origin, end_ns=r.end_ns - origin) for r in self._result().counter_ranges
        ]

    def save(self, path: FilePath, *, max_scopes: int | None = MAX_SCOPES) -> None:
        """Write a .pftrace for Perfetto, or a .json for Chrome and Tracy. Past `max_scopes`, scopes are sampled."""
        target, recorded = check_output(path), self._result()
        drawing = draw(recorded, None if max_scopes is None else _whole("max_scopes", max_scopes, 1, 2**62))
        exporter = importlib.import_module(f"kgauge.timeline.files.{_EXPORTERS[target.suffix]}")
        write_output(target, exporter.encode(drawing))
        for note in drawing.notes[len(recorded.notes) :]:
            _log.warning("%s: %s", target.name, note)


def trace(
    *,
    clock: str = "cycle",
    metrics: str | Iterable[str] | None = None,
    ranges: str = "kernel",
    output: FilePath | None = None,
    records_per_warp: int | None = None,
    block_stride: int = 1,
    warps: Iterable[int] | None = None,
    max_bytes: int = ScopeOptions.max_bytes,
) -> Trace:
    """Record all threads' zones, the GPU's activity and the scopes inside kernels: `with kg.trace() as t:`.

    `clock` times scopes: "cycle" or "realtime". `metrics`, "live" or a list, adds hardware counters for each "kernel"
    or "zone", as `ranges` says. `output` is saved at the end, however the block ends. Scopes are recorded in every
    `block_stride`-th block and the listed `warps`, into at most `max_bytes` of each device's memory.
    """
    for name, value, valid in (("clock", clock, ("cycle", "realtime")), ("ranges", ranges, ("kernel", "zone"))):
        check_choice(name, value, valid)
    if metrics is not None and not isinstance(metrics, Iterable):
        raise InputError(f'metrics must be "live" or a list of metric names, but is {metrics!r}.')
    if warps is not None and not (isinstance(warps, Iterable) and (warps := list(warps))):
        raise InputError("warps must list the warps of a block that record, such as [0, 4].")
    options = ScopeOptions(
        clock == "realtime",
        None if records_per_warp is None else _whole("records_per_warp", records_per_warp, 2, 2**31),
        _whole("block_stride", block_stride, 1, 2**31),
        sum({1 << _whole("A warp", warp, 0, 31) for warp in (range(32) if warps is None else warps)}),
        _whole("max_bytes", max_bytes, 1, 2**62),
    )
    chosen = metrics if metrics is None or isinstance(metrics, str) else list(metrics)
    return Trace(options, chosen, ranges, None if output is None else check_output(output))


def scope_buffer(
    grid: int | Sequence[int], block: int | Sequence[int], *, name: str | None = None, like: Any = None
) -> ScopeBuffer | None:
    """Room for the scopes of one launch of a Triton kernel, or of one that you built. None outside a trace.

    `block` counts threads: for Triton, 32 times num_warps. It is on the current GPU, or where the array `like` is.
    """
    if not isinstance(recorder := observer.current, LaunchRecorder):
        return None
    blocks, threads = (
        math.prod(
            _whole(f"An extent of the {what}", n, 0, 2**31) for n in (size if isinstance(size, Sequence) else [size])
        )
        for what, size in (("grid", grid), ("block", block))
    )
    platform = default_platform() if like is None else platform_on(view_of(like).device)
    stream = current_stream(platform.device, [] if like is None else [like])
    return recorder.buffer_for_user(platform, stream, name, blocks, _whole("The block's threads", threads, 1, 1024))
