"""A scripted GPU whose clock steps by 1,024 ns, as before Hopper. Its spins end on a tick, as real ones do."""

import itertools

import pytest

import kgauge as kg
from kgauge.measure.timers.kernels import kernels_on, program
from kgauge.runtime.compile.cubin import compile_ptx
from kgauge.runtime.selection import default_platform
from kgauge.tuner.race import evaluator

from scripted_gpu import COLD_US, FLOOR_US

BRACKETS = ["cuda_event", "globaltimer"]


@pytest.fixture
def coarse(scripted):
    scripted.step_ns = scripted.event_step_ns = 1024
    return scripted


def taking(gpu, us):
    return lambda: gpu.run(us - FLOOR_US)


@pytest.mark.parametrize("timer", BRACKETS)
@pytest.mark.parametrize("options", [{}, {"mode": "graph"}, {"setup": int}], ids=["loop", "graph", "setup"])
def test_5_against_5_5_microseconds_gets_a_verdict(coarse, timer, options):
    c = kg.compare({"old": taking(coarse, 5.5), "new": taking(coarse, 5)}, timer=timer, cache="warm", **options)
    assert (c["new"].verdict, c["new"].speedup) == ("faster", pytest.approx(1.1, abs=0.02))
    assert c["new"].speedup_ci[0] <= 1.1 <= c["new"].speedup_ci[1]


@pytest.mark.parametrize("timer", BRACKETS)
@pytest.mark.parametrize("us", [1.3, 2.0, 2.7, 5.5])
def test_a_cold_call_is_timed_to_a_fraction_of_a_step(coarse, timer, us):
    m = kg.bench(taking(coarse, us), timer=timer)
    assert m.median_us == pytest.approx(us + COLD_US, abs=0.08)
    assert m.resolution_us == pytest.approx(1.024 / 16, rel=0.05) and m.warnings == ()


def test_equal_calls_do_not_differ(coarse):
    c = kg.compare(dict.fromkeys("abc", taking(coarse, 5.5)), cache="warm")
    assert {entry.verdict for entry in c.values()} <= {"same", "unclear"}


@pytest.mark.parametrize("timer", ["cuda_event", "cupti"])
def test_a_fine_timer_is_not_charged_globaltimers_step(coarse, timer):
    coarse.event_step_ns = 32
    c = kg.compare({"old": taking(coarse, 5.5), "new": taking(coarse, 5)}, timer=timer, cache="warm")
    m = c["new"].measurement
    assert c["new"].verdict == "faster" and m.resolution_us < 0.1
    assert m.median_us == pytest.approx(5, abs=0.07)


def test_a_long_call_has_one_bracket_a_sample(coarse):
    calls = itertools.count()
    m = kg.bench(lambda: (next(calls), coarse.run(500.3)), cache="warm", max_time_s=0)
    assert next(calls) < 2 * len(m.samples_us) and m.ci_us[0] <= 500.3 + FLOOR_US <= m.ci_us[1]


@pytest.mark.parametrize("period", [2, 5])
def test_uneven_calls_are_not_averaged_away(coarse, period):
    calls = itertools.count()
    m = kg.bench(lambda: coarse.run(200 if next(calls) % period == 0 else 5), cache="warm", max_time_s=0.2)
    assert "uneven" in dict(m.warnings)
    assert all(min(abs(us - FLOOR_US - true) for true in (5, 200)) < 1.1 for us in m.samples_us)


def test_the_tuner_tells_short_configs_apart(coarse, monkeypatch):
    monkeypatch.setattr(evaluator, "default_platform", lambda arrays: coarse)
    result = kg.tune(coarse.run, {"us": [4.6, 4.4, 4.1, 4.8]}, check=False, cache="warm")
    assert (result.best, result.over_runner_up.verdict) == ({"us": 4.1}, "faster")


def test_the_wait_for_a_phase_reads_both_clocks_on_an_older_card():
    ptx = compile_ptx(program("kg_timer_phase"), "sm_80")
    body = ptx.partition(".entry kg_timer_phase")[2].partition(".entry")[0]
    assert "%globaltimer" in body and "%clock64" in body


def test_the_wait_for_a_phase_ends():
    kernels = kernels_on(default_platform())
    assert kg.bench(kernels.phase_as_work, (0, 63, 16), max_time_s=0).median_us > 0
