"""An interval for the median that stays valid however often one looks and whenever one stops."""

import bisect
import functools
import itertools
import math
from collections.abc import Sequence

# The mixture's Beta(a, a) prior. At 2, the interval is finite from 9 values on, and near its tightest at 20 to 200.
_PRIOR = 2.0


def median_sequence(values: Sequence[float], confidence: float = 0.95) -> tuple[float, float]:
    """With probability `confidence`, this holds the median at every length of `values` at once.

    It inverts a sign test whose likelihood ratio is mixed over a beta prior. That ratio is a martingale, so by
    Ville's inequality it ever passes 1 / (1 − confidence) with at most that chance. Too few values give (−inf, inf).
    """
    rank = _rejected_counts(len(values), confidence) - 1
    if rank < 0:
        return -math.inf, math.inf
    ordered = sorted(values)
    return ordered[rank], ordered[-1 - rank]


def fewest_values(confidence: float) -> int:
    """How many values the first finite interval needs."""
    return next(count for count in itertools.count(1) if _rejected_counts(count, confidence))


@functools.lru_cache(maxsize=4096)
def _rejected_counts(count: int, confidence: float) -> int:
    """How many of "0, 1, 2, … values lie below it" rule a point out as the median."""

    def plausible(below: int) -> bool:
        mixed = _log_beta(_PRIOR + below, _PRIOR + count - below) - _log_beta(_PRIOR, _PRIOR)
        return mixed + count * math.log(2) < -math.log(1 - confidence)

    return bisect.bisect_left(range(count // 2 + 1), True, key=plausible)


def _log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
