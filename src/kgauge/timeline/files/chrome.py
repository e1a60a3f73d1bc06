"""A drawing as Chrome's JSON. Tracy's importer reads it too, if ids are integers and no value is null."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec

from kgauge.timeline.files.tracks import Drawing, Slice, Track, lane_name, lanes

Event = dict[str, Any]
RECORDING_KEY = "kgaugeRecording"
_ROOT, _CHUNK = 1, 4096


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
    """A process is the only kind of group, and Perfetto opens one only if it is alone. So all tracks share one."""
    numbers = itertools.count(_ROOT + 1)

    def facts(kind: str, name: str, place: Event) -> Iterator[Event]:
        order = place["tid" if kind == "thread" else "pid"]
        for fact, args in (("name", {"name": name}), ("sort_index", {"sort_index": order})):
            yield {"name": f"{kind}_{fact}", "ph": "M", "ts": 0, **place, "args": args}

    def track_events(track: Track) -> Iterator[Event]:
        places: list[Event] = []
        for lane, item in lanes(track):
            if lane == len(places):
                places.append({"pid": _ROOT, "tid": next(numbers)})
                yield from facts("thread", lane_name(track, lane), places[lane])
            yield from _slice_events(item, places[lane])

    root = {"pid": _ROOT, "tid": _ROOT}
    yield from facts("process", str(drawing.about["device"]), root)
    for track in drawing.tracks:
        yield from track_events(track)
    for plot in drawing.plots:
        for at_ns, value in plot.points:
            yield {"name": plot.name, "ph": "C", "ts": microseconds(at_ns), **root, "args": {plot.name: value}}
    yield from track_events(Track("Notes", [Slice(0, 0, note, "mark") for note in drawing.notes]))
    for track in drawing.warps:
        yield from track_events(track)


def write(file: BinaryIO, drawing: Drawing, recording: bytes) -> None:
    encode, events = msgspec.json.encode, _events(drawing)
    file.write(encode({"otherData": {**drawing.about, "notes": drawing.notes}, "displayTimeUnit": "ns"})[:-1])
    before = b',"traceEvents":['
    while some := list(itertools.islice(events, _CHUNK)):
        file.write(before + encode(some)[1:-1])
        before = b",\n"
    file.write(b'],\n"%s":' % RECORDING_KEY.encode())
    file.write(encode(recording))
    file.write(b"}\n")
