"""Draws samples from several callables in turn, so that drift falls on all of them alike."""

import functools
import itertools
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from kgauge.errors import InputError, MeasureError
from kgauge.measure.measurement import Measurement
from kgauge.measure.options import Options
from kgauge.measure.sampler.calibration import calibrate, no_valid_samples
from kgauge.measure.sampler.harness import Harness, Job, borrow_harness
from kgauge.measure.sampler.inspection import capture_checked, inspect, run_untimed, why_no_graph
from kgauge.measure.sampler.rotation import Copies, plan_ring
from kgauge.measure.sampler.series import Series
from kgauge.measure.timers.brackets import SLOTS
from kgauge.measure.timers.choice import TimerChoice, announced, choose_timer
from kgauge.measure.work import bind, cannot_capture, capturing_libraries, dispatches_later, in_turn, settle
from kgauge.runtime.arrays.libraries import ArrayLibrary, current_stream, view_of
from kgauge.runtime.arrays.nested import arrays_in
from kgauge.runtime.nvml import monitor_of
from kgauge.runtime.platform import Platform
from kgauge.runtime.selection import default_platform

_QUEUE_LAUNCHES = 512  # the host blocks once about a thousand launches wait on a stream
_MAX_FRUITLESS_PASSES = 8
_SIM_COPIES = 4


class Sampler:
    """`arrays` is anything that holds the work's arrays. They choose the device and the stream."""

    def __init__(self, options: Options, arrays: Any = (), platform: Platform | None = None) -> None:
        found = arrays_in(arrays)
        self.options = options
        self.platform = platform or default_platform(found)
        self.stream = current_stream(self.platform.device, found)
        if self.platform.is_capturing(self.stream):
            raise MeasureError("Nothing can be timed while a graph is being captured. Measure before the capture.")
        self._choice = choose_timer(options.timer, self.platform)
        self._copies = Copies(self.platform, self.stream)
        self._entries: list[Series] = []
        self._shuffle = random.Random(0).shuffle
        self._sustained = False

    @property
    def timer(self) -> str:
        return self._choice.name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for entry in self._entries:
            self.release(entry)
        self._copies = Copies(self.platform, self.stream)

    def add(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        setup: Callable[[], Any] | None = None,
    ) -> Series:
        """Warm `fn` up and find out what it does. `setup` runs before each of its calls, after the shared one."""
        job = Job(bind(fn, args, kwargs), in_turn(self.options.setup, setup), flush=self.options.cache == "cold")
        if self.options.cache == "rotate" and not self._copies.arrays((args, kwargs)):
            raise InputError('cache="rotate" copies the arrays in args, and there are none on the device. Pass them.')
        with borrow_harness(self.platform) as harness:
            result = run_untimed(job, self.platform)
            arrays = arrays_in((args, kwargs, result))
            libraries = capturing_libraries(self.platform, arrays)
            dtypes = (view_of(array).dtype for array in arrays)
            float_bits = {8 * dtype.itemsize for dtype in dtypes if dtype.kind == "f"}
            call_bytes = self._copies.nbytes(arrays) if self.options.cache == "rotate" else 0
            job.dispatches_later = dispatches_later(result)
            asynchronous = harness.on_gpu and job.dispatches_later
            del result, arrays  # they may fill most of the memory
            entry = Series(job, inspect(job, self.platform, self.stream), float_bits)
            if asynchronous and entry.seen.launches is None:
                entry.seen.other_streams, entry.seen.unchecked_because = 1, ""
            if self.options.cache == "rotate":
                self._rotate(entry, fn, args, kwargs or {}, call_bytes)
            entry.seen.queue_overflows = (entry.seen.launches or 0) * entry.calls_per_sample > _QUEUE_LAUNCHES
            if self._wants_graph(entry):
                try:
                    self._capture(entry, [] if asynchronous else libraries, harness)
                except MeasureError:
                    if self.options.mode == "graph":
                        raise
        if entry.seen.other_streams and entry.graph_by is None and self._choice.detected:
            name = "host" if entry.seen.launches is None else "cupti"
            self._choice = announced(TimerChoice(name, "the work uses another stream than the current one"))
        self._entries.append(entry)
        return entry

    def draw(self, entries: Sequence[Series], count: int) -> None:
        """Give each entry `count` more samples. One that raises keeps the error and drops out."""
        wanted = {entry: len(entry.samples_us) + count for entry in entries}
        with borrow_harness(self.platform) as harness:
            self._begin(harness, [entry for entry in wanted if entry.error is None])
            fruitless = 0
            while missing := {e: n - len(e.samples_us) for e, n in wanted.items() if _lacks(e, n)}:
                before = sum(len(entry.samples_us) for entry in missing)
                for batch in _batches(self._rounds(missing)):
                    self._take(harness, batch)
                fruitless = fruitless + 1 if sum(len(entry.samples_us) for entry in missing) == before else 0
                if fruitless > _MAX_FRUITLESS_PASSES:
                    raise no_valid_samples(self.timer)

    def warm_up(self, entries: Sequence[Series]) -> None:
        """Calibrate, and load the card if asked to. `draw` does so too; call this first to keep it off a budget."""
        with borrow_harness(self.platform) as harness:
            self._begin(harness, entries)

    def measurement(self, entry: Series) -> Measurement:
        """Raises the entry's error, if it has one."""
        if entry.error:
            raise entry.error
        entry.seen.other_processes = monitor_of(self.platform).other_processes()
        return entry.measurement(self.options, self.platform)

    def release(self, entry: Series) -> None:
        """Free the entry's graph and arguments. Its samples stay."""
        entry.job.work, entry.job.setup, entry.captured = _released, None, None

    def _rotate(
        self, entry: Series, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], call_bytes: int
    ) -> None:
        job, info = entry.job, self.platform.info
        max_calls = _SIM_COPIES if self.platform.simulated else _QUEUE_LAUNCHES // (entry.seen.launches or 2)
        max_calls = min(max_calls, self._copies.affordable((args, kwargs)))
        ring = plan_ring(call_bytes, info.l2_bytes, call_bytes / info.peak_bytes_per_s * 1e6, max_calls)
        job.work, job.flush = self._copies.rotating(fn, args, kwargs, ring), not ring.exceeds_l2
        entry.calls_per_sample = ring.calls
        self.platform.synchronize()
        run_untimed(job, self.platform)  # the allocator grows to hold the results

    def _wants_graph(self, entry: Series) -> bool:
        """A gate hides the host as well as a graph does, until the launches no longer fit behind it."""
        if self.options.mode == "auto":  # a graph would not see what a set-up rebinds
            return entry.seen.queue_overflows and entry.job.setup is None and not entry.seen.other_streams
        return self.options.mode == "graph"

    def _capture(self, entry: Series, libraries: list[ArrayLibrary], harness: Harness) -> None:
        job, work = entry.job, entry.job.work
        if cause := why_no_graph(job, entry.seen, libraries, harness, self.stream):
            raise cannot_capture(cause)
        if job.setup and harness.on_gpu:  # a capture calls the work, though nothing runs
            job.setup()
        launches = (entry.seen.launches or 0) * entry.calls_per_sample
        graph = capture_checked(lambda _: work(), launches, libraries, harness, self.stream, job.setup)
        job.work = functools.partial(graph.launch, self.stream)
        entry.graph_by, entry.captured, entry.seen.queue_overflows = libraries, work, False
        run_untimed(job, self.platform)

    def _begin(self, harness: Harness, entries: Sequence[Series]) -> None:
        for entry in entries:
            entry.job.rewarm = self.options.cache == "warm" and len(self._entries) > 1
            if entry.timer is None:
                chain = entry.graph_by is not None and entry.seen.kernels * entry.calls_per_sample > 1
                entry.calibration = calibrate(
                    harness, self.timer, self.stream, flush=entry.job.flush, graph_by=entry.graph_by, chain=chain
                )
                entry.resolution_us = harness.timer(self.timer).resolution_us / entry.calls_per_sample
                entry.timer = self._choice
        if entries and self.options.sustain_s and not self._sustained:
            self._sustained = True
            _sustain([entry.job for entry in entries], self.options.sustain_s, self.platform)

    def _rounds(self, missing: Mapping[Series, int]) -> Iterator[Series]:
        # An entry's first sample is warm-up, since it is the first to meet this gate and bracket.
        yield from (entry for entry in missing if not entry.warm)
        for index in range(max(missing.values())):
            due = [entry for entry, count in missing.items() if count > index]
            self._shuffle(due)
            yield from due

    def _take(self, harness: Harness, batch: Sequence[Series]) -> None:
        assert batch[0].timer is not None
        samples = harness.run([entry.job for entry in batch], batch[0].timer.name, self.stream)
        for entry, sample in zip(batch, samples, strict=True):
            entry.seen.throttled_by |= harness.throttled_by
            if sample and entry.warm:
                entry.keep(sample)
            entry.warm = True


def _lacks(entry: Series, count: int) -> bool:
    return entry.error is None and len(entry.samples_us) < count


def _batches(order: Iterator[Series]) -> Iterator[list[Series]]:
    """Runs of samples that share a timer and fit its slots."""
    for _, run in itertools.groupby(order, lambda entry: entry.timer):
        entries = list(run)
        yield from (entries[start : start + SLOTS] for start in range(0, len(entries), SLOTS))


def _sustain(jobs: Sequence[Job], seconds: float, platform: Platform) -> None:
    """Keep the card busy. The calls between two waits double until they take 10 ms, so little is queued at the end."""
    deadline, calls = time.monotonic() + seconds, 1
    while (started := time.monotonic()) < deadline:
        for job in jobs:
            results = None
            for _ in range(calls):
                results = job.attempt_call()
            settle(results)
        platform.synchronize()
        calls *= 2 if time.monotonic() - started < 0.005 else 1


def _released() -> None:
    raise MeasureError("This entry was released, and cannot be sampled again.")
