"""Gathers what a report says, and puts it into words."""

import dataclasses
from collections.abc import Mapping, Sequence

from kgauge.display.table import Parts, clipped
from kgauge.explain.report import changes
from kgauge.explain.report.findings import TraceFinding, findings, once_us, steady_us
from kgauge.explain.report.ranks import Straggler, rank_parts, straggler
from kgauge.timeline.analysis.breakdown import Breakdown
from kgauge.timeline.analysis.summary import duration_text
from kgauge.timeline.collectors.fusion_trials import Fusions
from kgauge.timeline.trace import Trace

_PRINTED_ROWS = 5


@dataclasses.dataclass(frozen=True)
class TraceReport:
    title: str
    trace: Trace  # of several ranks, the straggler's
    findings: Sequence[TraceFinding]
    fusions: Fusions | None
    old: Trace | None
    ranks: Mapping[int, Trace]  # empty for a single trace
    straggler: Straggler | None

    @property
    def has_operators(self) -> bool:
        return self.trace._result().operators is not None

    def breakdowns(self) -> dict[str, Breakdown]:
        keys = ("op", "line", "module", "zone", "kernel") if self.has_operators else ("kernel", "zone")
        found = {key: self.trace.by(key) for key in keys}
        return {key: rows for key, rows in found.items() if set(rows) - {"(none)"}}

    def cost_text(self, finding: TraceFinding) -> str:
        share = finding.cost_us / steady_us(self.trace)
        return f"{duration_text(finding.cost_us)}, {share:.1%}, {finding.count:,} time{'s' * (finding.count != 1)}"

    def remarks(self) -> list[str]:
        remarks = []
        if (once := once_us(self.trace)) and sum(once.values()) > 0.01 * self.trace.summary().wall_us:
            causes = ", ".join(f"{cause} {duration_text(us)}" for cause, us in list(once.items())[:4])
            remarks.append(
                f"{duration_text(sum(once.values()))} of idle time is paid only once, and is left out of the findings "
                f"and their shares: {causes}."
            )
        if not self.has_operators:
            remarks.append("For operators and lines, trace with --ops.")
        elif self.fusions is None and len(self.trace._result().operators.storages):  # type: ignore[union-attr]
            remarks.append("With --fuse, the report also builds and times fusions of the small operators.")
        return [*remarks, *self.trace.notes]

    def rank_parts(self) -> Parts:
        return rank_parts(self.ranks, self.straggler) if self.ranks else ()

    def change_parts(self) -> Parts:
        return changes.change_parts(self.old, self.trace) if self.old else ()

    def _parts(self) -> Parts:
        if self.ranks:
            yield from (*self.rank_parts(), "")
        yield f"{self.title}: {self.trace.summary()._headline()}"
        if self.old is not None:
            yield from self.change_parts()
        for number, finding in enumerate(self.findings, 1):
            yield from ("", f"{number}. {finding.message}: {self.cost_text(finding)}")
            if finding.file:
                yield f"   {finding.where}  {clipped(finding.text, 100)}"
            yield from (f"   {detail}" for detail in (*finding.details, finding.cure))
        if not self.findings:
            yield from ("", "No idle time stands out.")
        if self.old is None:
            for rows in list(self.breakdowns().values())[:2]:
                yield from ("", rows._table(_PRINTED_ROWS))
        if self.fusions is not None:
            yield from ("", *self.fusions._parts())
        yield from ("", *(f"Note: {remark}" for remark in self.remarks()))


def make_report(
    traces: Mapping[int, Trace], titles: Mapping[int, str], old: Trace | None, *, fuse: bool
) -> TraceReport:
    several = traces if len(traces) > 1 else {}
    slowest = straggler(several) if several else None
    rank = slowest.rank if slowest else min(traces)
    fusions = traces[rank].fusions() if fuse else None
    found = findings(traces[rank], fusions or ())
    return TraceReport(titles[rank], traces[rank], found, fusions, old, several, slowest)
