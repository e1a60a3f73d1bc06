"""Work whose calls are not alike, so that a median hides part of what they cost."""

import statistics
from collections.abc import Sequence

_SLOW_FACTOR, _SLOW_EXTRA_US = 1.5, 2.0  # jitter stays below both
MATTERS = 1.1


def slow_count(samples_us: Sequence[float]) -> int:
    """How many samples are far slower than the quickest tenth. 0 unless they raise the mean by over 10%."""
    ordered = sorted(samples_us)
    limit_us = _SLOW_FACTOR * ordered[len(ordered) // 10] + _SLOW_EXTRA_US
    quick = [us for us in ordered if us <= limit_us]
    return len(ordered) - len(quick) if statistics.fmean(ordered) > MATTERS * statistics.fmean(quick) else 0


def means_contradict(verdict: str, baseline_us: Sequence[float], candidate_us: Sequence[float], fewest: int) -> bool:
    """Whether one side has at least `fewest` more slow samples, and they undo the verdict that the medians gave."""
    if abs(slow_count(baseline_us) - slow_count(candidate_us)) < fewest:
        return False
    speedup = statistics.fmean(baseline_us) / statistics.fmean(candidate_us)
    holds = {"faster": speedup > 1, "slower": speedup < 1, "same": 1 / MATTERS < speedup < MATTERS}
    return not holds.get(verdict, True)
