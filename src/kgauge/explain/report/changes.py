"""What changed from one trace to another."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from kgauge.cupti.kernel_names import short_name
from kgauge.display.table import Parts, Table, clipped
from kgauge.explain.report.findings import recurring_us, steady_us
from kgauge.timeline.analysis.breakdown import GpuTime, time_label
from kgauge.timeline.analysis.summary import duration_text
from kgauge.timeline.recorded import Place
from kgauge.timeline.trace import Trace

MAX_CHANGES = 8


class TraceChange(NamedTuple):
    name: str
    code: str
    counts: tuple[int, int]  # before and after
    times_us: tuple[float, float]

    @property
    def added_us(self) -> float:
        return self.times_us[1] - self.times_us[0]


Entry = tuple[Hashable, str, str, int, float]  # what it is matched by; its name, code, count and time


def _changes(old: Trace, new: Trace, entries_of: Callable[[Trace], Iterable[Entry]]) -> list[TraceChange]:
    names: dict[Hashable, tuple[str, str]] = {}
    counts, times = defaultdict[Hashable, list[int]](lambda: [0, 0]), defaultdict[Hashable, list[float]](lambda: [0, 0])
    for side, trace in enumerate((old, new)):
        for key, name, code, count, us in entries_of(trace):
            names[key] = name, code
            counts[key][side] += count
            times[key][side] += us
    found = (
        TraceChange(*names[key], (counts[key][0], counts[key][1]), (times[key][0], times[key][1])) for key in names
    )
    return sorted((change for change in found if change.added_us), key=lambda change: -abs(change.added_us))


def _same_line(file: str, line: int, text: str) -> Hashable:
    """An edit moves the lines below it, and a file may have been copied. So a line is known by its code."""
    return text or (file.rpartition("/")[2], line)


def changes(old: Trace, new: Trace) -> dict[str, list[TraceChange]]:
    """By operator and line, or by kernel if a trace has no operators; and of the idle time, by cause."""

    def by(key: str, describe: Callable[[GpuTime], tuple[Hashable, str, str]]) -> list[TraceChange]:
        return _changes(old, new, lambda t: ((*describe(row), row.count, row.total_us) for row in t.by(key).values()))

    def idle(trace: Trace) -> Iterable[Entry]:
        return ((gap.cause, gap.cause, "", gap.count, recurring_us(gap)) for gap in trace.gaps())

    if all(trace._result().operators is not None for trace in (old, new)):
        found = {
            "op": by("op", lambda row: (row.name, row.name, "")),
            "line": by(
                "line", lambda r: (_same_line(r.file, r.line, r.text), str(Place(r.file, r.line)) or r.name, r.text)
            ),
        }
    else:
        found = {"kernel": by("kernel", lambda row: (row.name, short_name(row.name), ""))}
    return found | {"idle because of": _changes(old, new, idle)}


def change_parts(old: Trace, new: Trace) -> Parts:
    def shift(before: float, after: float) -> str:
        return f"{duration_text(before)} to {duration_text(after)}" + (
            f" ({after / before - 1:+.1%})" if before else ""
        )

    before, after = old.summary(), new.summary()
    unit = time_label(new._result().platform)
    yield (
        f"Busy time went from {shift(before.busy_us or 0, after.busy_us or 0)}, "
        f"and the run without its start-up from {shift(steady_us(old), steady_us(new))}."
    )
    if before.ran_on != after.ran_on:
        yield f"Note: the old trace ran on {before.ran_on}, and the new one on {after.ran_on}."
    for key, found in changes(old, new).items():
        rows = [
            [
                clipped(change.name, 60),
                "{:,} to {:,}".format(*change.counts),
                *(f"{us:,.1f}" for us in change.times_us),
                f"{change.added_us:+,.1f}",
                clipped(change.code, 60),
            ]
            for change in found[:MAX_CHANGES]
        ]
        if rows:
            yield from ("", Table((key, "count", f"old {unit} µs", "new", "change", "code"), rows, range(1, 5)))
