"""Stretches of time, many at once."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def groups(keys: NDArray[Any]) -> Iterator[tuple[int, Indices]]:
    """Each key, and where it stands."""
    order = np.argsort(keys, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else ():
        yield int(keys[members[0]]), members


def pick(values: NDArray[Any], indices: Indices, missing: Any = 0) -> NDArray[Any]:
    """`values[indices]`, with `missing` for -1."""
    return np.append(values, np.array([missing], values.dtype))[indices]


def union(starts: Indices, ends: Indices) -> tuple[Indices, Indices]:
    """The same time as sorted stretches that do not touch."""
    order = np.argsort(starts, kind="stable")
    starts, reach = starts[order], np.maximum.accumulate(ends[order])
    if not len(starts):
        return starts, reach
    apart = starts[1:] > reach[:-1]
    return starts[np.r_[True, apart]], reach[np.r_[apart, True]]


def covered_until(starts: Indices, ends: Indices, times: Indices) -> Indices:
    """How much of a union lies before each of `times`."""
    begun = np.searchsorted(starts, times, "right")
    return np.asarray(
        np.r_[0, np.cumsum(ends - starts)][begun] - np.maximum(pick(ends, begun - 1, -(2**62)) - times, 0)
    )


class Nesting:
    """Spans on threads. Where several hold a moment, the innermost is the one that began last."""

    def __init__(self, threads: NDArray[Any], starts: Indices, ends: Indices) -> None:
        self._ends = ends
        self._threads: dict[int, tuple[Indices, Indices]] = {}
        self.parent = np.full(len(starts), -1)  # of each span: the latest one before it that ends no sooner
        for thread, members in groups(threads):
            members = members[np.lexsort((-ends[members], starts[members]))]
            self._threads[thread] = members, starts[members]
            own_ends, parent = ends[members], np.arange(len(members)) - 1
            pending = np.arange(1, len(members))
            while len(pending := pending[(parent[pending] >= 0) & (own_ends[parent[pending]] < own_ends[pending])]):
                parent[pending] = parent[parent[pending]]
            self.parent[members] = pick(members, parent, -1)

    @classmethod
    def of(cls, rows: NDArray[Any]) -> "Nesting":
        return cls(rows["thread"], rows["start_ns"], rows["end_ns"])

    def innermost(self, threads: NDArray[Any], times: Indices) -> Indices:
        """The span that holds each moment, or -1."""
        found = np.full(len(times), -1)
        for thread, asked in groups(threads):
            if thread in self._threads:
                members, starts = self._threads[thread]
                found[asked] = pick(members, np.searchsorted(starts, times[asked], "right") - 1, -1)
        pending = np.flatnonzero(found >= 0)
        while len(pending := pending[self._ends[found[pending]] <= times[pending]]):
            found[pending] = self.parent[found[pending]]
            pending = pending[found[pending] >= 0]
        return found

    def outwards(self, spans: Indices) -> Iterator[tuple[Indices, Indices]]:
        """`spans`, their parents, and so on. Each step gives the positions that still have one, and those spans."""
        positions = np.flatnonzero(spans >= 0)
        spans = spans[positions]
        while len(positions):
            yield positions, spans
            spans = self.parent[spans]
            positions, spans = positions[spans >= 0], spans[spans >= 0]

    def nearest(self, wanted: NDArray[np.bool_], spans: Indices) -> Indices:
        """For each of `spans`: itself or the innermost span around it that is `wanted`, or -1."""
        found = np.full(len(spans), -1)
        for positions, outer in self.outwards(spans):
            hit = wanted[outer] & (found[positions] < 0)
            found[positions[hit]] = outer[hit]
        return found


def latest(threads: NDArray[Any], times: Indices, asked_threads: NDArray[Any], asked_times: Indices) -> Indices:
    """For each moment asked about, the last of `times` on its thread that is not after it, or -1."""
    found, members_of = np.full(len(asked_times), -1), dict(groups(threads))
    for thread, asked in groups(asked_threads):
        if (members := members_of.get(thread)) is not None:
            members = members[np.argsort(times[members], kind="stable")]
            found[asked] = pick(members, np.searchsorted(times[members], asked_times[asked], "right") - 1, -1)
    return found


def earliest(threads: NDArray[Any], times: Indices, asked_threads: NDArray[Any], asked_times: Indices) -> Indices:
    """The same for the first that is not before it."""
    return latest(threads, -times, asked_threads, -asked_times)
