"""Sampled counters: which they are, merging them, and what they say about a kernel."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgauge.counters.metrics.overview import DRAM_READ, DRAM_WRITTEN
from kgauge.timeline.recorded import Samples

_OF_PEAK = ".avg.pct_of_peak_sustained_elapsed"
READS, WRITES = "dram__read_throughput" + _OF_PEAK, "dram__write_throughput" + _OF_PEAK
SMS, ISSUE = "sm__cycles_active" + _OF_PEAK, "sm__inst_executed_realtime" + _OF_PEAK
TENSOR = "sm__pipe_tensor_cycles_active_realtime" + _OF_PEAK
LABELS = {
    SMS: "SMs active (%)",
    ISSUE: "Instructions issued (%)",
    TENSOR: "Tensor cores busy (%)",
    READS: "DRAM reads (%)",
    WRITES: "DRAM writes (%)",
    DRAM_READ: "DRAM read (bytes)",
    DRAM_WRITTEN: "DRAM written (bytes)",
}
ROOFS = {"dram": (READS, WRITES), "sm": (ISSUE,), "tensor": (TENSOR,)}
MIN_SAMPLES = 3


def merged(samples: Samples, width_ns: int) -> Samples:
    """One sample for those that start in the same stretch of `width_ns`. Bytes add up, and shares are averaged."""
    (starts, ends), values = samples.times_ns.T, samples.values
    if not len(starts):
        return samples
    # A hole between two samples stays a hole.
    first = np.flatnonzero(np.r_[True, (np.diff(starts // width_ns) > 0) | (starts[1:] - ends[:-1] > width_ns // 2)])
    is_sum, lengths = np.array([metric.endswith(".sum") for metric in samples.metrics]), (ends - starts)[:, None]
    totals = np.add.reduceat(np.where(is_sum, values, values * lengths), first)
    times = np.stack([starts[first], np.maximum.reduceat(ends, first)], axis=1)
    return Samples(
        samples.device, samples.metrics, times, totals / np.where(is_sum, 1, np.add.reduceat(lengths, first))
    )


def roof_percents(samples: Samples) -> dict[str, NDArray[Any]]:
    """Each sample's percentage of each roof, for the roofs whose counters were all sampled."""
    return {
        roof: samples.values[:, [samples.metrics.index(metric) for metric in metrics]].sum(axis=1)
        for roof, metrics in ROOFS.items()
        if set(metrics) <= set(samples.metrics)
    }


def roof_shares(samples: Samples, work: NDArray[Any], group: NDArray[Any], groups: int) -> dict[str, NDArray[Any]]:
    """For each group of activity rows and each roof, the mean share over the samples that lie wholly inside one row.

    It is NaN for a group with too few, if the rows that have one make up less than half of its time, or if the roof
    was not sampled.
    """
    shares = {roof: np.full(groups, np.nan) for roof in ROOFS}
    if not len(samples.times_ns):
        return shares
    starts, ends = samples.times_ns.T
    low = np.searchsorted(starts, work["start_ns"])
    high = np.where(
        work["device"] == samples.device, np.maximum(np.searchsorted(ends, work["end_ns"], "right"), low), low
    )

    def inside(values: NDArray[Any]) -> NDArray[np.float64]:
        running = np.r_[0, np.cumsum(values)]
        return np.asarray(running[high] - running[low], np.float64)

    # A row counts by its own length, and not by how many samples happened to fit into it.
    lengths, sampled_ns = work["end_ns"] - work["start_ns"], np.maximum(inside(ends - starts), 1)
    covered = np.bincount(group, lengths * (high > low), groups)
    enough = (np.bincount(group, high - low, groups) >= MIN_SAMPLES) & (
        2 * covered >= np.bincount(group, lengths, groups)
    )
    for roof, percent in roof_percents(samples).items():
        total = np.bincount(group, inside(percent * (ends - starts)) / sampled_ns * lengths, groups)
        shares[roof] = np.where(enough, total / np.maximum(covered, 1) / 100, np.nan)
    return shares
