"""Samples the GPU's counters during a trace, without holding up any kernel."""

import contextlib
import dataclasses
import threading
import time

import numpy as np

from kgauge.cupti import pm_sampling
from kgauge.errors import CountersError
from kgauge.runtime.cuda.platform import CudaPlatform
from kgauge.runtime.platform import Platform
from kgauge.timeline.analysis import sampled
from kgauge.timeline.collectors.base import Clocks, Collector
from kgauge.timeline.collectors.gpu_activity import ActivityCollector
from kgauge.timeline.recorded import Recorded, Samples
from kgauge.timeline.zones import ZoneLog

MAX_SAMPLES = 1 << 18


class SampleLog:
    """Keeps at most MAX_SAMPLES, by merging neighbours."""

    def __init__(self, device: int, interval_ns: int, metrics: tuple[str, ...] = ()) -> None:
        self.width_ns, self._interval_ns = interval_ns, interval_ns
        self._empty = Samples(device, metrics, values=np.empty((0, len(metrics))))
        self._parts, self._count = [self._empty], 0

    def add(self, times_ns: np.typing.NDArray[np.int64], values: np.typing.NDArray[np.float64]) -> None:
        # The first sample has no start, and one that follows a loss may span it.
        lengths = times_ns[:, 1] - times_ns[:, 0]
        whole = (lengths > 0) & (lengths < 4 * self._interval_ns) & np.isfinite(values).all(axis=1)
        part = dataclasses.replace(self._empty, times_ns=times_ns[whole], values=values[whole])
        self._parts.append(part if self.width_ns == self._interval_ns else sampled.merged(part, self.width_ns))
        self._count += len(self._parts[-1].times_ns)
        while self._count > MAX_SAMPLES:
            self.width_ns *= 2
            self._parts = [sampled.merged(self.whole(), self.width_ns)]
            self._count = len(self._parts[0].times_ns)

    def whole(self) -> Samples:
        times_ns, values = (np.concatenate([getattr(p, name) for p in self._parts]) for name in ("times_ns", "values"))
        return dataclasses.replace(self._empty, times_ns=times_ns, values=values)


class SampleCollector(Collector):
    """It records only between `resume` and `close`, which may alternate."""

    def __init__(
        self, platform: Platform, zones: ZoneLog, interval_us: float, activity: ActivityCollector | None
    ) -> None:
        if not isinstance(platform, CudaPlatform):
            raise CountersError("Sampled counters need an NVIDIA GPU, and the sim platform has none.")
        self._platform, self._zones, self._interval_ns = platform, zones, round(interval_us * 1e3)
        self._log = SampleLog(platform.device, self._interval_ns)
        # Samples are on the clock of CUPTI's activity records, and get the same correction.
        self._to_host_ns = activity.to_host_ns if activity else np.asarray
        self._held: contextlib.ExitStack | None = None
        self._failure: CountersError | None = None
        self._windows: list[list[int]] = []  # when it was on, by the host's clock

    def resume(self) -> None:
        if self._held is not None:
            return
        with self._zones.own_work("start the counters"), contextlib.ExitStack() as held:
            sampler = held.enter_context(
                pm_sampling.enabled("kg.trace", self._platform, tuple(sampled.LABELS), self._interval_ns)
            )
            if not self._windows:
                self._log = SampleLog(self._platform.device, self._interval_ns, sampler.metrics)
            stopping = threading.Event()
            reader = threading.Thread(target=self._read, args=(sampler, stopping), name="kgauge counters", daemon=True)
            sampler.start.run()
            self._windows.append([time.monotonic_ns()])
            reader.start()
            held.callback(reader.join)
            held.callback(stopping.set)
            self._held = held.pop_all()

    def _read(self, sampler: pm_sampling.PmSampler, stopping: threading.Event) -> None:
        pause_s = sampler.period_s
        try:
            while not stopping.wait(pause_s):
                began = time.monotonic()
                self._log.add(*sampler.read())
                pause_s = max(sampler.period_s - (time.monotonic() - began), 0)
            time.sleep(2 * self._interval_ns / 1e9)  # until the last kernel's sample is whole
            sampler.stop.run()
            self._log.add(*sampler.read())
        except CountersError as error:
            self._failure = error
            sampler.stop.status()

    def close(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            self._windows[-1].append(time.monotonic_ns())
            with self._zones.own_work("stop the counters"):
                held.close()

    def gather(self, recorded: Recorded, clocks: Clocks) -> None:
        found = self._log.whole()
        times_ns = self._to_host_ns(found.times_ns)
        inside = (times_ns[:, 1] > recorded.start_ns) & (times_ns[:, 0] < recorded.end_ns)
        recorded.samples = dataclasses.replace(found, times_ns=times_ns[inside], values=found.values[inside])
        lacking = [label for metric, label in sampled.LABELS.items() if metric not in found.metrics]
        if self._windows and lacking:
            recorded.notes.append(f"Left out, since this GPU cannot sample them: {', '.join(lacking)}.")
        if self._log.width_ns > self._interval_ns:
            recorded.notes.append(
                f"To bound their memory, samples were merged into steps of {self._log.width_ns / 1e3:,g} µs."
            )
        on_ns = sum(min(end, recorded.end_ns) - max(start, recorded.start_ns) for start, end in self._windows)
        missing_ns = on_ns - int(np.diff(recorded.samples.times_ns).sum())
        if missing_ns > max(on_ns // 50, 4 * self._interval_ns):
            recorded.notes.append(
                f"{missing_ns / on_ns:.0%} of the time has no samples, since they came faster than they can be read. "
                "Raise interval_us to 100, or trace a shorter stretch."
            )
        if self._failure is not None:
            raise self._failure
