"""Lays a recording out as tracks of properly nested slices, which is what every viewer needs."""

import dataclasses
import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kgauge.cupti.activity_rows import CALL, KERNEL, Activity
from kgauge.timeline.recorded import KINDS, Plot, Recorded, ScopedLaunch

FORMAT_NAME, FORMAT_VERSION = "kgauge-trace", 1


class Slice(NamedTuple):
    start_ns: int  # from the trace's start
    end_ns: int
    name: str
    category: str  # a "mark" is an instant
    args: dict[str, str | int] | None = None
    arrows_out: Sequence[int] = ()
    arrow_in: int = 0


class Track(NamedTuple):
    group: str
    name: str
    slices: list[Slice]  # by start, each after those that hold it


@dataclasses.dataclass(frozen=True)
class Drawing:
    tracks: list[Track]
    plots: list[Plot]
    about: dict[str, str | int]
    notes: list[str]


def text(value: str) -> str:
    """Valid UTF-8, which a lone surrogate is not."""
    return value if value.isascii() else value.encode(errors="backslashreplace").decode()


def lanes(group: str, name: str, slices: Iterable[Slice], *, nest: bool = True) -> list[Track]:
    """A slice that overlaps another without lying inside it goes to a further track."""
    tracks: list[Track] = []
    open_ends: list[list[int]] = []
    for item in sorted(slices, key=lambda item: (item.start_ns, -item.end_ns)):
        for track, ends in zip(tracks, open_ends, strict=True):  # noqa: B007
            while ends and ends[-1] <= item.start_ns:
                ends.pop()
            if not ends or (nest and item.end_ns <= ends[-1]):
                break
        else:
            tracks.append(track := Track(text(group), text(f"{name} ({len(tracks) + 1})" if tracks else name), []))
            open_ends.append(ends := [])
        track.slices.append(item)
        ends.append(item.end_ns)
    return tracks


def draw(recorded: Recorded, max_scopes: int | None) -> Drawing:
    origin = recorded.start_ns
    threads: dict[int, list[Slice]] = defaultdict(list)
    for category, spans in (("zone", recorded.zones), ("kgauge", recorded.own_work)):
        for span in spans:
            if span.start_ns >= origin:
                threads[span.thread].append(
                    Slice(span.start_ns - origin, span.end_ns - origin, text(span.name), category)
                )
    streams, first_arrow = [], 1
    for platform, found in recorded.activity.items():
        streams += _stream_tracks(platform, found, origin, threads, first_arrow)
        first_arrow += len(found)
    tracks = [
        track
        for thread, slices in threads.items()
        for track in lanes("Host", recorded.thread_names.get(thread, f"Thread {thread}"), slices)
    ]
    chosen, sample_note = sample_warps(recorded.launches, max_scopes)
    tracks += streams + _warp_tracks(recorded.launches, chosen, origin)
    plots = [Plot(text(p.name), [(max(at - origin, 0), value) for at, value in p.points]) for p in recorded.plots]
    about: dict[str, str | int] = {"format": FORMAT_NAME, "version": FORMAT_VERSION, "device": recorded.ran_on}
    about |= {"start_monotonic_ns": origin, "clock_error_ns": recorded.clock_error_ns}
    return Drawing(tracks, plots, about, [text(note) for note in (*recorded.notes, *sample_note)])


def _device_name(platform: str, device: int) -> str:
    return "sim (not GPU times)" if platform == "sim" else f"GPU {device}"


def _stream_tracks(
    platform: str, found: Activity, origin: int, threads: dict[int, list[Slice]], first_arrow: int
) -> list[Track]:
    """Also adds the calls to their `threads`."""
    names = ("kind", "device", "stream", "correlation", "graph", "thread", "registers", "shared_bytes", "nbytes")
    times = [np.maximum(found[name] - origin, 0).tolist() for name in ("start_ns", "end_ns")]
    rows = zip(found.names, *times, *(found[name].tolist() for name in (*names, "grid", "block")), strict=True)
    arrows: dict[int, list[int]] = {call: [] for call in found["correlation"][found["kind"] == CALL].tolist()}
    streams: dict[tuple[int, int], list[Slice]] = defaultdict(list)
    graphs: dict[tuple[int, int, int], list[Slice]] = defaultdict(list)
    for arrow, row in enumerate(rows, first_arrow):
        name, start, end, kind, device, stream, call, graph, thread, registers, shared, nbytes, grid, block = row
        if kind == CALL:
            threads[thread].append(Slice(start, end, name, "call", {"correlation": call}, arrows[call]))
            continue
        args: dict[str, str | int] = {"correlation": call, **({"graph": graph} if graph else {})}
        if kind == KERNEL:
            args |= {"grid": "{} x {} x {}".format(*grid), "block": "{} x {} x {}".format(*block)}
            args |= {"shared_bytes": shared, **({"registers": registers} if registers else {})}
        else:
            args["bytes"] = nbytes
        if call in arrows:
            arrows[call].append(arrow)
        streams[device, stream].append(
            item := Slice(start, end, text(name), KINDS[kind], args, (), arrow * (call in arrows))
        )
        if graph:
            graphs[device, graph, call].append(item)
    replays: dict[int, list[Slice]] = defaultdict(list)
    for (device, graph, call), nodes in graphs.items():
        span = nodes[0].start_ns, max(node.end_ns for node in nodes)
        replays[device].append(Slice(*span, f"Graph {graph}", "graph", {"correlation": call, "nodes": len(nodes)}))
    named = [(device, f"Stream {stream}", slices) for (device, stream), slices in sorted(streams.items())]
    named += [(device, "Graph launches", slices) for device, slices in replays.items()]
    return [
        t for device, name, slices in named for t in lanes(_device_name(platform, device), name, slices, nest=False)
    ]


def sample_warps(launches: Sequence[ScopedLaunch], max_scopes: int | None) -> tuple[list[NDArray[np.bool_]], list[str]]:
    """Which warps of each launch to draw. Whole SMs come first, since a missing block would look like an idle SM."""
    warps = [launch.decoded.warps for launch in launches]
    scopes = [np.bincount(launch.decoded.warp, minlength=len(launch.decoded.warps)) for launch in launches]
    total = sum(int(counts.sum()) for counts in scopes)
    # Each warp is a slice too.
    if max_scopes is None or max(total, sum(map(len, warps))) <= max_scopes:
        return [np.ones(len(ours), bool) for ours in warps], []
    sm, weight = np.concatenate([ours["sm"] for ours in warps]), np.concatenate(scopes) + 1
    by_sm = np.bincount(sm, weight)
    used = np.flatnonzero(by_sm)
    count = min(max(int(max_scopes // by_sm.max()), 1), len(used))
    chosen = np.isin(sm, used[np.linspace(0, len(used) - 1, count).astype(int)])
    how = f"those of {count} of the {len(used)} SMs"
    if weight[chosen].sum() > max_scopes:
        keys = np.concatenate([ours["block"].astype(np.int64) + (number << 32) for number, ours in enumerate(warps)])
        block = np.unique(keys[chosen], return_inverse=True)[1]
        stride = -(-int(weight[chosen].sum()) // max(max_scopes, 1))
        chosen[chosen] = block % stride == 0
        how = f"those of one block in {stride:,} on one SM"
    shown = int((weight[chosen] - 1).sum())
    note = f"This file shows a sample of {shown:,} of the {total:,} scopes: {how}. Raise max_scopes for more."
    return np.split(chosen, np.cumsum([len(ours) for ours in warps])[:-1]), [note]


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


def _warp_tracks(launches: Sequence[ScopedLaunch], chosen: Sequence[NDArray[np.bool_]], origin: int) -> list[Track]:
    """Blocks that follow each other on an SM share a slot, so there are as many tracks as resident warps."""
    sms: dict[tuple[str, int], list[_Block]] = defaultdict(list)
    for launch, ours in zip(launches, chosen, strict=True):
        for sm, block in _blocks(launch, ours, origin) if ours.any() else ():
            sms[_device_name(launch.platform, launch.device), sm].append(block)
    tracks = []
    for (device, sm), blocks in sorted(sms.items()):
        free_at: list[tuple[int, int]] = []
        slots: dict[tuple[int, int], list[Slice]] = defaultdict(list)
        for block in sorted(blocks, key=lambda block: block.start_ns):
            slot = heapq.heappop(free_at)[1] if free_at and free_at[0][0] <= block.start_ns else len(free_at)
            heapq.heappush(free_at, (block.end_ns, slot))
            for warp, slices in block.warps.items():
                slots[slot, warp] += slices
        for (slot, warp), slices in sorted(slots.items()):
            tracks += lanes(f"{device} SM {sm}", f"SM {sm} slot {slot} warp {warp}", slices)
    return tracks
