"""Statistics over all of a trace's records."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgauge.cupti.kernel_names import bare_name, short_name
from kgauge.display.markup import as_html
from kgauge.display.table import Parts, Table, clipped
from kgauge.display.text import as_text
from kgauge.timeline.recorded import KINDS, Recorded, ScopedLaunch

_ORDER = ("zone", "kernel", "scope", "mark", "copy", "memset", "call")
_FIGURES = ("count", "total µs", "median µs", "IQR µs")
_ROWS_PER_KIND, _NAME_WIDTH = 15, 60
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


class Summary(Mapping[str, SummaryRow]):
    """Entries by name. Where two share a name, the later kind's key is "name (kind)".

    A kernel can also be found by its name without the signature.
    """

    def __init__(self, recorded: Recorded) -> None:
        self.ran_on, self.notes = recorded.ran_on, tuple(recorded.notes)
        self.wall_us = (recorded.end_ns - recorded.start_ns) / 1e3
        durations = _host_and_stream_durations(recorded)
        by_kernel: dict[tuple[str, str], list[ScopedLaunch]] = defaultdict(list)
        for launch in recorded.launches:
            if len(launch.decoded.warps):
                by_kernel[launch.kernel, launch.platform].append(launch)
        self.kernels: dict[str, KernelScopes] = {}
        for (name, platform), launches in by_kernel.items():
            self.kernels[f"{name} ({platform})" if name in self.kernels else name] = _inside(launches, durations)
        self._entries: dict[str, SummaryRow] = {}
        entries = [_entry(*key, parts) for key, parts in durations.items()]
        for entry in sorted(entries, key=lambda entry: (_ORDER.index(entry.kind), -entry.total_us)):
            key = entry.name
            while key in self._entries:
                key += f" ({entry.platform if self._entries[key].kind == entry.kind else entry.kind})"
            self._entries[key] = entry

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

    def _parts(self) -> Parts:
        seen: Counter[str] = Counter()
        rows = []
        for row in (row for row in self.values() if row.kind not in ("scope", "mark")):
            seen[row.kind] += 1
            if seen[row.kind] <= _ROWS_PER_KIND:
                name = short_name(row.name) if row.kind == "kernel" else clipped(row.name, _NAME_WIDTH)
                rows.append(["sim " * (row.platform == "sim") + row.kind, name, *_figures(row)])
        yield f"{self.wall_us / 1e3:,.1f} ms on {self.ran_on}"
        yield Table(("kind", "name", *_FIGURES), rows, range(2, 6))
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


def _groups(keys: NDArray[Any]) -> Iterator[tuple[int, NDArray[np.int64]]]:
    order = np.argsort(keys, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else ():
        yield int(keys[members[0]]), members


def _host_and_stream_durations(recorded: Recorded) -> Durations:
    zones: dict[str, list[int]] = defaultdict(list)
    for span in recorded.zones:
        zones[span.name].append(span.end_ns - span.start_ns)
    durations: Durations = defaultdict(list)
    for name, values in zones.items():
        durations["zone", "host", name].append(np.array(values))
    for platform, found in recorded.activity.items():
        lengths = found["end_ns"] - found["start_ns"]
        for key, members in _groups(found["label"] * len(KINDS) + found["kind"]):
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
        for scope, members in _groups(d.scope):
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
