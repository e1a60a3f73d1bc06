"""One callable in a sampler, with its samples so far."""

import dataclasses
import statistics

from kgauge.measure.measurement import Measurement
from kgauge.measure.options import Options
from kgauge.measure.sampler.calibration import Calibration
from kgauge.measure.sampler.harness import Job, Sample
from kgauge.measure.sampler.warnings import Circumstances, warnings_for
from kgauge.measure.timers.choice import TimerChoice
from kgauge.runtime.arrays.libraries import ArrayLibrary
from kgauge.runtime.device import peak_flops_per_s
from kgauge.runtime.platform import Platform


@dataclasses.dataclass(eq=False)
class Series:
    job: Job
    seen: Circumstances
    float_bits: set[int]
    calls_per_sample: int = 1
    graph_by: list[ArrayLibrary] | None = None  # None in loop mode
    captured: object = None  # the work that the graph replays, which keeps its arrays alive
    # These three are fixed by the first draw.
    timer: TimerChoice | None = None
    calibration: Calibration = dataclasses.field(default_factory=Calibration)
    resolution_us: float = 0.0
    warm: bool = False
    samples_us: list[float] = dataclasses.field(default_factory=list)
    taken: list[Sample] = dataclasses.field(default_factory=list)

    @property
    def error(self) -> Exception | None:
        """What the callable or its set-up raised during a draw."""
        return self.job.error

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples_us)

    @property
    def at_floor(self) -> bool:
        return self.median_us <= self.calibration.floor_us / self.calls_per_sample

    def keep(self, sample: Sample) -> None:
        bias_us, floor_us = self.calibration
        self.taken.append(sample)
        self.samples_us.append(max(sample.reading.raw_us - bias_us, floor_us) / self.calls_per_sample)

    def measurement(self, options: Options, platform: Platform) -> Measurement:
        assert self.timer is not None
        readings, calls = [sample.reading for sample in self.taken], self.calls_per_sample

        def per_call(values: list[float | None]) -> float | None:
            known = [value for value in values if value is not None]
            return statistics.median(known) / calls if known else None

        by_kernel = [reading.kernels_us or {} for reading in readings]
        names = dict.fromkeys(name for kernels in by_kernel for name in kernels)
        result = Measurement(
            samples_us=tuple(self.samples_us),
            raw_samples_us=tuple(reading.raw_us for reading in readings),
            bias_us=self.calibration.bias_us,
            floor_us=self.calibration.floor_us,
            resolution_us=self.resolution_us,
            calls_per_sample=calls,
            host_us=statistics.median(sample.host_us for sample in self.taken) / calls,
            timer=self.timer.name,
            timer_reason=self.timer.reason,
            cache=options.cache,
            mode="loop" if self.graph_by is None else "graph",
            platform=platform.name,
            device=platform.description,
            nbytes=None if options.nbytes is None else float(options.nbytes),
            flops=None if options.flops is None else float(options.flops),
            peak_bytes_per_s=None if platform.simulated else platform.info.peak_bytes_per_s,
            peak_flops_per_s=None if options.flops is None else self._peak_flops_per_s(platform),
            span_us=per_call([reading.span_us for reading in readings]),
            busy_us=per_call([reading.busy_us for reading in readings]),
            kernels_us={name: statistics.median(k.get(name, 0.0) for k in by_kernel) / calls for name in names},
        )
        seen = dataclasses.replace(self.seen, ungated=not self.job.gated)
        return dataclasses.replace(result, warnings=tuple(warnings_for(result, seen)))

    def _peak_flops_per_s(self, platform: Platform) -> float | None:
        if platform.simulated:
            return None
        info = platform.info
        return peak_flops_per_s(info.compute_capability, info.sm_count, platform.clock_hz, self.float_bits)
