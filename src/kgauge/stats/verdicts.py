"""Whether a candidate is faster than a baseline, from samples that were taken in pairs."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from kgauge.stats.sequential import median_sequence

MARGIN = 0.01


class Judgement(NamedTuple):
    speedup: float
    low: float
    high: float
    verdict: str  # "faster", "slower", "same" or "unclear"


def judge(
    baseline_us: Sequence[float], candidate_us: Sequence[float], confidence: float = 0.95, resolution_us: float = 0.0
) -> Judgement:
    """The median of the pairs' ratios. Samples pair up from the end, so drift that they share cancels."""
    pairs = list(zip(reversed(baseline_us), reversed(candidate_us), strict=False))
    log_ratios = [math.log(baseline / candidate) for baseline, candidate in pairs]
    low, high = median_sequence(log_ratios, confidence)
    # A clock that ticks rounds a small difference up to a whole tick, or down to none.
    rounding = math.log1p(resolution_us / 2 / statistics.median(map(min, pairs)))
    low, high = math.exp(low - rounding), math.exp(high + rounding)
    return Judgement(math.exp(statistics.median(log_ratios)), low, high, verdict_of(low, high))


def verdict_of(low: float, high: float) -> str:
    """ "same" is an equivalence test: the whole interval of the speed-up must lie within the margin."""
    if low > 1 + MARGIN:
        return "faster"
    if high < 1 / (1 + MARGIN):
        return "slower"
    return "same" if low >= 1 / (1 + MARGIN) and high <= 1 + MARGIN else "unclear"
