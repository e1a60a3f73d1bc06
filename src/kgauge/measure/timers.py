"""Brackets around work. A timer fills numbered slots while the GPU runs, and reads them afterwards."""

import abc
import contextlib
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from kgauge.measure.kernels import Words, kernels_on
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

    @property
    def resolution_us(self) -> float:
        return kernels_on(self.platform).clock_step_ns / 1e3

    def batch(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds all the samples of a batch, and their reading."""
        return contextlib.nullcontext()

    def prepare(self, stream: int) -> None:  # noqa: B027
        """May synchronise."""

    def start(self, slot: int, stream: int) -> None:  # noqa: B027
        """Must not synchronise in a gated timer."""

    def stop(self, slot: int, stream: int) -> None:  # noqa: B027
        """Must not synchronise in a gated timer."""

    def finish(self, slot: int, stream: int, result: Any) -> None:  # noqa: B027
        """May synchronise. `result` is what the work returned, if that must be waited for."""

    @abc.abstractmethod
    def read(self, count: int, stream: int) -> list[Reading]:
        """The first `count` slots. The device is idle."""


class EventTimer(Timer):
    def __init__(self, platform: Platform) -> None:
        super().__init__(platform)
        cuda = cast(CudaPlatform, platform)
        self._api, self._call = cuda.api, cuda.context.call
        self._events = [self._call("create an event", self._api.cuEventCreate, 0) for _ in range(2 * SLOTS)]

    def start(self, slot: int, stream: int) -> None:
        self._record(self._events[2 * slot], stream)

    def stop(self, slot: int, stream: int) -> None:
        self._record(self._events[2 * slot + 1], stream)

    def read(self, count: int, stream: int) -> list[Reading]:
        pairs = (self._events[2 * slot : 2 * slot + 2] for slot in range(count))
        return [Reading(1e3 * self._call("read events", self._api.cuEventElapsedTime, *pair)) for pair in pairs]

    def _record(self, event: Any, stream: int) -> None:
        if self._api.cuEventRecord(event, stream)[0]:  # perhaps for want of a context
            self._call("record an event", self._api.cuEventRecord, event, stream)


class GlobalTimer(Timer):
    """A one-thread kernel stores %globaltimer before and after the work."""

    def __init__(self, platform: Platform) -> None:
        super().__init__(platform)
        self._stamp, self._words = kernels_on(platform).stamp, Words(platform, 2 * SLOTS)

    def start(self, slot: int, stream: int) -> None:
        self._stamp(stream, self._words.address(2 * slot))

    def stop(self, slot: int, stream: int) -> None:
        self._stamp(stream, self._words.address(2 * slot + 1))

    def read(self, count: int, stream: int) -> list[Reading]:
        stamps = self._words.read(2 * count, stream)
        return [Reading(elapsed_ns / 1e3) for elapsed_ns in (stamps[1::2] - stamps[::2]).tolist()]


class HostTimer(Timer):
    """The host's clock, from an idle device to an idle device."""

    gated = calibrated = False
    resolution_us = 1e-3

    def __init__(self, platform: Platform) -> None:
        super().__init__(platform)
        self._started_ns, self._elapsed_ns = 0, [0] * SLOTS

    def prepare(self, stream: int) -> None:
        self.platform.synchronize()

    def start(self, slot: int, stream: int) -> None:
        self._started_ns = time.perf_counter_ns()

    def finish(self, slot: int, stream: int, result: Any) -> None:
        settle(result)
        self.platform.synchronize()
        self._elapsed_ns[slot] = time.perf_counter_ns() - self._started_ns

    def read(self, count: int, stream: int) -> list[Reading]:
        return [Reading(elapsed_ns / 1e3) for elapsed_ns in self._elapsed_ns[:count]]
