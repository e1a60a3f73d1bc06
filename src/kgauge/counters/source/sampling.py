"""Samples a call, and says which launch each sample belongs to."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kgauge.counters.launches import Work
from kgauge.counters.replay import Replay
from kgauge.cupti import capture, pc_sampling
from kgauge.cupti.activity_rows import demangle
from kgauge.errors import CountersError
from kgauge.runtime.cuda.platform import CudaPlatform

Stalls = dict[int, Counter[str]]  # by the instruction's offset, then by reason

_SHORTEST_PERIOD, _MOST_SAMPLES = 8, 400_000  # shorter periods, and fuller buffers, drop samples
_ENOUGH_SAMPLES, _MOST_CALLS, _MOST_SECONDS = 10_000, 8, 0.3
_MINOR_SHARE = 0.05


class Compiled(NamedTuple):
    checksum: int  # of its cubin
    symbol: str


class CallSamples(NamedTuple):
    launches: list[capture.SeenLaunch]  # outside graphs; none if the callback missed any
    by_launch: dict[int, tuple[Compiled, Stalls]]  # by number among those
    by_function: dict[Compiled, Stalls]  # the rest, which are those of graphs


def period_for(cycles: float, sm_count: int) -> int:
    return max(math.ceil(math.log2(max(cycles, 1) * sm_count / _MOST_SAMPLES)), _SHORTEST_PERIOD)


def sample(platform: CudaPlatform, replay: Replay, kernels: Sequence[Work]) -> CallSamples:
    """Calls until each kernel that matters has enough samples. It needs `capture.afresh`."""
    context, total_us = int(platform.context.handle), sum(kernel.duration_us for kernel in kernels)
    expected = [kernel.name for kernel in kernels if not kernel.graph_launch]
    major = {kernel.name for kernel in kernels if kernel.duration_us >= _MINOR_SHARE * total_us}
    found = CallSamples([], {}, defaultdict(lambda: defaultdict(Counter)))
    tally: Counter[str] = Counter()
    period = period_for(total_us * platform.clock_hz / 1e6, platform.info.sm_count)
    with pc_sampling.enabled(context, period) as sampler:
        deadline = time.monotonic() + _MOST_SECONDS
        for _ in range(_MOST_CALLS):
            replay.prepare()
            with sampler.running() as rows, capture.launches(context) as launches:
                replay.call()
            if not _are(launches, expected):
                launches = []
            found.launches[:] = launches
            numbers = {launch.correlation: number for number, launch in enumerate(launches)}
            for row in rows:
                function = Compiled(row.checksum, row.symbol)
                if (number := numbers.get(row.correlation)) is None or demangle(row.symbol) != expected[number]:
                    stalls = found.by_function[function]
                else:
                    first, stalls = found.by_launch.setdefault(number, (function, defaultdict(Counter)))
                    if first != function:
                        raise CountersError(f"Launch {number + 1} ran another build of its kernel in a later call.")
                stalls[row.offset].update(row.stalls)
                tally[demangle(row.symbol)] += sum(row.stalls.values())
            if all(tally[name] >= _ENOUGH_SAMPLES for name in major) or time.monotonic() > deadline:
                break
    return found


def _are(launches: Sequence[capture.SeenLaunch], names: Sequence[str]) -> bool:
    return [demangle(launch.symbol) for launch in launches] == list(names)
