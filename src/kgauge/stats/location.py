"""Where a sample lies: the median with its interval, and means."""

import functools
import math
from collections.abc import Sequence


def median_interval(samples: Sequence[float], confidence: float = 0.95) -> tuple[float, float]:
    """A distribution-free interval for the median, from order statistics.

    Too few samples (under 6, at 95%) cannot reach the confidence; their whole range is given.
    """
    ordered = sorted(samples)
    rank = _interval_rank(len(ordered), confidence)
    return ordered[rank], ordered[-1 - rank]


@functools.lru_cache(maxsize=1024)
def _interval_rank(count: int, confidence: float) -> int:
    # The largest k with P(Binomial(count, 1/2) <= k) <= (1 - confidence) / 2, summed in logarithms.
    log_scale = math.lgamma(count + 1) - count * math.log(2)
    start = max(0, int(count / 2 - 5 * math.sqrt(count)))  # the terms before it sum to under 1e-20
    tail = 0.0
    for k in range(start, count + 1):
        tail += math.exp(log_scale - math.lgamma(k + 1) - math.lgamma(count - k + 1))
        if tail > (1 - confidence) / 2:
            return max(k - 1, 0)
    return 0


def geometric_mean(values: Sequence[float]) -> float:
    return math.exp(math.fsum(map(math.log, values)) / len(values))


def trimmed_mean(values: Sequence[float], dropped: int) -> float:
    """The mean without the `dropped` lowest and the `dropped` highest."""
    kept = sorted(values)[dropped : len(values) - dropped]
    return math.fsum(kept) / len(kept)
