"""`bench`."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kgauge.errors import InputError
from kgauge.measure.timers import TIMERS
from kgauge.runtime.libraries import arrays_in, current_stream
from kgauge.runtime.selection import default_platform
from kgauge.stats.location import median_interval

_MIN_SAMPLES, _MAX_SAMPLES = 6, 100


@dataclass(frozen=True)
class Measurement:
    samples_us: tuple[float, ...]
    timer: str
    platform: str

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples_us)

    @property
    def ci_us(self) -> tuple[float, float]:
        return median_interval(self.samples_us)


def bench(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    timer: str = "auto",
    setup: Callable[[], Any] | None = None,
    max_time_s: float | None = None,
) -> Measurement:
    """Time `fn(*args, **kwargs)` with a cold L2."""
    arrays = list(arrays_in((args, kwargs)))
    platform = default_platform(arrays)
    if timer == "auto":
        timer = "host" if platform.name == "sim" else "cuda_event"
    if timer not in TIMERS:
        raise InputError(f"Unknown timer {timer!r}. Use one of: auto, {', '.join(TIMERS)}.")
    stream = current_stream(platform.device, arrays)
    bracket, work = TIMERS[timer](platform, stream), functools.partial(fn, *args, **(kwargs or {}))
    flush = platform.allocate(8 * platform.info.l2_bytes if platform.name == "cuda" else 0)
    bracket.time_us(work)
    samples: list[float] = []
    deadline = time.monotonic() + (0.1 if max_time_s is None else max_time_s)
    while len(samples) < _MIN_SAMPLES or (len(samples) < _MAX_SAMPLES and time.monotonic() < deadline):
        if setup:
            setup()
        platform.fill(flush.pointer, 0, flush.nbytes, stream)
        samples.append(bracket.time_us(work))
    return Measurement(tuple(samples), timer, platform.name)
