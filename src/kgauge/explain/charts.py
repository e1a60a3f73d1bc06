"""The page's charts. Each is an SVG image in a data URL, so nothing in a label can act on the page."""

import base64
import functools
import io
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from kgauge.counters.analysis.roofs import Roofs
from kgauge.explain.findings import EntryFindings, PointFindings
from kgauge.explain.scope_map import ScopeMap

P = ParamSpec("P")
Colours = Mapping[str, str]
MAX_PANELS = 12
_INK, _FAINT = "#39424e", "#e6e9ee"
_MARKERS = "osD^vP"
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3af",
    "axes.axisbelow": True,
    "grid.color": _FAINT,
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}


def _chart(draw: Callable[P, Figure | None]) -> Callable[P, str | None]:
    @functools.wraps(draw)
    def as_url(*args: P.args, **kwargs: P.kwargs) -> str | None:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
            if (figure := draw(*args, **kwargs)) is None:
                return None
            image = io.BytesIO()
            figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
        return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()

    return as_url


def _text(value: object, limit: int = 28) -> str:
    text = re.sub("[\0-\x1f\ud800-\udfff\ufffe\uffff]", " ", str(value))  # XML cannot hold these
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _log_ticks(axis: Any, *, dense: bool) -> None:
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if dense else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_formatter(NullFormatter())


@_chart
def distribution(entries: Sequence[EntryFindings], colours: Colours, time_label: str) -> Figure | None:
    timed = [(entry.name, entry.measurement) for entry in entries if entry.measurement]
    if not timed:
        return None
    figure = Figure((5.4, max(2.6, 0.8 + 0.35 * len(timed))), layout="constrained")
    axes, jitter = figure.subplots(), np.random.default_rng(0)
    for row, (name, timing) in enumerate(timed):
        # Evenly spaced ranks keep the shape and both ends.
        samples = np.quantile(timing.samples_us, np.linspace(0, 1, min(len(timing.samples_us), 200)), method="nearest")
        axes.scatter(samples, row + jitter.uniform(-0.22, 0.22, len(samples)), 12, colours[name], alpha=0.5, lw=0)
        axes.plot([timing.median_us] * 2, [row - 0.32, row + 0.32], color=_INK, lw=1.4)
    low, high = min(min(m.samples_us) for _, m in timed), max(max(m.samples_us) for _, m in timed)
    if low > 0 and high > 10 * low:
        axes.set_xscale("log")
        _log_ticks(axes.xaxis, dense=high < 300 * low)
    else:
        axes.ticklabel_format(axis="x", style="plain", useOffset=False)
    axes.set_yticks(range(len(timed)), [_text(name) for name, _ in timed])
    axes.set(ylim=(len(timed) - 0.4, -0.6), xlabel=f"{time_label}: samples and their median")
    axes.grid(axis="x")
    return figure


def sweep_axis(points: Sequence[PointFindings]) -> str | None:
    """The parameter with the most values."""
    names = dict.fromkeys(name for point in points for name in point.parameters)
    counts = {name: len({str(point.parameters.get(name)) for point in points}) for name in names}
    return max(counts, key=counts.__getitem__) if max(counts.values(), default=0) > 1 else None


@_chart
def sweep(points: Sequence[PointFindings], colours: Colours, time_label: str) -> Figure | None:
    """Time along one axis, with a panel for each combination of the others."""
    points = [point for point in points if any(entry.status == "ok" for entry in point.entries)]
    if (axis := sweep_axis(points)) is None:
        return None
    panels = defaultdict(list)
    for point in points:
        panels[", ".join(f"{name}={value}" for name, value in point.parameters.items() if name != axis)].append(point)
    if len(panels) > MAX_PANELS or all(len(members) == 1 for members in panels.values()):
        axis, panels = None, defaultdict(list, {"": points})  # listed cases, which lie on no line
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = Figure((11, 0.4 + 2.3 * rows), layout="constrained")
    lines: dict[str, Any] = {}
    for number, (title, members) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=_text(title, 50), xlabel=_text(axis or ""))
        lines |= _sweep_panel(axes, members, axis, colours)
        axes.set_ylabel(time_label)
    figure.legend(lines.values(), [_text(name) for name in lines], loc="outside upper left", ncols=6)
    return figure


def _sweep_panel(axes: Any, points: Sequence[PointFindings], axis: str | None, colours: Colours) -> dict[str, Any]:
    values: list[Any] = [
        point.parameters.get(axis) if axis else ", ".join(map(str, point.parameters.values())) for point in points
    ]
    numeric = all(type(value) in (int, float) and 0 < value < 1e300 for value in values)
    places = [float(value) for value in values] if numeric else list(map(float, range(len(values))))
    series = defaultdict(list)
    for place, point in zip(places, points, strict=True):
        for entry in point.entries:
            if entry.measurement and entry.status == "ok":
                series[entry.name].append((place, entry.measurement.median_us))
    style = {"marker": "o", "ms": 4, "ls": "-" if numeric else ""}
    lines = {name: axes.plot(*np.transpose(sorted(xy)), color=colours[name], **style)[0] for name, xy in series.items()}
    times = [time for xy in series.values() for _, time in xy]
    if min(times) > 0 and max(times) > 10 * min(times):
        axes.set_yscale("log")
        _log_ticks(axes.yaxis, dense=max(times) < 300 * min(times))
    else:
        axes.set_ylim(0, 1.1 * max(times))
    if numeric and max(places) >= 8 * min(places):
        axes.set_xscale("log")
    step = math.ceil(len(places) / 10)
    axes.set_xticks(places[::step], [_text(value, 18) for value in values[::step]])
    axes.set_xticks([], minor=True)
    axes.grid()
    return lines


@_chart
def roofline(entries: Sequence[EntryFindings], colours: Colours, roofs: Roofs) -> Figure:
    placed = [
        (entry.name, entry.flops.value / entry.nbytes.value, entry.flops.value / entry.measurement.median_us / 1e6)
        for entry in entries
        if entry.measurement and entry.flops and entry.nbytes and entry.flops.value > 0 and entry.nbytes.value > 0
    ]
    slope, ceilings = roofs.bytes_per_s / 1e12, {"float32": roofs.float32_flops / 1e12}
    if roofs.tensor_flops:
        ceilings["16-bit tensor cores"] = roofs.tensor_flops / 1e12
    top = max(ceilings.values())
    left, right = min([0.1, *(x / 3 for _, x, _ in placed)]), max([30 * top / slope, *(3 * x for _, x, _ in placed)])
    figure = Figure((5.4, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.loglog([left, top / slope], [left * slope, top], color=_INK, lw=1.2)
    axes.text(0.02, 0.8, f"memory roof: {slope * 1e3:,.0f} GB/s", transform=axes.transAxes, size=7.5)
    for name, ceiling in ceilings.items():
        axes.plot([ceiling / slope, right], [ceiling] * 2, color=_INK, lw=1.2)
        place = {"xytext": (0, 6 if ceiling == top else -10), "textcoords": "offset points", "ha": "right"}
        axes.annotate(f"{name}: {ceiling:,.0f}", (right, ceiling), size=7.5, **place)
    dots = [
        axes.scatter(x, y, 34, colours[name], marker=_MARKERS[index % len(_MARKERS)], zorder=3, alpha=0.85)
        for index, (name, x, y) in enumerate(placed)
    ]
    if dots:
        # Inside the axes, a legend's markers would read as points.
        figure.legend(dots, [_text(name, 16) for name, _, _ in placed], loc="outside right upper", fontsize=7.5)
    bottom = min([left * slope, *(y / 3 for _, _, y in placed)])
    axes.set(xlim=(left, right), ylim=(bottom, 5 * max([top, *(y for _, _, y in placed)])))
    axes.set(xlabel="operations per byte", ylabel="TFLOP/s, under measured roofs")
    _log_ticks(axes.xaxis, dense=False)
    _log_ticks(axes.yaxis, dense=False)
    axes.grid()
    return figure


@_chart
def scopes(picture: ScopeMap, time_label: str) -> Figure:
    columns = min(len(picture.warps), 3)
    rows = math.ceil(len(picture.warps) / columns)
    figure = Figure((11, 2.2 * rows), layout="constrained")
    for number, (name, warps) in enumerate(picture.warps.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=_text(name, 40), xlabel=time_label, ylabel="SM")
        extent = (0, picture.span_us, len(warps) - 0.5, -0.5)
        image = axes.imshow(warps, "Blues", aspect="auto", interpolation="none", extent=extent, vmin=0)
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        figure.colorbar(image, label="warps inside")
    return figure
