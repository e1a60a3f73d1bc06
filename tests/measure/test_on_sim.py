"""bench, compare and do_bench as a user without a GPU meets them."""

import dataclasses
import time
from types import SimpleNamespace

import numpy as np
import pytest

import kgauge as kg
from kgauge.measure.sampler.harness import Flusher
from kgauge.measure.sampler.rotation import plan_ring
from kgauge.measure.timers.cupti_timer import Record, reading_of
from kgauge.measure.timers.kernels import Kernels, kernels_on, program
from kgauge.measure.work import dispatches_later
from kgauge.runtime.compile.cubin import compile_cubin
from kgauge.runtime.device import peak_flops_per_s
from kgauge.runtime.selection import default_platform

from virtual_clock import pause

QUICK = {"max_time_s": 0}


@pytest.mark.parametrize("timer", ["auto", "globaltimer"])
def test_a_result_on_sim_says_so_and_has_no_share_of_a_peak(timer):
    m = kg.bench(kernels_on(default_platform()).spin, (0, 2_000_000), timer=timer, nbytes=1e6, flops=1e6, **QUICK)
    assert min(m.raw_samples_us) >= 2000  # the bias comes from the real clock, so load can make it any size
    assert m.samples_us == pytest.approx([raw - m.bias_us for raw in m.raw_samples_us])
    assert m.platform == "sim" and "not a GPU time" in repr(m)
    assert m.bytes_per_s == pytest.approx(1e12 / m.median_us)
    assert m.bandwidth_share is None and m.flops_share is None
    with pytest.raises(dataclasses.FrozenInstanceError):
        m.timer = "other"


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_100"])
def test_the_timer_kernels_compile(arch):
    code = compile_cubin(program("kg_timer_gate"), arch).code
    assert all(name in code for name in (b"kg_timer_stamp", b"kg_timer_pong", b"kg_timer_flush_read"))


def test_the_flush_writes_twice_the_size_of_l2_and_only_reads_the_rest(monkeypatch):
    platform = default_platform()
    monkeypatch.setattr(platform, "info", platform.info._replace(l2_bytes=4096, sm_count=1))
    monkeypatch.setattr("kgauge.measure.sampler.harness.kernels_on", Kernels)
    flush = Flusher(platform)
    flush(0)
    written, read = flush._buffer.host.view(np.uint64).reshape(2, -1)
    assert written.nbytes == 8192 and written.all() and not read.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kg.bench(np.ones(3)), "Pass the function itself"),
        (lambda: kg.bench(np.sin, np.ones(3)), r"args=\(x,\)"),
        (lambda: kg.bench(int, kwargs=[1]), "must be a dict"),
        (lambda: kg.bench(int, cache="hot"), "cold, warm, rotate"),
        (lambda: kg.bench(int, mode="eager"), "auto, loop, graph"),
        (lambda: kg.bench(int, max_time_s=float("nan")), "max_time_s"),
        (lambda: kg.bench(int, nbytes=-1), "nbytes"),
        (lambda: kg.bench(int, setup=3), "setup"),
        (lambda: kg.bench(int, cache="rotate"), "copies the arrays in args"),
        (lambda: kg.bench(np.sin, (np.ones(4)[::-1],), cache="rotate"), "negative strides"),
        (lambda: kg.compare({"only": int}), "two or more"),
        (lambda: kg.compare({"a": int, "b": int}, check=True), "kg.close"),
        (lambda: kg.compare({"a": int, "b": int}, tmier="host"), "Unknown option 'tmier'"),
        (lambda: kg.compare({"a": lambda: None, "b": lambda: None}, check=kg.close()), "nothing to check"),
        (lambda: kg.do_bench(int, return_mode="mode"), "min, max, mean, median, all"),
        (lambda: kg.do_bench(int, quantiles=[50]), "from 0 to 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(kg.InputError, match=message):
        call()


def test_work_that_is_dispatched_later_is_waited_for():
    later = SimpleNamespace(block_until_ready=lambda: time.sleep(0.002))
    assert min(kg.bench(lambda: {"out": [later]}, **QUICK).samples_us) >= 2000


def test_jax_results_are_found_inside_registered_classes():
    jax = pytest.importorskip("jax")

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class State:
        weights: object

    assert dispatches_later([State(SimpleNamespace(block_until_ready=int))]) and not dispatches_later([State(1)])


def test_a_long_result_costs_no_time():
    walks = []

    class Long(list):
        def __iter__(self):
            walks.append(pause(2))
            return super().__iter__()

    assert max(kg.bench(lambda: Long([0]), **QUICK).samples_us) < 1000
    assert walks


def test_jax_arrays_can_be_rotated_and_checked():
    jnp = pytest.importorskip("jax.numpy")
    if kg.current_platform() == "sim" and jnp.ones(1).device.platform != "cpu":
        pytest.skip("JAX is on the GPU here")
    entries = {"neg": jnp.negative, "times": lambda a: a * -1, "abs": jnp.abs}
    c = kg.compare(entries, (jnp.ones(8),), check=kg.close(), cache="rotate", **QUICK)
    assert [entry.verdict == "wrong" for entry in c.values()] == [False, False, True]


def test_rotation_keeps_a_tensors_layout():
    torch = pytest.importorskip("torch")
    x, seen = torch.arange(200.0)[3:].as_strided((4, 5), (1, 9)), set()

    def work(a):
        assert torch.equal(a, x) and a.stride() == x.stride() and a.data_ptr() % 16 == x.data_ptr() % 16
        seen.add(a.data_ptr())

    assert kg.bench(work, (x,), cache="rotate", **QUICK).calls_per_sample == len(seen) > 1


@pytest.mark.parametrize(
    ("call_bytes", "ring"),
    [(1 << 10, (256, 256, False)), (2 << 20, (100, 100, True)), (50 << 20, (4, 32, True)), (1 << 30, (1, 3, True))],
)
def test_the_ring_exceeds_l2_or_says_that_it_does_not(call_bytes, ring):
    assert plan_ring(call_bytes, 50 << 20, call_bytes / 3e6) == ring


def wrong_entries(entries, *args, check=None, **options):
    compared = kg.compare(entries, args, check=check or kg.close(), **QUICK, **options)
    return [name for name, entry in compared.items() if entry.verdict == "wrong"]


def test_a_check_gives_every_entry_the_same_input_though_the_baseline_works_in_place():
    entries = {
        "in place": lambda x: np.negative(x, out=x),
        "copy": lambda x: -x,
        "unchanged": lambda x: x,
        "in place, returns nothing": lambda x: x.__imul__(-1) is None or None,
    }
    assert wrong_entries(entries, np.arange(1.0, 9)) == ["unchanged"]


def test_a_check_reads_the_output_array_of_kernels_that_return_no_value():
    def launch(factor):
        return lambda x, out: (np.multiply(x, factor, out=out), object())[1]

    entries = {"a": launch(2), "b": launch(2.0), "c": launch(3), "lazy": lambda x, out: None, "d": lambda x, _: x + x}
    assert wrong_entries(entries, np.arange(1.0, 9), np.zeros(8)) == ["c", "lazy"]


def test_a_check_is_not_fooled_by_a_shared_buffer_or_by_fresh_inputs():
    x, out, random = np.ones(8), np.empty(8), np.random.default_rng(0)
    entries = {name: lambda a, f=f: f(a, out=out) for name, f in (("a", np.sin), ("b", np.sin), ("c", np.cos))}
    assert wrong_entries(entries, x, setup=lambda: random.random(out=x)) == ["c"]


@pytest.mark.parametrize("check", [np.array_equal, np.testing.assert_array_equal])
def test_a_check_may_return_a_truth_or_assert(check):
    assert wrong_entries({"a": np.abs, "b": np.fabs, "c": np.sqrt}, np.arange(4.0), check=check) == ["c"]


def test_a_random_baseline_is_named_as_the_cause():
    draw = np.random.default_rng(0).random
    c = kg.compare({"a": draw, "b": draw}, (4,), check=kg.close(), **QUICK)
    assert "does not repeat its own result" in c["b"].difference and "wrong" in repr(c)


def test_compare_raises_an_entrys_own_error_with_its_name():
    with pytest.raises(ZeroDivisionError) as raised:
        kg.compare({"good": int, "bad": lambda: 1 / 0})
    assert raised.value.__notes__ == ["while comparing 'bad'"]


def test_do_bench_answers_as_tritons_does(scripted):
    work = lambda: scripted.run(995.1)  # noqa: E731
    one_ms, leaf = pytest.approx(1.0, abs=1e-4), SimpleNamespace(grad=1)
    for mode in ("min", "max", "mean", "median"):
        assert kg.do_bench(work, 0, return_mode=mode) == one_ms
    assert kg.do_bench(work, 0, 10, [leaf], [0.5, 0.2, 0.8]) == [one_ms] * 3 and leaf.grad is None
    assert kg.do_bench(work, warmup=1, rep=10, quantiles=[0.5]) == one_ms
    assert kg.do_bench(work, 0, 0, return_mode="all") == [one_ms] * 6


def test_do_bench_warns_that_a_time_from_sim_is_no_gpus():
    with pytest.warns(RuntimeWarning, match="not a GPU time"):
        kg.do_bench(int, 0, 0)


def test_cupti_counts_gaps_only_if_the_gate_held_all_the_work():
    work = [Record("a", 1000, 4000, 0), Record("b", 2000, 5000, 1), Record("a", 8000, 9000, 0)]
    assert reading_of([Record("kg_timer_gate", 0, 900, 0), *work]) == (8, 8, 5, {"a": 4, "b": 3})
    assert reading_of([Record("kg_timer_gate", 0, 2500, 0), *work]).raw_us == 5
    assert reading_of([Record("kg_timer_gate", 0, 900, 0), *work], dispatched_later=True).raw_us == 5
    assert reading_of(work).raw_us == 5


def test_peaks_match_the_data_sheets():
    assert peak_flops_per_s(80, 108, 1.41e9, {16, 32}) == pytest.approx(312e12, rel=0.01)
    assert peak_flops_per_s(90, 132, 1.83e9, {16}) == pytest.approx(989e12, rel=0.01)
    assert peak_flops_per_s(86, 82, 1.7e9, {16}) is None and peak_flops_per_s(90, 132, 1e9, set()) is None
