"""The report's charts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from kgauge.cupti.kernel_names import short_names
from kgauge.explain.charts import _chart, _text
from kgauge.explain.report.changes import MAX_CHANGES, TraceChange
from kgauge.explain.report.findings import steady_us
from kgauge.explain.report.ranks import waiting_us
from kgauge.timeline.analysis import gaps, sampled
from kgauge.timeline.analysis.attribution import Attribution
from kgauge.timeline.analysis.breakdown import Breakdown, time_label
from kgauge.timeline.analysis.intervals import covered_until, union
from kgauge.timeline.recorded import Recorded
from kgauge.timeline.trace import Trace

_BINS, _BARS = 300, 10
_BUSY, _WORSE, _OTHER = "#0072b2", "#d55e00", "#c9ced6"
_COLOURS = {"launch": "#e69f00", "python": "#cc79a7", "wait": _WORSE, "pageable copy": "#882255", "copy": "#56b4e9"}
_COLOURS |= {"allocation": "#999933", "compilation": "#332288", "data loading": "#009e73", "communication": "#44aa99"}
_COLOURS |= {"import": "#7a7a7a", "latency": "#f0e442", "tracing": _OTHER}


def _share_of_bins(starts: NDArray[Any], ends: NDArray[Any], edges: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(100 * np.diff(covered_until(*union(starts, ends), edges)) / np.maximum(np.diff(edges), 1))


@_chart
def over_time(recorded: Recorded) -> Figure | None:
    """What the first device did at each moment, and under it the sampled counters."""
    of, samples = Attribution(recorded), recorded.samples
    if not (devices := gaps.devices(of)):
        return None
    idle, (starts, ends) = gaps.pieces(of, devices[0]), gaps.busy(of, devices[0])
    first, last = recorded.start_ns, recorded.end_ns
    if len(starts) and (steady := idle.start_ns[~idle.once]).size and steady.min() - first > (last - first) / 2:
        first = int(steady.min())  # or start-up would squeeze the loop into a corner
    edges = np.linspace(0, last - first, _BINS + 1).astype(np.int64) + first
    layers = {"busy": _share_of_bins(starts, ends, edges)}
    for cause in np.unique(idle.cause).tolist():
        ours = idle.cause == cause
        layers[gaps.CAUSES[cause]] = _share_of_bins(idle.start_ns[ours], idle.end_ns[ours], edges)
    has_samples, ms = len(samples.times_ns) > 0, (edges - recorded.start_ns) / 1e6
    figure = Figure((11, 2.4 + 1.6 * has_samples), layout="constrained")
    panels = figure.subplots(1 + has_samples, sharex=True, squeeze=False)[:, 0]
    colours = [_COLOURS.get(name, _BUSY) for name in layers]
    panels[0].stackplot(
        ms, [np.r_[share, share[-1]] for share in layers.values()], labels=layers, colors=colours, step="post", lw=0
    )
    panels[0].set(ylim=(0, 100), xlim=(ms[0], max(ms[-1], ms[0] + 1e-6)), ylabel=f"% of {time_label(of.platform)} time")
    if has_samples:
        at, lengths = np.digitize(samples.times_ns[:, 0], edges), np.diff(samples.times_ns)[:, 0]
        styles = {"dram": ("DRAM", "#000000"), "sm": ("SM issue", "#7a7a7a"), "tensor": ("tensor cores", "#b3261e")}
        for roof, values in sampled.roof_percents(samples).items():
            total, weight = (np.bincount(at, w, _BINS + 2)[1:-1] for w in (values * lengths, lengths))
            name, colour = styles[roof]
            panels[1].plot(ms[:-1][weight > 0], total[weight > 0] / weight[weight > 0], lw=1, color=colour, label=name)
        panels[1].set(ylim=(0, 100), ylabel="% of peak")
    panels[-1].set_xlabel("ms from the trace's start")
    figure.legend(loc="outside upper left", ncols=9)
    return figure


def _bars(names: Sequence[str], values: Sequence[float], colours: Any, label: str) -> Figure:
    figure = Figure((5.4, 0.7 + 0.22 * max(len(names), 4)), layout="constrained")
    axes = figure.subplots()
    axes.barh(range(len(names)), np.divide(values, 1e3), color=colours)
    axes.set_yticks(range(len(names)), [_text(name if len(name) <= 38 else "…" + name[-37:], 38) for name in names])
    axes.set(ylim=(max(len(names), 4) - 0.4, -0.6), xlabel=label)
    axes.grid(axis="x")
    return figure


@_chart
def largest(rows: Breakdown) -> Figure:
    table, times = rows._table(_BARS), [row.total_us for row in rows.values()][:_BARS]
    names = short_names([str(cells[0]) for cells in table.rows])
    return _bars(names, times, _BUSY, f"{time_label(rows._platform)} ms by {table.columns[0]}")


@_chart
def changed(key: str, changes: Sequence[TraceChange]) -> Figure | None:
    shown = changes[:MAX_CHANGES]
    colours = [_WORSE if change.added_us > 0 else _BUSY for change in shown]
    names, times = [change.name for change in shown], [change.added_us for change in shown]
    return _bars(names, times, colours, f"change in ms: {key}") if shown else None


@_chart
def by_rank(traces: Mapping[int, Trace]) -> Figure:
    ranks = sorted(traces)
    busy, waiting = (
        np.array([(traces[rank].summary().busy_us or 0, waiting_us(traces[rank])) for rank in ranks]).T / 1e3
    )
    rest = np.maximum([steady_us(traces[rank]) / 1e3 for rank in ranks] - busy - waiting, 0)
    figure = Figure((11, 2.4), layout="constrained")
    axes = figure.subplots()
    axes.bar(ranks, busy, color=_BUSY, label="busy")
    axes.bar(ranks, rest, bottom=busy, color=_COLOURS["launch"], label="idle for its own reasons")
    axes.bar(ranks, waiting, bottom=busy + rest, color=_COLOURS["communication"], label="waiting in collectives")
    axes.set(xlabel="rank", ylabel="ms", xticks=ranks[:: len(ranks) // 32 + 1])
    figure.legend(loc="outside upper left", ncols=3)
    return figure
