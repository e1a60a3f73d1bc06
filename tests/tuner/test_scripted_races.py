"""Races on a model of a GPU's queue, where every candidate's true time is known."""

import pytest

import kgauge as kg
from kgauge.measure.sampler import sampler
from kgauge.measure.timers import cupti_timer
from kgauge.runtime import nvml
from kgauge.tuner import driver
from kgauge.tuner.race import evaluator

from scripted_gpu import FLOOR_US, SIDE, ScriptedGpu


@pytest.fixture
def gpu(monkeypatch):
    gpu = ScriptedGpu()
    for module in (evaluator, driver):
        monkeypatch.setattr(module, "platform_for", lambda arrays: gpu)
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
