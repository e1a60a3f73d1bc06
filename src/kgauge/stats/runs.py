"""How much slower one set of runs is than another, where each run was a process of its own."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from kgauge.stats.location import median_interval

MIN_REPEATS = 3  # with fewer, the spread between runs is too uncertain to be of use

Runs = Sequence[Sequence[float]]


class Ratio(NamedTuple):
    """New time over old time."""

    value: float
    low: float
    high: float


def has_repeats(old: Runs, new: Runs) -> bool:
    return min(len(old), len(new)) >= MIN_REPEATS


def time_ratio(old: Runs, new: Runs, confidence: float, noise: float) -> Ratio:
    """The interval allows for the spread within runs, for that between repeated runs, and for a share `noise`."""
    old_logs, new_logs = ([math.log(statistics.median(run)) for run in runs] for runs in (old, new))
    value = math.exp(statistics.fmean(new_logs) - statistics.fmean(old_logs))
    repeated = has_repeats(old, new)
    (old_low, old_high), (new_low, new_high) = (_bounds(runs, confidence, repeated) for runs in (old, new))
    low, high = new_low / old_high, new_high / old_low
    if repeated:
        reach = math.exp(_t_reach(old_logs, new_logs, confidence))
        low, high = min(low, value / reach), max(high, value * reach)
    return Ratio(value, low / (1 + noise), high * (1 + noise))


def _bounds(runs: Runs, confidence: float, repeated: bool) -> tuple[float, float]:
    lows, highs = zip(*(median_interval(run, confidence) for run in runs), strict=True)
    return (statistics.median(lows), statistics.median(highs)) if repeated else (min(lows), max(highs))


def _t_reach(old: Sequence[float], new: Sequence[float], confidence: float) -> float:
    """Half of Student's interval for the difference of two means, with a pooled variance."""
    from scipy.special import stdtrit

    freedom = len(old) + len(new) - 2
    variance = sum((len(side) - 1) * statistics.variance(side) for side in (old, new)) / freedom
    return float(stdtrit(freedom, (1 + confidence) / 2)) * math.sqrt(variance * (1 / len(old) + 1 / len(new)))
