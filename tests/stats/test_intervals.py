import math

import numpy as np
import pytest
from scipy import stats

from kgauge.stats.location import geometric_mean, median_interval, trimmed_mean
from kgauge.stats.runs import time_ratio
from kgauge.stats.sequential import median_sequence
from kgauge.stats.stopping import MAX_SAMPLES, is_tight, next_count
from kgauge.stats.verdicts import judge, verdict_of


@pytest.mark.parametrize("count", [6, 9, 20, 100, 1001, 10_000])
def test_the_median_interval_is_the_tightest_that_reaches_its_confidence(count):
    low, high = median_interval(range(count))
    assert low + high == count - 1
    assert 2 * stats.binom.cdf(low, count, 0.5) <= 0.05 < 2 * stats.binom.cdf(low + 1, count, 0.5)


def test_the_sequence_holds_the_median_however_often_one_looks_and_the_plain_interval_does_not():
    draws = np.random.default_rng(0).lognormal(size=(300, 200)).tolist()

    def ever_misses(interval):
        looks = [[interval(values[:n]) for n in range(6, 200, 4)] for values in draws]
        return np.mean([any(not low <= 1 <= high for low, high in run) for run in looks])

    assert ever_misses(median_sequence) <= 0.05
    assert ever_misses(median_interval) > 0.1


def test_few_values_bound_nothing():
    assert median_sequence([1.0] * 8) == (-math.inf, math.inf)
    assert median_sequence(range(9)) == (0, 8)


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (1.011, 3, "faster"),
        (0.5, 0.989, "slower"),
        (0.995, 1.005, "same"),
        (1.002, 1.008, "same"),
        (1.005, 1.2, "unclear"),
        (0.9, 1.1, "unclear"),
    ],
)
def test_verdicts_need_the_whole_interval(low, high, verdict):
    assert verdict_of(low, high) == verdict


def stopped_early(random, slowdown, noise):
    drift = 1 + 0.2 * np.sin(np.arange(400) / 50)
    baseline, candidate = (drift * scale * random.lognormal(0, noise, 400) for scale in (1, 1 + slowdown))
    candidate[random.random(400) < 0.02] *= 5
    verdicts = (judge(baseline[:n].tolist(), candidate[:n].tolist()).verdict for n in (10, 20, 45, 100, 200, 400))
    return next((verdict for verdict in verdicts if verdict != "unclear"), "unclear")


def test_with_noise_drift_and_outliers_equals_do_not_differ_and_three_percent_is_found():
    random = np.random.default_rng(1)
    assert sum(stopped_early(random, 0, 0.03) in ("faster", "slower") for _ in range(100)) <= 5
    assert sum(stopped_early(random, 0.03, 0.03) == "slower" for _ in range(100)) >= 90


def test_one_tick_of_a_coarse_clock_is_no_verdict():
    assert judge([1.984] * 50, [2.016] * 50).verdict == "slower"
    assert judge([1.984] * 50, [2.016] * 50, resolution_us=0.032).verdict == "unclear"


def test_stopping():
    assert not is_tight([1.0] * 19) and is_tight([1.0] * 20)
    assert not is_tight([1.0, 1.03] * 20) and is_tight([1.0, 1.03] * 20, resolution=0.03)
    assert next_count(0, 0, 0) == 6
    assert next_count(6, 2, 1) == 0
    assert next_count(100, 1, 1.105) == 10
    assert next_count(MAX_SAMPLES, 1, 100) == 0


def test_repeated_runs_give_students_interval():
    old, new = [100, 103, 98, 101], [110, 107, 113]
    expected = stats.ttest_ind(np.log(new), np.log(old)).confidence_interval(0.99)
    ratio = time_ratio([[t] * 20 for t in old], [[t] * 20 for t in new], 0.99, 0)
    assert (ratio.low, ratio.high) == pytest.approx(np.exp(expected))


def test_means():
    assert geometric_mean([1, 4, 16]) == pytest.approx(4)
    assert trimmed_mean([100, 1, 2, 3, -50], 1) == 2
