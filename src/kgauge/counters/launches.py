"""What one call put on the GPU, and how `count` divides it into ranges."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from kgauge.cupti import activity_rows
from kgauge.cupti.activity_rows import Activity
from kgauge.runtime.platform import Dim3

_KINDS = {activity_rows.KERNEL: "kernel", activity_rows.COPY: "copy", activity_rows.MEMSET: "memset"}


class Work(NamedTuple):
    """A kernel, a copy or a memset."""

    name: str
    kind: str = "kernel"
    duration_us: float = 0.0
    grid: Dim3 = (0, 0, 0)
    block: Dim3 = (0, 0, 0)
    registers: int = 0
    shared_bytes: int = 0
    nbytes: int = 0
    graph_launch: int = 0  # the same number for all the work of one graph launch; 0 outside graphs

    @property
    def shape(self) -> "Work":
        """What launches that are alike have in common."""
        return self._replace(duration_us=0.0, graph_launch=min(self.graph_launch, 1))


class Segment(NamedTuple):
    """Launches that one run of the profiler can cover."""

    kind: str  # "kernel": a range for each; "graph" and "call": one range for all of `work`
    launches: range  # counting each kernel launch and each graph launch as one
    work: tuple[Work, ...]


def work_in(activity: Activity, device: int) -> list[Work]:
    """One device's records, in the order of their launches."""
    pairs = [(row, name) for row, name in zip(activity.rows, activity.names, strict=True) if row["device"] == device]
    return [
        Work(
            name,
            _KINDS[int(row["kind"])],
            int(row["end_ns"] - row["start_ns"]) / 1e3,
            tuple(row["grid"].tolist()),
            tuple(row["block"].tolist()),
            int(row["registers"]),
            int(row["shared_bytes"]),
            int(row["nbytes"]),
            int(row["correlation"]) + 1 if row["graph"] else 0,
        )
        for row, name in sorted(pairs, key=lambda pair: int(pair[0]["correlation"]))
    ]


def segments_of(work: Sequence[Work], *, can_split: bool) -> list[Segment]:
    """An automatic range fails on a graph launch, so each graph launch needs a run of its own."""
    counted = [item for item in work if item.kind == "kernel" or item.graph_launch]
    segments, first = [], 0
    for graph_launch, group in itertools.groupby(counted, lambda item: item.graph_launch):
        members = tuple(group)
        launches = range(first, first + (1 if graph_launch else len(members)))
        segments.append(Segment("graph" if graph_launch else "kernel", launches, members))
        first = launches.stop
    return segments if can_split or len(segments) <= 1 else [Segment("call", range(first), tuple(counted))]


def first_difference(expected: Sequence[Work], seen: Sequence[Work]) -> str | None:
    """How the kernels of two calls differ, or None."""

    def described(work: Sequence[Work]) -> list[str]:
        kernels = [item for item in work if item.kind == "kernel"]
        # The branches of a graph run in any order.
        groups = itertools.groupby(kernels, lambda item: item.graph_launch)
        parts = [(graph, [f"{k.name}<<<{k.grid}, {k.block}>>>" for k in group]) for graph, group in groups]
        return [text for graph, texts in parts for text in (sorted(texts) if graph else texts)]

    pairs = itertools.zip_longest(described(expected), described(seen), fillvalue="missing")
    return next((f"kernel {n} was {old}, and then {new}" for n, (old, new) in enumerate(pairs, 1) if old != new), None)
