"""The result of timing one callable."""

import dataclasses
import statistics
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kgauge.display.markup import as_html
from kgauge.display.table import Table, interval_text
from kgauge.stats.location import median_interval
from kgauge.stats.uneven import slow_count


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
    write_back_us: float | None = None  # what L2 still had to write to memory when a cold call ended
    # From the cupti timer alone.
    span_us: float | None = None
    busy_us: float | None = None
    kernels_us: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples_us)

    @property
    def mean_us(self) -> float:
        return statistics.fmean(self.samples_us)

    @property
    def slow_share(self) -> float:
        """Of the samples, those that are far slower than the quick ones. 0 unless they raise the mean by over 10%."""
        return slow_count(self.samples_us) / len(self.samples_us)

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
        """Of the card's peak, from 0 to 1, with the time that it takes until all output has reached memory."""
        share = _share(self.bytes_per_s, self.peak_bytes_per_s)
        return share and share * self.median_us / (self.median_us + (self.write_back_us or 0))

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
        return "\n".join([", ".join(parts), *(f"  {note}" for note in self._notes())])

    def _repr_html_(self) -> str:
        table = Table(TIMING_COLUMNS, [timing_cells(self)])
        return as_html([conditions_text(self), table, *self._notes()])

    def _notes(self) -> list[str]:
        return [*(f"{code}: {message}" for code, message in self.warnings), *share_notes([self])]


TIMING_COLUMNS = ("median µs", "95% interval", "host µs", "samples", "rate")


def timing_cells(m: Measurement) -> list[str]:
    rate = ", ".join(filter(None, (bandwidth_text(m), flops_text(m))))
    median = f"{'<' * m.below_floor}{m.median_us:,.2f}"
    return [median, interval_text(*m.ci_us), f"{m.host_us:,.1f}", str(len(m.samples_us)), rate]


def conditions_text(m: Measurement) -> str:
    return f"On {m.device}: {m.timer} timer, {m.cache} cache, {m.mode} mode"


def bandwidth_text(measurement: Measurement) -> str:
    return _rate_text(measurement.bytes_per_s, 1e9, "GB/s", _bandwidth_percents(measurement))


def flops_text(measurement: Measurement) -> str:
    scale, unit = (1e9, "GFLOP/s") if (measurement.flops_per_s or 0) < 1e12 else (1e12, "TFLOP/s")
    return _rate_text(measurement.flops_per_s, scale, unit, _percents(measurement.flops_share))


def share_notes(measurements: Iterable[Measurement]) -> list[str]:
    """What to say under a table of these."""
    note = (
        "Some output was still in L2 when the clock stopped. "
        "The lower share of peak counts the time to write it to memory."
    )
    return [note] * any(len(_bandwidth_percents(m)) > 1 for m in measurements)


def _bandwidth_percents(m: Measurement) -> list[int]:
    return _percents(m.bandwidth_share, _share(m.bytes_per_s, m.peak_bytes_per_s))


def _percents(*shares: float | None) -> list[int]:
    return sorted({round(100 * share) for share in shares if share is not None})


def _rate_text(rate: float | None, scale: float, unit: str, percents: list[int]) -> str:
    share = f" ({' to '.join(map(str, percents))}% of peak)" * bool(percents)
    return "" if rate is None else f"{rate / scale:,.1f} {unit}{share}"


def _share(rate: float | None, peak: float | None) -> float | None:
    return rate / peak if rate is not None and peak else None


Caution = MeasurementWarning  # its name in released pickles
