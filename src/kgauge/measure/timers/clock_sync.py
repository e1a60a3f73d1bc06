"""Maps the GPU's clock onto the host's monotonic clock."""

import operator
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from kgauge.errors import InputError
from kgauge.measure.timers.kernels import WORD_BYTES, MappedWords, Words, kernels_on, map_words
from kgauge.runtime.arrays.libraries import current_stream, view_of
from kgauge.runtime.bounded import once
from kgauge.runtime.platform import Platform
from kgauge.runtime.registry import platform_on

Times = TypeVar("Times", int, NDArray[np.int64])
_PINGS, _LAUNCHES = 32, 8
_PONG_SLOT = 16  # a cache line away from the ping
_TIMEOUT_NS = 50_000_000
_MAX_DRIFT = 100e-6  # what two crystals may differ by


class ClockPoint(NamedTuple):
    """The device's clock read `device_ns` within `error_ns` of `time.monotonic_ns()` reading `host_ns`."""

    device_ns: int
    host_ns: int
    error_ns: int


@dataclass(frozen=True)
class ClockMap:
    """A straight line between the clocks. `error_ns` bounds its error from the first point to the last."""

    device_ns: int
    host_ns: int
    drift_ppm: float  # how much faster the host's clock runs
    error_ns: int

    @classmethod
    def fit(cls, points: Sequence[ClockPoint]) -> "ClockMap":
        first, last = min(points), max(points)
        span_ns = last.device_ns - first.device_ns
        drift = (last.host_ns - first.host_ns - span_ns) / span_ns if span_ns else 0.0
        if first.error_ns + last.error_ns > _MAX_DRIFT * span_ns:  # the slope would be mostly the points' own error
            drift = 0.0
        line = cls(first.device_ns, first.host_ns, drift * 1e6, 0)
        error_ns = max(abs(line.to_host_ns(point.device_ns) - point.host_ns) + point.error_ns for point in points)
        return cls(line.device_ns, line.host_ns, line.drift_ppm, error_ns)

    def to_host_ns(self, device_ns: Times) -> Times:
        return _stretched(device_ns - self.device_ns, self.drift_ppm / 1e6) + self.host_ns

    def to_device_ns(self, host_ns: Times) -> Times:
        return _stretched(host_ns - self.host_ns, -self.drift_ppm / (1e6 + self.drift_ppm)) + self.device_ns


def _stretched(elapsed_ns: Times, share: float) -> Times:
    # Only the correction is a float, since a float64 cannot hold nanoseconds since the epoch.
    if isinstance(elapsed_ns, np.ndarray):
        return np.asarray(elapsed_ns + np.rint(elapsed_ns * share).astype(np.int64))
    return elapsed_ns + round(elapsed_ns * share)


def read_clocks(platform: Platform) -> ClockPoint:
    """Read both clocks at one moment. It uses a stream of its own, and so does not wait for queued work."""
    return _reader_on(platform).read()


def tightest_point(exchanges: Sequence[tuple[int, int, int]], step_ns: int) -> ClockPoint:
    """From (host before, device, host after) readings, the one whose round trip was shortest."""
    before, device_ns, after = min(exchanges, key=lambda exchange: exchange[2] - exchange[0])
    return ClockPoint(device_ns, (before + after) // 2, (after - before + 1) // 2 + step_ns)


class _ClockReader:
    def __init__(self, platform: Platform) -> None:
        self._platform, self._kernels, self._lock = platform, kernels_on(platform), threading.Lock()
        self._step_ns = self._kernels.clock_step_ns
        self._slot, self._stream = Words(platform, 1), platform.new_stream()
        self._shared = map_words(platform, _PONG_SLOT + _PINGS) if self._stream else None

    def read(self) -> ClockPoint:
        with self._lock:
            exchanges = self._ping_pong(self._shared) if self._shared else []
            return tightest_point(exchanges or [self._launch_and_wait() for _ in range(_LAUNCHES)], self._step_ns)

    def _ping_pong(self, shared: MappedWords) -> list[tuple[int, int, int]]:
        """Empty if the kernel does not answer while the host runs, as under a profiler that serialises launches."""
        words, now, exchanges = shared.host, time.monotonic_ns, []
        np.asarray(words)[:] = 0
        self._kernels.pong(self._stream, shared.address(0), shared.address(_PONG_SLOT), _PINGS, _TIMEOUT_NS)
        deadline = now() + _TIMEOUT_NS
        try:
            for ping in range(1, _PINGS + 1):
                slot, before = _PONG_SLOT + ping - 1, now()
                words[0] = ping
                while not words[slot]:
                    if now() > deadline:
                        return []
                exchanges.append((before, words[slot], now()))
        finally:
            words[0] = _PINGS
            self._platform.synchronize(self._stream)
        return exchanges

    def _launch_and_wait(self) -> tuple[int, int, int]:
        stamp, before = self._kernels.stamp, time.monotonic_ns()
        stamp(self._stream, self._slot.address(0))
        self._platform.synchronize(self._stream)
        after = time.monotonic_ns()
        return before, int(self._slot.read(1, self._stream)[0]), after


_reader_on = once(_ClockReader)


def record_global_timer(array: Any, index: int = 0) -> None:
    """Queue a kernel on the current stream that stores the device's clock, in nanoseconds, in `array[index]`."""
    view = view_of(array)
    if view.dtype.name not in ("int64", "uint64") or len(view.shape) > 1 or view.readonly:
        raise InputError(
            f"A time stamp needs a writable one-dimensional int64 or uint64 array, not a "
            f"{'read-only ' * view.readonly}{view.dtype} one of shape {view.shape}."
        )
    if not -view.size <= operator.index(index) < view.size:
        raise InputError(f"Index {index} is outside an array of {view.size} elements.")
    offset = index % view.size * (view.strides[0] if view.shape else 0)
    stamp = kernels_on(platform_on(view.device)).stamp
    stamp(current_stream(view.device, [array]), view.pointer + WORD_BYTES * int(offset))
