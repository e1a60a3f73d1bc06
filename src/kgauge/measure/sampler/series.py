"""One callable in a sampler, with its samples so far."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kgauge.measure.measurement import Measurement
from kgauge.measure.options import Options
from kgauge.measure.sampler.calibration import Calibration
from kgauge.measure.sampler.conditions import Conditions, Needs
from kgauge.measure.sampler.harness import Job, Sample
from kgauge.measure.sampler.warnings import Circumstances, warnings_for
from kgauge.runtime.arrays.libraries import ArrayLibrary
from kgauge.runtime.device import peak_flops_per_s
from kgauge.runtime.platform import Platform
from kgauge.stats.uneven import slow_count


class UserCall(NamedTuple):
    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    setup: Callable[[], Any] | None


@dataclasses.dataclass(eq=False)
class Series:
    call: UserCall | None  # None once it is released
    job: Job  # the call as the conditions want it
    seen: Circumstances
    needs: list[Needs]  # each rank's
    float_bits: set[int]
    libraries: list[ArrayLibrary]  # those that could capture it
    # A draw fixes these.
    conditions: Conditions | None = None
    captured: object = None  # the work that the graph replays, which keeps its arrays alive
    calibration: Calibration = dataclasses.field(default_factory=Calibration)
    step_us: float = 0.0  # the timer's
    brackets: int | None = None  # that one sample is the mean of; None until a first one has shown the call's length
    warm: bool = False
    write_back_us: float | None = None
    samples_us: list[float] = dataclasses.field(default_factory=list)
    taken: list[Sample] = dataclasses.field(default_factory=list)

    @property
    def calls_per_sample(self) -> int:
        return self.conditions.calls if self.conditions else 1

    @property
    def resolution_us(self) -> float:
        return self.step_us / (self.brackets or 1) / self.calls_per_sample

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

    @property
    def is_idle(self) -> bool:
        """Whether a GPU's timer had nothing to time. A call may have launched work only while it was inspected."""
        if self.conditions is None or self.conditions.timer.name == "host":
            return False
        bias_us, floor_us = self.calibration
        read_us = statistics.median(sample.reading.raw_us for sample in self.taken) - bias_us
        return read_us < floor_us / 4 or all(each.launches == 0 for each in self.needs)

    @property
    def is_suspect(self) -> bool:
        """Whether so few calls were slow, or waited for the GPU, that only more can tell a habit from an accident."""
        return 0 < slow_count(self.samples_us) < 3 or (self.job.gated and self.job.leaks > 0)

    def forget(self) -> None:
        self.samples_us, self.taken = [], []

    def keep(self, sample: Sample) -> None:
        bias_us, floor_us = self.calibration
        self.taken.append(sample)
        self.samples_us.append(max(sample.reading.raw_us - bias_us, floor_us) / self.calls_per_sample)

    def measurement(self, options: Options, platform: Platform) -> Measurement:
        assert self.conditions is not None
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
            timer=self.conditions.timer.name,
            timer_reason=self.conditions.timer.reason,
            cache=options.cache,
            mode="graph" if self.conditions.graph else "loop",
            platform=platform.name,
            device=platform.description,
            nbytes=None if options.nbytes is None else float(options.nbytes),
            flops=None if options.flops is None else float(options.flops),
            peak_bytes_per_s=None if platform.simulated else platform.info.peak_bytes_per_s,
            peak_flops_per_s=None if options.flops is None else self._peak_flops_per_s(platform),
            write_back_us=self.write_back_us,
            span_us=per_call([reading.span_us for reading in readings]),
            busy_us=per_call([reading.busy_us for reading in readings]),
            kernels_us={name: statistics.median(k.get(name, 0.0) for k in by_kernel) / calls for name in names},
        )
        seen = dataclasses.replace(
            self.seen,
            ungated=not self.job.gated,
            gates_off=not self.conditions.gated,
            dropped=self.job.leaks,
            brackets=self.brackets or 1,
            fits_l2=options.cache == "warm" and (options.nbytes or 0) < 2 * platform.info.l2_bytes,
        )
        return dataclasses.replace(result, warnings=tuple(warnings_for(result, seen)))

    def _peak_flops_per_s(self, platform: Platform) -> float | None:
        if platform.simulated:
            return None
        info = platform.info
        return peak_flops_per_s(info.compute_capability, info.sm_count, platform.clock_hz, self.float_bits)
