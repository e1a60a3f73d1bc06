"""The sampling loop against a scripted GPU, whose true times are known."""

import itertools

import numpy as np
import pytest

import kgauge as kg
from kgauge.measure.options import Options
from kgauge.measure.sampler.sampler import Sampler
from kgauge.runtime import nvml

from scripted_gpu import COLD_US, FLOOR_US, SIDE
from virtual_clock import CLOCK, pause

BRACKETS = ["cuda_event", "globaltimer"]


def codes(measurement):
    return {warning.code for warning in measurement.warnings}


@pytest.mark.parametrize("mode", ["loop", "graph"])
@pytest.mark.parametrize("cache", ["cold", "warm"])
@pytest.mark.parametrize("timer", [*BRACKETS, "cupti"])
def test_the_bracket_is_taken_out_of_the_time(scripted, timer, cache, mode):
    m = kg.bench(scripted.run, (10,), timer=timer, cache=cache, mode=mode)
    assert m.median_us == pytest.approx(10 + FLOOR_US + COLD_US * (cache == "cold"), abs=0.01)
    assert (m.timer, m.cache, m.mode, m.platform) == (timer, cache, mode, "cuda")
    assert (m.bias_us > 0.5) == (timer != "cupti")
    assert m.samples_us == pytest.approx([raw - m.bias_us for raw in m.raw_samples_us])
    assert m.ci_us[0] < m.median_us < m.ci_us[1]


@pytest.mark.parametrize("mappable", [True, False], ids=["flag gate", "delay kernel"])
def test_a_slow_host_is_host_time_and_not_device_time(scripted, mappable):
    scripted.mappable = mappable
    m = kg.bench(lambda: (pause(0.2), scripted.run(10)), cache="warm")
    assert m.median_us == pytest.approx(10 + FLOOR_US, abs=0.01)
    assert 200 <= m.host_us < 210
    assert "host_bound" in codes(m)
    assert any(name == "kg_timer_gate" for name, *_ in scripted.log) == mappable


@pytest.mark.parametrize("timer", BRACKETS)
def test_a_dependent_launch_cannot_overlap_the_bracket(scripted, timer):
    m = kg.bench(scripted.run, (10, 0, "dependent"), timer=timer, cache="warm")
    assert m.median_us == pytest.approx(10 + FLOOR_US, abs=0.01)


@pytest.mark.parametrize("timer", BRACKETS)
def test_a_graph_of_several_kernels_has_a_bias_of_its_own(scripted, timer):
    entries = {"one": lambda: scripted.run(10), "three": lambda: [scripted.run(10) for _ in range(3)]}
    found = [result.median_us for result in kg.compare(entries, timer=timer, cache="warm", mode="graph").values()]
    assert found == pytest.approx([10 + FLOOR_US, 3 * (10 + FLOOR_US)], abs=0.01)


@pytest.mark.parametrize("timer", BRACKETS)
def test_the_wait_for_stores_is_part_of_the_bias(scripted, timer):
    scripted.drain_us = 0.4
    m = kg.bench(scripted.run, (10,), timer=timer, cache="warm")
    assert m.median_us == pytest.approx(10 + FLOOR_US, abs=0.01)


@pytest.mark.parametrize("timer", [*BRACKETS, "cupti", "host"])
def test_work_is_never_queued_while_a_flush_runs(scripted, timer):
    flush_was_over = []

    def work():
        ends = [end for name, _, end, _ in scripted.log if name == "kg_timer_flush_read"]
        flush_was_over.extend(end <= scripted._now() for end in ends[-1:])
        scripted.run(5000)

    kg.bench(work, timer=timer)
    assert len(flush_was_over) > 6 and all(flush_was_over)


def test_a_callable_that_synchronises_still_gets_a_cold_cache(scripted):
    kg.bench(lambda: (scripted.run(500), scripted.synchronize()))
    lengths_us = [(end - start) / 1e3 for name, start, end, _ in scripted.log if name == "work"]
    assert lengths_us[-6:] == pytest.approx([500 + FLOOR_US + COLD_US] * 6)


def test_a_callable_that_synchronises_goes_on_ungated(scripted):
    m = kg.bench(lambda: (scripted.run(500), scripted.synchronize()), cache="warm")
    assert "synchronizes" in codes(m)
    assert 500 < m.median_us < 5000  # no sample holds the gate's time-out
    assert scripted.timeouts == 3


def test_one_stray_wait_costs_one_sample_and_no_warning(scripted):
    calls = itertools.count()
    m = kg.bench(lambda: (scripted.run(10), next(calls) == 5 and scripted.synchronize()), cache="warm")
    assert scripted.timeouts == 1
    assert "synchronizes" not in codes(m)
    assert max(m.samples_us) == pytest.approx(10 + FLOOR_US, abs=0.01)


def test_a_callable_that_often_synchronises_is_not_timed_by_its_other_calls_alone(scripted):
    calls = itertools.count()
    m = kg.bench(lambda: (scripted.run(10), next(calls) % 2 and scripted.synchronize()), max_time_s=1)
    assert "synchronizes" in codes(m)


def test_a_slow_first_call_sets_neither_the_time_nor_the_count(scripted):
    calls = itertools.count()

    def compiles_once():
        if next(calls) == 0:
            pause(300)
            scripted.run(2e6)
        scripted.run(10)

    m = kg.bench(compiles_once, cache="warm", max_time_s=0.25)
    assert len(m.samples_us) == 20
    assert max(m.samples_us) < 11


def test_work_on_a_side_stream_is_timed_by_cupti(scripted):
    m = kg.bench(scripted.run, (50, SIDE))
    assert m.median_us == pytest.approx(50 + FLOOR_US)
    assert (m.timer, dict(m.kernels_us)) == ("cupti", {"work": pytest.approx(50 + FLOOR_US)})
    assert "another stream" in m.timer_reason


def test_events_that_were_insisted_on_warn_about_a_side_stream(scripted):
    m = kg.bench(scripted.run, (50, SIDE), timer="cuda_event")
    assert {"other_stream", "below_floor"} <= codes(m)


def test_without_cupti_the_result_says_that_streams_were_not_checked(scripted):
    def missing(*args, **kwargs):
        raise kg.SetupError("No CUPTI here.")

    scripted.record = missing
    m = kg.bench(scripted.run, (10,), cache="warm")
    assert m.median_us == pytest.approx(10 + FLOOR_US, abs=0.01)
    assert "No CUPTI here." in dict(m.warnings)["streams_unchecked"]
    with pytest.raises(kg.SetupError, match="No CUPTI"):
        kg.bench(scripted.run, (10,), timer="cupti")


@pytest.mark.parametrize("timer", [*BRACKETS, "cupti"])
def test_no_work_is_below_the_floor_and_never_negative(scripted, timer):
    m = kg.bench(lambda: None, timer=timer, nbytes=1e6)
    assert {"no_gpu_work", "below_floor"} <= codes(m)
    assert m.below_floor and min(m.samples_us) > 0 and m.bytes_per_s is None
    assert repr(m).startswith("under ")


def test_negative_event_times_are_never_kept(scripted, monkeypatch):
    scripted.events_run_backwards = True
    with pytest.raises(kg.MeasureError, match='timer="globaltimer"'):
        kg.bench(scripted.run, (10,))
    monkeypatch.setattr(nvml, "confidential_compute", lambda: True)
    m = kg.bench(scripted.run, (10,), cache="warm")
    assert (m.timer, m.median_us) == ("globaltimer", pytest.approx(10 + FLOOR_US, abs=0.01))


def test_events_that_turn_negative_after_calibration_are_an_error(scripted):
    kg.bench(scripted.run, (10,))
    scripted.events_run_backwards = True
    with pytest.raises(kg.MeasureError, match="negative"):
        kg.bench(scripted.run, (10,))


def test_a_card_that_throttles_throughout_still_gives_a_result(scripted, monkeypatch):
    answers = {"nvmlDeviceGetCurrentClocksThrottleReasons": 0x05, "nvmlDeviceGetComputeRunningProcesses": [1, 2]}
    monkeypatch.setattr(nvml.GpuMonitor, "_query", lambda self, function: answers[function])
    m = kg.bench(scripted.run, (10,))
    assert len(m.samples_us) >= 6
    assert "power limit" in dict(m.warnings)["throttled"]
    assert "gpu_shared" in codes(m)


def test_noisy_samples_use_the_budget_and_warn(scripted):
    random = np.random.default_rng(0)
    m = kg.bench(lambda: scripted.run(random.uniform(1, 1000)), max_time_s=0)
    assert len(m.samples_us) == 6
    assert "noisy" in codes(m)
    assert len(kg.bench(lambda: scripted.run(random.uniform(1, 1000)), max_time_s=0.2).samples_us) > 20


def test_rates_and_a_bandwidth_above_the_peak(scripted):
    m = kg.bench(scripted.run, (100 - FLOOR_US,), cache="warm", nbytes=1e8, flops=5e9)
    assert (m.bytes_per_s, m.flops_per_s) == pytest.approx((1e12, 5e13), rel=1e-3)
    assert m.bandwidth_share == pytest.approx(1e12 / 3.35232e12, rel=1e-3)
    assert "above_peak" not in codes(m)
    assert "above_peak" in codes(kg.bench(scripted.run, (100,), nbytes=1e9))


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_behind_the_gate_opens_it(scripted, error):
    calls = itertools.count()

    def fails_later():
        scripted.run(10)
        if next(calls) == 4:
            raise error

    with pytest.raises(error):
        kg.bench(fails_later)
    assert kg.bench(scripted.run, (10,), cache="warm").median_us == pytest.approx(10 + FLOOR_US, abs=0.01)
    assert scripted.timeouts == 0


def test_setup_runs_before_every_call_outside_the_bracket_and_may_synchronise(scripted):
    order = []

    def setup():
        order.append("setup")
        scripted.run(300)
        scripted.synchronize()

    m = kg.bench(lambda: (order.append("call"), scripted.run(10)), setup=setup, cache="warm")
    assert m.median_us == pytest.approx(10 + FLOOR_US, abs=0.01)
    assert order == ["setup", "call"] * (len(order) // 2)
    assert scripted.timeouts == 0


def test_sustain_loads_the_card_before_the_first_sample(scripted):
    times = []
    m = kg.bench(lambda: (times.append(CLOCK.monotonic()), scripted.run(10)), sustain_s=0.1)
    assert times[-len(m.samples_us)] - times[0] >= 0.1


@pytest.mark.parametrize("mode", ["loop", "graph"])
def test_rotate_calls_back_to_back_on_copies_that_exceed_l2(scripted, mode):
    x, seen = np.arange(257, dtype=np.float32)[1:], {}

    def work(a, *, same):
        assert same is a and np.array_equal(a, x) and a.ctypes.data % 16 == x.ctypes.data % 16
        seen[a.ctypes.data] = a.nbytes
        scripted.run(10)

    m = kg.bench(work, (x,), kwargs={"same": x}, cache="rotate", mode=mode)
    assert sum(seen.values()) >= 4 * scripted.info.l2_bytes
    assert m.calls_per_sample >= len(seen)
    assert m.median_us == pytest.approx(10 + FLOOR_US, abs=0.01)


def test_auto_takes_a_graph_when_the_launches_do_not_fit_behind_the_gate(scripted):
    assert kg.bench(scripted.run, (1,)).mode == "loop"
    m = kg.bench(lambda: [scripted.run(1) for _ in range(600)], cache="warm")
    assert (m.mode, m.median_us) == ("graph", pytest.approx(600 * (1 + FLOOR_US), abs=0.1))


def test_graph_mode_refuses_what_a_graph_would_miss(scripted):
    with pytest.raises(kg.MeasureError, match="waits for the GPU"):
        kg.bench(lambda: (scripted.run(1), scripted.synchronize()), mode="graph")
    with pytest.raises(kg.MeasureError, match="1 of its 2 launches"):
        kg.bench(lambda: (scripted.run(1), scripted.run(1, SIDE)), mode="graph")


def test_a_callable_that_itself_measures_does_not_spoil_the_outer_samples(scripted):
    calls = itertools.count()
    m = kg.bench(lambda: (next(calls) == 6 and kg.bench(scripted.run, (99,)), scripted.run(10)), cache="warm")
    assert m.samples_us == pytest.approx([10 + FLOOR_US] * len(m.samples_us), abs=0.01)


def test_the_sampler_interleaves_and_an_entry_that_raises_drops_out(scripted):
    order = []

    def entry(name):
        order.append(name)
        scripted.run(10)
        if name == "c" and order.count("c") == 5:
            raise ValueError("late")

    with Sampler(Options()) as sampler:
        a, b, c = (sampler.add(entry, (name,)) for name in "abc")
        sampler.draw([a, b, c], 30)
        sampler.draw([b, c], 5)
    assert (len(a.samples_us), len(b.samples_us), str(c.error)) == (30, 35, "late")
    assert max(len(list(run)) for _, run in itertools.groupby(order[:-5])) <= 2


def test_drift_favours_no_entry(scripted):
    calls = itertools.count()
    slowing = lambda: scripted.run(100 + 0.05 * next(calls))  # noqa: E731
    assert kg.compare({"a": slowing, "b": slowing}, max_time_s=0.3)["b"].verdict == "same"


def test_verdicts_and_speedups(scripted):
    entries = {
        name: (lambda us=us: scripted.run(us - FLOOR_US))
        for name, us in {"a": 100, "b": 50, "c": 103, "d": 100.3}.items()
    }
    c = kg.compare(entries, cache="warm", max_time_s=5)
    assert [entry.verdict for entry in c.values()] == ["same", "faster", "slower", "same"]
    assert c["b"].speedup == pytest.approx(2, rel=1e-3)
    assert c["b"].speedup_ci[0] < 2 < c["b"].speedup_ci[1]
    assert c.baseline == "a"


def test_calls_that_outlast_the_default_budget_still_get_a_verdict(scripted, monkeypatch):
    monkeypatch.setattr("kgauge.measure.bench.default_budget_s", lambda sample_us: 0)
    assert kg.compare({"a": lambda: scripted.run(90), "b": lambda: scripted.run(9)})["b"].verdict == "faster"


def test_two_times_below_the_floor_are_not_called_the_same(scripted):
    assert kg.compare({"a": lambda: None, "b": lambda: None}, timer="cupti")["b"].verdict == "unclear"


def test_a_prepared_run_replays_a_graph_with_its_stamps(scripted):
    calls = []
    with kg.Worker() as worker:
        prepared = worker.prepare(lambda: (calls.append(1), scripted.run(40)))
        calls.clear()
        assert worker.run_prepared(prepared).device_wall_us == pytest.approx(40 + 2 * FLOOR_US)
    assert prepared.captured and not calls


def test_a_worker_has_a_device_time_without_mapped_memory(scripted):
    scripted.mappable = False
    assert kg.Worker().run(scripted.run, 4000).device_wall_us >= 4000
