"""Reads hardware counters for the kernels or zones of a trace."""

import math
from collections.abc import Iterable

from kgauge.counters.live.collector import KernelSlice, LiveCounters
from kgauge.counters.live.placement import PROFILER_KERNEL
from kgauge.counters.metrics.overview import label
from kgauge.cupti.activity_rows import Activity
from kgauge.runtime.platform import Platform
from kgauge.timeline.collectors.base import Clocks, Collector
from kgauge.timeline.recorded import Plot, Recorded
from kgauge.timeline.zones import ZoneLog


class CounterCollector(Collector):
    """It records only between `resume` and `close`, which may alternate."""

    def __init__(self, platform: Platform, zones: ZoneLog, metrics: str | Iterable[str], ranges: str) -> None:
        self._platform, self._zones = platform, zones
        with zones.own_work("start the counters"):
            self._counters = LiveCounters(platform, metrics, ranges)

    def resume(self) -> None:
        with self._zones.own_work("start the counters"):
            self._counters.start()
        self._zones.listener = self._counters

    def close(self) -> None:
        with self._zones.own_work("stop the counters"):
            self._counters.stop()

    def gather(self, recorded: Recorded, clocks: Clocks) -> None:
        activity = recorded.activity.get("cuda", Activity())
        if PROFILER_KERNEL in activity.labels:  # CUPTI's own, which it launches after each range
            recorded.activity["cuda"] = activity.where(activity["label"] != activity.labels.index(PROFILER_KERNEL))
        kernels = activity.kernels()
        kernels = kernels.where(kernels["device"] == self._platform.device)
        columns = (kernels[name].tolist() for name in ("start_ns", "end_ns", "correlation", "graph"))
        ranges = self._counters.decode(map(KernelSlice, kernels.names, *columns))
        recorded.counter_ranges = ranges = sorted(ranges, key=lambda found: found.start_ns)
        for metric in self._counters.metrics:
            known = [found for found in ranges if math.isfinite(found.values[metric])]
            points = [point for r in known for point in ((r.start_ns, r.values[metric]), (r.end_ns, 0.0))]
            if points:
                recorded.plots.append(Plot(label(metric), points))
        recorded.notes += self._counters.notes
