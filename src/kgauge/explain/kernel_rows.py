"""One entry's launches as the rows of a table. Launches that are alike share a row."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kgauge.counters.analysis.occupancy import SmLimits, theoretical_occupancy
from kgauge.counters.launches import Work
from kgauge.counters.metrics.overview import INSTRUCTIONS, MEANINGS, OVERVIEW
from kgauge.counters.results import CountedKernel
from kgauge.cupti.kernel_names import short_name

MAX_ROWS = 12


class Bar(NamedTuple):
    name: str
    meaning: str
    text: str
    percent: float  # of the bar's length


class KernelRow(NamedTuple):
    name: str
    full_name: str
    launches: int
    total_us: float
    facts: list[tuple[str, str]]
    bars: list[Bar]


def kernel_rows(work: Sequence[Work], counted: Sequence[CountedKernel], sm: SmLimits | None) -> list[KernelRow]:
    """The longest first. A graph launch has a row for its counters, beside those of its kernels."""
    launches, ranges = defaultdict(list), defaultdict(list)
    for item in work:
        launches[item.shape].append(item.duration_us)
    for kernel in counted:
        ranges[kernel.name, kernel.grid, kernel.block, kernel.shared_bytes].append(kernel)
    rows = [
        KernelRow(name, name, len(alike), sum(kernel.duration_us for kernel in alike), [], _bars(alike))
        for (name, grid, _, _), alike in ranges.items()
        if grid is None
    ]
    for item, times_us in launches.items():
        own = [] if item.graph_launch else ranges.get((item.name, item.grid, item.block, item.shared_bytes), [])
        name = short_name(item.name, 80)
        rows.append(KernelRow(name, item.name, len(times_us), sum(times_us), _facts(item, sm), _bars(own)))
    return sorted(rows, key=lambda row: -row.total_us)


def _facts(item: Work, sm: SmLimits | None) -> list[tuple[str, str]]:
    if item.kind != "kernel":
        return [("size", f"{item.nbytes:,} bytes")]
    facts = [("grid", _extents(item.grid)), ("block", _extents(item.block)), ("registers", str(item.registers))]
    facts.append(("shared memory", f"{item.shared_bytes:,} bytes"))
    if sm is not None:
        most = theoretical_occupancy(sm, math.prod(item.block), item.registers, item.shared_bytes)
        facts.append(("occupancy", f"at most {most.percent:.0f}%" + f", set by {most.limit}" * (most.percent < 100)))
    return facts


def _extents(extents: Sequence[int]) -> str:
    return " × ".join(f"{n:,}" for n in extents).removesuffix(" × 1").removesuffix(" × 1")


def _bars(alike: Sequence[CountedKernel]) -> list[Bar]:
    bars = []
    for metric in OVERVIEW if alike else ():
        value, known = statistics.fmean(kernel.values.get(metric, math.nan) for kernel in alike), MEANINGS[metric]
        text, percent = (f"{value:.2f}", 100 * value) if metric == INSTRUCTIONS else (f"{value:.0f}%", value)
        shown = (text, min(max(percent, 0), 100)) if math.isfinite(value) else ("n/a", 0)
        bars.append(Bar(known.name, known.meaning, *shown))
    return bars
