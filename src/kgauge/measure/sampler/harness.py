"""The one sampling loop: for each sample the set-up, the cache, the gate, the bracket and the work."""

import contextlib
import dataclasses
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kgauge.errors import OutOfMemoryError
from kgauge.measure.timers.brackets import EventTimer, GlobalTimer, HostTimer, Reading, Timer
from kgauge.measure.timers.cupti_timer import CuptiTimer
from kgauge.measure.timers.gate import Gate, make_gate
from kgauge.measure.timers.kernels import kernels_on
from kgauge.measure.work import settle
from kgauge.runtime.bounded import once
from kgauge.runtime.nvml import monitor_of
from kgauge.runtime.platform import Platform

TIMER_CLASSES: dict[str, Callable[[Platform], Timer]] = {
    "cuda_event": EventTimer,
    "globaltimer": GlobalTimer,
    "cupti": CuptiTimer,
    "host": HostTimer,
}
_LEAKS_IN_A_ROW = 3
_PAUSE_NS = 10_000
# In 64ths of the clock's step. With the bits reversed, any 2, 4, 8 or 16 in a row are spread evenly.
_PHASES = [int(f"{index:06b}"[::-1], 2) for index in range(64)]


@dataclasses.dataclass(eq=False)
class Job:
    """What one sample runs, and what the loop has learnt about it."""

    work: Callable[[], Any]
    setup: Callable[[], Any] | None = None
    flush: bool = False
    rewarm: bool = False  # run it once untimed, where another job has just had the cache
    dispatches_later: bool = False  # if not, no time is spent on looking through its result
    other_gpus: Sequence[Platform] = ()  # that it works on too, and that the host's timer must wait for
    phases: Iterator[int] | None = None  # under a coarse clock: where between two ticks its next brackets start
    host_ns: float = 0.0
    gated: bool = True
    held: int = 0
    leaks: int = 0
    leaks_in_a_row: int = 0
    error: Exception | None = None

    def attempt(self, step: Callable[[], Any] | None) -> Any:
        """Run `step` unless the job has failed. An exception fails the job, and spares the others."""
        if step is not None and self.error is None:
            try:
                return step()
            except Exception as error:
                self.error = error
        return None

    def attempt_call(self) -> Any:
        self.attempt(self.setup)
        return self.attempt(self.work)

    def spread_phases(self, wanted: bool) -> None:
        self.phases = itertools.cycle(_PHASES) if wanted else None

    def wait_for_other_gpus(self) -> None:
        for gpu in self.other_gpus:
            gpu.synchronize()

    def note_gate(self, held: bool, strays: float) -> None:
        """A stray leak is a pause of the host. Many mean that the work waits for the GPU, which a gate forbids."""
        self.held += held
        self.leaks += not held
        self.leaks_in_a_row = 0 if held else self.leaks_in_a_row + 1
        if self.leaks_in_a_row >= _LEAKS_IN_A_ROW or self.leaks > max(2, 1 + strays * self.held):
            self.gated = False


class Sample(NamedTuple):
    reading: Reading
    host_us: float


class Flusher:
    """Empties L2 by writing twice its size, and then reading as much."""

    def __init__(self, platform: Platform) -> None:
        kernels, self._nbytes = kernels_on(platform), 2 * platform.info.l2_bytes
        self._write, self._read = kernels.flush_write, kernels.flush_read
        try:
            self._buffer = platform.allocate(2 * self._nbytes)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f'There is no room to empty L2. {error} Or use cache="warm".') from error
        platform.fill(self._buffer.pointer, 0, self._buffer.nbytes, 0)
        platform.synchronize()

    def __call__(self, stream: int) -> None:
        self._write(stream, self._buffer.pointer, self._nbytes // 16)
        self.evict(stream)

    def evict(self, stream: int) -> None:
        """The reading alone, which takes longer the more L2 has to write back."""
        self._read(stream, self._buffer.pointer + self._nbytes, self._nbytes // 16)


flusher_on = once(Flusher)


class Harness:
    """A gate and timers. They are slow to make, so they are lent out again by `borrow_harness`."""

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self.on_gpu = not platform.simulated  # a launch on sim has finished when it returns, and sim has no L2
        self.throttled_by: set[str] = set()  # during the last batch
        self._timers: dict[str, Timer] = {}

    @functools.cached_property
    def gate(self) -> Gate:
        return make_gate(self.platform)

    def timer(self, name: str) -> Timer:
        if name not in self._timers:
            self._timers[name] = TIMER_CLASSES[name](self.platform)
        return self._timers[name]

    def run(
        self, jobs: Sequence[Job], timer_name: str, stream: int, line_up: Callable[[], Any] | None = None
    ) -> list[Sample | None]:
        """One sample of each job, at most SLOTS. None stands for one that failed, or that the gate did not hold.

        `line_up` queues a wait for other ranks behind the gate.
        """
        timer = self.timer(timer_name)
        gate = self.gate if self.on_gpu and timer.gated else None
        flush = flusher_on(self.platform) if self.on_gpu and any(job.flush for job in jobs) else None
        host_times_us: list[float | None] = []
        with timer.batch():
            try:
                for slot, job in enumerate(jobs):
                    if self.on_gpu and job.rewarm and (slot == 0 or jobs[slot - 1] is not job):
                        settle(job.attempt_call())
                    job.attempt(job.setup)
                    job.wait_for_other_gpus()
                    bracket = job, timer, gate if job.gated else None, flush if job.flush else None
                    host_times_us.append(_bracket(*bracket, line_up, slot, stream))
                self.throttled_by = monitor_of(self.platform).throttled_by()  # while the GPU is still busy
            finally:
                self.platform.synchronize()
            readings = timer.read(len(jobs), stream)
        # A negative time is the timer's failure, as with events under confidential compute.
        return [
            None if host_us is None or reading.raw_us < 0 else Sample(reading, host_us)
            for reading, host_us in zip(readings, host_times_us, strict=True)
        ]


def _bracket(
    job: Job,
    timer: Timer,
    gate: Gate | None,
    flush: Flusher | None,
    line_up: Callable[[], Any] | None,
    slot: int,
    stream: int,
) -> float | None:
    """The host's time for the work, or None if the sample is void."""
    # A bias holds only if every bracket meets the same state, so all that leads up to it waits behind the gate too.
    pause = kernels_on(timer.platform).delay if gate and timer.calibrated else None
    # The gate and the pause end on a tick, so that every bracket would be rounded in the same way.
    reach_phase = kernels_on(timer.platform).phase if gate and job.phases else None
    if flush and not pause:
        flush(stream)
    timer.prepare(slot, stream)
    try:
        if gate:
            gate.close(stream, job.host_ns, job.leaks_in_a_row)
        if pause:
            if flush:
                flush(stream)
            if line_up:
                line_up()
            timer.start(slot, stream)  # a rehearsal, since the flush evicts the bracket's own code and memory
            timer.stop(slot, stream)
            pause(stream, _PAUSE_NS)
        if reach_phase and job.phases:
            reach_phase(stream, next(job.phases), len(_PHASES))
        timer.start(slot, stream)
        started_ns = time.perf_counter_ns()
        result = job.attempt(job.work)
        host_ns = time.perf_counter_ns() - started_ns
        timer.stop(slot, stream)
    finally:  # Ctrl-C too must open the gate
        held = gate.open() if gate else True
    job.wait_for_other_gpus()
    timer.finish(slot, stream, result if job.dispatches_later else None)
    if gate:
        job.note_gate(held, gate.strays)
    if not held or job.error is not None:
        return None
    job.host_ns = (job.host_ns + host_ns) / 2
    return host_ns / 1e3


@once
def _pool(platform: Platform) -> tuple[threading.RLock, list[Harness]]:
    return threading.RLock(), []


@contextlib.contextmanager
def borrow_harness(platform: Platform) -> Iterator[Harness]:
    """Threads take turns, since they would time each other's work. A callable that itself measures gets its own."""
    lock, idle = _pool(platform)
    with lock:
        harness = idle.pop() if idle else Harness(platform)
        try:
            yield harness
        finally:
            idle.append(harness)
