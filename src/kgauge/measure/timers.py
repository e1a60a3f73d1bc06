"""Brackets around one run of some work."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np

from kgauge.errors import InputError
from kgauge.runtime.cuda.platform import CudaPlatform
from kgauge.runtime.platform import LaunchConfig, Platform
from kgauge.runtime.program import Program


class Timer(Protocol):
    def time_us(self, work: Callable[[], object]) -> float: ...


class HostTimer:
    def __init__(self, platform: Platform, stream: int) -> None:
        self._platform = platform

    def time_us(self, work: Callable[[], object]) -> float:
        self._platform.synchronize()
        start = time.perf_counter_ns()
        work()
        self._platform.synchronize()
        return (time.perf_counter_ns() - start) / 1e3


class GlobalTimer:
    def __init__(self, platform: Platform, stream: int) -> None:
        self._platform, self._stream = platform, stream
        self._stamp = platform.load(Program(Path(__file__).with_suffix(".cu").read_text(), "kg_stamp"))
        self._slots = platform.allocate_mapped(16)

    def time_us(self, work: Callable[[], object]) -> float:
        self._queue_stamp(0)
        work()
        self._queue_stamp(1)
        self._platform.synchronize(self._stream)
        start, end = self._slots.host.view(np.int64)
        return float(end - start) / 1e3

    def _queue_stamp(self, slot: int) -> None:
        address = (self._slots.pointer + 8 * slot).to_bytes(8, "little")
        self._stamp.launch(LaunchConfig((1, 1, 1), (1, 1, 1)), [address], self._stream)


class EventTimer:
    def __init__(self, platform: Platform, stream: int) -> None:
        if not isinstance(platform, CudaPlatform):
            raise InputError('The sim platform has no CUDA events. Use timer="host" or timer="globaltimer".')
        self._platform, self._stream = platform, stream

    def time_us(self, work: Callable[[], object]) -> float:
        api, call = self._platform.api, self._platform.context.call
        start, end = (call("create an event", api.cuEventCreate, 0) for _ in range(2))
        try:
            call("record an event", api.cuEventRecord, start, self._stream)
            work()
            call("record an event", api.cuEventRecord, end, self._stream)
            self._platform.synchronize(self._stream)
            return 1e3 * float(call("read events", api.cuEventElapsedTime, start, end))
        finally:
            api.cuEventDestroy(start)
            api.cuEventDestroy(end)


TIMERS: dict[str, Callable[[Platform, int], Timer]] = {
    "cuda_event": EventTimer,
    "globaltimer": GlobalTimer,
    "host": HostTimer,
}
