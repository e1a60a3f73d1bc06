"""Statistics over all of a trace's records."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kgauge.cupti.kernel_names import bare_name, short_names
from kgauge.display.markup import as_html
from kgauge.display.table import Parts, Table, clipped
from kgauge.display.text import as_text
from kgauge.timeline.analysis import gaps
from kgauge.timeline.analysis.attribution import Attribution
from kgauge.timeline.analysis.breakdown import Breakdown, breakdown, time_label
from kgauge.timeline.analysis.intervals import groups
from kgauge.timeline.recorded import KINDS, Recorded, ScopedLaunch

_ORDER = ("zone", "kernel", "scope", "mark", "copy", "memset", "call")
_FIGURES = ("count", "total µs", "median µs", "IQR µs")
_ROWS_PER_KIND, _NAME_WIDTH, _ROWS_BY = 15, 60, 10
Durations = dict[tuple[str, str, str], list[NDArray[Any]]]  # by kind, platform and name


@dataclasses.dataclass(frozen=True)
class SummaryRow:
    name: str
    kind: str  # "zone", "kernel", "scope", "mark", "copy", "memset" or "call"
    platform: str  # "host", "cuda" or "sim"
    count: int
    total_us: float
    median_us: float
    spread_us: float  # the interquartile range
    min_us: float
    max_us: float
    gpu_us: float | None = None  # of a zone: the time of the kernels, copies and memsets that were queued inside it


@dataclasses.dataclass(frozen=True)
class KernelScopes:
    """The inside of one kernel, over all its launches."""

    name: str
    platform: str
    launches: int
    scopes: dict[str, SummaryRow]
    shares: dict[str, dict[str, float]]  # role -> scope -> fraction of those warps' lives; "" is the unnamed role
    sms: int  # the most that one launch used
    sm_imbalance: float | None  # the busiest SM's time over the mean; None if not all blocks were recorded


class ScopeTotals(NamedTuple):
    rows: list[SummaryRow]  # over all kernels
    kernels: dict[str, KernelScopes]
    lost: int


def scope_totals(recorded: Recorded) -> ScopeTotals:
    if isinstance(recorded.scope_totals, ScopeTotals):
        return recorded.scope_totals
    durations: Durations = defaultdict(list)
    by_kernel: dict[tuple[str, str], list[ScopedLaunch]] = defaultdict(list)
    for launch in recorded.launches:
        if len(launch.decoded.warps):
            by_kernel[launch.kernel, launch.platform].append(launch)
    kernels: dict[str, KernelScopes] = {}
    for (name, platform), launches in by_kernel.items():
        kernels[f"{name} ({platform})" if name in kernels else name] = _inside(launches, durations)
    lost = sum(launch.decoded.lost for launch in recorded.launches)
    recorded.scope_totals = ScopeTotals([_entry(*key, parts) for key, parts in durations.items()], kernels, lost)
    return recorded.scope_totals  # type: ignore[no-any-return]


def duration_text(us: float) -> str:
    return f"{us / 1e6:,.2f} s" if us >= 1e7 else f"{us / 1e3:,.1f} ms" if us >= 1e3 else f"{us:,.1f} µs"


def busy_text(ran_on: str, wall_us: float, busy_us: Mapping[int, float]) -> str:
    shares = []
    for device, us in (busy_us or {0: 0.0}).items():
        name = f"GPU {device}" if len(busy_us) > 1 else "The device" if ran_on.startswith("sim") else "The GPU"
        shares.append(f"{name} was busy for {us / max(wall_us, 1e-3):.1%} ({duration_text(us)})")
    return f"{'; '.join(shares)} of {duration_text(wall_us)} on {ran_on}"


class Summary(Mapping[str, SummaryRow]):
    """Entries by name. Where two share a name, the later kind's key is "name (kind)".

    A kernel can also be found by its name without the signature.
    """

    # The first release's pickles lack these.
    _busy_us: Mapping[int, float] | None = None
    _by: Sequence[Breakdown] = ()
    _gaps = gaps.Gaps(())
    _time_label = "GPU"

    def __init__(self, recorded: Recorded) -> None:
        self.ran_on, self.notes = recorded.ran_on, tuple(recorded.notes)
        self.wall_us = (recorded.end_ns - recorded.start_ns) / 1e3
        of, scopes = Attribution(recorded), scope_totals(recorded)
        self.kernels, self._time_label = scopes.kernels, time_label(of.platform)
        if of.platform == "sim" or "cuda" in recorded.activity:
            self._busy_us = {
                device: float(np.diff(gaps.busy(of, device), axis=0).sum()) / 1e3 for device in gaps.devices(of)
            }
        self._gaps = gaps.gaps(of)
        self._by = [breakdown(of, key) for key in ("op", "line") if recorded.operators]
        self._entries: dict[str, SummaryRow] = {}
        entries = [_entry(*key, parts) for key, parts in _host_and_stream_durations(recorded).items()] + scopes.rows
        if self._busy_us:
            in_zones = {name: row.total_us for name, row in breakdown(of, "zone").items()}
            entries = [
                dataclasses.replace(e, gpu_us=in_zones.get(e.name, 0.0)) if e.kind == "zone" else e for e in entries
            ]
        for entry in sorted(entries, key=lambda entry: (_ORDER.index(entry.kind), -entry.total_us)):
            key = entry.name
            while key in self._entries:
                key += f" ({entry.platform if self._entries[key].kind == entry.kind else entry.kind})"
            self._entries[key] = entry

    @property
    def busy_us(self) -> float | None:
        """How long the GPU computed; of several, the mean. None if its activity was not recorded."""
        return None if self._busy_us is None else sum(self._busy_us.values()) / max(len(self._busy_us), 1)

    @property
    def busy_share(self) -> float | None:
        return None if self.busy_us is None else self.busy_us / max(self.wall_us, 1e-3)

    def __getitem__(self, name: str) -> SummaryRow:
        if name in self._entries:
            return self._entries[name]
        found = [e for e in self._entries.values() if e.kind == "kernel" and bare_name(e.name) == name]
        if len(found) != 1:
            raise KeyError(name)
        return found[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<Summary of {len(self)} names on {self.ran_on}>"

    def _repr_html_(self) -> str:
        return as_html(self._parts())

    def __str__(self) -> str:
        return as_text(self._parts())

    def _headline(self) -> str:
        if self._busy_us is None:
            return f"{duration_text(self.wall_us)} on {self.ran_on}, whose busy share was not recorded"
        return busy_text(self.ran_on, self.wall_us, self._busy_us)

    def _parts(self) -> Parts:
        yield self._headline()
        if self._gaps:
            idle_us: dict[str, float] = defaultdict(float)
            for gap in self._gaps:
                idle_us[gap.cause] += gap.total_us
            causes = sorted(idle_us, key=lambda cause: -idle_us[cause])[:5]
            yield "Idle because of: " + ", ".join(f"{cause} {duration_text(idle_us[cause])}" for cause in causes)
            once_us = sum(gap.once_us for gap in self._gaps) / len({gap.device for gap in self._gaps})
            if self.busy_us and once_us > 0.05 * self.wall_us:
                share = self.busy_us / (self.wall_us - once_us)
                yield f"Without the {duration_text(once_us)} that are paid only once, it was busy for {share:.1%}."
        for table in (found._table(_ROWS_BY) for found in self._by if found):
            yield from ("", table)
        seen: Counter[str] = Counter()
        shown = []
        for row in (row for row in self.values() if row.kind not in ("scope", "mark")):
            seen[row.kind] += 1
            if seen[row.kind] <= (_ROWS_BY if self._by else _ROWS_PER_KIND):
                shown.append(row)
        kernels = iter(short_names([row.name for row in shown if row.kind == "kernel"]))
        rows = [
            [
                "sim " * (row.platform == "sim") + row.kind,
                next(kernels) if row.kind == "kernel" else clipped(row.name, _NAME_WIDTH),
                *_figures(row),
                "" if row.gpu_us is None else f"{row.gpu_us:,.2f}",
            ]
            for row in shown
        ]
        yield from ("", Table(("kind", "name", *_FIGURES, f"{self._time_label} µs"), rows, range(2, 7)))
        if hidden := seen.total() - len(rows):
            yield f"{hidden:,} shorter rows are left out."
        for kernel in self.kernels.values():
            yield from _kernel_parts(kernel)
        yield from (f"Note: {note}" for note in self.notes)


def _figures(row: SummaryRow) -> list[str]:
    times = (row.total_us, row.median_us, row.spread_us)
    return [f"{row.count:,}", *("" if row.kind == "mark" else f"{time:,.2f}" for time in times)]


def _kernel_parts(kernel: KernelScopes) -> Parts:
    simulated = kernel.platform == "sim"
    launches = f"{kernel.launches:,} launch{'es' * (kernel.launches != 1)}"
    columns = ("scope", *_FIGURES, *(role or "share" for role in kernel.shares))
    rows = [
        [
            clipped(name, _NAME_WIDTH),
            *_figures(row),
            *(f"{of[name]:.1%}" if name in of else "" for of in kernel.shares.values()),
        ]
        for name, row in kernel.scopes.items()
    ]
    yield from ("", f"Inside {kernel.name}{' on sim (not GPU times)' * simulated}, {launches}")
    yield Table(columns, rows, range(1, len(columns)))
    if kernel.sm_imbalance is not None and not simulated:
        yield f"SMs used: {kernel.sms}. The busiest worked {kernel.sm_imbalance:.2f}× as long as the mean."


def _entry(kind: str, platform: str, name: str, parts: Sequence[NDArray[Any]]) -> SummaryRow:
    durations_ns = np.concatenate(parts)
    total_us = float(durations_ns.sum()) / 1e3
    low, first, median, third, high = (np.percentile(durations_ns, (0, 25, 50, 75, 100)) / 1e3).tolist()
    return SummaryRow(name, kind, platform, len(durations_ns), total_us, median, third - first, low, high)


def _host_and_stream_durations(recorded: Recorded) -> Durations:
    durations: Durations = defaultdict(list)
    for spans in (recorded.zones, recorded.ranges):
        lengths = spans.rows["end_ns"] - spans.rows["start_ns"]
        for number, members in groups(spans.rows["name"]):
            durations["zone", "host", spans.names[number]].append(lengths[members])
    for platform, found in recorded.activity.items():
        lengths = found["end_ns"] - found["start_ns"]
        for key, members in groups(found["label"] * len(KINDS) + found["kind"]):
            kind, name = KINDS[key % len(KINDS)], found.labels[key // len(KINDS)]
            if (kind, platform) != ("call", "sim"):  # on sim, the launch is the kernel
                durations[kind, "host" if kind == "call" else platform, name].append(lengths[members])
    return durations


def _inside(launches: Sequence[ScopedLaunch], pooled: Durations) -> KernelScopes:
    ours: Durations = defaultdict(list)
    lives: dict[str, float] = defaultdict(float)
    spent: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for launch in launches:
        d, duration_ns = launch.decoded, launch.decoded.duration_ns
        roles = d.warps["role"]
        for role, life_ns in enumerate(np.bincount(roles, _recorded_lives_ns(launch)).tolist()):
            if life_ns:
                lives[launch.role_name(role)] += life_ns
        for scope, members in groups(d.scope):
            name, kind = d.name(scope), "mark" if launch.is_mark(scope) else "scope"
            ours[kind, launch.platform, name].append(part := duration_ns[members])
            for role, total_ns in enumerate(np.bincount(roles[d.warp[members]], part).tolist()):
                if total_ns:
                    spent[launch.role_name(role)][name] += total_ns
    scopes: dict[str, SummaryRow] = {}
    for key in sorted(ours, key=lambda key: key[0] == "mark"):
        pooled[key] += ours[key]
        scopes[f"{key[2]} (mark)" if key[2] in scopes else key[2]] = _entry(*key, ours[key])
    shares = {role: {name: ns / life_ns for name, ns in spent[role].items()} for role, life_ns in lives.items()}
    busy = [busy_ns_by_sm(launch.decoded.warps["sm"], launch.entry_ns, launch.exit_ns) for launch in launches]
    whole = all(launch.decoded.layout.block_slots >= launch.decoded.warps["blocks"][0] for launch in launches)
    mean_ns = sum(float(times.mean()) for times in busy)
    imbalance = sum(float(times.max()) for times in busy) / mean_ns if whole and mean_ns else None
    first = launches[0]
    return KernelScopes(first.kernel, first.platform, len(launches), scopes, shares, max(map(len, busy)), imbalance)


def _recorded_lives_ns(launch: ScopedLaunch) -> NDArray[np.float64]:
    """A warp that overflowed counts up to its last whole scope, or its shares would shrink."""
    d = launch.decoded
    clock = "ns" if d.layout.realtime else "cycles"
    ticks = d.warps[f"exit_{clock}"] - d.warps[f"entry_{clock}"]
    if d.lost:
        last = np.zeros(len(d.warps), np.int64)
        np.maximum.at(last, d.warp, d.offset + d.ticks)
        ticks = np.where(d.warps["count"] > d.warps["room"], last, ticks)
    lives_ns: NDArray[np.float64] = ticks * d.ns_per_tick
    return lives_ns


def busy_ns_by_sm(sm: NDArray[Any], entry_ns: NDArray[np.int64], exit_ns: NDArray[np.int64]) -> NDArray[np.float64]:
    """For each SM that was used, how long it had at least one warp."""
    # Moving each SM to a stretch of time of its own lets one running maximum serve them all.
    shift = sm.astype(np.int64) * (int(exit_ns.max() - entry_ns.min()) + 1) - entry_ns.min()
    order = np.argsort(entry_ns + shift)
    starts, reach = (entry_ns + shift)[order], np.maximum.accumulate((exit_ns + shift)[order])
    added = reach - np.maximum(starts, np.concatenate([starts[:1], reach[:-1]]))
    return np.bincount(sm[order], added)[np.bincount(sm) > 0].astype(np.float64)
