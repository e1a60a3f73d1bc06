"""Starts and stops all that records during a trace, and gathers what it found."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from kgauge.cupti import holder
from kgauge.cupti.activity_rows import CALL, Activity
from kgauge.errors import CompileError, CuptiError, KgaugeError, SetupError, TraceError
from kgauge.measure.timers.clock_sync import ClockMap, read_clocks
from kgauge.runtime import observer
from kgauge.runtime.platform import Platform
from kgauge.timeline import zones
from kgauge.timeline.analysis import losses
from kgauge.timeline.collectors import gpu_activity
from kgauge.timeline.collectors.launches import LaunchRecorder
from kgauge.timeline.recorded import Plot, Recorded, ScopedLaunch, kernel_around
from kgauge.timeline.scopes.layout import ScopeOptions

if TYPE_CHECKING:
    from kgauge.counters.live.collector import LiveCounters

_only_one = threading.Lock()
_SAME_CLOCK = ClockMap(0, 0, 0.0, 0)  # sim's is the host's


def _forget_in_child() -> None:
    observer.current = zones.log = None
    if _only_one.locked():
        _only_one.release()


os.register_at_fork(after_in_child=_forget_in_child)


class TraceSession:
    def __init__(self, platform: Platform, options: ScopeOptions) -> None:
        self._platform, self._pid = platform, os.getpid()
        self._zones = zones.ZoneLog()
        self._launches = LaunchRecorder(options, self._zones)
        self._cupti: gpu_activity.ActivityRecorder | None = None
        self._counters: LiveCounters | None = None
        self.recorded = Recorded(0, 0, platform.description)
        self.failure: KgaugeError | None = None  # the first thing that went wrong while it ended

    def start(self) -> None:
        if not _only_one.acquire(blocking=False):
            raise TraceError("A trace is already running in this process. Use kg.zone for a part of it.")
        try:
            if self._platform.name == "cuda":
                self._launches.first_clocks[self._platform] = read_clocks(self._platform)
                self._start_activity()
        except BaseException:
            with contextlib.suppress(KgaugeError):
                if self._cupti is not None:
                    self._cupti.close()
            _only_one.release()
            raise
        self.recorded.start_ns = time.monotonic_ns()
        observer.current, zones.log = self._launches, self._zones

    def _start_activity(self) -> None:
        try:
            self._cupti = gpu_activity.ActivityRecorder(self._platform)
        except (SetupError, CompileError, CuptiError) as error:
            if holder.holder_of("activity") is not None:
                raise
            self.recorded.notes.append(f"There are zones and scopes, but no GPU activity. {error}")
        else:
            self._cupti.stamp(closing=False)

    def enable_metrics(self, metrics: str | Iterable[str], ranges: str) -> None:
        from kgauge.counters.live.collector import LiveCounters

        with self._zones.own_work("start the counters"):
            if self._counters is None:
                self._counters = LiveCounters(self._platform, metrics, ranges)
            self._counters.start()
        self._zones.listener = self._counters

    def disable_metrics(self) -> None:
        if self._counters is not None:
            with self._zones.own_work("stop the counters"):
                self._counters.stop()

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """One part's failure, such as a crashed kernel's, must not cost the other parts their records."""
        try:
            yield
        except KgaugeError as error:
            if self.failure is None:
                self.failure = error
                self.recorded.notes.append(f"The trace is incomplete. {error}")

    def stop(self) -> None:
        if os.getpid() != self._pid:
            return
        recorded, log = self.recorded, self._zones
        with contextlib.ExitStack() as release:
            release.callback(_only_one.release)
            observer.current = zones.log = None
            recorded.end_ns = time.monotonic_ns()
            recorded.zones = log.spans + log.still_open(recorded.end_ns)
            recorded.own_work, recorded.thread_names = list(log.own), log.thread_names
            platforms = self._launches.close()
            if len(sim := self._launches.sim_activity()):
                recorded.activity["sim"] = sim
            found, clocks = self._finish_gpus(platforms)
            if found is not None:
                with self._noting_failure():
                    self._place_activity(found, clocks.get(self._platform))
            for platform in platforms:
                with self._noting_failure():
                    if platform.name == "sim" or platform in clocks:
                        self._gather_scopes(platform, clocks.get(platform, _SAME_CLOCK))
            with self._noting_failure():
                self._gather_counters()
            self._note_losses()

    def _finish_gpus(self, platforms: list[Platform]) -> tuple[Activity | None, dict[Platform, ClockMap]]:
        clocks, found = {}, None
        gpus = [platform for platform in dict.fromkeys([self._platform, *platforms]) if platform.name == "cuda"]
        try:
            with self._noting_failure():
                try:
                    if gpus:
                        with self._zones.own_work("wait for the GPU"):
                            gpu_activity.wait_for_gpus()
                finally:
                    self.disable_metrics()
                with self._zones.own_work("read the clocks"):
                    if self._cupti is not None:
                        self._cupti.stamp(closing=True)
                    for gpu in gpus:
                        last = read_clocks(gpu)
                        clocks[gpu] = ClockMap.fit([self._launches.first_clocks.get(gpu, last), last])
                self.recorded.end_ns = time.monotonic_ns() if gpus else self.recorded.end_ns
        finally:
            with self._noting_failure():
                found = self._cupti.close() if self._cupti is not None else None
        self.recorded.clock_error_ns = max((clock.error_ns for clock in clocks.values()), default=0)
        return found, clocks

    def _place_activity(self, found: Activity, clock: ClockMap | None) -> None:
        recorded, placed = self.recorded, None
        if clock is not None and self._cupti is not None:
            placed = gpu_activity.on_host_clock(found, self._platform.device, self._cupti.stamps_ns, clock)
            if placed is None and not (found.dropped or found.untimed):
                raise gpu_activity.taken_over()
        if placed is None:
            recorded.notes.append("GPU activity is placed by CUPTI's own clock, which may be microseconds off.")
        if not (found["kind"] == CALL).any():
            recorded.notes.append("CUPTI gave no CUDA calls, so there are no arrows, and kgauge's own kernels show.")
        whole = found if placed is None else placed
        recorded.activity["cuda"] = gpu_activity.programs_part(
            whole, self._zones.own, recorded.start_ns, recorded.end_ns
        )

    def _gather_scopes(self, platform: Platform, clock: ClockMap) -> None:
        found, device = self.recorded.activity.get(platform.name, Activity()), max(platform.device, 0)
        for name, decoded in self._launches.decoded(platform):
            entry_ns, exit_ns = (clock.to_host_ns(decoded.warps[column]) for column in ("entry_ns", "exit_ns"))
            if name is None and len(entry_ns):
                name = kernel_around(found, device, decoded.warps["blocks"][0], entry_ns.min(), exit_ns.max())
            if len(entry_ns) or decoded.unfinished:
                launch = ScopedLaunch(name or "kernel", platform.name, device, decoded, entry_ns, exit_ns)
                self.recorded.launches.append(launch)
            elif (note := _NEVER_WRITTEN.format(name or "a kernel")) not in self.recorded.notes:
                self.recorded.notes.append(note)

    def _gather_counters(self) -> None:
        if self._counters is None:
            return
        from kgauge.counters.live.collector import KernelSlice
        from kgauge.counters.live.placement import PROFILER_KERNEL
        from kgauge.counters.metrics.overview import label

        activity = self.recorded.activity.get("cuda", Activity())
        if PROFILER_KERNEL in activity.labels:  # CUPTI's own, which it launches after each range
            self.recorded.activity["cuda"] = activity.where(activity["label"] != activity.labels.index(PROFILER_KERNEL))
        kernels = activity.kernels()
        kernels = kernels.where(kernels["device"] == self._platform.device)
        columns = (kernels[name].tolist() for name in ("start_ns", "end_ns", "correlation", "graph"))
        ranges = self._counters.decode(map(KernelSlice, kernels.names, *columns))
        self.recorded.counter_ranges = ranges = sorted(ranges, key=lambda found: found.start_ns)
        for metric in self._counters.metrics:
            known = [found for found in ranges if math.isfinite(found.values[metric])]
            points = [point for r in known for point in ((r.start_ns, r.values[metric]), (r.end_ns, 0.0))]
            if points:
                self.recorded.plots.append(Plot(label(metric), points))
        self.recorded.notes += self._counters.notes

    def _note_losses(self) -> None:
        notes, options = self.recorded.notes, self._launches.options
        if self._zones.lost:
            notes.append(f"{self._zones.lost:,} zones came after the first {zones.MAX_ZONES:,}, and were lost.")
        for found in self.recorded.activity.values():
            notes += losses.activity_notes(found)
        notes += losses.scope_notes(self.recorded.launches, options.block_stride)
        if self._launches.unrecorded:
            notes.append(
                f"{self._launches.unrecorded:,} launches ran without scopes, since the scope buffers were full. "
                "Raise max_bytes, lower records_per_warp, or sample with block_stride or warps."
            )


_NEVER_WRITTEN = (
    "A scope buffer of {} was never written. Its launch did not run, no sampled warp reached KG_TRACE_KERNEL, "
    "or the kernel was built without -DKG_TRACE."
)
