"""The launchers of kernels.cu. Each takes the stream, then the words of its struct."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgauge.errors import DeviceError
from kgauge.runtime import nvml
from kgauge.runtime.bounded import once
from kgauge.runtime.compile.program import Program
from kgauge.runtime.platform import Buffer, LaunchConfig, Platform

PREFIX = "kg_timer_"
WORD_BYTES = 8
_FLUSH_THREADS, _FLUSH_BLOCKS_PER_SM = 512, 32

Launcher = Callable[..., None]


def program(name: str) -> Program:
    return Program(Path(__file__).with_suffix(".cu").read_text(), name, options=("--minimal",), describe=False)


def _kernel(name: str, words: int, *, wide: bool = False) -> "functools.cached_property[Launcher]":
    def load(kernels: "Kernels") -> Launcher:
        platform = kernels.platform
        blocks, threads = (_FLUSH_BLOCKS_PER_SM * platform.info.sm_count, _FLUSH_THREADS) if wide else (1, 1)
        return platform.load(program(name)).bind(LaunchConfig((blocks, 1, 1), (threads, 1, 1)), "Q" * words, b"")

    return functools.cached_property(load)


class Kernels:
    """Each kernel loads on first use. Loading synchronises, so fetch a launcher before closing a gate."""

    stamp = _kernel("kg_timer_stamp", 1)
    empty = _kernel("kg_timer_empty", 1)
    mark = _kernel("kg_timer_mark", 1)
    delay = _kernel("kg_timer_delay", 1)
    spin = _kernel("kg_spin", 1)
    phase = _kernel("kg_timer_phase", 2)
    phase_as_work = _kernel("kg_phase", 2)
    gate = _kernel("kg_timer_gate", 4)
    flush_write = _kernel("kg_timer_flush_write", 2, wide=True)
    flush_read = _kernel("kg_timer_flush_read", 2, wide=True)
    step = _kernel("kg_timer_step", 1)
    pong = _kernel("kg_timer_pong", 4)

    def __init__(self, platform: Platform) -> None:
        self.platform = platform

    @functools.cached_property
    def clock_step_ns(self) -> int:
        if self.platform.simulated:
            return 1
        slot = Words(self.platform, 1)
        self.step(0, slot.address(0))
        return int(slot.read(1, 0)[0])


@once
def kernels_on(platform: Platform) -> Kernels:
    return Kernels(platform)


class Words:
    """64-bit slots in device memory."""

    def __init__(self, platform: Platform, count: int) -> None:
        self._platform = platform
        self._buffer = platform.allocate(WORD_BYTES * count)

    def address(self, slot: int) -> int:
        return self._buffer.pointer + WORD_BYTES * slot

    def read(self, count: int, stream: int) -> NDArray[np.int64]:
        """The first `count`, once `stream` has finished."""
        words = np.empty(count, np.int64)
        self._platform.copy(words.ctypes.data, self._buffer.pointer, words.nbytes, stream)
        self._platform.synchronize(stream)
        return words


class MappedWords:
    """64-bit slots that the host and a running kernel both see, with no copy."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self.host: Any = memoryview(buffer.host).cast("Q")  # several times quicker to index than a NumPy array

    def address(self, slot: int) -> int:
        return self._buffer.pointer + WORD_BYTES * slot


def map_words(platform: Platform, count: int) -> MappedWords | None:
    """None where host memory cannot be mapped. Under confidential compute the GPU sees it only through copies."""
    if not platform.simulated and nvml.confidential_compute():
        return None
    try:
        return MappedWords(platform.allocate_mapped(WORD_BYTES * count))
    except DeviceError:
        return None
