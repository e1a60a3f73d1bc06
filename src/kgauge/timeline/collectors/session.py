"""Starts and stops all that records during a trace, and gathers what it found."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from kgauge.cupti import activity, holder
from kgauge.errors import CompileError, CuptiError, KgaugeError, SetupError, TraceError
from kgauge.measure.timers.clock_sync import ClockMap, ClockPoint, read_clocks
from kgauge.runtime import observer
from kgauge.runtime.platform import Platform
from kgauge.timeline import zones
from kgauge.timeline.analysis import losses
from kgauge.timeline.collectors import gpu_activity
from kgauge.timeline.collectors.base import Collector
from kgauge.timeline.collectors.host_zones import ZoneCollector
from kgauge.timeline.collectors.launches import LaunchRecorder
from kgauge.timeline.recorded import Recorded
from kgauge.timeline.scopes.layout import ScopeOptions

if TYPE_CHECKING:
    from kgauge.timeline.collectors.counters import CounterCollector
    from kgauge.timeline.collectors.samples import SampleCollector

_only_one = threading.Lock()


def _forget_in_child() -> None:
    observer.current = zones.log = None
    if _only_one.locked():
        _only_one.release()


os.register_at_fork(after_in_child=_forget_in_child)


class TraceSession:
    def __init__(self, platform: Platform, options: ScopeOptions) -> None:
        if not _only_one.acquire(blocking=False):
            raise TraceError("A trace is already running in this process. Use kg.zone for a part of it.")
        self._platform, self._pid, self._zones = platform, os.getpid(), zones.ZoneLog()
        self._collectors: list[Collector] = []
        self._activity: gpu_activity.ActivityCollector | None = None
        self._counters: CounterCollector | SampleCollector | None = None
        self._first_clocks: dict[Platform, ClockPoint | None] = {}
        self.recorded = Recorded(0, 0, platform.description)
        self.failure: KgaugeError | None = None  # the first thing that went wrong while it ended
        try:
            if not platform.simulated:
                self._first_clocks[platform] = read_clocks(platform)
                self._start_activity()
        except BaseException:
            _only_one.release()
            raise
        self.recorded.start_ns = time.monotonic_ns()
        self._collectors += ZoneCollector(self._zones), LaunchRecorder(options, self._zones, self._first_clocks)

    def _start_activity(self) -> None:
        try:
            self._activity = gpu_activity.ActivityCollector(self._platform, self._zones)
            self._collectors.append(self._activity)
        except (SetupError, CompileError, CuptiError) as error:
            if holder.holder_of("activity") is not None:
                raise
            self.recorded.notes.append(f"There are zones and scopes, but no GPU activity. {error}")

    def record_operators(self) -> None:
        from kgauge.timeline.collectors.nvtx_ranges import NvtxCollector
        from kgauge.timeline.collectors.operators import OperatorCollector

        self._collectors.append(NvtxCollector())
        self._collectors.append(OperatorCollector(self._platform, self._zones, watch_calls=self._activity is not None))

    def begin(self) -> None:
        """The traced span starts here, after whatever takes long to start."""
        self.recorded.start_ns = time.monotonic_ns()

    def enable_metrics(self, metrics: str | Iterable[str], ranges: str, interval_us: float) -> None:
        from kgauge.timeline.collectors.counters import CounterCollector
        from kgauge.timeline.collectors.samples import SampleCollector

        if self._counters is None:
            if metrics == "sampled":
                self._counters = SampleCollector(self._platform, self._zones, interval_us, self._activity)
            else:
                self._counters = CounterCollector(self._platform, self._zones, metrics, ranges)
            self._collectors.append(self._counters)
        self._counters.resume()

    def disable_metrics(self) -> None:
        if self._counters is not None:
            self._counters.close()

    def stop(self) -> None:
        if os.getpid() != self._pid:
            return
        recorded, clocks = self.recorded, dict[Platform, ClockMap]()
        with contextlib.ExitStack() as release:
            release.callback(_only_one.release)
            with contextlib.ExitStack() as closing:  # the last one first, and also after Ctrl-C
                for collector in self._collectors:
                    closing.callback(self._try, collector.close)
                recorded.end_ns = left_ns = time.monotonic_ns()
                for collector in self._collectors:
                    collector.stop(recorded)
                if self._first_clocks:
                    with self._zones.own_work("wait for the GPU"):
                        self._try(gpu_activity.wait_for_gpus)
                    recorded.end_ns = time.monotonic_ns()
            if self._first_clocks:
                clocks = self._try(self._fit_clocks) or {}
            recorded.clock_error_ns = max((clock.error_ns for clock in clocks.values()), default=0)
            for collector in self._collectors:
                self._try(collector.gather, recorded, clocks)
            for found in recorded.activity.values():
                recorded.notes += losses.activity_notes(found)
            if "cuda" in recorded.activity:
                # The span ends with the program's last work, and not with the wait for it.
                recorded.end_ns = int(recorded.activity["cuda"]["end_ns"].max(initial=left_ns))
                if self.failure is None and gpu_activity.is_alone(recorded):
                    activity.detach()

    def _fit_clocks(self) -> dict[Platform, ClockMap]:
        last = {gpu: read_clocks(gpu) for gpu in self._first_clocks}
        return {gpu: ClockMap.fit([first or last[gpu], last[gpu]]) for gpu, first in self._first_clocks.items()}

    def _try(self, step: Callable[..., Any], *args: Any) -> Any:
        """One part's failure, such as a crashed kernel's, must not cost the other parts their records."""
        try:
            return step(*args)
        except KgaugeError as error:
            if self.failure is None:
                self.failure = error
                self.recorded.notes.append(f"The trace is incomplete. {error}")
