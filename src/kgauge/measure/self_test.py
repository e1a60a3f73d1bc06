"""Tries each timer on kernels that spin for a known time."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from kgauge.errors import KgaugeError
from kgauge.measure.bench import bench
from kgauge.measure.timers.kernels import kernels_on
from kgauge.runtime.arrays.libraries import current_stream
from kgauge.runtime.platform import Platform

_SPINS_US = (2, 20, 200)
_TOLERANCE_US, _TOLERANCE = 0.5, 0.03
_HOST_ALLOWANCE_US = 100  # for a launch and a wait


class TimerTest(NamedTuple):
    timer: str
    expected_us: float
    measured_us: float | None = None
    passed: bool = False
    error: str = ""


def try_timers(platform: Platform) -> Iterator[TimerTest]:
    """A kernel takes as long as it spins, plus the time of an empty kernel."""
    kernels, stream = kernels_on(platform), current_stream(platform.device)
    empty_us = bench(kernels.empty, (stream, 0), timer="globaltimer", cache="warm").floor_us
    for timer in ("cuda_event", "globaltimer", "cupti", "host"):
        for spin_us in _SPINS_US:
            expected_us = spin_us + empty_us
            try:
                m = bench(functools.partial(kernels.spin, stream, 1000 * spin_us), timer=timer, cache="warm")
            except KgaugeError as error:
                yield TimerTest(timer, expected_us, error=str(error))
                break
            slack_us = max(_TOLERANCE_US, _TOLERANCE * expected_us) + kernels.clock_step_ns / 1e3
            passed = -slack_us <= m.median_us - expected_us <= slack_us + _HOST_ALLOWANCE_US * (timer == "host")
            yield TimerTest(timer, expected_us, m.median_us, passed)
