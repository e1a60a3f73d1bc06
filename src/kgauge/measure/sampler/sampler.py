"""Draws samples from several callables in turn, so that drift falls on all of them alike."""

import contextlib
import dataclasses
import functools
import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

from kgauge.errors import CompileError, CuptiError, InputError, MeasureError, SetupError
from kgauge.measure.measurement import Measurement
from kgauge.measure.options import Options
from kgauge.measure.sampler.calibration import calibrate, no_valid_samples
from kgauge.measure.sampler.clock_steps import COARSE_US, averaged, brackets_for, step_us
from kgauge.measure.sampler.conditions import Conditions, Needs, choose_conditions
from kgauge.measure.sampler.graphs import Graphs
from kgauge.measure.sampler.harness import Harness, Job, Sample, borrow_harness
from kgauge.measure.sampler.inspection import check_replay, inspect, run_untimed, why_no_graph
from kgauge.measure.sampler.ranks import Ranks, ranks_of
from kgauge.measure.sampler.rotation import Copies
from kgauge.measure.sampler.series import Series, UserCall
from kgauge.measure.sampler.write_back import write_back_us
from kgauge.measure.timers.brackets import SLOTS
from kgauge.measure.timers.choice import announced, choose_timer
from kgauge.measure.timers.cupti_timer import others_launch
from kgauge.measure.work import bind, cannot_capture, capturing_libraries, dispatches_later, in_turn, settle
from kgauge.runtime.arrays.libraries import current_stream, view_of
from kgauge.runtime.arrays.nested import arrays_in
from kgauge.runtime.nvml import monitor_of
from kgauge.runtime.platform import Platform
from kgauge.runtime.registry import platform_on
from kgauge.runtime.selection import default_platform, gpu_names, gpus_holding
from kgauge.verify.random_state import random_state_kept

_MAX_FRUITLESS_PASSES = 8
_FIRST_LOOKS = 2
_SHORTEST_WATCH_S, _LONGEST_WATCH_S = 0.002, 0.05


class Sampler:
    """`arrays` is anything that holds the work's arrays. They choose the device and the stream.

    If the first entry turns out to work on another GPU, the sampler moves there, unless it has a `platform` or a group.

    All entries of a draw are measured under the same `Conditions`. When those change, earlier samples are forgotten.
    """

    def __init__(self, options: Options, arrays: Any = (), platform: Platform | None = None, group: Any = None) -> None:
        found = arrays_in(arrays)
        self.options, self._may_move = options, platform is None and group is None
        self._move_to(platform or default_platform(found), found)
        self.ranks = ranks_of(group, self.platform)
        self.restarts = 0  # samples that were drawn at two values of this cannot be compared
        self._choice = choose_timer(options.timer, self.platform)
        self._random_state = random_state_kept(arrays)
        self._entries: list[Series] = []
        self._conditions: Conditions | None = None
        self._capturable = self._gated = True
        self._chance = random.Random(0)
        self._sustained = False

    def _move_to(self, platform: Platform, arrays: Sequence[Any]) -> None:
        self.platform, self.stream = platform, current_stream(platform.device, arrays)
        if platform.is_capturing(self.stream):
            raise MeasureError("Nothing can be timed while a graph is being captured. Measure before the capture.")
        self._copies, self._graphs = Copies(platform, self.stream), Graphs(platform, self.stream)

    @property
    def timer(self) -> str:
        return (self._conditions.timer if self._conditions else self._choice).name

    def __enter__(self) -> Self:
        self._random_state.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        for entry in self._entries:
            self.release(entry)
        del self._copies, self._graphs
        self._random_state.__exit__(None, None, None)

    def add(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        setup: Callable[[], Any] | None = None,
    ) -> Series:
        """Warm `fn` up and find out what it does. `setup` runs before each of its calls, after the shared one."""
        job, rotates = Job(bind(fn, args, kwargs), in_turn(self.options.setup, setup)), self.options.cache == "rotate"
        if rotates and not all(self.ranks.gather(bool(self._copies.arrays((args, kwargs))))):
            raise InputError('cache="rotate" copies the arrays in args, and there are none on the device. Pass them.')
        with borrow_harness(self.platform) as harness:
            result = self.ranks.together(lambda: run_untimed(job, self.platform))
            arrays = arrays_in((args, kwargs, result))
            job.dispatches_later = dispatches_later(result)
            asynchronous = harness.on_gpu and job.dispatches_later
            libraries = [] if asynchronous else capturing_libraries(self.platform, arrays)
            dtypes = (view_of(array).dtype for array in arrays)
            float_bits = {8 * dtype.itemsize for dtype in dtypes if dtype.kind == "f"}
            for_rotation = (self._copies.nbytes(arrays), self._copies.affordable(arrays)) if rotates else (0, 0)
            arrays_gpus = frozenset(gpus_holding(arrays) if harness.on_gpu else ())
            del result, arrays  # they may fill most of the memory
            seen = self.ranks.together(lambda: inspect(job, self.platform, self.stream))
        if seen.launches is None:
            seen.gpus = arrays_gpus
            if asynchronous:
                seen.other_streams, seen.unchecked_because = 1, ""
        if seen.gpus and self.platform.device not in seen.gpus and self._may_move and not self._entries:
            self._may_move = False
            self._move_to(platform_on(min(seen.gpus)), arrays_in((args, kwargs)))
            return self.add(fn, args, kwargs, setup=setup)
        self.ranks.together(lambda: self._refuse_unseen(seen.gpus))
        job.other_gpus = [platform_on(device) for device in seen.gpus - {self.platform.device}]
        own = Needs(seen.launches, bool(seen.other_streams), bool(job.setup), bool(job.other_gpus), *for_rotation)
        needs = self.ranks.gather(own)
        self._entries.append(
            Series(UserCall(fn, args, kwargs or {}, job.setup), job, seen, needs, float_bits, libraries)
        )
        return self._entries[-1]

    def _refuse_unseen(self, gpus: frozenset[int]) -> None:
        """Work that the timer would miss."""
        if gpus and self.platform.device not in gpus:
            raise MeasureError(
                f"The callable runs on {gpu_names(gpus)}, but cuda:{self.platform.device} is being timed. "
                "Pass its arrays in args, and time each GPU's work in a call of its own."
            )
        if len(gpus) > 1 and (
            self.options.mode == "graph" or not (self._choice.detected or self._choice.name == "host")
        ):
            raise MeasureError(
                f"The callable, or another thread meanwhile, works on {gpu_names(gpus)}, and a GPU's timer or graph "
                'covers one. Use timer="host" and mode="loop".'
            )

    def add_like(self, model: Series, call: UserCall, host_us: float) -> Series:
        """Without a look at it: it has run already, and is taken to use the GPU as `model` does."""
        setup = in_turn(self.options.setup, call.setup)
        job = Job(bind(*call[:3]), setup, other_gpus=model.job.other_gpus, host_ns=1e3 * host_us)
        seen = dataclasses.replace(model.seen, throttled_by=set())
        needs = [each._replace(launches=None) for each in model.needs]
        entry = Series(call._replace(setup=setup), job, seen, needs, model.float_bits, model.libraries, warm=True)
        self._entries.append(entry)
        return entry

    def draw(self, entries: Sequence[Series], count: int) -> None:
        """Give each entry `count` more samples. One that raises keeps the error and drops out."""
        with borrow_harness(self.platform) as harness:
            self._begin(harness, entries)
            while not self._fill(harness, {entry: len(entry.samples_us) + count for entry in entries}):
                self.restarts += 1
                for entry in entries:
                    entry.forget()
                self._begin(harness, entries)

    def warm_up(self, entries: Sequence[Series]) -> None:
        """Capture, calibrate and load the card. `draw` does so too; call this first to keep it off a budget."""
        with borrow_harness(self.platform) as harness:
            self._begin(harness, entries)

    def measurement(self, entry: Series) -> Measurement:
        """Raises the entry's error, if it has one."""
        if not (entry.error or self.platform.simulated):
            with borrow_harness(self.platform) as harness:
                entry.seen.other_threads = self._other_threads
                self._time_write_back(harness, entry)
        if entry.error:
            raise entry.error
        entry.seen.other_processes = monitor_of(self.platform).other_processes()
        return entry.measurement(self.options, self.platform)

    def release(self, entry: Series) -> None:
        """Free the entry's graph and arguments. Its samples stay."""
        entry.call, entry.job.work, entry.job.setup, entry.captured = None, _released, None, None

    @functools.cached_property
    def _other_threads(self) -> bool:
        if threading.active_count() > 1:
            longest_us = max(max(entry.samples_us, default=0) for entry in self._entries)
            seconds = min(max(2 * longest_us / 1e6, _SHORTEST_WATCH_S), _LONGEST_WATCH_S)
            with contextlib.suppress(CuptiError, SetupError, CompileError):  # which `streams_unchecked` reports
                return others_launch(self.platform, self.stream, seconds)
        return False

    def _time_write_back(self, harness: Harness, entry: Series) -> None:
        nbytes, calls = self.options.nbytes, entry.calls_per_sample
        if nbytes and entry.job.flush and self.timer != "host" and not self.ranks.in_step:
            found_us = write_back_us(harness, entry.job, self.stream, nbytes * calls, entry.median_us * calls)
            entry.write_back_us = found_us and found_us / calls

    def _begin(self, harness: Harness, entries: Sequence[Series]) -> None:
        while needs := [each for entry in self._entries if entry.error is None for each in entry.needs]:
            able = {"capturable": self._capturable, "gated": self._gated}
            chosen = choose_conditions(self.options, self._choice, needs, self.platform.info, **able)
            self.restarts += self._conditions not in (None, chosen)
            self._conditions = chosen
            if not (due := next((e for e in entries if e.error is None and e.conditions != chosen), None)):
                break
            try:
                self._arrange(harness, due, chosen)
            except Exception as error:
                refused = all(self.ranks.gather(isinstance(error, MeasureError)))
                if refused and chosen.graph and self.options.mode == "auto":
                    self._capturable = False
                else:
                    due.job.error = error
                continue
            self._calibrate(harness, due, chosen)
        for entry in entries:
            entry.job.rewarm = self.options.cache == "warm" and len(self._entries) > 1
        if entries and self.options.sustain_s and not self._sustained:
            self._sustained = True
            _sustain([entry.job for entry in entries], self.options.sustain_s, self.platform, self.ranks)

    def _arrange(self, harness: Harness, entry: Series, conditions: Conditions) -> None:
        """Make the entry's job from its call."""
        fn, args, kwargs, setup = entry.call or _released()
        job, together = entry.job, self.ranks.together
        entry.forget()
        entry.conditions, entry.captured = None, None
        entry.seen.queue_overflows = any(conditions.overflows(each.launches) for each in entry.needs)
        job.work, job.setup, job.flush = bind(fn, args, kwargs), setup, conditions.flush
        job.gated &= conditions.gated
        if ring := conditions.ring:
            job.work = together(lambda: self._copies.rotating(fn, args, kwargs, ring))
            self.platform.synchronize()
            together(lambda: run_untimed(job, self.platform))  # the allocator grows to hold the results
        if conditions.graph:
            work, launches = job.work, (entry.seen.launches or 0) * conditions.calls
            if cause := why_no_graph(job, entry.seen, entry.libraries, harness, self.stream, self.ranks):
                raise cannot_capture(cause)
            if setup and harness.on_gpu:  # a capture calls the work, though nothing runs
                together(setup)
            together(lambda: self._graphs.replay_in(job, lambda stream: work(), entry.libraries))
            together(lambda: check_replay(job, launches, self.platform, self.stream))
            entry.captured, entry.seen.queue_overflows = work, False

    def _calibrate(self, harness: Harness, entry: Series, conditions: Conditions) -> None:
        timer, graph_by = announced(conditions.timer).name, entry.libraries if conditions.graph else None
        chain = conditions.graph and entry.seen.kernels * conditions.calls > 1
        step = max(self.ranks.gather(step_us(harness, timer, self.stream)))
        own = calibrate(
            harness, timer, self.stream, step_us=step, flush=conditions.flush, graph_by=graph_by, chain=chain
        )
        entry.conditions, entry.calibration, entry.step_us = conditions, min(self.ranks.gather(own)), step
        entry.brackets = None if step >= COARSE_US else 1
        entry.job.spread_phases(step >= COARSE_US)

    def _fill(self, harness: Harness, wanted: Mapping[Series, int]) -> bool:
        """False if it must start again, because some samples were taken with a gate that later ones lack."""
        fruitless = 0
        while missing := {e: n - len(e.samples_us) for e, n in wanted.items() if _lacks(e, n)}:
            before, order = sum(len(entry.samples_us) for entry in missing), list(self._rounds(missing))
            for start in range(0, len(order), SLOTS):
                gated = [entry for entry in missing if entry.job.gated]
                self._take(harness, order[start : start + SLOTS])
                lost = [entry for entry in gated if not entry.job.gated]
                if any(entry.seen.queue_overflows for entry in lost):
                    self._gated = False
                    return False
                if any(entry.job.held for entry in lost):  # it held the calls that do not wait, and those alone
                    return False
            fruitless = fruitless + 1 if sum(len(entry.samples_us) for entry in missing) == before else 0
            if fruitless > _MAX_FRUITLESS_PASSES:
                raise no_valid_samples(self.timer)
        return True

    def _rounds(self, missing: Mapping[Series, int]) -> Iterator[Series]:
        # An entry's first sample is warm-up, since it is the first to meet this gate and bracket.
        yield from (entry for entry in missing if not entry.warm)
        for index in range(max(missing.values())):
            due = [entry for entry, count in missing.items() if count > index]
            self._chance.shuffle(due)
            yield from due

    def _take(self, harness: Harness, batch: Sequence[Series]) -> None:
        if new := [entry for entry in dict.fromkeys(batch) if entry.brackets is None]:
            # The shorter of two, since one may be slow by accident.
            for entry, found in zip(new, self._brackets(harness, new, [_FIRST_LOOKS] * len(new)), strict=True):
                raw_us = min((sample.reading.raw_us for sample in found if sample), default=0)
                entry.brackets = brackets_for(raw_us - entry.calibration.bias_us, entry.step_us)
        for entry, found in zip(batch, self._brackets(harness, batch, [e.brackets or 1 for e in batch]), strict=True):
            entry.seen.throttled_by |= harness.throttled_by
            sample = found[0] if len(found) == 1 else averaged(found, entry.step_us, self._chance)
            if sample and entry.warm:
                entry.keep(sample)
            entry.warm = True

    def _brackets(self, harness: Harness, entries: Sequence[Series], counts: list[int]) -> list[list[Sample | None]]:
        jobs = [entry.job for entry, count in zip(entries, counts, strict=True) for _ in range(count)]
        batches = (jobs[start : start + SLOTS] for start in range(0, len(jobs), SLOTS))
        found = (sample for batch in batches for sample in self.ranks.sample(harness, batch, self.timer, self.stream))
        return [list(itertools.islice(found, count)) for count in counts]


def _lacks(entry: Series, count: int) -> bool:
    return entry.error is None and len(entry.samples_us) < count


def _sustain(jobs: Sequence[Job], seconds: float, platform: Platform, ranks: Ranks) -> None:
    """Keep the card busy. The calls between two waits double until they take 10 ms, so little is queued at the end."""
    deadline, calls = time.monotonic() + seconds, 1
    while ranks.agreed((started := time.monotonic()) < deadline):
        for job in jobs:
            results = None
            for _ in range(calls):
                results = job.attempt_call()
            settle(results)
        platform.synchronize()
        calls *= ranks.agreed(2 if time.monotonic() - started < 0.005 else 1)


def _released() -> NoReturn:
    raise MeasureError("This entry was released, and cannot be sampled again.")
