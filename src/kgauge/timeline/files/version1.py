"""Reads the files of format version 1, which hold only what viewers draw."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from kgauge.counters.live.placement import LiveRange
from kgauge.counters.metrics.overview import MEANINGS, label
from kgauge.cupti.activity_rows import CALL, ROW, Activity
from kgauge.timeline.analysis.intervals import Nesting
from kgauge.timeline.files.tracks import Slice
from kgauge.timeline.recorded import KINDS, Plot, Recorded, ScopedLaunch, Spans
from kgauge.timeline.scopes.decoding import Decoded
from kgauge.timeline.scopes.layout import MARK, MAX_NAMES, ROLE, SCOPE, SEGMENT, BufferLayout
from kgauge.timeline.zones import Span

Tracks = list[tuple[str, str, list[Slice]]]  # each one's group, name and slices
Plots = dict[str, list[tuple[int, float]]]
_LANE = re.compile(r" \(\d+\)$")
_WARP_TRACK, _LIFE = re.compile(r"SM (\d+) slot \d+ warp (\d+)"), re.compile(r"(.*?) block (\d+)(?:: (.*))?", re.DOTALL)
_SOME_BLOCKS = re.compile("This file shows a sample|only one block in|its last blocks are missing")


class _Event(msgspec.Struct):
    name: str
    ph: str
    ts: float
    pid: int
    tid: int
    dur: float = 0.0
    cat: str = ""
    args: dict[str, Any] = {}


def from_chrome(about: dict[str, Any], events: msgspec.Raw) -> Recorded:
    names: dict[tuple[str, int], str] = {}
    slices: dict[tuple[int, int], list[Slice]] = defaultdict(list)
    plots: Plots = defaultdict(list)
    for e in msgspec.json.decode(events, type=list[_Event]):
        start_ns = round(e.ts * 1e3)
        if e.ph == "M" and "name" in e.args:
            names[e.name, e.pid if e.name == "process_name" else e.tid] = str(e.args["name"])
        elif e.ph in ("X", "i"):
            slices[e.pid, e.tid].append(Slice(start_ns, start_ns + round(e.dur * 1e3), e.name, e.cat, e.args))
        elif e.ph == "C":
            plots[e.name].append((start_ns, float(e.args[e.name])))
    tracks = [(names["process_name", pid], names["thread_name", tid], ours) for (pid, tid), ours in slices.items()]
    return _recorded(about, [str(note) for note in about.get("notes", ())], tracks, plots)


def from_perfetto(about: dict[str, Any], packets: Iterable[Any]) -> Recorded:
    from kgauge.timeline.files.perfetto import annotations

    names, parents = {0: ""}, dict[int, int]()
    slices: dict[int, list[Slice]] = defaultdict(list)
    begun: dict[int, list[int]] = defaultdict(list)
    plots: Plots = defaultdict(list)
    for packet in packets:
        event, at_ns = packet.track_event, packet.timestamp
        if bytes in (type(event.name), type(packet.track_descriptor.name)):  # protobuf's answer to bad UTF-8
            raise ValueError("a name is not text")
        if packet.HasField("track_descriptor"):
            track = packet.track_descriptor
            names[track.uuid], parents[track.uuid] = track.name, track.parent_uuid
        elif event.type == event.TYPE_COUNTER:
            plots[names[event.track_uuid]].append((at_ns, event.double_counter_value))
        elif event.type == event.TYPE_SLICE_END:
            ours, index = slices[event.track_uuid], begun[event.track_uuid].pop()
            ours[index] = ours[index]._replace(end_ns=at_ns)
        else:
            begun[event.track_uuid] += [len(slices[event.track_uuid])] * (event.type == event.TYPE_SLICE_BEGIN)
            slices[event.track_uuid].append(Slice(at_ns, at_ns, event.name, event.categories[0], annotations(event)))
    if any(begun.values()):
        raise ValueError("it is cut short")
    tracks = [(names[parents[uuid]], names[uuid], ours) for uuid, ours in slices.items()]
    notes = [item.name for group, _, ours in tracks if not group for item in ours if not item.args]
    return _recorded(about, notes, tracks, plots)


def _device(group: str) -> tuple[str, int]:
    return ("sim", 0) if group.startswith("sim") else ("cuda", int(group.split()[1]))


def _recorded(about: dict[str, Any], notes: list[str], tracks: Tracks, plots: Plots) -> Recorded:
    origin = int(about["start_monotonic_ns"])
    end_ns = origin + max((item.end_ns for _, _, ours in tracks for item in ours), default=0)
    recorded = Recorded(origin, end_ns, str(about["device"]), notes=notes, clock_error_ns=int(about["clock_error_ns"]))
    zones, thread = [], 0
    rows: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
    labels: dict[str, int] = {}
    for group, name, slices in tracks:
        if group == "Host" and not (thread and _LANE.sub("", name) == recorded.thread_names[thread] != name):
            thread += 1
            recorded.thread_names[thread] = name
        for item in slices:
            times, args = (origin + item.start_ns, origin + item.end_ns), dict[str, Any](item.args or {})
            if item.category == "zone":
                zones.append(Span(item.name, thread, *times))
            elif item.category == "kgauge":
                recorded.own_work.append(Span(item.name, thread, *times))
            elif item.category in KINDS:
                kind, number = KINDS.index(item.category), labels.setdefault(item.name, len(labels))
                platform, device = ("sim" if item.name == "launch" else "cuda", 0) if kind == CALL else _device(group)
                place = device, 0 if kind == CALL else int(name.split()[1]), args["correlation"], args.get("graph", 0)
                needs = args.get("registers", 0), args.get("shared_bytes", 0)
                shape = ([int(n) for n in args.get(what, "0 x 0 x 0").split("x")] for what in ("grid", "block"))
                row = *times, number, args.get("bytes", 0), kind, *place, thread * (kind == CALL), *needs, *shape
                rows[platform].append(row)
    recorded.zones = Spans.of(zones)
    for platform, ours in rows.items():
        table = np.array(ours, ROW)
        recorded.activity[platform] = Activity(table[np.argsort(table["start_ns"], kind="stable")], tuple(labels))
    recorded.plots = [Plot(name, [(origin + at, value) for at, value in points]) for name, points in plots.items()]
    recorded.counter_ranges = _counter_ranges(recorded, tracks)
    recorded.launches = _launches(tracks, origin, whole=not any(map(_SOME_BLOCKS.search, notes)))
    return recorded


def _counter_ranges(recorded: Recorded, tracks: Tracks) -> list[LiveRange]:
    """A plot rises at the start of each range, and drops to zero at its end."""
    metrics = {label(metric): metric for metric in MEANINGS}
    values: dict[tuple[int, int], dict[str, float]] = defaultdict(dict)
    for plot in recorded.plots:
        for (start_ns, value), (end_ns, _) in zip(plot.points[::2], plot.points[1::2], strict=False):
            values[start_ns, end_ns][metrics.get(plot.name, plot.name)] = value
    slices = [item for _, _, ours in tracks for item in ours]
    kernels = {recorded.start_ns + item.start_ns: item.name for item in slices if item.category == "kernel"}
    zones, ranges = recorded.zones.rows, []
    for (start_ns, end_ns), found in sorted(values.items()):
        if start_ns in kernels:
            name, kind = kernels[start_ns], "kernel"
        elif (shared := np.minimum(zones["end_ns"], end_ns) - np.maximum(zones["start_ns"], start_ns)).max(
            initial=0
        ) > 0:
            name, kind = recorded.zones.names[zones["name"][shared.argmax()]], "zone"
        else:
            name, kind = "graph launch", "graph"
        ranges.append(LiveRange(name, kind, start_ns, end_ns, found))
    return ranges


def _launches(tracks: Tracks, origin: int, *, whole: bool) -> list[ScopedLaunch]:
    """The file does not number launches. A warp of a block that is seen again belongs to the kernel's next one."""
    slots: dict[tuple[str, str, int, int], list[Slice]] = defaultdict(list)
    for group, name, slices in tracks:
        if " SM " in group and (found := _WARP_TRACK.match(name)):
            slots[group, found[0], int(found[1]), int(found[2])] += slices
    warps: list[tuple[Slice, list[Slice], str, int, int]] = []
    for (group, _, sm, warp), slices in slots.items():
        for item in sorted(slices, key=lambda item: (item.start_ns, item.category != "warp", -item.end_ns)):
            if item.category == "warp":
                warps.append((item, [], group, sm, warp))
            else:
                warps[-1][1].append(item)
    seen: Counter[tuple[Any, ...]] = Counter()
    launches: dict[tuple[Any, ...], list[tuple[Slice, list[Slice], int, int, int, str]]] = defaultdict(list)
    for life, inside, group, sm, warp in sorted(warps, key=lambda found: found[0].start_ns):
        if (title := _LIFE.fullmatch(life.name)) is None:
            raise ValueError(f"a warp is called {life.name!r:.60}")
        kernel, block = (title[1], *_device(group)), int(title[2])
        seen[kernel, block, warp] += 1
        launches[*kernel, seen[kernel, block, warp]].append((life, inside, sm, block, warp, title[3] or ""))
    return [_launch(key[:3], sorted(ours, key=lambda w: w[3:5]), origin, whole) for key, ours in launches.items()]


def _launch(kernel: tuple[Any, ...], warps: list[Any], origin: int, whole: bool) -> ScopedLaunch:
    ids: dict[str, int] = {}
    headers, scopes = np.zeros(len(warps), SEGMENT), []
    for index, (life, inside, sm, block, warp, role) in enumerate(warps):
        fields = {"entry_ns": life.start_ns, "exit_ns": life.end_ns, "sm": sm, "block": block, "warp": warp}
        fields["role"] = ids.setdefault(ROLE + role, len(ids)) + 1 if role else 0
        fields["count"] = (life.args or {}).get("lost_records", 0)
        for field, value in fields.items():
            headers[field][index] = value
        for item in inside:
            number = ids.setdefault((MARK if item.category == "mark" else SCOPE) + item.name, len(ids))
            scopes.append((index, number, item.start_ns - life.start_ns, item.end_ns - item.start_ns))
    if len(ids) > MAX_NAMES:
        raise ValueError(f"a kernel has more than {MAX_NAMES} names")
    headers["blocks"] = blocks = int(headers["block"].max()) + 1
    index_of, scope, offset, ticks = np.array(scopes, np.int64).reshape(-1, 4).T
    nesting, depth = Nesting(index_of, offset, offset + ticks), np.zeros(len(scope), np.int16)
    for inner, _ in nesting.outwards(nesting.parent):
        depth[inner] += 1
    layout, names = BufferLayout(True, 0, blocks * whole, 1, 0), {number: name for name, number in ids.items()}
    columns = index_of.astype(np.int32), scope.astype(np.uint8), depth, offset, ticks
    decoded = Decoded(layout, names, headers, np.ones(len(warps)), *columns, int(headers["count"].sum()), 0, 0)
    name, platform, device = kernel
    return ScopedLaunch(name, platform, device, decoded, origin + headers["entry_ns"], origin + headers["exit_ns"])
