"""When a GPU computes nothing, and why.

Idle time is cut at every event on the host. Each piece is put down to what held up the work that came next.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kgauge.cupti.activity_rows import COPY, KERNEL
from kgauge.display.table import Table, clipped
from kgauge.timeline.analysis.attribution import Attribution
from kgauge.timeline.analysis.intervals import Indices, Nesting, covered_until, earliest, groups, latest, pick, union
from kgauge.timeline.analysis.listing import Listing
from kgauge.timeline.recorded import Place, Spans

CAUSES = (
    "launch",
    "python",
    "wait",
    "pageable copy",
    "copy",
    "allocation",
    "compilation",
    "data loading",
    "communication",
    "import",
    "latency",
    "tracing",
)
LAUNCH, PYTHON, WAIT, PAGEABLE, PINNED, ALLOCATION, COMPILATION, LOADING, COMMUNICATION, IMPORT, LATENCY, TRACING = (
    range(12)
)

# torch takes 5 to 50 µs from one operator or launch to the next. A longer silence is the program's own code.
_SILENCE_NS = 300_000
_LOADS_CODE_NS = 2_000_000  # a launch that takes this long on an idle GPU is loading or compiling its kernel
_SAME_REQUEST_NS = 30_000  # torch waits for a blocking copy with a second call, straight after the first
_SMALL_RESULT_BYTES = 1 << 16
_ALLOCATING = re.compile(r"Malloc|Alloc|Free")


@dataclasses.dataclass(frozen=True)
class Gap:
    """All the idle time that has one cause at one line."""

    cause: str
    total_us: float
    count: int
    file: str = ""
    line: int = 0
    text: str = ""  # the line's code
    device: int = 0
    once_us: float = 0.0  # the part that a longer run would not pay again: start-up, first launches and the end
    caller: str = ""  # if the line is a library's, the program's own line that leads there
    inside: str = ""  # for a data loader and the like, the program's line within it that took longest


class Gaps(Listing[Gap]):
    """The longest first."""

    def _table(self, limit: int) -> Table:
        several = len({gap.device for gap in self}) > 1
        rows = [
            [
                gap.cause,
                gap.device if several else "",
                f"{gap.count:,}",
                f"{gap.total_us:,.1f}",
                f"{gap.once_us:,.1f}" * (gap.once_us > 0),
                str(Place(gap.file, gap.line)),
                clipped(gap.text, 60),
            ]
            for gap in self[:limit]
        ]
        return Table(("idle because of", "GPU", "count", "total µs", "paid once", "line", "code"), rows, range(1, 5))


class Pieces(NamedTuple):
    """One device's idle time."""

    start_ns: Indices
    end_ns: Indices
    cause: Indices
    site: Indices
    once: NDArray[np.bool_]
    stretch: Indices  # the number of the idle stretch that each is part of


def _named(names: Sequence[str], test: Callable[[str], object], which: NDArray[Any]) -> NDArray[np.bool_]:
    return np.take(np.array([bool(test(name)) for name in names], bool), which)


def _cause_of_work(of: Attribution) -> Indices:
    """For a row that occupies a GPU without computing, why. Else -1."""
    found, cause = of.found, np.full(len(of.found), -1)
    to_host, from_host = (
        (found["kind"] == COPY) & _named(found.labels, re.compile(way).search, found["label"])
        for way in ("DtoH", "HtoD")
    )
    cause[to_host | from_host] = PINNED
    cause[(to_host | from_host) & np.isin(found["correlation"], list(found.pageable))] = PAGEABLE
    cause[to_host & (found["nbytes"] < _SMALL_RESULT_BYTES)] = WAIT
    cause[(found["kind"] == KERNEL) & _named(found.labels, re.compile("nccl").match, found["label"])] = COMMUNICATION
    return cause


def devices(of: Attribution) -> list[int]:
    return np.unique(of.found["device"][of.is_work]).tolist()  # type: ignore[no-any-return]


def busy(of: Attribution, device: int) -> tuple[Indices, Indices]:
    """When it ran a kernel, a memset or a copy within GPU memory. A collective's kernel, which waits, is left out."""
    rows = of.found.rows[of.is_work & (of.found["device"] == device) & (_cause_of_work(of) < 0)]
    return union(*(np.clip(rows[edge], of.recorded.start_ns, of.recorded.end_ns) for edge in ("start_ns", "end_ns")))


def _cause_of_calls(of: Attribution, calls: Indices, of_work: Indices) -> Indices:
    rows, labels = of.found.rows[calls], of.found.labels
    cause = np.full(len(of.found), LAUNCH)
    copies = np.flatnonzero((of.call >= 0) & (of_work >= 0) & (of_work != COMMUNICATION))
    cause[of.call[copies]] = np.where(of_work[copies] == PINNED, LAUNCH, of_work[copies])
    cause = cause[calls]
    cause[_named(labels, _ALLOCATING.search, rows["label"])] = ALLOCATION
    waits = np.flatnonzero(_named(labels, re.compile("Synchronize").search, rows["label"]))
    before = latest(rows["thread"], rows["start_ns"], rows["thread"][waits], rows["start_ns"][waits] - 1)
    op = of.op[calls]
    close = rows["start_ns"][waits] - pick(rows["end_ns"], before) < _SAME_REQUEST_NS
    together = np.where(op[waits] >= 0, op[waits] == pick(op, before, -1), close)
    cause[waits] = np.where(together & (pick(cause, before) == PAGEABLE), PAGEABLE, WAIT)
    return cause


def _paid_once(of: Attribution, work: Indices, computes: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Whether the gap before each of `work`, and the one after the last, lies outside the program's loop."""
    rows = of.found.rows[work]
    where = of.site[work] if of.recorded.operators else rows["nbytes"] % 65521
    keys = rows["label"] << 32 | where
    _, firsts, which, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    once = np.zeros(len(work) + 1, bool)
    if 2 * len(firsts) > len(work) + 1 or len(work) < 2:  # there is no loop, so nothing tells start-up from the rest
        return once
    once[firsts] = once[-1] = True
    late = np.unique(which[len(work) // 2 :])
    begins = int(firsts[late[counts[late] > 1]].min(initial=len(work)))
    lengths = (rows["end_ns"] - rows["start_ns"]) * computes
    if 10 * lengths[:begins].sum() < lengths.sum():  # else it is a phase of its own, such as training before evaluation
        once[:begins] = True
    return once


def _with_loaders_line(
    site: Indices, seen: NDArray[np.bool_], batch: Indices, threads: Indices, times: Indices
) -> Indices:
    """While a batch loads, a moment whose stack was not `seen` has the loader's line, and not the next operator's."""
    known = np.flatnonzero(seen)
    before, after = (pick(known, find(threads[known], times[known], threads, times), -1) for find in (latest, earliest))
    nearest = np.where(pick(batch, after, -1) == batch, after, before)
    return np.where((batch >= 0) & ~seen, pick(site, nearest), site)


class _Host:
    """What the launching threads did. A backward thread counts as its caller."""

    def __init__(self, of: Attribution, of_work: Indices) -> None:
        self.of, self.ops = of, of.operators.rows
        self.call_rows = np.flatnonzero(~of.is_work)
        self.calls = of.found.rows[self.call_rows]
        self.call_cause = _cause_of_calls(of, self.call_rows, of_work)
        self.call_site = of.site[self.call_rows]
        self.own = Spans.of(of.recorded.own_work).rows
        tables = (self.calls, self.ops, self.own)
        self.event_ns = np.concatenate([rows[edge] for rows in tables for edge in ("start_ns", "end_ns")])
        self.event_thread = np.concatenate([of.owner(rows["thread"]) for rows in tables for _ in range(2)])

    def around(self, rows: NDArray[Any], threads: Indices, times: Indices) -> Indices:
        return Nesting(self.of.owner(rows["thread"]), rows["start_ns"], rows["end_ns"]).innermost(threads, times)

    def ranges(self, prefix: str) -> NDArray[Any]:
        ranges = self.of.recorded.ranges
        return ranges.rows[_named(ranges.names, re.compile(prefix).match, ranges.rows["name"])]

    def explain(self, threads: Indices, times: Indices) -> tuple[Indices, Indices, Indices]:
        """The cause and the site at each moment, and the length of the silence that it lies in."""
        of, ops, stalls = self.of, self.ops, self.of.operators.stalls
        began = pick(self.event_ns, latest(self.event_thread, self.event_ns, threads, times), of.recorded.start_ns)
        ended = pick(self.event_ns, earliest(self.event_thread, self.event_ns, threads, times + 1), of.recorded.end_ns)
        silent = ended - began > _SILENCE_NS
        cause = np.where(silent, PYTHON, LAUNCH)

        # Between operators, the line is that of the next one, unless a sample knows better.
        tables, sites = (ops, self.calls), np.concatenate([ops["site"], self.call_site])
        starts = np.concatenate([rows["start_ns"] for rows in tables])[sites > 0]
        owners, sites = np.concatenate([of.owner(rows["thread"]) for rows in tables])[sites > 0], sites[sites > 0]
        op = self.around(ops, threads, times)
        site = np.where(op >= 0, pick(ops["site"], op), pick(sites, earliest(owners, starts, threads, times)))
        in_torch = pick(_named(of.operators.texts, re.compile("aten::").match, ops["name"]), op)
        for search, moments in ((latest, times), (earliest, times + 1)):
            sample = search(stalls["thread"], stalls["at_ns"], threads, moments)
            at_ns = pick(stalls["at_ns"], sample, -1)
            site = np.where(silent & ~in_torch & (began < at_ns) & (at_ns < ended), pick(stalls["site"], sample), site)
        cause[pick(_named(of.operators.texts, "aten::_local_scalar_dense".__eq__, ops["name"]), op)] = WAIT

        call = self.around(self.calls, threads, times)
        slow = pick(self.calls["end_ns"] - self.calls["start_ns"], call) > _LOADS_CODE_NS
        in_call = np.where(slow & (pick(self.call_cause, call) == LAUNCH), COMPILATION, pick(self.call_cause, call))
        cause, site = np.where(call >= 0, in_call, cause), np.where(call >= 0, pick(self.call_site, call), site)
        doing = np.array([CAUSES.index(s.doing) if s.doing else -1 for s in of.operators.sites])[site]
        cause = np.where(doing >= 0, doing, cause)
        batch = self.around(self.ranges(r"enumerate\(DataLoader\)"), threads, times)
        site = _with_loaders_line(site, doing == LOADING, batch, threads, times)
        cause[batch >= 0] = LOADING
        tracing = self.around(self.own, threads, times) >= 0
        return np.where(tracing, TRACING, cause), site * ~tracing, (ended - began) * silent


def pieces(of: Attribution, device: int) -> Pieces:
    found, of_work = of.found, _cause_of_work(of)
    work = np.flatnonzero(of.is_work & (found["device"] == device))
    rows, host, (busy_starts, busy_ends) = found.rows[work], _Host(of, of_work), busy(of, device)
    exchanges, span = host.ranges("(gloo|mpi|ucc):"), (of.recorded.start_ns, of.recorded.end_ns)
    cuts = [np.array(span), host.event_ns, of.operators.stalls["at_ns"]]
    cuts += [table[edge] for table in (rows, exchanges, host.ranges("enumerate")) for edge in ("start_ns", "end_ns")]
    edges = np.unique(np.clip(np.concatenate(cuts), *span))
    stretch = np.searchsorted(busy_starts, edges[:-1], "right")
    idle = pick(busy_ends, stretch - 1, span[0]) <= edges[:-1]
    starts, ends, stretch = edges[:-1][idle], edges[1:][idle], stretch[idle]

    following = np.searchsorted(rows["start_ns"], starts, "right")
    nearest = work[np.minimum(following, len(work) - 1)]
    threads = of.owner(of.thread[nearest])
    cause, site, silence_ns = host.explain(threads, starts)
    # Work that was queued before the GPU fell idle did not wait for the host.
    drained_ns = pick(np.maximum.accumulate(rows["end_ns"]), following - 1, span[0])
    queued = (following < len(work)) & (pick(found["end_ns"], of.call[nearest], span[1]) <= drained_ns)
    cause[queued], site[queued] = LATENCY, of.site[nearest][queued]
    exchanging = Nesting(exchanges["thread"] * 0, exchanges["start_ns"], exchanges["end_ns"]).innermost(
        starts * 0, starts
    )
    cause[(exchanging >= 0) & ~np.isin(cause, (LOADING, COMPILATION))] = COMMUNICATION
    moving = work[of_work[work] >= 0]
    mover = pick(
        moving,
        Nesting(moving * 0, found["start_ns"][moving], found["end_ns"][moving]).innermost(starts * 0, starts),
        -1,
    )
    cause, site = np.where(mover >= 0, pick(of_work, mover), cause), np.where(mover >= 0, pick(of.site, mover), site)

    outside_loop = _paid_once(of, work, of_work[work] < 0)
    once = outside_loop[np.where(mover >= 0, np.searchsorted(work, mover), following)]
    # A kernel may be compiled for new shapes under an old name. That is warm-up early on, and a fault later.
    once = np.where((cause == COMPILATION) & outside_loop.any(), 2 * following < len(work), once)
    found_pieces = Pieces(starts, ends, cause, site, once | (cause == IMPORT), stretch)
    return _charged_to_waits(found_pieces, host, threads, silence_ns, rows, busy_starts)


def _charged_to_waits(
    idle: Pieces, host: _Host, threads: Indices, silence_ns: Indices, work: NDArray[Any], busy_starts: Indices
) -> Pieces:
    """A host that had not waited would be ahead by that long. Up to that much of its later delay is the wait's."""
    waits = np.flatnonzero(np.isin(host.call_cause, (WAIT, PAGEABLE)))
    starts, ends = host.calls["start_ns"][waits], host.calls["end_ns"][waits]
    working = union(work["start_ns"], work["end_ns"])
    lead_ns = covered_until(*working, ends) - covered_until(*working, starts)
    last_wait = latest(host.of.owner(host.calls["thread"][waits]), ends, threads, idle.start_ns)
    movable = np.flatnonzero(np.isin(idle.cause, (LAUNCH, PYTHON)) & (last_wait >= 0))
    after = dict(groups(last_wait[movable]))
    charged_ns, charged_to = np.zeros(len(threads), np.int64), np.full(len(threads), -1)
    ahead: dict[int, tuple[int, int]] = {}  # by thread: the lead that is left, and the wait that it comes from
    for wait, (thread, lead) in enumerate(
        zip(host.of.owner(host.calls["thread"][waits]).tolist(), lead_ns.tolist(), strict=True)
    ):
        left, blamed = max(ahead.get(thread, (0, -1)), (lead, wait))
        if wait in after:
            ours = movable[after[wait]]
            # Host code that outlasts the whole lead is a fault of its own.
            lengths = (idle.end_ns[ours] - idle.start_ns[ours]) * (silence_ns[ours] <= left)
            charged_ns[ours], charged_to[ours] = (
                np.clip(left - (np.cumsum(lengths) - lengths), 0, lengths),
                waits[blamed],
            )
            left -= int(charged_ns[ours].sum())
        ahead[thread] = left, blamed
    moved, split_ns = charged_ns > 0, idle.start_ns + charged_ns
    to = charged_to[moved]
    charged = (
        idle.start_ns[moved],
        split_ns[moved],
        host.call_cause[to],
        host.call_site[to],
        idle.once[moved],
        np.searchsorted(busy_starts, host.calls["end_ns"][to], "right"),  # so that a wait counts once
    )
    rest = (column[split_ns < idle.end_ns] for column in idle._replace(start_ns=split_ns))
    return Pieces._make(np.concatenate(both) for both in zip(charged, rest, strict=True))


def gaps(of: Attribution) -> Gaps:
    found = (gap for device in devices(of) for gap in _grouped(pieces(of, device), of, device))
    return Gaps(sorted(found, key=lambda gap: -gap.total_us))


def _grouped(idle: Pieces, of: Attribution, device: int) -> list[Gap]:
    sites, lengths = of.operators.sites, idle.end_ns - idle.start_ns
    members: dict[tuple[int, Place], list[tuple[int, Indices]]] = defaultdict(list)
    for key, ours in groups(idle.cause * len(sites) + idle.site):
        cause, site = divmod(key, len(sites))
        members[cause, sites[site].entry if sites[site].doing else sites[site].place].append((site, ours))
    found = []
    for (cause, place), parts in members.items():
        ours = np.concatenate([part for _, part in parts])
        longest = sites[max(parts, key=lambda part: int(lengths[part[1]].sum()))[0]]
        inside = longest.place if longest.place != place else Place()
        caller = longest.caller if longest.caller not in (place, inside) else Place()
        total_us, once_us = (float(part.sum()) / 1e3 for part in (lengths[ours], lengths[ours] * idle.once[ours]))
        where = place.file, place.line, place.text, device
        found.append(
            Gap(CAUSES[cause], total_us, len(np.unique(idle.stretch[ours])), *where, once_us, str(caller), str(inside))
        )
    return found
