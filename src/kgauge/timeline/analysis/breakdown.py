"""GPU time by operator, module, line, zone or kernel."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgauge.cupti.kernel_names import short_name, short_names
from kgauge.display.table import Table, clipped
from kgauge.timeline.analysis import sampled
from kgauge.timeline.analysis.attribution import Attribution
from kgauge.timeline.analysis.intervals import Indices, pick
from kgauge.timeline.analysis.listing import Tabular
from kgauge.timeline.recorded import Place

KEYS = ("op", "module", "line", "zone", "kernel")
NONE = "(none)"
_WIDTH = 60


@dataclasses.dataclass(frozen=True)
class GpuTime:
    name: str
    count: int  # of kernels, copies and memsets
    total_us: float
    share: float  # of all of them
    file: str = ""  # the line itself; for anything else, the line that most of its time comes from
    line: int = 0
    text: str = ""
    dram: float | None = None  # shares of the roofs, from sampled counters
    sm: float | None = None
    tensor: float | None = None


def time_label(platform: str) -> str:
    return "sim" if platform == "sim" else "GPU"


class Breakdown(Tabular, Mapping[str, GpuTime]):
    """Entries by name, the longest first."""

    def __init__(self, key: str, platform: str, rows: Sequence[GpuTime]) -> None:
        self._key, self._platform = key, platform
        self._rows = {row.name: row for row in sorted(rows, key=lambda row: -row.total_us)}

    def __getitem__(self, name: str) -> GpuTime:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def _table(self, limit: int) -> Table:
        rows = list(itertools.islice(self.values(), limit))
        names = short_names([row.name for row in rows]) if self._key == "kernel" else [row.name for row in rows]
        cells = []
        for name, row in zip(names, rows, strict=True):
            place = str(Place(row.file, row.line))
            roofs = ["" if share is None else f"{share:.0%}" for share in (row.dram, row.sm, row.tensor)]
            name, where = (place or name, row.text) if self._key == "line" else (name, place)
            figures = [f"{row.count:,}", f"{row.total_us:,.1f}", f"{row.share:.1%}", *roofs]
            cells.append(
                [clipped(name, _WIDTH), *figures, clipped(where, 2 * _WIDTH if self._key != "line" else _WIDTH)]
            )
        figures = ["count", f"{time_label(self._platform)} µs", "share", "DRAM", "SM", "tensor"]
        return Table([self._key, *figures, "code" if self._key == "line" else "mostly from"], cells, range(1, 7))


def breakdown(of: Attribution, key: str) -> Breakdown:
    names, rows, group = _grouped(of, key)
    work, sites = of.found.rows[rows], of.operators.sites
    lengths, everything = work["end_ns"] - work["start_ns"], of.found.rows[of.is_work]
    whole_ns = max(int((everything["end_ns"] - everything["start_ns"]).sum()), 1)
    counts, totals = np.bincount(group, minlength=len(names)), np.bincount(group, lengths, len(names))
    roofs = sampled.roof_shares(of.recorded.samples, work, group, len(names))
    pairs, which = np.unique(group * len(sites) + of.site[rows], return_inverse=True)
    by_place: dict[int, dict[Place, float]] = defaultdict(lambda: defaultdict(float))
    for pair, total_ns in zip(pairs.tolist(), np.bincount(which, lengths).tolist(), strict=True):
        by_place[pair // len(sites)][sites[pair % len(sites)].place] += total_ns
    entries = []
    for number, places in by_place.items():
        place, total_ns = max(places, key=places.__getitem__), float(totals[number])
        shares = (None if math.isnan(roofs[roof][number]) else float(roofs[roof][number]) for roof in sampled.ROOFS)
        figures = int(counts[number]), total_ns / 1e3, total_ns / whole_ns
        entries.append(GpuTime(names[number], *figures, place.file, place.line, place.text, *shares))
    return Breakdown(key, of.platform, entries)


def _grouped(of: Attribution, key: str) -> tuple[list[str], Indices, Indices]:
    """The names; the rows that count; and each one's name. A row counts for every zone around it."""
    numbers: dict[str, int] = {}

    def numbered(names: Sequence[str], which: NDArray[Any]) -> Indices:
        used, back = np.unique(which, return_inverse=True)
        return np.array([numbers.setdefault(names[n] or NONE, len(numbers)) for n in used.tolist()], np.int64)[back]

    found, sites, rows = of.found, of.operators.sites, np.flatnonzero(of.is_work)
    if key == "zone":
        pairs = [numbered(names, which) * len(found) + inside for names, inside, which in of.zones_around()]
        outside = np.setdiff1d(rows, np.concatenate([rows[:0], *pairs]) % max(len(found), 1))
        pairs.append(numbered([NONE], outside * 0) * len(found) + outside)
        group, rows = np.divmod(np.unique(np.concatenate(pairs)), max(len(found), 1))
        group, rows = group[of.is_work[rows]], rows[of.is_work[rows]]
    elif key == "kernel":
        group = numbered(found.labels, found["label"][rows])
    elif key == "op":
        texts = of.operators.texts
        names = [*texts, "(a CUDA graph)", *(f"({short_name(label)})" for label in found.labels)]
        without = len(texts) + np.where(found["graph"] > 0, 0, 1 + found["label"])
        group = numbered(names, np.where(of.op >= 0, pick(of.operators.rows["name"], of.op), without)[rows])
    else:
        lines = [site.place.file and f"{site.place.file}:{site.place.line}" for site in sites]
        group = numbered([site.module for site in sites] if key == "module" else lines, of.site[rows])
    return list(numbers), rows, group
