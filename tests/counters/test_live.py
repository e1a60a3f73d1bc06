"""The native callbacks, driven by a scripted GPU."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from kgauge.counters.live.collector import LiveCounters
from kgauge.counters.metrics.overview import COMPUTE, DRAM, L2_HITS, MEMORY
from kgauge.cupti import range_stream
from kgauge.errors import CountersError, InputError


@contextlib.contextmanager
def counting(gpu, ranges="kernel"):
    live = LiveCounters(gpu.platform, "live", ranges)
    live.start()
    try:
        yield live
    finally:
        live.stop()
    assert gpu.released


@contextlib.contextmanager
def zone(live, name):
    live.push(name)
    yield
    live.pop()


def values(gpu, live):
    return [(found.name, found.values[DRAM]) for found in live.decode(gpu.kernels)]


@pytest.mark.parametrize("setting, decodes", [("", 16), ("7", 143), ("1", 1000)])
def test_1000_launches_give_1000_ranges(scripted, monkeypatch, setting, decodes):
    monkeypatch.setenv("KGAUGE_COUNTER_RANGES", setting)
    with counting(scripted) as live:
        for n in range(1000):
            scripted.launch(f"k{n}", n)
    assert values(scripted, live) == [(f"k{n}", n) for n in range(1000)]
    assert (scripted.decodes, live.lost) == (decodes, 0)


def test_launches_from_several_threads_keep_their_own_values(scripted):
    with counting(scripted) as live, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: scripted.launch(str(n), n), range(600)))
    assert sorted(values(scripted, live)) == sorted((str(n), n) for n in range(600))


def test_it_says_what_is_left_out_and_how_timing_changes(scripted):
    with counting(scripted) as live:
        assert live.left_out == (COMPUTE, MEMORY, L2_HITS)
    assert "Compute throughput" in live.notes[0] and "one at a time" in live.notes[1]


def test_start_and_stop_are_idempotent(scripted):
    live = LiveCounters(scripted.platform)
    for n, step in enumerate([live.stop, live.start, live.start, live.stop, live.stop, live.start, live.stop]):
        step()
        scripted.launch("k", n)
    assert values(scripted, live) == [("k", 1), ("k", 2), ("k", 5)] and scripted.released


def test_a_graph_and_its_capture_break_nothing_in_kernel_mode(scripted):
    with counting(scripted) as live:
        scripted.launch("before", 1)
        with scripted.capture():
            for _ in range(100):
                scripted.launch("captured")
        scripted.launch_graph(10, 20)
        scripted.launch("after", 2)
    assert values(scripted, live) == [("before", 1), ("after", 2)] and not scripted.spoilt_capture
    assert live.lost == 0 and "inside graph launches have no counters" in live.notes[-1]


def test_zone_mode_has_a_range_for_each_outermost_zone_and_graph_launch(scripted):
    with counting(scripted, "zone") as live:
        scripted.launch("outside", 1000)
        with zone(live, "step"):
            with zone(live, "step"):
                scripted.launch("a", 1)
            scripted.launch_graph(2, 3)
        scripted.launch_graph(10, 20)
        with scripted.capture(), zone(live, "captured"):
            scripted.launch()
        for n in range(200):
            with zone(live, f"z{n}"):
                scripted.launch("k", n)
    assert values(scripted, live) == [("step", 6), ("graph launch", 30), *((f"z{n}", n) for n in range(200))]
    assert not scripted.spoilt_capture


def test_a_zone_may_outlive_the_counters_on_either_side(scripted):
    live = LiveCounters(scripted.platform, "live", "zone")
    with zone(live, "begun before"):
        live.start()
        with zone(live, "cut short"):
            scripted.launch("k", 1)
            live.stop()
    live.pop()
    assert values(scripted, live) == [("cut short", 1)]


def test_without_the_callback_an_overflow_is_counted(scripted):
    scripted.subscription_taken = True
    with counting(scripted) as live:
        for n in range(1029):
            scripted.launch("k", n)
    assert values(scripted, live) == [("k", n) for n in range(1025)] and live.lost == 4
    assert "torch.profiler" in live.notes[3] and "4 counter ranges were lost" in live.notes[-1]


def test_without_the_callback_the_buffer_is_emptied_at_zones(scripted, monkeypatch):
    scripted.subscription_taken = True
    monkeypatch.setattr("kgauge.counters.live.collector._UNWATCHED_RENEWAL_S", 0)
    with counting(scripted) as live:
        for _ in range(3):
            with zone(live, "step"):
                for _ in range(500):
                    scripted.launch()
    assert len(values(scripted, live)) == 1500


def test_a_missing_kernel_record_never_shifts_values_to_another_kernel(scripted):
    with counting(scripted) as live:
        for n in range(70):
            scripted.launch(str(n), n)
    del scripted.kernels[2]
    assert values(scripted, live) == [(str(n), n) for n in range(64, 70)] and live.lost == 64


def test_a_failure_midway_keeps_the_earlier_values_and_spares_the_program(scripted):
    with counting(scripted) as live:
        for n in range(200):
            scripted.failures["cuptiRangeProfilerStop"] = 999 if n > 100 else 0
            scripted.launch("k", n)
    assert len(values(scripted, live)) == 64 and sum(k.name == "k" for k in scripted.kernels) == 200
    assert any("stopped early" in note for note in live.notes)


def test_the_log_is_bounded(scripted, monkeypatch):
    monkeypatch.setattr(range_stream, "MAX_LOG_BYTES", 1000)
    with counting(scripted) as live:
        for _ in range(200):
            scripted.launch()
    assert len(values(scripted, live)) == 64 and any("stopped early" in note for note in live.notes)


@pytest.mark.parametrize("function", ["cuptiRangeProfilerEnable", "cuptiRangeProfilerStart"])
def test_a_refused_start_holds_nothing(scripted, function):
    scripted.failures[function] = 35
    with pytest.raises(CountersError, match="ERR_NVGPUCTRPERM"):
        LiveCounters(scripted.platform).start()
    assert scripted.released


def test_unknown_ranges_are_refused(scripted):
    with pytest.raises(InputError, match="kernel, zone"):
        LiveCounters(scripted.platform, "live", "block")
