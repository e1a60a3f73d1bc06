"""Runs one call round after round, and puts the host's and the device's windows on one clock.

Scripts parse the summary lines and the JSON of `kgauge rounds`, so both are stable.
"""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kgauge.display.table import one_line
from kgauge.measure.sampler.harness import Job
from kgauge.measure.sampler.inspection import inspect, run_untimed
from kgauge.measure.sampler.warnings import Circumstances
from kgauge.measure.timers.clock_sync import ClockMap, read_clocks
from kgauge.measure.work import bind
from kgauge.measure.worker import Moments, Worker
from kgauge.runtime.arrays.libraries import current_stream
from kgauge.runtime.platform import Platform
from kgauge.stats.location import trimmed_mean
from kgauge.storage.formats import Format
from kgauge.suite.case import Case
from kgauge.suite.results import Row

TRIMMED = 10  # from each end


class Round(NamedTuple):
    host_us: float
    device_us: float
    orch_us: float
    sched_us: float
    elapsed_us: float


class Rounds(NamedTuple):
    rounds: Sequence[Round]
    clock_error_us: float
    seen: Circumstances

    def average(self) -> Round:
        return Round(*map(statistics.fmean, zip(*self.rounds, strict=True)))

    def trimmed_average(self) -> Round | None:
        """Each column without its own lowest and highest values. None unless some would be left."""
        if len(self.rounds) <= 2 * TRIMMED:
            return None
        return Round(*(trimmed_mean(column, TRIMMED) for column in zip(*self.rounds, strict=True)))


def round_of(moments: Moments, clock: ClockMap) -> Round:
    start_ns, end_ns = clock.to_host_ns(moments.device_began_ns), clock.to_host_ns(moments.device_ended_ns)
    # The device ran after the dispatch began and before it completed, which may be known better than the clocks are.
    shift_ns = max(moments.began_ns - start_ns, min(0, moments.completed_ns - end_ns))
    timing = moments.timing()
    return Round(
        timing.host_wall_us,
        timing.device_wall_us,
        (moments.submitted_ns - moments.began_ns) / 1e3,
        (end_ns - start_ns) / 1e3,
        (max(moments.submitted_ns, end_ns + shift_ns) - moments.began_ns) / 1e3,
    )


def run_rounds(fn: Callable[..., Any], case: Case, count: int, platform: Platform, *, prepared: bool) -> Rounds:
    """Warm-up is not among the rounds, and neither is the case's set-up, which runs before each."""
    job = Job(bind(fn, case.args, case.kwargs), case.setup)
    run_untimed(job, platform)
    seen = inspect(job, platform, current_stream(platform.device, case.args))
    with Worker() as worker:
        if prepared:
            run = functools.partial(worker._run_prepared, worker.prepare(fn, *case.args, **case.kwargs))
        else:
            run = functools.partial(worker._run, fn, tuple(case.args), dict(case.kwargs))
        points, moments = [read_clocks(platform)], []
        for _ in range(count + 1):  # the first is slow, being the first to go this way
            if case.setup:
                case.setup()
                platform.synchronize()
            moments.append(run())
        clock = ClockMap.fit([*points, read_clocks(platform)])
    return Rounds([round_of(each, clock) for each in moments[1:]], clock.error_ns / 1e3, seen)


ROUNDS = Format("kgauge-rounds", 1)
_COLUMNS = ("Host", "Device", "Orch", "Sched", "Elapsed")


def rounds_lines(row: Row, rounds: Rounds | None, device: str) -> Iterator[str]:
    yield one_line(f"== {row.label} on {device}")
    if rounds is None:
        yield one_line(f"{row.status}: {row.message}")
        return
    yield f"{'Round':>6}" + "".join(f"{f'{name} (us)':>15}" for name in _COLUMNS)
    for index, values in enumerate(rounds.rounds):
        yield f"{index:>6}" + "".join(f"{value:>15.3f}" for value in values)
    for kind, summary in (("Avg", rounds.average()), ("Trimmed Avg", rounds.trimmed_average())):
        for name, value in zip(_COLUMNS, summary or (), strict=False):
            yield f"{'' if name == 'Elapsed' else f'{name} '}{kind}: {value:.3f} us"
    if rounds.seen.other_streams:
        yield "Warning: the work uses another stream, which Device and Sched see only if the current one waits for it."


def rounds_json(environment: Mapping[str, Any], found: Sequence[tuple[Row, Rounds | None]]) -> str:
    rows = []
    for row, rounds in found:
        fields = row.head()
        if rounds is not None:
            trimmed = rounds.trimmed_average()
            fields |= {
                "rounds": [each._asdict() for each in rounds.rounds],
                "avg": rounds.average()._asdict(),
                "trimmed_avg": trimmed and trimmed._asdict(),
                "clock_error_us": rounds.clock_error_us,
                "other_streams": rounds.seen.other_streams,
            }
        rows.append(fields)
    return ROUNDS.dumps(environment=environment, rows=rows)
