"""Races on a model of a GPU's queue, where every candidate's true time is known."""

import itertools
import math
from types import SimpleNamespace

import pytest

import kgauge as kg
from kgauge.measure.sampler import sampler
from kgauge.measure.timers import cupti_timer
from kgauge.runtime import nvml
from kgauge.tuner.race import evaluator
from kgauge.tuner.race.racing import Drawn, race

from scripted_gpu import FLOOR_US, SIDE, ScriptedGpu
from virtual_clock import CLOCK, pause


@pytest.fixture
def gpu(monkeypatch):
    gpu = ScriptedGpu()
    monkeypatch.setattr(evaluator, "default_platform", lambda arrays: gpu)
    monkeypatch.setattr(cupti_timer, "activity", gpu)
    monkeypatch.setattr(nvml, "confidential_compute", lambda: False)
    return gpu


@pytest.mark.parametrize("timer", ["cuda_event", "globaltimer"])
def test_the_fastest_wins_with_its_true_time_and_few_are_inspected(gpu, timer, monkeypatch):
    inspected, inspect = [], sampler.inspect
    monkeypatch.setattr(sampler, "inspect", lambda *args: inspected.append(args) or inspect(*args))
    space = {"us": [100 - 2 * step for step in range(40)]}
    result = kg.tune(gpu.run, space, check=False, cache="warm", timer=timer)
    assert (result.best, result.timer) == ({"us": 22}, timer)
    assert [t.median_us for t in result.trials] == pytest.approx([us + FLOOR_US for us in space["us"]], abs=0.3)
    assert len(inspected) < 15


@pytest.mark.parametrize("in_view_us", [0, 30], ids=["seems to lead", "seems second"])
def test_work_on_a_side_stream_is_found_and_timed(gpu, in_view_us):
    def candidate(hides):
        gpu.run(in_view_us if hides else 20)
        if hides:
            gpu.run(90, SIDE)

    result = kg.tune(candidate, {"hides": [False, True]}, check=False)
    assert (result.best, result.timer) == ({"hides": False}, "cupti")
    assert result.trials[1].median_us >= 90


@pytest.mark.parametrize("space", [[1000, 50, 900], [1000, 900, 50], [50, 1000, 900, 800]])
@pytest.mark.parametrize("scale", [1, 0.05])
def test_one_stall_does_not_lose_the_best(gpu, space, scale):
    stall_ends = []

    def spin(us):
        if us == 50 and not stall_ends:
            stall_ends.append(CLOCK.monotonic() + 0.03)
        gpu.run(scale * us + 2500 * bool(stall_ends and CLOCK.monotonic() < stall_ends[0]))

    result = kg.tune(spin, {"us": space}, check=False, cache="warm")
    assert (result.best, result.over_runner_up.verdict) == ({"us": 50}, "faster")


def test_a_winner_is_never_behind_its_runner_up():
    """By medians "a" leads, and in three rounds of four "b" does."""
    rounds = {"a": itertools.cycle([10, 20, 21, 40]), "b": itertools.cycle([9, 19, 30, 39])}
    draw = lambda field, count: [Drawn(list(itertools.islice(rounds[c], count))) for c in field]  # noqa: E731
    state = race({"a": 10, "b": 11}, "a", draw, math.inf)
    assert state.ranking == ["b", "a"] and state.margin_over("a").speedup > 1


def tuned_with_host_cost(gpu, *pairs, **options):
    def candidate(host_us, gpu_us):
        pause(host_us / 1e3)
        if gpu_us:
            gpu.run(gpu_us)

    space = [{"host_us": host_us, "gpu_us": gpu_us} for host_us, gpu_us in pairs]
    result = kg.tune(candidate, space, check=False, **options)
    assert all(margin.speedup >= 1 for margin in (result.over_runner_up, result.over_default) if margin)
    return tuple(result.best.values()), " ".join(result.warnings)


@pytest.mark.parametrize(
    ("pairs", "best", "words"),
    [
        ([(0, 100), (5000, 90)], (0, 100), "host_us=5000, gpu_us=90 was passed over"),
        ([(5000, 90), (0, 100)], (0, 100), "passed over"),
        ([(5000, 90), (5000, 95), (0, 400)], (0, 400), "passed over"),
        ([(0, 100), (200, 90)], (200, 90), "Outside a graph, host_us=0, gpu_us=100 may be faster"),
        ([(0, 100), (0, 0)], (0, 100), "does no work on the GPU"),
        ([(0, 100), (50, 90)], (50, 90), ""),
        ([(300, 10), (330, 5)], (330, 5), ""),
        ([(0, 9000), (5000, 90)], (5000, 90), ""),
    ],
)
def test_the_hosts_cost_counts_where_the_gpu_would_wait_for_it(gpu, pairs, best, words):
    found, warnings = tuned_with_host_cost(gpu, *pairs)
    assert found == best and words in warnings and bool(words) == bool(warnings)


@pytest.fixture
def capturing(monkeypatch):
    library = SimpleNamespace(name="x", current_stream=int, capture=lambda work, on: on.capture(lambda stream: work()))
    monkeypatch.setattr(sampler, "capturing_libraries", lambda platform, arrays: [library])


def test_in_graphs_the_host_costs_nothing(gpu, capturing):
    assert tuned_with_host_cost(gpu, (0, 100), (5000, 90), mode="graph") == ((5000, 90), "")


@pytest.mark.parametrize("space", [[520, 480, 500], [500, 520, 480]])
def test_a_race_has_one_mode(gpu, capturing, space):
    def candidate(launches):
        for _ in range(launches):  # in a graph they follow each other more closely, and else the most seem fastest
            gpu.run(1 if gpu._captured is not None else 9 if launches < 520 else 2)

    result = kg.tune(candidate, {"launches": space}, check=False, cache="warm")
    assert result.best == {"launches": 480}
    assert [t.median_us / t.config["launches"] for t in result.trials] == pytest.approx([1 + FLOOR_US] * 3, abs=0.01)


def test_a_long_candidate_is_sampled_once_and_has_its_true_time(gpu):
    result = kg.tune(gpu.run, {"us": [20, 21, 22, 3000, 4000]}, check=False, cache="warm")
    assert [(t.samples, t.median_us) for t in result.trials[3:]] == [
        (1, pytest.approx(us + FLOOR_US)) for us in (3000, 4000)
    ]
