"""One job's ranks, side by side. In a collective all wait for the slowest, so that is the one that waits least."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from kgauge.display.table import Parts, Table
from kgauge.explain.report.findings import recurring_us, steady_us
from kgauge.timeline.analysis.summary import duration_text
from kgauge.timeline.recorded import Place
from kgauge.timeline.trace import Trace

_SMALLEST_SHARE = 0.05


class Straggler(NamedTuple):
    rank: int
    cost_us: float  # how much longer the median other rank waits
    excess: list[tuple[str, float]]  # what it spends more time on than they do


def waiting_us(trace: Trace) -> float:
    return sum(recurring_us(gap) for gap in trace.gaps() if gap.cause == "communication")


def _spending(trace: Trace) -> dict[str, float]:
    spent: dict[str, float] = defaultdict(float)
    for gap in trace.gaps():
        if gap.cause != "communication":
            spent[f"idle ({gap.cause}){f' at {Place(gap.file, gap.line)}' * bool(gap.file)}"] += recurring_us(gap)
    has_lines = trace._result().operators is not None
    for row in trace.by("line" if has_lines else "kernel").values():
        if not row.name.startswith("nccl"):
            spent[f"computing at {Place(row.file, row.line)}" if row.file else "computing"] += row.total_us
    return spent


def straggler(traces: Mapping[int, Trace]) -> Straggler | None:
    waits = {rank: waiting_us(trace) for rank, trace in traces.items()}
    slowest = min(waits, key=waits.__getitem__)
    others = [rank for rank in traces if rank != slowest]
    cost_us = statistics.median(waits[rank] for rank in others) - waits[slowest]
    if cost_us < _SMALLEST_SHARE * statistics.median(steady_us(traces[rank]) for rank in others):
        return None
    theirs = [_spending(traces[rank]) for rank in others]
    excess = {
        what: us - statistics.median(spent.get(what, 0.0) for spent in theirs)
        for what, us in _spending(traces[slowest]).items()
    }
    largest = sorted(excess.items(), key=lambda item: -item[1])[:3]
    return Straggler(slowest, cost_us, [(what, us) for what, us in largest if us >= 0.1 * cost_us])


def rank_parts(traces: Mapping[int, Trace], found: Straggler | None) -> Parts:
    if found is not None:
        longer = duration_text(found.cost_us)
        yield f"Rank {found.rank} is the straggler: the others wait {longer} longer in collectives."
        yield from (f"It spends {duration_text(us)} more than they do {what}." for what, us in found.excess)
    elif any(map(waiting_us, traces.values())):
        yield "No rank holds up the others: they all wait about as long in collectives."
    else:
        yield "No rank is seen to wait in a collective. Those of gloo show only with --ops."
    rows = [
        [rank, *map(duration_text, (steady_us(trace), trace.summary().busy_us or 0.0, waiting_us(trace)))]
        for rank, trace in sorted(traces.items())
    ]
    yield Table(("rank", "without start-up", "busy", "waiting in collectives"), rows, range(4))
