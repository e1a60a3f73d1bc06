"""Results as HTML tables, for notebooks."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kgauge.counters.launches import short_name
from kgauge.counters.metrics.overview import format_value, label
from kgauge.errors import InputError
from kgauge.explain.templating import render
from kgauge.measure.measurement import Measurement, bandwidth_text, flops_text

if TYPE_CHECKING:
    from kgauge.counters.results import CountReport
    from kgauge.fusion.plan import Plan
    from kgauge.measure.compare import Comparison
    from kgauge.timeline.analysis.summary import Summary, SummaryRow
    from kgauge.tuner.trials import TuneResult

MAX_ROWS = 50


class Table(NamedTuple):
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    notes: Sequence[str] = ()


def to_html(result: Any) -> str:
    # By name, so that showing one kind of result imports none of the others.
    view = next((_VIEWS[kind.__name__] for kind in type(result).__mro__ if kind.__name__ in _VIEWS), None)
    if view is None:
        raise InputError(f"A {type(result).__name__} has no table. These have one: {', '.join(_VIEWS)}.")
    return render("tables.html", tables=view(result), max_rows=MAX_ROWS)


def _interval(low: float, high: float, *, digits: int = 2) -> str:
    return f"{low:,.{digits}f} to {high:,.{digits}f}" if math.isfinite(high) else "too few samples"


def _timing(m: Measurement) -> list[str]:
    rate = ", ".join(filter(None, (bandwidth_text(m), flops_text(m))))
    median = f"{'under ' * m.below_floor}{m.median_us:,.2f}"
    return [median, _interval(*m.ci_us), f"{m.host_us:,.1f}", str(len(m.samples_us)), rate]


_TIMING = ("median µs", "95% interval", "host µs", "samples", "rate")


def _conditions(m: Measurement) -> str:
    return f"On {m.device}: {m.timer} timer, {m.cache} cache"


def _measurement(m: Measurement) -> list[Table]:
    return [Table(_conditions(m), _TIMING, [_timing(m)], [f"{code}: {message}" for code, message in m.warnings])]


def _comparison(comparison: "Comparison") -> list[Table]:
    rows, notes = [], []
    for name, entry in comparison.items():
        against = [f"{entry.speedup:.3f}×", _interval(*entry.speedup_ci, digits=3), entry.verdict]
        if name == comparison.baseline or entry.verdict == "wrong":
            against = ["", "", "baseline" if name == comparison.baseline else "wrong"]
        rows.append([name, *_timing(entry.measurement), *against])
        notes += [f"{name}: {entry.difference}"] if entry.difference else []
        notes += [f"{name}: {code}: {message}" for code, message in entry.measurement.warnings]
    caption = _conditions(comparison[comparison.baseline].measurement)
    return [Table(caption, ("entry", *_TIMING, "speed-up", "its 95% interval", "verdict"), rows, notes)]


def _counters(report: "CountReport") -> list[Table]:
    rows = [
        [short_name(k.name), f"{k.duration_us:,.2f}", *(format_value(m, k.values[m]) for m in report.metrics)]
        for k in report
    ]
    return [Table(report._headline, ("kernel", "µs", *map(label, report.metrics)), rows, report.notes)]


def _tuning(result: "TuneResult") -> list[Table]:
    names = list(dict.fromkeys(name for trial in result.trials for name in trial.config))
    trials = sorted(result.trials, key=lambda trial: (trial.config != result.best, trial.median_us or math.inf))
    rows = [
        [
            *(trial.config.get(name, "") for name in names),
            "best" if trial.config == result.best else trial.status,
            "" if trial.median_us is None else f"{trial.median_us:,.2f}",
            trial.samples,
            trial.message,
        ]
        for trial in trials
    ]
    caption, *notes = (line.strip() for line in str(result).splitlines())
    return [Table(caption, (*names, "status", "median µs", "samples", "message"), rows, notes)]


def _figures(entry: "SummaryRow") -> list[str]:
    times = (entry.total_us, entry.median_us, entry.spread_us)
    return [f"{entry.count:,}", *("" if entry.kind == "mark" else f"{time:,.2f}" for time in times)]


def _summary(summary: "Summary") -> list[Table]:
    figures = ("count", "total µs", "median µs", "IQR µs")
    rows = [
        ["sim " * (e.platform == "sim") + e.kind, short_name(e.name) if e.kind == "kernel" else e.name, *_figures(e)]
        for e in summary.values()
        if e.kind not in ("scope", "mark")
    ]
    caption = f"{summary.wall_us / 1e3:,.1f} ms on {summary.ran_on}"
    tables = [Table(caption, ("kind", "name", *figures), rows, summary.notes)]
    for kernel in summary.kernels.values():
        rows = [
            [name, *_figures(entry), *(f"{of[name]:.1%}" if name in of else "" for of in kernel.shares.values())]
            for name, entry in kernel.scopes.items()
        ]
        caption = f"Inside {short_name(kernel.name)}{' on sim (not GPU times)' * (kernel.platform == 'sim')}"
        tables.append(Table(caption, ("scope", *figures, *(role or "share" for role in kernel.shares)), rows))
    return tables


def _plan(plan: "Plan") -> list[Table]:
    def pair(outer: int | None, inner: int | None) -> str:
        return "" if outer is None else f"{outer:,} × {inner:,}"

    columns = ("kernel", "schedule", "blocks", "threads", "vector width", "shared bytes", "TMA domain", "TMA tile")
    rows = [
        [
            *(p.kernel_name, p.schedule, f"{p.grid:,}", pair(*p.block), p.vector_width, f"{p.shared_bytes:,}"),
            *(pair(p.tma_domain_outer, p.tma_domain_inner), pair(p.tma_tile_outer, p.tma_tile_inner)),
        ]
        for p in plan.kernels
    ]
    return [Table("The fused plan", columns, rows, [p.reason for p in plan.kernels])]


_VIEWS: dict[str, Callable[[Any], list[Table]]] = {
    "Measurement": _measurement,
    "Comparison": _comparison,
    "CountReport": _counters,
    "TuneResult": _tuning,
    "Summary": _summary,
    "Plan": _plan,
}
