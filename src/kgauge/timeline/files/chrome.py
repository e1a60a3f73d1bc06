"""A drawing as Chrome's JSON. Tracy's importer reads it too, if ids are integers and no value is null."""

import json
import math
from collections.abc import Iterator
from typing import Any

from kgauge.timeline.files.tracks import Drawing, Slice

Event = dict[str, Any]


def microseconds(ns: int) -> float:
    """Tracy truncates a thousand times this. A nanosecond lost there would move a slice out of its parent."""
    value = ns / 1e3
    return value if int(value * 1e3) >= ns else math.nextafter(value, math.inf)


def _slice_events(item: Slice, place: Event) -> Iterator[Event]:
    at = {"ts": microseconds(item.start_ns), **place}
    shape = {"ph": "X", "dur": microseconds(item.end_ns - item.start_ns)}
    event = {
        "name": item.name,
        "cat": item.category,
        **({"ph": "i", "s": "t"} if item.category == "mark" else shape),
        **at,
    }
    yield event | {"args": item.args} if item.args else event
    for arrow in item.arrows_out:
        yield {"name": "launch", "cat": "arrow", "ph": "s", "id": arrow, **at}
    if item.arrow_in:
        yield {"name": "launch", "cat": "arrow", "ph": "f", "bp": "e", "id": item.arrow_in, **at}


def _events(drawing: Drawing) -> Iterator[Event]:
    groups: dict[str, int] = {}
    last_tid = 0

    def named(group: str, track: str) -> tuple[Event, list[Event]]:
        nonlocal last_tid
        is_new, last_tid = group not in groups, last_tid + 1
        place = {"pid": groups.setdefault(group, len(groups) + 1), "tid": last_tid}
        facts: dict[str, Event] = {"thread_name": {"name": track}, "thread_sort_index": {"sort_index": last_tid}}
        if is_new:
            facts |= {"process_name": {"name": group}, "process_sort_index": {"sort_index": place["pid"]}}
        return place, [{"name": name, "ph": "M", "ts": 0, **place, "args": args} for name, args in facts.items()]

    for track in drawing.tracks:
        place, names = named(track.group, track.name)
        yield from names
        for item in track.slices:
            yield from _slice_events(item, place)
    if drawing.plots:
        place, names = named("Counters", "Counters")
        yield from names
        for plot in drawing.plots:
            for at_ns, value in plot.points:
                yield {"name": plot.name, "ph": "C", "ts": microseconds(at_ns), **place, "args": {plot.name: value}}
    if drawing.notes:
        place, names = named("About this trace", "Notes")
        yield from names
        for note in drawing.notes:
            yield from _slice_events(Slice(0, 0, note, "mark"), place)


def encode(drawing: Drawing) -> bytes:
    document = {
        "otherData": {**drawing.about, "notes": drawing.notes},
        "displayTimeUnit": "ns",
        "traceEvents": list(_events(drawing)),
    }
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
