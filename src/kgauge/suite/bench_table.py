"""One terminal table per benchmark."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from kgauge.display.table import Parts, Table, interval_text
from kgauge.measure.measurement import bandwidth_text, flops_text, share_notes
from kgauge.measure.side_by_side import BASELINE, DOUBTS
from kgauge.stats.location import geometric_mean
from kgauge.suite.results import Results, Row

_FIGURES = ("median µs", "95% interval", "bandwidth", "arithmetic", "speed-up")
_MAX_MESSAGE = 400


def bench_report(results: Results) -> Parts:
    benchmarks = defaultdict(list)
    for row in results.rows:
        benchmarks[row.benchmark].append(row)
    for name, rows in benchmarks.items():
        yield from _benchmark(name, rows, results.environment["device"])
        yield ""


def _benchmark(name: str, rows: Sequence[Row], device: str) -> Parts:
    timed = [row.measurement for row in rows if row.runs]
    how = ["/".join(dict.fromkeys(getattr(m, setting) for m in timed)) for setting in ("timer", "cache", "mode")]
    repeats = max(len(row.runs) for row in rows)
    settings = f": {how[0]} timer, {how[1]} cache, {how[2]} mode" if timed else ""
    yield f"{name} on {device}{settings}{f', {repeats} processes' if repeats > 1 else ''}"
    names = list(dict.fromkeys(name for row in rows for name in row.parameters))
    cells = [[*(str(row.parameters.get(name, "")) for name in names), row.entry, *_cells(row)] for row in rows]
    numeric = range(len(names) + 1, len(names) + 1 + len(_FIGURES))
    yield Table([*names, "entry", *_FIGURES, "verdict", "warnings"], cells, numeric)
    yield from sweep_summary(rows)
    yield from (f"{row.label}: {row.status}: {row.message[:_MAX_MESSAGE]}" for row in rows if row.message)
    # A message with a row's own figures or arrays in it says which row it is about.
    warnings = (
        f"{row.label}: " * (code in (*DOUBTS, "uneven", "samples_dropped")) + f"{code}: {message}"
        for row in rows
        if row.status == "ok"
        for code, message in row.warnings.items()
    )
    yield from dict.fromkeys(warnings)
    yield from share_notes(row.measurement for row in rows if row.status == "ok")


def _cells(row: Row) -> list[str]:
    if row.status != "ok":
        return [*[""] * len(_FIGURES), row.status, ""]
    m, (low, high), judgement = row.measurement, row.ci_us, row.judgement
    time = [f"<{m.median_us:,.2f}", ""] if m.below_floor else [f"{m.median_us:,.2f}", interval_text(low, high)]
    against = ["", ""]
    if judgement:
        against = [f"{judgement.speedup:.2f}×", "baseline" if judgement == BASELINE else judgement.verdict]
    return [*time, bandwidth_text(m), flops_text(m), *against, " ".join(row.warnings)]


def sweep_summary(rows: Sequence[Row]) -> Iterator[str]:
    entries = defaultdict(list)
    for row in rows:
        if row.status != "skipped" and row.judgement != BASELINE:
            entries[row.entry].append(row)
    for entry, all_rows in entries.items():
        found = [(j.speedup, row.point_label) for row in all_rows if row.status == "ok" and (j := row.judgement)]
        if len(found) > 1:
            mean, (worst, where) = geometric_mean([speedup for speedup, _ in found]), min(found)
            count = len(found) if len(found) == len(all_rows) else f"{len(found)} of {len(all_rows)}"
            yield f"{entry}: geometric mean {mean:.2f}× over {count} rows, worst {worst:.2f}× at {where}"
