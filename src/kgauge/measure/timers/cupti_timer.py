"""Times work from CUPTI's activity records, which see every stream."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kgauge.cupti import activity, holder
from kgauge.cupti.activity_rows import Activity
from kgauge.errors import CuptiError
from kgauge.measure.timers.brackets import Reading, Timer
from kgauge.measure.timers.kernels import PREFIX, kernels_on
from kgauge.measure.work import dispatches_later, settle, wait_for_all
from kgauge.runtime.platform import Platform

_MARK, _GATES = f"{PREFIX}mark", (f"{PREFIX}gate", f"{PREFIX}delay", f"{PREFIX}phase")
_WHO = "kg.bench"


class Record(NamedTuple):
    name: str
    start_ns: int
    end_ns: int
    stream: int
    device: int = 0


class Footprint(NamedTuple):
    """What one call does on the GPU."""

    launches: int  # kernels, copies and memsets
    other_streams: int
    kernels: int
    gpus: frozenset[int]


def _record() -> contextlib.AbstractContextManager["activity.ActivityRecorder"]:
    holder.refuse_beside_unknown_tool(_WHO)
    return activity.record(_WHO, transfers=True)


def footprint_of(call: Callable[[], Any], platform: Platform, stream: int) -> Footprint:
    """Run `call` once. Raises CuptiError or SetupError where CUPTI is missing or busy."""
    mark = kernels_on(platform).mark
    wait_for_all(platform)
    with _record() as recording:
        mark(stream, 0)
        try:
            settle(call())
        finally:
            wait_for_all(platform)
    records = _records(recording.activity)
    marks = [record for record in records if record.name == _MARK]
    if not marks:
        raise CuptiError("CUPTI recorded nothing. Another profiler may be attached to this process.")
    work, ours = [record for record in records if record.name != _MARK], marks[0]
    streams = {record.stream for record in work if record.device == ours.device} - {ours.stream}
    gpus = frozenset(platform.device if record.device == ours.device else record.device for record in work)
    kernels = len(recording.activity.kernels()) - len(marks)
    return Footprint(len(work), len(streams), kernels, gpus)


def others_launch(platform: Platform, stream: int, seconds: float) -> bool:
    """Whether anything runs on the device while this thread sleeps. It raises as `footprint_of` does."""
    mark = kernels_on(platform).mark
    with _record() as recording:
        mark(stream, 0)
        time.sleep(seconds)
        platform.synchronize()
    found = recording.activity
    devices = list(zip(found.names, found["device"].tolist(), strict=True))
    ours = {device for name, device in devices if name == _MARK}
    return any(name != _MARK and device in ours for name, device in devices)


class CuptiTimer(Timer):
    """A mark runs alone before and after each sample, so the records between two marks are that sample's."""

    calibrated = False

    def __init__(self, platform: Platform) -> None:
        super().__init__(platform)
        self._mark = kernels_on(platform).mark
        self._dispatched_later: dict[int, bool] = {}

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        self.platform.synchronize()
        with _record() as self._recording:
            yield

    def prepare(self, slot: int, stream: int) -> None:
        self.platform.synchronize()
        self._mark(stream, 0)
        self.platform.synchronize(stream)

    def finish(self, slot: int, stream: int, result: Any) -> None:
        self._dispatched_later[slot] = dispatches_later(result)
        settle(result)
        self.prepare(slot, stream)

    def read(self, count: int, stream: int) -> list[Reading]:
        records = _records(self._recording.take())
        marks = [index for index, record in enumerate(records) if record.name == _MARK]
        if len(marks) != 2 * count:
            raise CuptiError(f'CUPTI gave {len(marks)} of {2 * count} marks. Try again, or use timer="cuda_event".')
        return [
            reading_of(records[marks[2 * slot] + 1 : marks[2 * slot + 1]], self._dispatched_later[slot])
            for slot in range(count)
        ]


def reading_of(records: Sequence[Record], dispatched_later: bool = False) -> Reading:
    """The span, if the gate held all of the work back. Else gaps are the host's doing, and the busy time counts."""
    work = [record for record in records if record.name not in _GATES]
    if not work:
        return Reading(0.0, 0.0, 0.0, {})
    busy_ns, reached_ns = 0, work[0].start_ns
    kernels_us: dict[str, float] = collections.defaultdict(float)
    for record in work:
        busy_ns += max(0, record.end_ns - max(record.start_ns, reached_ns))
        reached_ns = max(reached_ns, record.end_ns)
        kernels_us[record.name] += (record.end_ns - record.start_ns) / 1e3
    span_ns = reached_ns - work[0].start_ns
    # With dependent launch, the first kernel on the gate's own stream may start as the gate ends.
    held = not dispatched_later and any(
        gate.name in _GATES and all(gate.end_ns <= record.start_ns for record in work if record.stream != gate.stream)
        for gate in records
    )
    return Reading((span_ns if held else busy_ns) / 1e3, span_ns / 1e3, busy_ns / 1e3, dict(kernels_us))


def _records(recorded: Activity) -> list[Record]:
    if lost := recorded.dropped + recorded.untimed:
        raise CuptiError(f'CUPTI lost {lost} records, so their time is unknown. Try again, or use timer="cuda_event".')
    columns = (recorded[column].tolist() for column in ("start_ns", "end_ns", "stream", "device"))
    return list(map(Record, recorded.names, *columns))
