"""Holds a stream back while the host queues a sample, so that a slow host leaves no gap inside the bracket."""

import time
from typing import Protocol

from kgauge.measure.timers.kernels import MappedWords, kernels_on, map_words
from kgauge.runtime.platform import Platform

_OPENED, _TIMED_OUT = 0, 16  # a cache line each
_MAX_HOLD_NS = 2_000_000_000


class Gate(Protocol):
    name: str
    strays: float  # the share of samples that it may fail to hold through no fault of the work's

    def close(self, stream: int, expected_ns: float, patience: int) -> None:
        """`expected_ns` is how long the host will take. Each step of `patience` allows for more than that."""

    def open(self) -> bool:
        """Whether the stream was held until now."""


class FlagGate:
    """A kernel that spins until the host writes its ticket to mapped memory, or records that it timed out."""

    name, strays = "flag", 0.05

    def __init__(self, platform: Platform, flags: MappedWords) -> None:
        self._launch, self._flags, self._ticket = kernels_on(platform).gate, flags, 0
        self._addresses = flags.address(_OPENED), flags.address(_TIMED_OUT)

    def close(self, stream: int, expected_ns: float, patience: int) -> None:
        self._ticket += 1
        timeout_ns = min((10e6 + 3 * expected_ns) * 2**patience, _MAX_HOLD_NS)
        self._launch(stream, *self._addresses, self._ticket, int(timeout_ns))

    def open(self) -> bool:
        self._flags.host[_OPENED] = self._ticket
        return bool(self._flags.host[_TIMED_OUT] != self._ticket)


class DelayGate:
    """A kernel that waits for longer than the host should need. It starts no earlier than its launch."""

    name, strays = "delay", 1 / 3

    def __init__(self, platform: Platform) -> None:
        self._launch, self._held_until_ns = kernels_on(platform).delay, 0

    def close(self, stream: int, expected_ns: float, patience: int) -> None:
        delay_ns = int(min((150e3 + 2 * expected_ns) * 4**patience, _MAX_HOLD_NS))
        self._held_until_ns = time.monotonic_ns() + delay_ns
        self._launch(stream, delay_ns)

    def open(self) -> bool:
        return time.monotonic_ns() < self._held_until_ns


def make_gate(platform: Platform) -> Gate:
    flags = map_words(platform, _TIMED_OUT + 1)
    return FlagGate(platform, flags) if flags else DelayGate(platform)
