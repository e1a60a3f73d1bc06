"""Timers on a real card. The limits are loose: benchmarks/timers.py holds the targets."""

import concurrent.futures
import functools
import itertools
import threading
import time

import pytest

import kgauge as kg
from kgauge.measure.sampler import harness, sampler
from kgauge.measure.self_test import try_timers
from kgauge.measure.timers.clock_sync import ClockMap, read_clocks
from kgauge.measure.timers.gate import DelayGate
from kgauge.measure.timers.kernels import kernels_on
from kgauge.runtime.arrays.libraries import current_stream, view_of
from kgauge.runtime.selection import default_platform

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def torch_has_started():
    torch.zeros(1, device="cuda")


def spin(us):
    platform = default_platform()
    kernels_on(platform).spin(current_stream(platform.device), round(1000 * us))


def about(spin_us):
    return pytest.approx(spin_us + 0.9, abs=1.0)


def codes(measurement):
    return {warning.code for warning in measurement.warnings}


def slow_host():
    end = time.perf_counter() + 200e-6
    while time.perf_counter() < end:
        pass
    spin(10)


@pytest.mark.parametrize("mode", ["loop", "graph"])
@pytest.mark.parametrize("cache", ["cold", "warm"])
@pytest.mark.parametrize("timer", ["cuda_event", "globaltimer", "cupti"])
def test_a_spin_of_known_length(timer, cache, mode):
    m = kg.bench(spin, (20,), timer=timer, cache=cache, mode=mode)
    assert m.median_us == about(20)
    assert not codes(m) & {"streams_unchecked", "other_stream", "no_gpu_work", "synchronizes"}


def test_the_doctor_passes_every_timer():
    assert [test for test in try_timers(default_platform()) if not test.passed] == []


def test_a_slow_host():
    m = kg.bench(slow_host)
    assert m.median_us == about(10)
    assert m.host_us > 200 and "host_bound" in codes(m)


@pytest.mark.parametrize("timer", ["cuda_event", "globaltimer"])
def test_the_delay_kernel_stands_in_for_the_gate(monkeypatch, timer):
    monkeypatch.setattr(harness.Harness, "gate", property(lambda self: DelayGate(self.platform)))
    m = kg.bench(slow_host, timer=timer)
    assert m.median_us == about(10)
    assert "synchronizes" not in codes(m)
    assert "synchronizes" in codes(kg.bench(lambda: (spin(10), torch.cuda.synchronize()), timer=timer))


def test_item_does_not_deadlock():
    x = torch.ones(1024, device="cuda")
    m = kg.bench(lambda: x.sum().item())
    assert "synchronizes" in codes(m) and m.median_us < 1000
    with pytest.raises(kg.MeasureError, match="waits for the GPU"):
        kg.bench(lambda: x.sum().item(), mode="graph")


def test_a_side_stream():
    side = torch.cuda.Stream()

    def elsewhere():
        with torch.cuda.stream(side):
            spin(50)

    m = kg.bench(elsewhere)
    assert (m.timer, m.median_us) == ("cupti", about(50))
    assert "other_stream" in codes(kg.bench(elsewhere, timer="cuda_event"))


def test_the_callers_own_stream_is_no_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        m = kg.bench(spin, (10,))
    assert (m.timer, m.median_us) == ("cuda_event", about(10))


def test_no_gpu_work():
    m = kg.bench(lambda: None)
    assert {"no_gpu_work", "below_floor"} <= codes(m) and min(m.samples_us) > 0


def test_more_launches_than_the_queue_holds():
    m = kg.bench(lambda: [spin(1) for _ in range(1500)], cache="warm", max_time_s=0)
    assert m.mode == "graph" and 1500 < m.median_us < 4000


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_leaves_the_gpu_usable(error):
    calls = itertools.count()

    def fails_later():
        spin(10)
        if next(calls) == 4:
            raise error

    with pytest.raises(error):
        kg.bench(fails_later)
    assert kg.bench(spin, (10,)).median_us == about(10)


def test_a_cold_cache_is_slower_than_a_warm_one_and_rotation_misses_too():
    x = torch.randn(1 << 21, device="cuda")
    cold, warm = (kg.bench(torch.sum, (x,), cache=cache) for cache in ("cold", "warm"))
    assert cold.median_us > warm.median_us
    for mode in ("loop", "graph"):
        rotated = kg.bench(torch.neg, (x,), cache="rotate", mode=mode, nbytes=2 * x.nbytes)
        assert 0.3 < rotated.bandwidth_share < 1


@pytest.mark.parametrize("timer", ["cuda_event", "globaltimer"])
def test_dependent_launch_does_not_shorten_the_bracket(timer):
    if default_platform().info.compute_capability < 90:
        pytest.skip("needs dependent launch")
    x = torch.randn(1 << 20, device="cuda")
    entries = {str(pdl): kg.fuse(lambda a: a + 1, pdl=pdl) for pdl in (False, True)}
    plain, dependent = kg.compare(entries, (x,), timer=timer, check=kg.close()).values()
    assert dependent.median_us == pytest.approx(plain.median_us, abs=0.4)
    assert dependent.verdict != "wrong"


def test_a_matmul_has_a_share_of_the_peak():
    a = torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
    m = kg.bench(torch.mm, (a, a), flops=2 * 2048**3)
    assert m.flops_share is None or 0.2 < m.flops_share < 1


@pytest.mark.parametrize("name", ["cupy", "jax.numpy"])
def test_other_libraries_get_their_kernels_time(name):
    xp = pytest.importorskip(name)
    x = xp.ones(1 << 24, dtype="float32")
    truth = kg.bench(xp.negative, (x,), timer="cupti")
    m = kg.bench(xp.negative, (x,), nbytes=2 * x.nbytes)
    assert m.median_us == pytest.approx(truth.busy_us, rel=0.1)
    assert 0.3 < m.bandwidth_share < 1.3
    c = kg.compare({"once": xp.negative, "twice": lambda a: -(a * 1), "off": xp.exp}, (x,), check=kg.close())
    assert (c["twice"].verdict, c["off"].verdict) == ("slower", "wrong")
    assert kg.bench(xp.negative, (x,), cache="rotate").median_us == pytest.approx(m.median_us, rel=0.4)
    if name == "cupy":
        assert kg.bench(xp.negative, (x,), mode="graph").median_us == pytest.approx(m.median_us, rel=0.1)


def test_do_bench_resets_gradients():
    w = torch.ones(1024, device="cuda", requires_grad=True)
    assert 0 < kg.do_bench(lambda: (2 * w).sum().backward(), 1, 5, grad_to_none=[w]) < 1
    assert w.grad.unique().tolist() == [2]


def test_run_timing():
    with kg.Worker() as worker:
        prepared = worker.prepare(spin, 100)
        for run in (functools.partial(worker.run, spin, 100), functools.partial(worker.run_prepared, prepared)):
            timings = [run() for _ in range(20)]
            assert all(100_000 <= t.device_wall_ns <= t.host_wall_ns for t in timings)
            assert min(t.device_wall_us for t in timings) < 130
    assert prepared.captured


def test_a_stamp_maps_to_the_moment_of_its_launch():
    stamps, platform = torch.zeros(2, dtype=torch.int64, device="cuda"), default_platform()
    first, before = read_clocks(platform), time.monotonic_ns()
    kg.record_global_timer(stamps, 1)
    torch.cuda.synchronize()
    after = time.monotonic_ns()
    clock = ClockMap.fit([first, read_clocks(platform)])
    assert before - clock.error_ns <= clock.to_host_ns(stamps[1].item()) <= after + clock.error_ns
    assert clock.error_ns < 50_000 and stamps[0] == 0


def test_inside_a_trace():
    with kg.trace():
        m = kg.bench(spin, (20,))
    assert m.median_us == pytest.approx(20.9, abs=2.5) and "streams_unchecked" in codes(m)


def test_before_during_and_after_torch_profiler():
    assert kg.bench(spin, (20,), timer="cupti").median_us == about(20)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        during = kg.bench(spin, (20,))
        with pytest.raises(kg.CuptiError, match=r"torch\.profiler"):
            kg.bench(spin, (20,), timer="cupti")
    assert during.median_us == pytest.approx(20.9, abs=2.5) and "streams_unchecked" in codes(during)
    assert any("kg_spin" in event.name for event in profile.events())
    for timer in ("cupti", "cuda_event"):
        assert kg.bench(spin, (20,), timer=timer).median_us == about(20)


def test_more_launches_are_not_faster():
    x = torch.zeros(64, device="cuda")
    c = kg.compare({str(n): lambda n=n: [x.add_(0) for _ in range(n)] for n in (500, 520)})
    assert {entry.measurement.mode for entry in c.values()} == {"graph"}
    assert 0.85 < c["520"].speedup < 1.01


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_graphs_of_one_comparison_allocate_at_the_same_addresses(name):
    xp, addresses = pytest.importorskip(name), {}
    x = xp.ones(1 << 20, **({"device": "cuda"} if name == "torch" else {}))

    def entry(key, x):
        out = xp.sin(x)
        addresses[key] = view_of(out).pointer  # the last call is the one that was captured
        return out

    c = kg.compare({key: functools.partial(entry, key) for key in "abc"}, (x,), mode="graph", max_time_s=0)
    assert len(set(addresses.values())) == 1 and c["c"].median_us > 2


def unjoined(side):
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        spin(1)


def waits_in_a_capture(side):
    spin(1)
    if torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream().synchronize()


@pytest.mark.parametrize("uncapturable", [unjoined, waits_in_a_capture])
def test_a_failed_capture_leaves_torch_working(uncapturable):
    torch.manual_seed(0)
    expected = torch.randn(8, device="cuda")
    torch.manual_seed(0)
    with pytest.raises(kg.MeasureError, match="Cannot capture"):
        kg.bench(uncapturable, (torch.cuda.Stream(),), mode="graph")
    assert kg.bench(lambda: torch.randn(8, device="cuda"), mode="graph").mode == "graph"
    assert torch.equal(torch.randn(8, device="cuda"), expected)
    torch.cuda.empty_cache()


def test_cupys_random_numbers_are_left_as_they_were():
    cupy, found = pytest.importorskip("cupy"), []
    for timed in (False, True):
        cupy.random.seed(1)
        if timed:
            kg.bench(cupy.random.rand, (8,), max_time_s=0)
        found.append(cupy.random.rand(4).tolist())
    assert found[0] == found[1]


@pytest.mark.parametrize("synchronises", [False, True])
def test_uneven_work_has_its_mean(synchronises):
    calls = itertools.count()

    def every_fifth_call_is_long():
        spin(2000 if (long := next(calls) % 5 == 4) else 10)
        if long and synchronises:
            torch.cuda.synchronize()

    m = kg.bench(every_fifth_call_is_long)
    assert "uneven" in codes(m) and 250 < m.mean_us < 600


def test_another_threads_work_is_noticed():
    done = threading.Event()

    def intrude():
        while not done.wait(2e-4):
            spin(100)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(int).result()
        assert "other_thread" not in codes(kg.bench(spin, (100,)))
        pool.submit(intrude)
        try:
            assert {"other_thread", "streams_unchecked"} & codes(kg.bench(spin, (100,)))
        finally:
            done.set()


def test_output_that_stays_in_l2_does_not_flatter_the_share_of_peak():
    a, b = torch.randn(2, 1 << 25, device="cuda", dtype=torch.bfloat16)
    cold, steady = (kg.bench(torch.mul, (a, b), cache=cache, nbytes=3 * a.nbytes) for cache in ("cold", "rotate"))
    assert cold.write_back_us > 2 and "above_peak" not in codes(cold)
    assert steady.bandwidth_share - 0.1 < cold.bandwidth_share < steady.bandwidth_share + 0.02


@pytest.mark.parametrize("mode", ["loop", "graph"])
def test_a_group_of_one_rank_on_nccl(tmp_path, monkeypatch, mode):
    dist, x = torch.distributed, torch.ones(1024, device="cuda")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/meeting", rank=0, world_size=1)
    try:
        m = kg.bench(lambda: (dist.all_reduce(x), spin(50)), group=dist.group.WORLD, mode=mode)
    finally:
        dist.destroy_process_group()
    assert m.median_us == pytest.approx(52, abs=6) and "synchronizes" not in codes(m)


@pytest.mark.parametrize("timer", ["cuda_event", "globaltimer"])
def test_averaged_brackets_read_what_single_ones_do(monkeypatch, timer):
    """The way of a coarse clock, forced on whichever card this is."""
    spin, options = kernels_on(default_platform()).spin, {"timer": timer, "cache": "warm", "max_time_s": 0.05}
    single = kg.bench(spin, (0, 5000), **options)
    monkeypatch.setattr(sampler, "step_us", lambda *_: 1.024)
    averaged = kg.bench(spin, (0, 5000), **options)
    assert averaged.resolution_us < 0.2 and averaged.median_us == pytest.approx(single.median_us, abs=0.3)
