import math
import random
import statistics

import pytest

import kgauge as kg
from kgauge.tuner.race.racing import Drawn, race
from kgauge.tuner.search.spaces import Space


def test_a_space_of_a_billion_is_sampled_and_its_optimum_is_neared():
    space, asked = {name: range(10) for name in "abcdefghi"}, []

    def allowed(config):
        asked.append(config)
        return config["a"] != config["b"]

    def cost(config):
        return 1 + sum((value - at) ** 2 for at, value in enumerate(config.values()))

    result = kg.search(space, cost, constraint=allowed, max_trials=100)
    rng = random.Random(0)
    by_chance = min(cost({name: rng.randrange(10) for name in space}) for _ in range(100))
    assert result.cost < by_chance / 2
    assert len(asked) < 100_000
    assert len({tuple(trial.config.values()) for trial in result.trials}) == 100
    assert all(trial.config["a"] != trial.config["b"] for trial in result.trials)


def test_one_axis_of_a_billion_values_is_not_listed():
    result = kg.search({"n": range(10**9)}, lambda config: abs(config["n"] - 123_456_789), max_trials=60)
    assert result.cost < 1e6


def test_a_small_space_is_tried_in_full_and_failures_are_passed_over():
    costs = {1: None, 2: math.nan, 3: 7.0, 4: -2.0, 5: math.inf}
    result = kg.search({"n": list(costs), "name": ["x", None]}, lambda config: costs[config["n"]])
    assert (result.best["n"], result.cost, len(result.trials)) == (4, -2.0, 10)


def test_a_seed_fixes_the_search():
    def order(seed):
        space = {"a": range(30), "b": ["x", "y", (1, 2)]}
        return [t.config for t in kg.search(space, lambda c: c["a"] * 7 % 11, max_trials=25, seed=seed).trials]

    assert order(1) == order(1) != order(2)


def test_a_listed_space_gives_only_its_configs():
    configs = [{"a": a, **({"b": a % 3} if a % 2 else {})} for a in range(40)]
    result = kg.search(configs, lambda config: abs(config["a"] - 31), max_trials=35)
    assert result.best == {"a": 31, "b": 1}
    assert all(trial.config in configs for trial in result.trials)


@pytest.mark.parametrize(
    ("space", "options", "error", "words"),
    [
        ({"a": []}, {}, kg.InputError, "a has no values"),
        ({"a": 3}, {}, kg.InputError, "must be a list"),
        ([], {}, kg.InputError, "one or more dicts"),
        ({"a": [object()]}, {}, kg.InputError, "another name in every process"),
        ({"a": [lambda: 1, lambda: 2]}, {}, kg.InputError, "its own name"),
        ({"a": [1]}, {"max_trials": 0}, kg.InputError, "at least 1"),
        ({"a": [1, 2]}, {"constraint": lambda config: False}, kg.InputError, "allows no config"),
        ({"a": [1, 2]}, {}, kg.TuneError, "All 2 configs"),
    ],
)
def test_bad_searches_are_explained(space, options, error, words):
    with pytest.raises(error, match=words):
        kg.search(space, lambda config: None, **options)


def test_a_space_is_known_by_its_values_and_not_their_order():
    assert Space({"a": [1, 2], "b": [3]}).digest == Space({"b": [3], "a": [2, 1]}).digest
    assert Space({"a": [1, 2]}).digest != Space({"a": [1, 2, 3]}).digest


def noisy_race(true_us, seed, default=0):
    rng = random.Random(seed)

    def sample(candidate, drift=1.0):
        return true_us[candidate] * drift * rng.lognormvariate(0, 0.02) * (3 if rng.random() < 0.03 else 1)

    def draw(field, count):
        drifts = [rng.uniform(1, 1.05) for _ in range(count)]
        return [Drawn([sample(candidate, drift) for drift in drifts]) for candidate in field]

    return race({c: min(sample(c), sample(c)) for c in range(len(true_us))}, default, draw, math.inf)


def test_a_race_finds_a_three_percent_lead_and_spends_little_on_losers(monkeypatch):
    monkeypatch.setattr("kgauge.tuner.race.racing._PATIENCE_S", 60)
    true_us = [300, *(100 * 1.03**k for k in range(47))]
    races = [noisy_race(true_us, seed) for seed in range(40)]
    assert sum(state.ranking[0] == 1 for state in races) >= 38
    assert statistics.mean(sum(map(len, state.samples_us.values())) for state in races) < 300
    intervals = [state.margin_over(0) for state in races if state.ranking[0] == 1]
    assert sum(margin.low <= 3 <= margin.high < math.inf for margin in intervals) >= 35


def test_equal_leaders_are_not_called_faster(monkeypatch):
    monkeypatch.setattr("kgauge.tuner.race.racing._PATIENCE_S", 60)
    races = [noisy_race([100, 100, 100], seed) for seed in range(40)]
    assert sum(state.margin_over(state.ranking[1]).verdict == "faster" for state in races) <= 2
