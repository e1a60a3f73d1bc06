"""Untimed calls that find out what a callable does, and whether a graph can stand in for it."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from kgauge.cupti import activity
from kgauge.errors import CompileError, CuptiError, SetupError
from kgauge.measure.sampler.harness import Harness, Job
from kgauge.measure.sampler.ranks import ALONE, Ranks
from kgauge.measure.sampler.warnings import Circumstances
from kgauge.measure.timers.cupti_timer import footprint_of
from kgauge.measure.timers.kernels import kernels_on
from kgauge.measure.work import cannot_capture, finished
from kgauge.runtime.arrays.libraries import ArrayLibrary
from kgauge.runtime.bounded import once
from kgauge.runtime.nvml import monitor_of
from kgauge.runtime.platform import Platform


def run_untimed(job: Job, platform: Platform) -> Any:
    """Set up, call and wait. It notes the host's time, by which the gate's time-out is set."""
    if job.setup:
        job.setup()
    return finished(platform, lambda: _timed_call(job))


@once
def build_tools(platform: Platform) -> None:
    """With an empty cache, CUPTI's callbacks and the timers' kernels each take a compiler's run. These overlap."""
    with ThreadPoolExecutor() as pool:  # `inspect` meets any failure again, and reports it
        pool.submit(activity.callbacks)
        pool.submit(monitor_of, platform)
        pool.submit(np.unique, [0])  # reading CUPTI's records calls it, and its first call imports numpy.ma
        kernels_on(platform).mark  # noqa: B018


def inspect(job: Job, platform: Platform, stream: int) -> Circumstances:
    """Call once more, under CUPTI where that is possible."""
    if platform.simulated:
        run_untimed(job, platform)
        return Circumstances()
    build_tools(platform)
    if job.setup:
        job.setup()
    called, raised = False, None

    def call() -> Any:
        nonlocal called, raised
        called = True
        try:
            return _timed_call(job)
        except Exception as error:  # kept apart, since the callable may raise the same errors as CUPTI
            raised = error

    try:
        seen = Circumstances(*footprint_of(call, platform, stream))
    except (CuptiError, SetupError, CompileError) as error:
        seen = Circumstances(unchecked_because=str(error))
    if not called:
        finished(platform, call)
    if raised:
        raise raised
    return seen


def _timed_call(job: Job) -> Any:
    started_ns = time.perf_counter_ns()
    result = job.work()
    job.host_ns = time.perf_counter_ns() - started_ns
    return result


def why_no_graph(
    job: Job,
    seen: Circumstances,
    libraries: Sequence[ArrayLibrary],
    harness: Harness,
    stream: int,
    ranks: Ranks = ALONE,
) -> str | None:
    """Asked before capturing, since a capture that fails does not say why."""
    if not harness.on_gpu:
        return None
    if not all(ranks.gather(bool(libraries))):
        return "only work on torch's or CuPy's current stream can be captured"
    if seen.queue_overflows:  # it would time the gate out, whether it waits or not
        return None
    trial = Job(job.work, job.setup, host_ns=job.host_ns)
    while trial.gated and not trial.held:
        ranks.sample(harness, [trial], "globaltimer", stream)
        if trial.error:
            raise trial.error
    return None if trial.gated else "it waits for the GPU"


def check_replay(replay: Job, launches: int | None, platform: Platform, stream: int) -> None:
    """Work on a stream that the capture does not reach runs at once, and would be lost."""
    replayed = inspect(replay, platform, stream).launches
    if launches and replayed is not None and replayed < launches:
        raise cannot_capture(f"the graph holds {replayed} of its {launches} launches; the rest use another stream")
