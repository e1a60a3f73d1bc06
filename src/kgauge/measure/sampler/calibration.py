"""What a bracket adds to the work inside it.

An empty bracket does not show that, since it launches nothing. One around the shortest kernel does, once that kernel's
own time, the floor, is known: it is the slope between graphs of few and of many empty kernels.

The kernel in the bracket stores one word, as all real work stores something. The bracket stays open until stores have
landed, which takes about 0.2 µs after a flush, and CUPTI does not count that wait.
"""

import functools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from kgauge.cupti.holder import holder_of
from kgauge.errors import MeasureError
from kgauge.measure.sampler.clock_steps import COARSE_US, are_alike
from kgauge.measure.sampler.graphs import Graphs
from kgauge.measure.sampler.harness import Harness, Job
from kgauge.measure.sampler.inspection import run_untimed
from kgauge.measure.timers.brackets import SLOTS
from kgauge.measure.timers.kernels import Launcher, Words, kernels_on
from kgauge.runtime.arrays.libraries import ArrayLibrary
from kgauge.runtime.bounded import BoundedDict
from kgauge.stats.location import trimmed_mean

_FEW, _MANY, _SLOPE_SAMPLES = 100, 300, 5
_BATCHES = 2
_ATTEMPTS = 3
_SMALLEST_US = 1e-3


class Calibration(NamedTuple):
    bias_us: float = 0.0
    floor_us: float = _SMALLEST_US  # the shortest work that the timer can tell from none


_known: BoundedDict[tuple[Any, ...], Calibration] = BoundedDict(256)


def calibrate(
    harness: Harness,
    timer: str,
    stream: int,
    *,
    step_us: float,
    flush: bool,
    graph_by: Sequence[ArrayLibrary] | None = None,
    chain: bool = False,
) -> Calibration:
    """Measured once for each device, timer, state of the cache and way of launching.

    `chain` says that the graph has several kernels. A stamp starts 0.6 µs later after such a graph than after another.
    """
    if not harness.timer(timer).calibrated:
        return Calibration()
    # A profiler that is recording adds to every launch.
    profiled = holder_of("activity") or holder_of("profiler")
    owner = None if graph_by is None else tuple(library.name for library in graph_by[:1])
    key = (harness.platform, timer, flush, owner, chain, profiled, step_us, harness.on_gpu and harness.gate.name)
    return _known.get(key) or _known.put(key, _measure(harness, timer, stream, step_us, flush, graph_by, chain))


def _measure(
    harness: Harness,
    timer: str,
    stream: int,
    step_us: float,
    flush: bool,
    graph_by: Sequence[ArrayLibrary] | None,
    chain: bool,
) -> Calibration:
    kernels, word = kernels_on(harness.platform), Words(harness.platform, 1)

    def launch_all(launches: Sequence[Launcher], on: int) -> None:
        for launch in launches:
            launch(on, word.address(0))

    def readings(job: Job, count: int) -> list[float]:
        run_untimed(job, harness.platform)
        found = list[float]()
        for _ in range(_ATTEMPTS):
            found += [sample.reading.raw_us for sample in harness.run([job] * count, timer, stream)[1:] if sample]
            if len(found) > count // 2:
                return found
        raise job.error or no_valid_samples(timer)

    def graph_us(count: int) -> float:
        graph = harness.platform.capture(functools.partial(launch_all, [kernels.empty] * count))
        return statistics.median(readings(Job(functools.partial(graph.launch, stream)), _SLOPE_SAMPLES + 1))

    floor_us = max((graph_us(_MANY) - graph_us(_FEW)) / (_MANY - _FEW), _SMALLEST_US)
    nodes = [kernels.empty, kernels.stamp] if chain else [kernels.stamp]
    job = Job(functools.partial(kernels.stamp, stream, word.address(0)), flush=flush)
    if graph_by is not None:
        Graphs(harness.platform, stream).replay_in(job, functools.partial(launch_all, nodes), graph_by)
    job.spread_phases(coarse := step_us >= COARSE_US)
    found = [us for _ in range(_BATCHES) for us in readings(job, SLOTS)]
    if coarse:  # the rarer of two neighbouring readings is no stray
        usual_us = statistics.median_low(found)
        mean_us = statistics.fmean(us for us in found if are_alike(us, usual_us, step_us))
    else:  # the mean of the middle half resolves less than one step of the clock, which a median cannot
        mean_us = trimmed_mean(found, len(found) // 4)
    return Calibration(mean_us - len(nodes) * floor_us, floor_us)


def no_valid_samples(timer: str) -> MeasureError:
    return MeasureError(
        f"The {timer} timer gives negative times, as events can under confidential compute. "
        f'Use timer="{"host" if timer == "globaltimer" else "globaltimer"}".'
    )
