"""Entries are measured alike, and what a median hides is said. The GPU is scripted, so true times are known."""

import itertools
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest

import kgauge as kg
from kgauge.measure.sampler import sampler
from kgauge.measure.timers import cupti_timer

from scripted_gpu import FLOOR_US, SIDE


def codes(measurement):
    return {warning.code for warning in measurement.warnings}


def settings(comparison, *names):
    return {tuple(getattr(entry.measurement, name) for name in names) for entry in comparison.values()}


def launches(gpu, count):
    return lambda *args: [gpu.run(1) for _ in range(count)] and None


@pytest.mark.parametrize("counts", [(500, 520), (520, 500)])
def test_one_entry_that_needs_a_graph_gives_all_one(scripted, counts):
    c = kg.compare({str(n): launches(scripted, n) for n in counts}, cache="warm", max_time_s=0)
    assert settings(c, "mode") == {("graph",)}
    assert c["520"].median_us / c["500"].median_us == pytest.approx(1.04, abs=1e-3)


def test_one_entry_that_cannot_be_captured_keeps_all_out_of_graphs(scripted):
    entries = {"many": launches(scripted, 520), "waits": lambda: (scripted.run(1), scripted.synchronize())}
    c = kg.compare(entries, cache="warm", max_time_s=0)
    assert settings(c, "mode") == {("loop",)}
    assert c["many"].median_us == pytest.approx(520 * (1 + FLOOR_US), abs=0.1)


def test_one_entry_that_overfills_the_queue_takes_the_gate_from_all(scripted):
    entries = {"few": launches(scripted, 500), "many": lambda: (launches(scripted, 520)(), scripted.synchronize())}
    c = kg.compare(entries, mode="loop", max_time_s=0)
    assert "is measured as one that has more launches" in dict(c["few"].measurement.warnings)["synchronizes"]


def test_one_entry_on_a_side_stream_gives_all_its_timer(scripted):
    c = kg.compare({"here": lambda: scripted.run(10), "there": lambda: scripted.run(20, SIDE)}, cache="warm")
    assert settings(c, "timer") == {("cupti",)} and c["there"].verdict == "slower"


def test_all_entries_rotate_over_one_ring(scripted):
    entries = {"one": launches(scripted, 1), "many": launches(scripted, 64)}
    c = kg.compare(entries, (np.ones(64, np.float32),), cache="rotate", max_time_s=0)
    assert settings(c, "calls_per_sample", "bias_us", "mode") == {(8, c["one"].measurement.bias_us, "loop")}


def test_a_lucky_graph_is_no_faster_kernel(scripted):
    luck = random.Random(0)
    scripted.graph_luck_us = lambda: luck.choice([0, 0.45])
    entries = dict.fromkeys("abcd", launches(scripted, 2))
    runs = [kg.compare(entries, mode="graph", cache="warm", max_time_s=0.01) for _ in range(20)]
    assert sum(any(entry.verdict in ("faster", "slower") for entry in run.values()) for run in runs) <= 2
    entries["d"] = launches(scripted, 3)
    assert kg.compare(entries, mode="graph", cache="warm")["d"].verdict == "slower"


def every(gpu, period, long_us=2000, waits=False):
    calls = itertools.count(1)

    def work():
        gpu.run(long_us if (long := next(calls) % period == 0) else 10)
        if long and waits:
            gpu.synchronize()

    return work


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("period", [2, 5, 10])
def test_uneven_work_has_its_mean_and_its_slow_share(scripted, period, waits):
    m = kg.bench(every(scripted, period, waits=waits), cache="warm")
    assert m.slow_share == pytest.approx(1 / period, rel=0.3)
    assert m.mean_us == pytest.approx(2000 / period, rel=0.35)
    assert f"The mean is {m.mean_us:,.2f} µs" in dict(m.warnings)["uneven"]
    assert ("synchronizes" in codes(m)) == waits


def test_even_work_and_jitter_are_not_flagged(scripted):
    jitter = random.Random(0)
    m = kg.bench(lambda: scripted.run(jitter.uniform(0.1, 2)), cache="warm")
    assert m.slow_share == 0 and "uneven" not in codes(m)


def test_dropped_samples_are_reported_where_there_was_no_time_to_look_into_them(scripted):
    m = kg.bench(every(scripted, 7, waits=True), max_time_s=0)
    assert dict(m.warnings)["samples_dropped"].startswith("1 of 7 calls")


def test_a_lower_median_with_a_higher_mean_is_not_faster(scripted):
    entries = {"steady": lambda: scripted.run(50), "uneven": every(scripted, 5), "mild": every(scripted, 5, 60)}
    assert [entry.verdict for entry in kg.compare(entries).values()] == ["same", "unclear", "faster"]


@pytest.mark.parametrize("timer", ["cuda_event", "globaltimer", "cupti"])
@pytest.mark.parametrize("order", [1, -1], ids=["entry", "baseline"])
@pytest.mark.parametrize("working_calls", [0, 2])
def test_no_gpu_work_gets_no_verdict_against_some(scripted, timer, order, working_calls):
    calls = itertools.count()
    entries = [("gpu", lambda: scripted.run(10)), ("none", lambda: next(calls) < working_calls and scripted.run(10))]
    c = kg.compare(dict(entries[::order]), timer=timer)
    _, second = c.values()
    assert second.verdict == "unclear" and math.isnan(second.speedup) and "nan" not in repr(c)


def test_the_hosts_clock_can_judge_work_that_stays_on_the_host(scripted):
    assert kg.compare({"gpu": lambda: scripted.run(100), "cpu": int}, timer="host")["cpu"].verdict == "faster"


@pytest.mark.parametrize("intrudes", [False, True])
def test_another_threads_work_is_flagged(scripted, monkeypatch, intrudes):
    monkeypatch.setattr(sampler, "threading", SimpleNamespace(active_count=lambda: 2))
    meanwhile = SimpleNamespace(sleep=lambda seconds: intrudes and scripted.run(300))
    monkeypatch.setattr(cupti_timer, "time", meanwhile)
    assert ("other_thread" in codes(kg.bench(scripted.run, (100,)))) == intrudes


def test_output_that_is_still_in_l2_lowers_the_share_of_peak(scripted):
    scripted.info, scripted.write_back_us = scripted.info._replace(l2_bytes=1 << 20, peak_bytes_per_s=1e11), 6
    m = kg.bench(scripted.run, (44 - FLOOR_US - 4,), nbytes=4.5e6)
    assert (m.median_us, m.write_back_us, m.bandwidth_share) == pytest.approx((44, 6, 0.9), abs=0.01)
    assert "(90 to 102% of peak)" in repr(m) and "still in L2" in repr(m) and "above_peak" not in codes(m)
    scripted.write_back_us = 0
    assert "(45% of peak)" in repr(only_reads := kg.bench(scripted.run, (100 - FLOOR_US - 4,), nbytes=4.5e6))
    assert "L2" not in repr(only_reads)
    assert "in_l2" in codes(kg.bench(scripted.run, (100,), nbytes=1e6, cache="warm"))
