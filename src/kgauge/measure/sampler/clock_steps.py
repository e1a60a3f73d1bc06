"""Each timer's own step, and times that are finer than it.

Before Hopper the GPU's clock steps by about 1 µs. A bracket then reads too little or too much, by where between two
ticks it starts. Brackets that start at n evenly spread places have a mean that is right to an n-th of the step. So a
sample of a short call is the mean of several brackets, each with its own set-up and flush.
"""

import functools
import itertools
import random
import statistics
from collections.abc import Sequence

from kgauge.measure.sampler.harness import Harness, Job, Sample
from kgauge.measure.sampler.inspection import run_untimed
from kgauge.measure.timers.brackets import SLOTS
from kgauge.measure.timers.kernels import kernels_on
from kgauge.runtime.bounded import BoundedDict
from kgauge.runtime.platform import Platform

COARSE_US = 0.25
_MOST_BRACKETS = 16
_HOST_STEP_US = 1e-3
_PRECISION = 0.01
_TICKS = 4  # over which the lengths that show a step are spread
_ALIKE_STEPS = 3

_known: BoundedDict[tuple[Platform, str], float] = BoundedDict(64)


def step_us(harness: Harness, timer: str, stream: int) -> float:
    """Events and CUPTI read the GPU's clock too, so they are measured only where %globaltimer is coarse."""
    if timer == "host":
        return _HOST_STEP_US
    clock_us, key = kernels_on(harness.platform).clock_step_ns / 1e3, (harness.platform, timer)
    if timer == "globaltimer" or clock_us < COARSE_US:
        return clock_us
    return _known.get(key) or _known.put(key, _widest_gap_us(harness, timer, stream, clock_us))


def _widest_gap_us(harness: Harness, timer: str, stream: int, clock_us: float) -> float:
    """Between the readings of work of closely spaced lengths. It is an upper bound of the step."""
    work = kernels_on(harness.platform).phase_as_work
    jobs = [Job(functools.partial(work, stream, _TICKS * index, SLOTS)) for index in range(SLOTS)]
    run_untimed(jobs[0], harness.platform)
    readings = sorted(sample.reading.raw_us for sample in harness.run(jobs, timer, stream) if sample)
    middle = readings[SLOTS // 8 : -SLOTS // 8]  # strays lie at the ends
    return min(max((b - a for a, b in itertools.pairwise(middle)), default=0) or clock_us, clock_us)


def brackets_for(time_us: float, step_us: float) -> int:
    """In one sample. It is a power of two, since so many of a job's phases in a row are evenly spread."""
    count = 1
    while COARSE_US <= step_us > count * _PRECISION * time_us and count < _MOST_BRACKETS:
        count *= 2
    return count


def are_alike(a_us: float, b_us: float, step_us: float) -> bool:
    """Whether rounding and jitter can account for the difference between two readings."""
    return abs(a_us - b_us) <= _ALIKE_STEPS * step_us


def averaged(brackets: Sequence[Sample | None], step_us: float, chance: random.Random) -> Sample | None:
    """The mean of one bracket and those that are like it, so that uneven calls still give uneven samples."""
    found = [sample for sample in brackets if sample]
    if len(found) <= len(brackets) // 2:
        return None
    one = chance.choice(found)
    alike = [each for each in found if are_alike(each.reading.raw_us, one.reading.raw_us, step_us)]
    reading = one.reading._replace(raw_us=statistics.fmean(each.reading.raw_us for each in alike))
    return Sample(reading, statistics.median(each.host_us for each in alike))
