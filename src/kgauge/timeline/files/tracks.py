"""Lays a recording out as tracks of properly nested slices, which is what every viewer needs. It is all lazy."""

import dataclasses
import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kgauge.cupti.activity_rows import CALL, KERNEL
from kgauge.cupti.kernel_names import short_names
from kgauge.timeline.analysis import sampled
from kgauge.timeline.analysis.attribution import Attribution, shapes_text
from kgauge.timeline.analysis.intervals import Indices, groups
from kgauge.timeline.recorded import KINDS, Operators, Recorded, ScopedLaunch, Spans

FORMAT_NAME, FORMAT_VERSION = "kgauge-trace", 2
_CHUNK, _NAME_WIDTH = 4096, 100
Arguments = dict[str, str | int]


class Slice(NamedTuple):
    start_ns: int  # from the trace's start
    end_ns: int
    name: str
    category: str  # a "mark" is an instant
    args: Arguments | None = None
    arrows_out: Sequence[int] = ()
    arrow_in: int = 0


class Track(NamedTuple):
    name: str
    slices: Iterable[Slice]  # by start, each after those that hold it
    nest: bool = True
    group: str = ""  # for a warp's track, its SM


class Curve(NamedTuple):
    name: str
    points: Iterable[tuple[int, float]]


@dataclasses.dataclass(frozen=True)
class Drawing:
    about: Arguments
    notes: list[str]
    tracks: Iterable[Track]  # the host's threads, and then the streams
    plots: Iterable[Curve]
    warps: Iterable[Track]


def text(value: str) -> str:
    """Valid UTF-8, which a lone surrogate is not."""
    return value if value.isascii() else value.encode(errors="backslashreplace").decode()


def lanes(track: Track) -> Iterator[tuple[int, Slice]]:
    """Each slice with its lane. One that overlaps another without lying inside it goes to a further lane."""
    open_ends: list[list[int]] = []
    for item in track.slices:
        for lane, ends in enumerate(open_ends):  # noqa: B007
            while ends and ends[-1] <= item.start_ns:
                ends.pop()
            if not ends or (track.nest and item.end_ns <= ends[-1]):
                break
        else:
            lane = len(open_ends)
            open_ends.append(ends := [])
        ends.append(item.end_ns)
        yield lane, item


def lane_name(track: Track, lane: int) -> str:
    return text(f"{track.name} ({lane + 1})" if lane else track.name)


def _in_order(item: Slice) -> tuple[int, int]:
    return item.start_ns, -item.end_ns


def _chunks(rows: NDArray[Any], members: Indices, origin: int) -> Iterator[tuple[Indices, list[int], list[int]]]:
    """Some of `members` at a time, in the order of a track, with their starts and ends."""
    members = members[np.lexsort((-rows["end_ns"][members], rows["start_ns"][members]))]
    for at in range(0, len(members), _CHUNK):
        part = members[at : at + _CHUNK]
        starts, ends = (np.maximum(rows[edge][part] - origin, 0).tolist() for edge in ("start_ns", "end_ns"))
        yield part, starts, ends


def draw(recorded: Recorded, notes: Sequence[str] = ()) -> Drawing:
    about: Arguments = {"format": FORMAT_NAME, "version": FORMAT_VERSION, "device": recorded.ran_on}
    about |= {"start_monotonic_ns": recorded.start_ns, "clock_error_ns": recorded.clock_error_ns}
    about |= {} if recorded.rank is None else {"rank": recorded.rank}
    warps = _warp_tracks(recorded.launches, recorded.start_ns)
    return Drawing(
        about, [text(note) for note in (*recorded.notes, *notes)], _tracks(recorded), _plots(recorded), warps
    )


def _tracks(recorded: Recorded) -> Iterator[Track]:
    origin, threads = recorded.start_ns, defaultdict[int, list[Iterator[Slice]]](list)
    own = Spans.of(span for span in recorded.own_work if span.start_ns >= origin)
    for category, spans in (("zone", recorded.zones), ("range", recorded.ranges), ("kgauge", own)):
        for thread, members in groups(spans.rows["thread"]):
            threads[thread].append(_span_slices(spans, members, origin, category))
    if (operators := recorded.operators) is not None:
        for thread, members in groups(operators.rows["thread"]):
            threads[thread].append(_operator_slices(operators, members, origin))
    streams: list[Track] = []
    first_arrow = 1
    for platform in recorded.activity:
        drawn = _DrawnActivity(Attribution(recorded, platform), first_arrow)
        calls = np.flatnonzero(drawn.found["kind"] == CALL)
        for thread, members in groups(drawn.found["thread"][calls]):
            threads[thread].append(drawn.calls(calls[members]))
        streams += drawn.streams()
        first_arrow += len(drawn.found)
    for thread in sorted(threads):
        name = recorded.thread_names.get(thread, f"Thread {thread}")
        yield Track(name, heapq.merge(*threads[thread], key=_in_order))
    yield from streams


def _span_slices(spans: Spans, members: Indices, origin: int, category: str) -> Iterator[Slice]:
    for part, starts, ends in _chunks(spans.rows, members, origin):
        for start, end, name in zip(starts, ends, spans.rows["name"][part].tolist(), strict=True):
            yield Slice(start, end, text(spans.names[name]), category)


def _origin(operators: Operators, site: int, inputs: int) -> Arguments:
    place, module = operators.sites[site][:2]
    found = {"shapes": shapes_text(operators.texts[inputs]), "module": module, "line": str(place)}
    return {name: text(value) for name, value in found.items() if value}


def _operator_slices(operators: Operators, members: Indices, origin: int) -> Iterator[Slice]:
    for part, starts, ends in _chunks(operators.rows, members, origin):
        columns = (operators.rows[column][part].tolist() for column in ("name", "site", "inputs"))
        for start, end, name, site, inputs in zip(starts, ends, *columns, strict=True):
            yield Slice(start, end, text(operators.texts[name]), "op", _origin(operators, site, inputs))


def _device_name(platform: str, device: int) -> str:
    return "sim (not GPU times)" if platform == "sim" else f"GPU {device}"


class _DrawnActivity:
    """A row's arrow is its number."""

    def __init__(self, of: Attribution, first_arrow: int) -> None:
        self.of, self.found, self._first_arrow = of, of.found, first_arrow
        names = zip(of.found.labels, short_names(of.found.labels, _NAME_WIDTH), strict=True)
        self._names = [text(short if len(whole) > _NAME_WIDTH else whole) for whole, short in names]

    def calls(self, members: Indices) -> Iterator[Slice]:
        queued = np.flatnonzero(self.of.is_work)
        queued = queued[np.argsort(self.of.call[queued], kind="stable")]
        callers = self.of.call[queued]
        for part, starts, ends in _chunks(self.found.rows, members, self.of.recorded.start_ns):
            bounds = (np.searchsorted(callers, part, side).tolist() for side in ("left", "right"))
            columns = (self.found[column][part].tolist() for column in ("label", "correlation"))
            for start, end, label, call, low, high in zip(starts, ends, *columns, *bounds, strict=True):
                arrows = (queued[low:high] + self._first_arrow).tolist()
                yield Slice(start, end, self._names[label], "call", {"correlation": call}, arrows)

    def streams(self) -> Iterator[Track]:
        work = np.flatnonzero(self.of.is_work)
        for device, on_device in groups(self.found["device"][work]):
            ours, name = work[on_device], _device_name(self.of.platform, device)
            for stream, members in groups(self.found["stream"][ours]):
                yield Track(f"{name} stream {stream}", self._work(ours[members]), nest=False)
            if len(nodes := ours[self.found["graph"][ours] > 0]):
                yield Track(f"{name} graph launches", self._replays(self.found.rows[nodes]), nest=False)

    def _work(self, members: Indices) -> Iterator[Slice]:
        of, ops = self.of, self.of.operators.rows
        names = ("label", "kind", "correlation", "graph", "registers", "shared_bytes", "nbytes", "grid", "block")
        for part, starts, ends in _chunks(self.found.rows, members, of.recorded.start_ns):
            arrows = (part + self._first_arrow) * (of.call[part] >= 0)
            columns = (*(self.found[name][part] for name in names), arrows, of.op[part], of.site[part])
            for start, end, *row in zip(starts, ends, *(column.tolist() for column in columns), strict=True):
                label, kind, call, graph, registers, shared, nbytes, grid, block, arrow, op, site = row
                args: Arguments = {"op": text(of.operators.texts[ops["name"][op]])} if op >= 0 else {}
                args |= _origin(of.operators, site, ops["inputs"][op] if op >= 0 else 0)
                args |= {"correlation": call, **({"graph": graph} if graph else {})}
                if kind == KERNEL:
                    args |= {"grid": "{} x {} x {}".format(*grid), "block": "{} x {} x {}".format(*block)}
                    args |= {"shared_bytes": shared, **({"registers": registers} if registers else {})}
                else:
                    args["bytes"] = nbytes
                yield Slice(start, end, self._names[label], KINDS[kind], args, (), arrow)

    def _replays(self, nodes: NDArray[Any]) -> Iterator[Slice]:
        origin, replays = self.of.recorded.start_ns, []
        for call, members in groups(nodes["correlation"]):
            span = max(int(nodes["start_ns"][members].min()) - origin, 0), int(nodes["end_ns"][members].max()) - origin
            name = f"Graph {nodes['graph'][members[0]]}"
            replays.append(Slice(*span, name, "graph", {"correlation": call, "nodes": len(members)}))
        yield from sorted(replays, key=_in_order)


def _plots(recorded: Recorded) -> Iterator[Curve]:
    origin, samples = recorded.start_ns, recorded.samples
    for plot in recorded.plots:
        yield Curve(text(plot.name), ((max(at - origin, 0), value) for at, value in plot.points))
    starts, ends = np.maximum(samples.times_ns.T - origin, 0)
    # After the last sample, and before a hole, a plot drops to zero.
    last = np.r_[starts[1:] - ends[:-1] > (ends - starts)[:-1], True][: len(starts)]
    times = np.insert(starts, np.flatnonzero(last) + 1, ends[last])
    for metric, column in zip(samples.metrics, samples.values.T, strict=False):
        values = np.insert(column.round(1), np.flatnonzero(last) + 1, 0.0)
        # Tracy joins the points with lines, so a level stretch keeps both of its ends.
        changes = np.r_[True, np.diff(values) != 0] | np.r_[np.diff(values) != 0, True]
        yield Curve(
            sampled.LABELS.get(metric, metric), zip(times[changes].tolist(), values[changes].tolist(), strict=True)
        )


class _Block(NamedTuple):
    start_ns: int
    end_ns: int
    warps: dict[int, list[Slice]]


def _blocks(launch: ScopedLaunch, chosen: NDArray[np.bool_], origin: int) -> Iterator[tuple[int, _Block]]:
    d = launch.decoded
    wanted = np.flatnonzero(chosen[d.warp])
    exact = launch.start_ns(origin)[wanted]
    starts, ends = (np.rint(np.maximum(t, 0)).astype(np.int64).tolist() for t in (exact, exact + d.duration_ns[wanted]))
    labels = {
        s: (text(d.name(s)), "mark" if launch.is_mark(s) else "scope") for s in np.unique(d.scope[wanted]).tolist()
    }
    by_warp: dict[int, list[Slice]] = defaultdict(list)
    for warp, scope, start, end in zip(d.warp[wanted].tolist(), d.scope[wanted].tolist(), starts, ends, strict=True):
        by_warp[warp].append(Slice(start, end, *labels[scope]))
    blocks: dict[tuple[int, int], dict[int, list[Slice]]] = defaultdict(dict)
    for index in np.flatnonzero(chosen).tolist():
        header: Any = d.warps[index]
        inside, role = by_warp[index], launch.role_name(int(header["role"]))
        start = max(int(launch.entry_ns[index]) - origin, 0)
        end = max(int(launch.exit_ns[index]) - origin, start, *(item.end_ns for item in inside))
        title = text(f"{launch.kernel} block {header['block']}" + (f": {role}" if role else ""))
        lost = int(header["count"]) - int(header["room"])
        life = Slice(start, end, title, "warp", {"lost_records": lost} if lost > 0 else None)
        blocks[int(header["sm"]), int(header["block"])][int(header["warp"])] = [life, *inside]
    for (sm, _), warps in blocks.items():
        lives = [slices[0] for slices in warps.values()]
        yield sm, _Block(min(life.start_ns for life in lives), max(life.end_ns for life in lives), warps)


def _warp_tracks(launches: Sequence[ScopedLaunch], origin: int) -> Iterator[Track]:
    """Blocks that follow each other on an SM share a slot, so there are as many tracks as resident warps."""
    sms: dict[tuple[str, int], list[ScopedLaunch]] = defaultdict(list)
    for launch in launches:
        for sm in np.unique(launch.decoded.warps["sm"]).tolist():
            sms[_device_name(launch.platform, launch.device), sm].append(launch)
    for device, sm in sorted(sms):
        blocks = (b for launch in sms[device, sm] for _, b in _blocks(launch, launch.decoded.warps["sm"] == sm, origin))
        free_at: list[tuple[int, int]] = []
        slots: dict[tuple[int, int], list[Slice]] = defaultdict(list)
        for block in sorted(blocks, key=lambda block: block.start_ns):
            slot = heapq.heappop(free_at)[1] if free_at and free_at[0][0] <= block.start_ns else len(free_at)
            heapq.heappush(free_at, (block.end_ns, slot))
            for warp, slices in block.warps.items():
                slots[slot, warp] += slices
        for (slot, warp), slices in sorted(slots.items()):
            yield Track(f"SM {sm} slot {slot} warp {warp}", sorted(slices, key=_in_order), group=f"{device} SM {sm}")
