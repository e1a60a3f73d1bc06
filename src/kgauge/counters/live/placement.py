"""Puts the values that live mode gathered on the kernels, zones and graph launches that they belong to."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kgauge.cupti.range_stream import GRAPH_RANGE, Batch

PROFILER_KERNEL = "WaitNs"
"""CUPTI launches this itself after each range. It is recorded as activity, and has no range."""


class KernelSlice(NamedTuple):
    """A kernel's activity record, on the host's monotonic clock."""

    name: str
    start_ns: int
    end_ns: int
    correlation_id: int
    graph_id: int = 0


class LiveRange(NamedTuple):
    name: str
    kind: str  # "kernel", "zone" or "graph"
    start_ns: int
    end_ns: int
    values: dict[str, float]


def place_on_kernels(
    batches: Sequence[Batch], kernels: Iterable[KernelSlice], metrics: Sequence[str]
) -> tuple[list[LiveRange], int]:
    """The ranges, and how many were lost. CUPTI only numbers automatic ranges, so their order is all there is."""
    starts = [batch.start_ns for batch in batches]
    members: list[list[KernelSlice]] = [[] for _ in batches]
    for kernel in sorted(kernels, key=lambda kernel: kernel.start_ns):
        middle_ns = (kernel.start_ns + kernel.end_ns) // 2
        index = bisect.bisect_right(starts, middle_ns) - 1
        if index >= 0 and middle_ns <= batches[index].end_ns and not kernel.graph_id and kernel.name != PROFILER_KERNEL:
            members[index].append(kernel)
    ranges, lost = [], 0
    for batch, launched in zip(batches, members, strict=True):
        # With one kernel too many or too few, every later value would land on the wrong one.
        ranged = len(batch.rows) + batch.dropped
        matches = ranged <= len(launched) if batch.overflowed else ranged == len(launched)
        rows = batch.rows if matches and not batch.status else []
        lost += max(len(launched), ranged) - len(rows)
        ranges += [
            LiveRange(kernel.name, "kernel", kernel.start_ns, kernel.end_ns, dict(zip(metrics, row, strict=True)))
            for kernel, row in zip(launched, rows, strict=False)
        ]
    return ranges, lost


def place_on_zones(
    batches: Sequence[Batch], kernels: Iterable[KernelSlice], metrics: Sequence[str], zones: Sequence[str]
) -> tuple[list[LiveRange], int]:
    """The ranges, and how many were lost. A mark's label is an index into `zones`."""
    launched = defaultdict(list)
    for kernel in kernels:
        if kernel.graph_id:
            launched[kernel.correlation_id].append(kernel)
    ranges, lost = [], 0
    for batch in batches:
        if batch.status or len(batch.rows) != len(batch.marks):
            lost += len(batch.marks)
            continue
        for mark, row in zip(batch.marks, batch.rows, strict=True):
            name, kind = ("graph launch", "graph") if mark.label == GRAPH_RANGE else (zones[mark.label], "zone")
            end_ns = max([mark.end_ns, *(kernel.end_ns for kernel in launched.get(mark.correlation_id, ()))])
            ranges.append(LiveRange(name, kind, mark.start_ns, end_ns, dict(zip(metrics, row, strict=True))))
    return ranges, lost
