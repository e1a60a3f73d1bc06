"""Findings become one self-contained page."""

import itertools

import jinja2

from kgauge import __version__
from kgauge.counters.analysis.profiles import stalls_text
from kgauge.counters.analysis.stalls import REASONS
from kgauge.counters.analysis.verdict import OUTPUT_IN_L2
from kgauge.counters.metrics.overview import MEANINGS, OVERVIEW
from kgauge.cupti.kernel_names import short_name
from kgauge.explain import charts, source_view
from kgauge.explain.findings import Amount, EntryFindings, Findings, PointFindings
from kgauge.explain.kernel_rows import MAX_ROWS, kernel_rows
from kgauge.measure.measurement import bandwidth_text, flops_text

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
_PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a7a7a")


def render_page(findings: Findings) -> str:
    benchmarks = []
    for name, group in itertools.groupby(findings.points, lambda point: point.benchmark):
        points = list(group)
        names = dict.fromkeys(entry.name for point in points for entry in point.entries)
        benchmarks.append((name, points, dict(zip(names, itertools.cycle(_PALETTE), strict=False))))
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("kgauge.explain"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("explain.html").render(
        findings=findings,
        benchmarks=benchmarks,
        time_label="µs" if findings.platform == "cuda" else "host µs (sim)",
        meanings={metric: MEANINGS[metric] for metric in OVERVIEW},
        version=__version__,
        charts=charts,
        kernel_rows=kernel_rows,
        max_rows=MAX_ROWS,
        short_name=short_name,
        speedup=_speedup,
        rates=_rates,
        roofline_note=_roofline_note,
        output_in_l2=OUTPUT_IN_L2,
        leads=source_view.leads(findings),
        source_view=source_view,
        stalls_text=stalls_text,
        reasons=dict(REASONS.values()),
    )


def _speedup(point: PointFindings, entry: EntryFindings) -> str:
    if entry is point.entries[0]:
        return "baseline"
    return f"{entry.judgement.speedup:.2f}× ({entry.judgement.verdict})" if entry.judgement else ""


def _rates(entry: EntryFindings) -> str:
    timing = entry.measurement
    return ", ".join(filter(None, (bandwidth_text(timing), flops_text(timing)))) if timing else ""


def _roofline_note(entry: EntryFindings) -> str:
    def amount(given: Amount, unit: str) -> str:
        return f"{given.value:,.0f} {unit} ({given.source})"

    if entry.nbytes is None or entry.flops is None:
        return "Not on the roofline: its bytes or operations are unknown. Give kg.Case nbytes= and flops=."
    placed = entry.nbytes.value > 0 and entry.flops.value > 0
    lead = "On the roofline" if placed else "Not on the roofline, whose axes have no zero"
    return f"{lead}: {amount(entry.flops, 'floating-point operations')}, {amount(entry.nbytes, 'bytes')}."
