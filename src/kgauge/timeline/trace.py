"""`trace`: zones, GPU activity and in-kernel scopes on one clock."""

import logging
import math
import numbers
import operator
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgauge.counters.live.placement import LiveRange
from kgauge.errors import InputError, TraceError, check_choice
from kgauge.runtime import observer
from kgauge.runtime.arrays.libraries import current_stream, view_of
from kgauge.runtime.registry import platform_on
from kgauge.runtime.selection import default_platform
from kgauge.storage.atomic import check_writable
from kgauge.timeline.analysis.attribution import Attribution, activity_columns
from kgauge.timeline.analysis.breakdown import KEYS, Breakdown, breakdown
from kgauge.timeline.analysis.gaps import Gaps
from kgauge.timeline.analysis.summary import Summary, scope_totals
from kgauge.timeline.collectors.launches import LaunchRecorder
from kgauge.timeline.collectors.session import TraceSession
from kgauge.timeline.files.saving import WRITERS, save
from kgauge.timeline.recorded import Columns, Recorded, scope_columns
from kgauge.timeline.scopes.arena import ScopeBuffer
from kgauge.timeline.scopes.layout import ScopeOptions

if TYPE_CHECKING:
    from kgauge.timeline.collectors.fusion_trials import Fusions

MAX_SCOPES, INTERVAL_US = 100_000, 100
_log = logging.getLogger("kgauge")

FilePath = str | os.PathLike[str]


def own_rank() -> int | None:
    """This process's rank among several: in its process group, or else as torchrun gave it."""
    group = sys.modules.get("torch.distributed")
    if group is not None and group.is_available() and group.is_initialized():
        return int(group.get_rank())
    return int(text) if (text := os.environ.get("RANK", "")).isdecimal() else None


def check_output(path: FilePath, rank: int | None) -> Path:
    """The absolute path of a trace file that can be written."""
    path = os.fspath(path).replace("{rank}", str(rank or 0))
    target = Path(path).absolute()
    if target.suffix not in WRITERS:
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
        self,
        options: ScopeOptions,
        metrics: str | list[str] | None,
        ranges: str,
        output: Path | None,
        ops: bool = False,
        interval_us: float = INTERVAL_US,
    ) -> None:
        self._options, self._metrics, self._ranges, self._output = options, metrics, ranges, output
        self._ops, self._interval_us = ops, interval_us
        self._session: TraceSession | None = None
        self._recorded: Recorded | None = None
        self._summary: Summary | None = None

    @classmethod
    def _holding(cls, recorded: Recorded) -> "Trace":
        made = cls(ScopeOptions(), None, "kernel", None)
        made._recorded = recorded
        return made

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A summary that an earlier release pickled would lack today's analyses."""
        vars(self).update(state, _summary=None)

    def __enter__(self) -> "Trace":
        if self._session is not None or self._recorded is not None:
            raise TraceError("A trace records once. Call kg.trace() again for another.")
        session = TraceSession(default_platform(), self._options)
        try:
            if self._metrics is not None:
                session.enable_metrics(self._metrics, self._ranges, self._interval_us)
            if self._ops:
                session.record_operators()
        except BaseException:
            session.stop()
            raise
        self._session, self._pid, session.recorded.rank = session, os.getpid(), own_rank()
        session.begin()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        session, self._session = self._running(), None
        self._recorded = session.recorded
        if (rank := own_rank()) is not None:
            self._recorded.rank = rank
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
        self._running().enable_metrics(self._metrics or "live", self._ranges, self._interval_us)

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
        return scope_totals(recorded).lost + sum(found.dropped + found.untimed for found in recorded.activity.values())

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

    def by(self, key: str) -> Breakdown:
        """GPU time by "op", "module", "line", "zone" or "kernel". Print it for a table."""
        check_choice("key", key, KEYS)
        if key not in ("zone", "kernel"):
            self._need_operators(f"GPU time by {key}")
        return breakdown(Attribution(self._result()), key)

    def gaps(self) -> Gaps:
        """The GPU's idle time by cause and line, the longest first. Print it for a table."""
        return Gaps(self.summary()._gaps)

    def samples(self) -> Columns:
        """The counters of `metrics="sampled"`, as columns: start_ns, end_ns, and one for each metric."""
        recorded = self._result()
        starts, ends = recorded.samples.times_ns.T - recorded.start_ns
        values = zip(recorded.samples.metrics, recorded.samples.values.T.copy(), strict=False)
        return {"start_ns": starts, "end_ns": ends, **dict(values)}

    def fusions(self, limit: int = 10) -> "Fusions":
        """Runs of operators that `fuse` joins, each built, checked and timed. The `limit` longest runs are tried."""
        from kgauge.timeline.collectors.fusion_trials import try_fusions

        self._need_operators("Finding fusions")
        return try_fusions(Attribution(self._result()), _whole("limit", limit, 1, 2**31))

    def _need_operators(self, what: str) -> None:
        if self._result().operators is None:
            raise TraceError(f"{what} needs operators. Trace with ops=True, or with `kgauge trace --ops`.")

    def counters(self) -> list[LiveRange]:
        """Every range of live counters, each with .name, .kind, .start_ns, .end_ns and .values[metric]."""
        origin = self._result().start_ns
        return [
            r._replace(start_ns=r.start_ns - origin, end_ns=r.end_ns - origin) for r in self._result().counter_ranges
        ]

    def save(self, path: FilePath, *, max_scopes: int | None = MAX_SCOPES) -> None:
        """Write a .pftrace for Perfetto, or a .json for Chrome and Tracy. Past `max_scopes`, scopes are sampled."""
        target = check_output(path, self._result().rank)
        most = None if max_scopes is None else _whole("max_scopes", max_scopes, 1, 2**62)
        for note in save(self._result(), target, most):
            _log.warning("%s: %s", target.name, note)


def trace(
    *,
    ops: bool = False,
    clock: str = "cycle",
    metrics: str | Iterable[str] | None = None,
    ranges: str = "kernel",
    interval_us: float = INTERVAL_US,
    output: FilePath | None = None,
    records_per_warp: int | None = None,
    block_stride: int = 1,
    warps: Iterable[int] | None = None,
    max_bytes: int = ScopeOptions.max_bytes,
) -> Trace:
    """Record all threads' zones, the GPU's activity and the scopes inside kernels: `with kg.trace() as t:`.

    `ops` gives each kernel its operator, shapes, module and Python line. `metrics="sampled"` reads hardware counters
    every `interval_us`; "live" or a list reads them for each "kernel" or "zone", as `ranges` says. `output` is saved at
    the end, however the block ends. `clock` times scopes: "cycle" or "realtime". They are recorded in every
    `block_stride`-th block and the listed `warps`, into at most `max_bytes` of each device's memory.
    """
    for name, value, valid in (("clock", clock, ("cycle", "realtime")), ("ranges", ranges, ("kernel", "zone"))):
        check_choice(name, value, valid)
    if metrics is not None and not isinstance(metrics, Iterable):
        raise InputError(f'metrics must be "sampled", "live" or a list of metric names, but is {metrics!r}.')
    if not isinstance(ops, bool):
        raise InputError(f"ops must be True or False, but is {ops!r}.")
    if isinstance(interval_us, bool) or not (isinstance(interval_us, numbers.Real) and 1 <= float(interval_us) <= 1e5):
        raise InputError(f"interval_us must be a number from 1 to 100,000, but is {interval_us!r}.")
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
    if output is not None:
        check_output(output, own_rank())
    return Trace(options, chosen, ranges, None if output is None else Path(output).absolute(), ops, float(interval_us))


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
