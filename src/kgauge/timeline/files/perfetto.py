"""A drawing as a native Perfetto trace."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from google.protobuf import wrappers_pb2
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as messages

from kgauge.timeline.files.tracks import Drawing, Slice, Track, lane_name, lanes

RECORDING_FIELD = 4096  # of a packet. Perfetto skips a field that it does not know
_EVENT = messages.TrackEvent
_PACKET_TAG, _SEQUENCE, _CHUNK_PACKETS, _CHUNK_BYTES = 0x0A, 1, 8192, 1 << 20
_RECORDING_TAG = b"\x82\x80\x02"  # that field's number and "length follows", as a varint


class _Writer:
    """Traces that follow each other in a file are one trace, so it writes a small one whenever that is full."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._trace, self._last_uuid = file, messages.Trace(), 0

    def flush(self) -> None:
        self._file.write(self._trace.SerializeToString())
        self._trace = messages.Trace()

    def packet(self) -> Any:
        if len(self._trace.packet) >= _CHUNK_PACKETS:
            self.flush()
        return self._trace.packet.add(trusted_packet_sequence_id=_SEQUENCE)

    def track(self, parent: int, name: str) -> Any:
        self._last_uuid += 1
        descriptor = self.packet().track_descriptor
        descriptor.uuid = descriptor.sibling_order_rank = self._last_uuid
        descriptor.name = name
        # Tracks of one name, such as those of two threads, would be drawn as one.
        descriptor.sibling_merge_behavior = messages.TrackDescriptor.SIBLING_MERGE_BEHAVIOR_NONE
        if parent:
            descriptor.parent_uuid = parent
        return descriptor

    def group(self, parent: int, name: str) -> int:
        descriptor = self.track(parent, name)
        descriptor.child_ordering = messages.TrackDescriptor.EXPLICIT
        return int(descriptor.uuid)

    def event(self, uuid: int, at_ns: int, kind: int) -> Any:
        packet = self.packet()
        packet.timestamp, event = at_ns, packet.track_event
        event.type, event.track_uuid = kind, uuid
        return event

    def slices(self, parent: int, track: Track) -> None:
        known: list[tuple[int, list[int]]] = []  # each lane's uuid, and the ends of its open slices
        for lane, item in lanes(track):
            if lane == len(known):
                known.append((self.track(parent, lane_name(track, lane)).uuid, []))
            uuid, open_ends = known[lane]
            while open_ends and open_ends[-1] <= item.start_ns:
                self.event(uuid, open_ends.pop(), _EVENT.TYPE_SLICE_END)
            instant = item.category == "mark"
            event = self.event(uuid, item.start_ns, _EVENT.TYPE_INSTANT if instant else _EVENT.TYPE_SLICE_BEGIN)
            event.name = item.name
            event.categories.append(item.category)
            if item.args:
                _annotate(event, item.args)
            if item.arrows_out:
                event.flow_ids.extend(item.arrows_out)
            if item.arrow_in:
                event.terminating_flow_ids.append(item.arrow_in)
            if not instant:
                open_ends.append(item.end_ns)
        for uuid, open_ends in known:
            for end_ns in reversed(open_ends):
                self.event(uuid, end_ns, _EVENT.TYPE_SLICE_END)


def _annotate(event: Any, args: Mapping[str, str | int]) -> None:
    for name, value in args.items():
        event.debug_annotations.add(name=name, **{"string_value" if isinstance(value, str) else "int_value": value})


def write(file: BinaryIO, drawing: Drawing, recording: bytes) -> None:
    writer = _Writer(file)
    root = writer.group(0, str(drawing.about["device"]))
    about = [Slice(0, 0, "kgauge", "mark", drawing.about), *(Slice(0, 0, note, "mark") for note in drawing.notes)]
    writer.slices(root, Track("About this trace", about))
    for at in range(0, len(recording), _CHUNK_BYTES):
        field = wrappers_pb2.BytesValue(value=recording[at : at + _CHUNK_BYTES]).SerializeToString()
        writer.packet().MergeFromString(_RECORDING_TAG + field[1:])
        writer.flush()
    for track in drawing.tracks:
        writer.slices(root, track)
    for plot in drawing.plots:
        descriptor = writer.track(root, plot.name)
        descriptor.counter.SetInParent()
        uuid = descriptor.uuid
        for at_ns, value in plot.points:
            writer.event(uuid, at_ns, _EVENT.TYPE_COUNTER).double_counter_value = value
    groups: dict[str, int] = {}
    for track in drawing.warps:
        for parent, name in ((None, "SMs"), ("SMs", track.group)):
            if name not in groups:
                groups[name] = writer.group(root if parent is None else groups[parent], name)
        writer.slices(groups[track.group], track)
    writer.packet().MergeFromString(_RECORDING_TAG + b"\0")  # an empty part ends the file
    writer.flush()


def packets(data: memoryview) -> Iterator[Any]:
    """One at a time, so that reading the start of a huge file is quick."""
    at = 0
    while at < len(data):
        if data[at] != _PACKET_TAG:
            raise ValueError(
                "it is neither JSON nor a Perfetto trace" if not at else f"no packet starts at byte {at:,}"
            )
        size, shift = 0, 0
        while shift < 64 and (at := at + 1) < len(data):
            size, shift = size | (data[at] & 0x7F) << shift, shift + 7
            if data[at] < 0x80:
                break
        if (end := at + 1 + size) > len(data):
            raise ValueError("it is cut short")
        try:
            yield messages.TracePacket.FromString(bytes(data[at + 1 : end]))
        except DecodeError as error:
            raise ValueError(f"the packet at byte {at:,} cannot be read") from error
        at = end


def annotations(event: Any) -> dict[str, Any]:
    return {a.name: a.int_value if a.HasField("int_value") else a.string_value for a in event.debug_annotations}


def read_about(data: memoryview) -> dict[str, Any]:
    events = (packet.track_event for packet in itertools.islice(packets(data), 8))
    return next((annotations(event) for event in events if event.name == "kgauge"), {})


def read_recording(data: memoryview) -> bytes:
    if data[-len(_RECORDING_TAG) - 1 :] != _RECORDING_TAG + b"\0":
        raise ValueError("it is cut short")
    parts: list[bytes] = []
    for packet in packets(data):
        found = [field.data for field in UnknownFieldSet(packet) if field.field_number == RECORDING_FIELD]
        if parts and not found:
            break
        parts += found
    return b"".join(parts)
