"""A drawing as a native Perfetto trace."""

from collections.abc import Mapping
from typing import Any

from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as messages

from kgauge.timeline.files.tracks import Drawing, Slice

_EVENT = messages.TrackEvent
_SEQUENCE = 1


class _Writer:
    def __init__(self) -> None:
        self.trace = messages.Trace()
        self._groups: dict[str, int] = {}
        self._last_uuid = 0

    def track(self, group: str | None, name: str) -> Any:
        if group is not None and group not in self._groups:
            parent = self.track(None, group)
            parent.child_ordering = messages.TrackDescriptor.EXPLICIT
            self._groups[group] = parent.uuid
        self._last_uuid += 1
        descriptor = self.trace.packet.add(trusted_packet_sequence_id=_SEQUENCE).track_descriptor
        descriptor.uuid = descriptor.sibling_order_rank = self._last_uuid
        descriptor.name = name
        # Tracks of one name, such as those of two threads, would be drawn as one.
        descriptor.sibling_merge_behavior = messages.TrackDescriptor.SIBLING_MERGE_BEHAVIOR_NONE
        if group is not None:
            descriptor.parent_uuid = self._groups[group]
        return descriptor

    def event(self, uuid: int, at_ns: int, kind: int) -> Any:
        event = self.trace.packet.add(timestamp=at_ns, trusted_packet_sequence_id=_SEQUENCE).track_event
        event.type, event.track_uuid = kind, uuid
        return event

    def slices(self, uuid: int, slices: list[Slice]) -> None:
        open_ends: list[int] = []
        for item in slices:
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
        for end_ns in reversed(open_ends):
            self.event(uuid, end_ns, _EVENT.TYPE_SLICE_END)


def _annotate(event: Any, args: Mapping[str, str | int]) -> None:
    for name, value in args.items():
        event.debug_annotations.add(name=name, **{"string_value" if isinstance(value, str) else "int_value": value})


def encode(drawing: Drawing) -> bytes:
    writer = _Writer()
    about = [Slice(0, 0, "kgauge", "mark", drawing.about), *(Slice(0, 0, note, "mark") for note in drawing.notes)]
    writer.slices(writer.track(None, "About this trace").uuid, about)
    for track in drawing.tracks:
        writer.slices(writer.track(track.group, track.name).uuid, track.slices)
    for plot in drawing.plots:
        descriptor = writer.track("Counters", plot.name)
        descriptor.counter.SetInParent()
        for at_ns, value in plot.points:
            writer.event(descriptor.uuid, at_ns, _EVENT.TYPE_COUNTER).double_counter_value = value
    return bytes(writer.trace.SerializeToString())
