"""Brackets around work. A timer fills numbered slots while the GPU runs, and reads them afterwards."""

import abc
import contextlib
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from kgauge.measure.timers.kernels import Words, kernels_on
from kgauge.measure.work import settle
from kgauge.runtime.cuda.platform import CudaPlatform
from kgauge.runtime.platform import Platform

SLOTS = 64


class Reading(NamedTuple):
    raw_us: float
    # Only CUPTI knows these.
    span_us: float | None = None
    busy_us: float | None = None
    kernels_us: Mapping[str, float] | None = None


class Timer(abc.ABC):
    """One sample is `prepare`, the gate closing, `start`, the work, `stop`, the gate opening, and `finish`."""

    gated = True
    calibrated = True  # whether a bracket adds a constant, to be measured and subtracted

    def __init__(self, platform: Platform) -> None:
        self.platform = platform

    def batch(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds all the samples of a batch, and their reading."""
        return contextlib.nullcontext()

    def prepare(self, slot: int, stream: int) -> None:
        """Leave the stream idle. Launches that are queued while the GPU is busy cost up to 1.5 µs more."""
        self.platform.synchronize(stream)

    def start(self, slot: int, stream: int) -> None:  # noqa: B027
        """Must not synchronise in a gated timer."""

    def stop(self, slot: int, stream: int) -> None:  # noqa: B027
        """Must not synchronise in a gated timer."""

    def finish(self, slot: int, stream: int, result: Any) -> None:  # noqa: B027
        """May synchronise. `result` is what the work returned, if that must be waited for."""

    @abc.abstractmethod
    def read(self, count: int, stream: int) -> list[Reading]:
        """The first `count` slots. The device is idle."""


class Event:
    def __init__(self, platform: Platform) -> None:
        cuda = cast(CudaPlatform, platform)
        self._api, self._call = cuda.api, cuda.context.call
        self._handle = self._call("create an event", self._api.cuEventCreate, 0)

    def record(self, stream: int) -> None:
        if self._api.cuEventRecord(self._handle, stream)[0]:  # perhaps for want of a context
            self._call("record an event", self._api.cuEventRecord, self._handle, stream)

    def us_until(self, later: "Event") -> float:
        return 1e3 * float(self._call("read events", self._api.cuEventElapsedTime, self._handle, later._handle))


class EventTimer(Timer):
    def __init__(self, platform: Platform) -> None:
        super().__init__(platform)
        self._pairs = [(Event(platform), Event(platform)) for _ in range(SLOTS)]

    def start(self, slot: int, stream: int) -> None:
        self._pairs[slot][0].record(stream)

    def stop(self, slot: int, stream: int) -> None:
        self._pairs[slot][1].record(stream)

    def read(self, count: int, stream: int) -> list[Reading]:
        return [Reading(first.us_until(second)) for first, second in self._pairs[:count]]


class GlobalTimer(Timer):
    """A one-thread kernel stores %globaltimer before and after the work."""

    def __init__(self, platform: Platform) -> None:
        super().__init__(platform)
        self._stamp, self._words = kernels_on(platform).stamp, Words(platform, 2 * SLOTS)
        # Right behind the stamp, a dependent launch would skip over 1 µs of the bias. An event, never read, parts them.
        self._fence = None if platform.simulated else Event(platform)

    def start(self, slot: int, stream: int) -> None:
        self._stamp(stream, self._words.address(2 * slot))
        if self._fence:
            self._fence.record(stream)

    def stop(self, slot: int, stream: int) -> None:
        self._stamp(stream, self._words.address(2 * slot + 1))

    def read(self, count: int, stream: int) -> list[Reading]:
        stamps = self._words.read(2 * count, stream)
        return [Reading(elapsed_ns / 1e3) for elapsed_ns in (stamps[1::2] - stamps[::2]).tolist()]


class HostTimer(Timer):
    """The host's clock, from an idle device to an idle device."""

    gated = calibrated = False

    def __init__(self, platform: Platform) -> None:
        super().__init__(platform)
        self._started_ns, self._elapsed_ns = 0, [0] * SLOTS

    def prepare(self, slot: int, stream: int) -> None:
        self.platform.synchronize()

    def start(self, slot: int, stream: int) -> None:
        self._started_ns = time.perf_counter_ns()

    def finish(self, slot: int, stream: int, result: Any) -> None:
        settle(result)
        self.platform.synchronize()
        self._elapsed_ns[slot] = time.perf_counter_ns() - self._started_ns

    def read(self, count: int, stream: int) -> list[Reading]:
        return [Reading(elapsed_ns / 1e3) for elapsed_ns in self._elapsed_ns[:count]]
