"""When there are enough samples."""

import statistics
from collections.abc import Sequence

from kgauge.stats.location import median_interval

MIN_SAMPLES = 6  # fewer cannot give a 95% interval for a median
MAX_SAMPLES = 10_000
ENOUGH_SAMPLES = 20  # fewer may agree by chance
PRECISION = 0.005


def is_tight(samples: Sequence[float], resolution: float = 0.0) -> bool:
    """Whether the median's 95% interval is within ±0.5%, or within the clock's own step."""
    if len(samples) < ENOUGH_SAMPLES:
        return False
    low, high = median_interval(samples)
    return (high - low) / 2 <= max(PRECISION * statistics.median(samples), resolution)


def next_count(taken: int, spent_s: float, budget_s: float) -> int:
    """How many more rounds to draw before looking again. 0 once the budget is spent."""
    if taken < MIN_SAMPLES:
        return MIN_SAMPLES - taken
    wanted = ENOUGH_SAMPLES - taken if taken < ENOUGH_SAMPLES else taken // 2
    affordable = (budget_s - spent_s) * taken / max(spent_s, 1e-9)
    return int(max(0, min(wanted, affordable, MAX_SAMPLES - taken)))
