"""The result of timing one callable."""

import dataclasses
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from kgauge.display.markup import as_html
from kgauge.display.table import Table, interval_text
from kgauge.stats.location import median_interval


class MeasurementWarning(NamedTuple):
    """A warning about a measurement. `code` is stable; the wording of `message` is not."""

    code: str
    message: str


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Measurement:
    """Times are per call. A sample is (its raw sample − `bias_us`, but at least `floor_us`) / `calls_per_sample`."""

    samples_us: tuple[float, ...]
    raw_samples_us: tuple[float, ...]
    bias_us: float
    floor_us: float
    resolution_us: float
    calls_per_sample: int
    host_us: float  # what a call costs the host
    timer: str
    timer_reason: str
    cache: str
    mode: str
    platform: str
    device: str
    warnings: tuple[MeasurementWarning, ...] = ()
    nbytes: float | None = None
    flops: float | None = None
    peak_bytes_per_s: float | None = None
    peak_flops_per_s: float | None = None
    # From the cupti timer alone.
    span_us: float | None = None
    busy_us: float | None = None
    kernels_us: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples_us)

    @property
    def ci_us(self) -> tuple[float, float]:
        """The median's 95% interval, widened by half a step of the clock."""
        low, high = median_interval(self.samples_us)
        return max(low - self.resolution_us / 2, 0.0), high + self.resolution_us / 2

    @property
    def below_floor(self) -> bool:
        """Whether the work is too short for the timer, so that `median_us` is only an upper bound."""
        return statistics.median(self.raw_samples_us) - self.bias_us < self.floor_us

    @property
    def bytes_per_s(self) -> float | None:
        return self._rate(self.nbytes)

    @property
    def flops_per_s(self) -> float | None:
        return self._rate(self.flops)

    @property
    def bandwidth_share(self) -> float | None:
        """Of the card's peak, from 0 to 1."""
        return _share(self.bytes_per_s, self.peak_bytes_per_s)

    @property
    def flops_share(self) -> float | None:
        """Of the card's dense tensor-core peak for the arrays' dtype, from 0 to 1."""
        return _share(self.flops_per_s, self.peak_flops_per_s)

    def _rate(self, amount: float | None) -> float | None:
        return None if amount is None or self.below_floor else amount / self.median_us * 1e6

    def __repr__(self) -> str:
        low, high = self.ci_us
        time = f"{self.median_us:,.2f} µs"
        parts = [f"under {time}" if self.below_floor else f"{time} (95%: {low:,.2f} to {high:,.2f})"]
        parts += filter(None, [bandwidth_text(self), flops_text(self)])
        parts.append(f"{len(self.samples_us)} samples, {self.timer}, {self.cache}, {self.mode}, on {self.device}")
        return "\n".join([", ".join(parts), *(f"  {code}: {message}" for code, message in self.warnings)])

    def _repr_html_(self) -> str:
        table = Table(TIMING_COLUMNS, [timing_cells(self)])
        return as_html([conditions_text(self), table, *(f"{code}: {message}" for code, message in self.warnings)])


TIMING_COLUMNS = ("median µs", "95% interval", "host µs", "samples", "rate")


def timing_cells(m: Measurement) -> list[str]:
    rate = ", ".join(filter(None, (bandwidth_text(m), flops_text(m))))
    median = f"{'<' * m.below_floor}{m.median_us:,.2f}"
    return [median, interval_text(*m.ci_us), f"{m.host_us:,.1f}", str(len(m.samples_us)), rate]


def conditions_text(m: Measurement) -> str:
    return f"On {m.device}: {m.timer} timer, {m.cache} cache"


def bandwidth_text(measurement: Measurement) -> str:
    return _rate_text(measurement.bytes_per_s, 1e9, "GB/s", measurement.bandwidth_share)


def flops_text(measurement: Measurement) -> str:
    scale, unit = (1e9, "GFLOP/s") if (measurement.flops_per_s or 0) < 1e12 else (1e12, "TFLOP/s")
    return _rate_text(measurement.flops_per_s, scale, unit, measurement.flops_share)


def _rate_text(rate: float | None, scale: float, unit: str, share: float | None) -> str:
    return "" if rate is None else f"{rate / scale:,.1f} {unit}" + ("" if share is None else f" ({share:.0%})")


def _share(rate: float | None, peak: float | None) -> float | None:
    return rate / peak if rate is not None and peak else None


Caution = MeasurementWarning  # its name in released pickles
