"""Run timing and clock sync. On sim the device's clock is the host's, so the right mapping is known."""

import dataclasses
import threading
import time

import numpy as np
import pytest

import kgauge as kg
from kgauge.measure.timers.clock_sync import ClockMap, ClockPoint, _ClockReader, read_clocks, tightest_point
from kgauge.measure.timers.kernels import kernels_on, map_words
from kgauge.measure.worker import Moments
from kgauge.runtime.selection import default_platform
from kgauge.suite.rounds import Round, Rounds, round_of

EPOCH = 1_800_000_000_000_000_001


def test_run_timing_is_an_immutable_value():
    timing = kg.RunTiming(1500, device_ns=250)
    assert (timing.host_wall_ns, timing.host_wall_us) == (1500, 1.5)
    assert (timing.device_wall_ns, timing.device_wall_us) == (250, 0.25)
    assert {kg.RunTiming(7), kg.RunTiming(7, 0)} == {kg.RunTiming(host_ns=7)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        timing.host_ns = 0
    for bad in (-1, 1.5, None):
        with pytest.raises(kg.InputError):
            kg.RunTiming(bad)


def test_every_run_has_its_own_device_time():
    spin = kernels_on(default_platform()).spin
    with kg.Worker() as worker:
        prepared = worker.prepare(spin, 0, 1_000_000)
        for _ in range(3):
            long, short = worker.run(spin, 0, 3_000_000), worker.run_prepared(prepared)
            assert 3_000_000 <= long.device_wall_ns <= long.host_wall_ns
            assert 1_000_000 <= short.device_wall_ns <= short.host_wall_ns
    assert worker.platform == "sim"


def test_a_worker_survives_an_error_and_refuses_misuse():
    with kg.Worker() as worker:
        with pytest.raises(ZeroDivisionError):
            worker.run(divmod, 1, 0)
        assert worker.run(dict, fn=1).device_wall_ns > 0
        with pytest.raises(kg.InputError, match="same worker"):
            worker.run_prepared(kg.Worker().prepare(int))
    with pytest.raises(kg.InputError, match="closed"):
        worker.run(int)


def test_a_stamp_lands_in_its_element(backend):
    stamps = backend.put(np.zeros(6, np.int64))
    kg.record_global_timer(stamps[::2], 1)
    kg.record_global_timer(stamps, -1)
    found = backend.get(stamps)
    assert np.flatnonzero(found).tolist() == [2, 5] and found[2] <= found[5]


@pytest.mark.parametrize(("array", "index"), [(np.zeros(2), 0), (np.zeros((2, 2), int), 0), (np.zeros(2, int), 2)])
def test_a_stamp_that_does_not_fit_is_refused(array, index):
    with pytest.raises(kg.InputError):
        kg.record_global_timer(array, index)


def test_the_error_bound_holds():
    point = read_clocks(default_platform())
    assert abs(point.device_ns - point.host_ns) <= point.error_ns


def test_ping_pong_against_the_real_kernel():
    reader, shared = _ClockReader(default_platform()), map_words(default_platform(), 64)
    pong, threads = reader._kernels.pong, []

    class Asynchronous:
        def pong(self, *words):
            threads.append(threading.Thread(target=pong, args=(*words[:-1], 10**10)))
            threads[0].start()

    assert reader._ping_pong(shared) == []  # a launch that blocks cannot answer
    reader._kernels = Asynchronous()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kgauge.measure.timers.clock_sync._TIMEOUT_NS", 10**10)
        exchanges = reader._ping_pong(shared)
    threads[0].join()
    assert len(exchanges) == 32 and all(before <= device <= after for before, device, after in exchanges)


def test_the_shortest_round_trip_counts():
    assert tightest_point([(0, 500, 9000), (10_000, 700, 12_000)], 32) == (700, 11_000, 1032)


def test_drift_is_fitted_and_nanoseconds_survive_the_epoch():
    clock = ClockMap.fit([ClockPoint(EPOCH, 5000, 900), ClockPoint(EPOCH + 10**10, 5000 + 10**10 + 60_000, 1000)])
    assert (clock.drift_ppm, clock.error_ns) == (pytest.approx(6), 1000)
    assert clock.to_host_ns(np.array([EPOCH + 1, EPOCH + 10**9])).tolist() == [5001, 5000 + 10**9 + 6000]
    assert clock.to_device_ns(5000 + 10**9 + 6000) == EPOCH + 10**9


def test_points_too_close_for_a_slope_give_no_drift_and_a_wider_bound():
    clock = ClockMap.fit([ClockPoint(0, 0, 1000), ClockPoint(10_000, 11_500, 1000)])
    assert (clock.drift_ppm, clock.error_ns) == (0, 2500)


def test_a_round_puts_both_windows_on_one_clock():
    moments = Moments(1000, 6000, 30_000, EPOCH + 4000, EPOCH + 24_000)
    assert round_of(moments, ClockMap(EPOCH, 0, 0, 0)) == (29, 20, 5, 20, 23)
    assert round_of(moments, ClockMap(EPOCH, 9000, 0, 9000)).elapsed_us == 29


def test_the_trimmed_average_starts_above_twenty_rounds():
    rounds = [Round(*[value] * 5) for value in [1000] * 10 + [7] + [0] * 10]
    assert Rounds(rounds, 0, None).trimmed_average() == (7,) * 5
    assert Rounds(rounds[1:], 0, None).trimmed_average() is None


def test_threads_share_a_worker():
    worker, timings = kg.Worker(), []
    threads = [threading.Thread(target=lambda: timings.append(worker.run(time.sleep, 0.005))) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert [5e6 <= t.device_wall_ns <= t.host_wall_ns for t in timings] == [True] * 4
