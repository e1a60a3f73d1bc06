import concurrent.futures
import logging
import threading
import time

import numpy as np
import pytest
import torch

import kgauge as kg
from kgauge.runtime.sim.platform import SimPlatform
from kgauge.tuner.resolver import choose_config
from kgauge.tuner.store.directory import Store

from virtual_clock import pause

SPACE = {"ms": [2, 0]}


def make(space=SPACE, **options):
    """A new decoration stands for a new process: it shares only the store."""

    @kg.autotune(space, **options)
    def double(x, *, ms):
        pause(ms)
        return x * 2

    return double


def tunes(function, *args, **kwargs):
    before = function.last_result
    function(*args, **kwargs)
    return function.last_result is not before


def stored_keys():
    return sorted(tuple(entry.key.key.values()) for entry in Store().entries())


def test_an_in_place_kernel_is_applied_exactly_once(backend):
    @kg.autotune({"step": [1, 2]})
    def increment(x, step):
        for start in range(step):
            x[start::step] += 1

    x = backend.put(np.zeros(16, np.float32))
    for calls in (1, 2):
        increment(x)
        assert (backend.get(x) == calls).all()


def test_another_dtype_layout_or_shape_is_another_entry_in_memory_and_on_disk():
    base = torch.ones(16, 16)
    inputs = [base[:8, :8].clone(), base[:8, :8], base[:8, :8].clone().T, base[:8, :8].half(), base]
    inputs += [base.flatten()[1:65].view(8, 8), base[0, :8].expand(8, 8)]
    first = make()
    for x in inputs:
        assert not tunes(second := make(on_miss="default"), x)
        assert second.best_config == {"ms": 2}
        assert tunes(first, x)
        assert not tunes(first, x)
        assert not tunes(third := make(), x)
        assert third.best_config == {"ms": 0}


def test_an_entry_holds_values_so_the_order_of_the_space_does_not_matter():
    make()(np.ones(4))
    assert not tunes(reordered := make({"ms": [0, 2]}), np.ones(4))
    assert reordered.best_config == {"ms": 0}
    assert tunes(make({"ms": [2, 0, 1]}), np.ones(4))


def test_values_that_json_lacks_come_back_as_themselves():
    def cast(x, *, to, tile):
        pause(2 * (to is torch.float64))
        return x.to(to)

    space = {"to": [torch.float64, torch.float32], "tile": [(2, 4)]}
    kg.autotune(space)(cast)(torch.ones(2))
    assert kg.autotune(space, on_miss="error")(cast).config_for(torch.ones(2)) == {"to": torch.float32, "tile": (2, 4)}


SOURCE = """
import kgauge as kg
FACTOR = 2
KERNEL = kg.Kernel("// one", "unused")
class Scaler:
    def scale(self, x): return x * FACTOR
def helper(x, offset=0):
    return Scaler().scale(x) + offset if KERNEL else None
@kg.autotune({"n": [1]}, **OPTIONS)
def f(x, n):
    return helper(x) + 1
"""
EDITS = [
    ("+ 1", "- 1"),
    ("+ offset", "- offset"),
    ("= 2", "= 3"),
    ("x * F", "x / F"),
    ("// one", "// two"),
    ("=0", "=1"),
]


def load(source, **options):
    scope = {"OPTIONS": options, "__name__": "edited"}
    exec(compile(source, "edited.py", "exec"), scope)
    return scope["f"]


@pytest.mark.parametrize("edit", EDITS, ids=str)
def test_an_edit_to_the_kernel_or_what_it_calls_voids_the_entry(edit):
    assert tunes(load(SOURCE), np.ones(2))
    assert not tunes(load("# A comment, which moves every line.\n" + SOURCE), np.ones(2))
    assert tunes(load(SOURCE.replace(*edit)), np.ones(2))


def test_another_compiler_voids_the_entry_unless_there_is_a_name_and_a_version(monkeypatch):
    assert tunes(load(SOURCE), np.ones(2))
    assert tunes(load(SOURCE, name="f", version=1), np.ones(2))
    monkeypatch.setattr(SimPlatform, "compiler_version", lambda self: "a newer one")
    assert tunes(load(SOURCE), np.ones(2))
    assert not tunes(load(SOURCE.replace(*EDITS[0]), name="f", version=1), np.ones(2))
    assert tunes(load(SOURCE, name="f", version=2), np.ones(2))


def test_a_key_names_what_matters():
    @kg.autotune({"n": [1]}, key=["size"])
    def f(x, size, seed, n): ...

    @kg.autotune({"n": [1]}, key=lambda x, scale: {"large": len(x) > 4})
    def g(x, scale, n): ...

    assert [tunes(f, np.ones(a), b, seed=c) for a, b, c in [(2, 1, 1), (3, 1, 2), (3, 2, 2)]] == [True, False, True]
    assert not tunes(f, np.ones(2), seed=9, size=1)
    assert [tunes(g, np.ones(size), 0.5) for size in (2, 3, 5)] == [True, False, True]
    with pytest.raises(kg.InputError, match="no argument 'M'"):
        make(key=["M"])


def test_without_a_key_floats_do_not_count_and_nested_arrays_do():
    f = kg.autotune({"n": [1]})(lambda arrays, scale, causal, n: None)
    calls = [
        ([np.ones(2)], 0.5, True),
        ([np.ones(2)], 0.7, True),
        ([np.ones(3)], 0.5, True),
        ([np.ones(2)], 0.5, False),
    ]
    assert [tunes(f, *call) for call in calls] == [True, False, True, True]


def test_methods_and_sparse_tensors_pass_through():
    class Layer:
        @kg.autotune({"n": [1, 2]})
        def forward(self, x, n):
            return x.to_dense() * 2

    for x in (torch.eye(2), torch.eye(2).to_sparse_csr(), torch.eye(2)):
        assert Layer().forward(x).tolist() == [[2, 0], [0, 2]]


def test_a_miss_runs_the_fallback_and_logs_once_until_it_is_tuned(caplog):
    double = make(on_miss="default")
    with caplog.at_level(logging.WARNING, "kgauge"):
        assert not any(tunes(double, np.ones(4)) for _ in range(3))
    assert (double.best_config, caplog.text.count("is not tuned")) == ({"ms": 2}, 1)
    with kg.tuning():
        with concurrent.futures.ThreadPoolExecutor() as others:
            assert not others.submit(tunes, double, np.ones(4)).result()
        assert tunes(double, np.ones(4))
    assert double.config_for(np.ones(4)) == {"ms": 0}


def test_a_miss_can_be_an_error():
    with pytest.raises(kg.TuningMissError, match=r"x.shape\[0\]=4.*kg.tuning"):
        make(on_miss="error")(np.ones(4))


def test_the_nearest_tuned_shape_stands_in():
    def f(x, *, suits):
        pause(2 * (suits != len(x)))

    def decorated():
        return kg.autotune({"suits": [0, 4, 1000]}, on_miss="nearest", check=False)(f)

    with kg.tuning():
        for size in (4, 1000):
            decorated()(np.ones(size))
    assert [decorated().config_for(np.ones(size))["suits"] for size in (9, 200)] == [4, 1000]
    assert decorated().config_for(np.ones(9, np.float32)) == {"suits": 0}


@pytest.mark.parametrize(("buckets", "expected"), [("pow2", [1, 2, 4, 8]), ([4, 64], [4, 64])])
def test_one_warm_up_call_tunes_all_buckets(backend, buckets, expected):
    @kg.autotune({"n": [1]}, key=["rows"], buckets={("rows", "x.shape[1]", "out.shape[0]"): buckets}, on_miss="error")
    def transpose(x, out, rows, n):
        assert x.shape[1] == len(out) == rows
        out[:] = x.T

    def call(rows):
        x, out = np.arange(3.0 * rows).reshape(3, rows), backend.put(np.zeros((rows, 3)))
        transpose(backend.put(x), out, rows=rows)
        np.testing.assert_array_equal(backend.get(out), x.T)

    with kg.tuning(all_buckets=True):
        call(7)
    assert stored_keys() == [(size,) for size in expected]
    for rows in range(1, expected[-1] + 1):
        call(rows)


def test_a_warm_up_never_sends_a_kernel_past_its_arrays():
    f = kg.autotune({"n": [1]}, key=["size"], buckets=[4, 64])(lambda x, size, n: None)
    with pytest.raises(kg.InputError, match="Warm up with the largest size"), kg.tuning(all_buckets=True):
        f(np.ones(3), 3)
    with pytest.raises(kg.InputError, match="which sizes change together"), kg.tuning(all_buckets=True):
        make(buckets="pow2")(np.ones(3))


def test_a_buckets_winner_is_not_used_where_the_constraint_forbids_it():
    @kg.autotune({"tile": [1, 4, 3]}, buckets="pow2", constraint=lambda c, x: len(x) % c["tile"] == 0, check=False)
    def f(x, tile):
        assert len(x) % tile == 0
        pause(2 * (tile == 1))

    assert [f.config_for(np.ones(size))["tile"] for size in (16, 13, 12)] == [4, 1, 4]
    assert stored_keys() == [(16,)]


def matmul_runners(**options):
    def tiled(a, b, *, tactic):
        assert len(a) % tactic == 0
        pause(2 * (tactic != 4))
        return np.concatenate([a[at : at + tactic] @ b for at in range(0, len(a), tactic)])

    def library(a, b):
        pause(4)
        return a @ b

    valid = kg.Runner("tiled", tiled, tactics=lambda a, b: [t for t in (4, 2) if len(a) % t == 0], fallback=2)
    return kg.autotune_runners([valid, kg.Runner("library", library)], **options)


def test_the_best_pair_of_runner_and_tactic_wins():
    b, served = np.ones((3, 3)), matmul_runners(on_miss="default")
    assert served.config_for(np.ones((8, 3)), b) == {"runner": "tiled", "tactic": 2}
    assert matmul_runners().config_for(np.ones((8, 3)), b) == {"runner": "tiled", "tactic": 4}
    assert matmul_runners(on_miss="error").config_for(np.ones((8, 3)), b) == {"runner": "tiled", "tactic": 4}
    assert served.config_for(np.ones((7, 3)), b) == {"runner": "library"}


def test_each_tactic_can_be_forced_in_turn():
    matmul, a, ran = matmul_runners(), np.ones((4, 3)), []
    chosen = matmul.config_for(a, a.T)
    for config in matmul.each_config(a, a.T):
        np.testing.assert_array_equal(matmul(a, a.T), a @ a.T)
        assert matmul.best_config == config
        ran.append(config.get("tactic"))
    assert ran == [2, 4, None]
    assert matmul.config_for(a, a.T) == chosen


def test_a_first_call_during_capture_is_not_tuned_and_not_remembered(monkeypatch):
    double = make()
    with monkeypatch.context() as patch:
        patch.setattr(SimPlatform, "is_capturing", lambda self, stream: True)
        assert not tunes(double, np.ones(4))
    assert tunes(double, np.ones(4))


@pytest.mark.gpu
def test_a_capture_survives_a_first_call_and_replays_a_tuned_one():
    double = kg.autotune({"n": [3, 1]})(lambda x, n: [x * 2 for _ in range(n)].pop())
    x = torch.ones(64, device="cuda")
    for expected in ({"n": 3}, {"n": 1}):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = double(x)
        assert double.best_config == expected
        x += 1
        graph.replay()
        assert torch.equal(out, x * 2)
        double(x)


@pytest.mark.gpu
def test_tuning_follows_the_callers_stream():
    increment = kg.autotune({"n": [1, 2]})(lambda x, n: [x.add_(1 / n) for _ in range(n)].pop())
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(1 << 20, device="cuda")
        torch.cuda._sleep(20_000_000)
        x += 5
        increment(x)
        assert (x == 6).all()


def test_many_threads_tune_each_key_once_and_get_right_results(device, caplog):
    double, start = kg.autotune({"n": [1, 2]})(lambda x, n: x * 2), threading.Barrier(8)

    def work(thread):
        start.wait()
        inputs = (torch.full((1 + step % 3,), float(thread), device=device) for step in range(200))
        return all(torch.equal(double(x), x + x) for x in inputs)

    with caplog.at_level(logging.INFO, "kgauge"), concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))
    assert caplog.text.count("Tuned ") == 3


def test_a_tuned_call_is_a_custom_operator_under_fullgraph_compile(device):
    double = make({"ms": [0, 1]})

    @torch.library.custom_op(f"kgauge_tests::double_{device}", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return double(x)

    operator.register_fake(lambda x: torch.empty_like(x))
    compiled, x = (
        torch.compile(lambda x: operator(x + 1), fullgraph=True, backend="aot_eager"),
        torch.ones(4, device=device),
    )
    assert compiled(x).tolist() == [4] * 4
    assert double.last_result is not None


def test_under_plain_compile_a_tuned_call_is_a_graph_break():
    double, graphs = make(), []
    compiled = torch.compile(lambda x: double(x + 1) + 1, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert compiled(torch.ones(2)).tolist() == [5, 5]
    assert (double.best_config, len(graphs)) == ({"ms": 0}, 2)


def test_a_thread_that_benchmarks_a_first_call_and_one_that_tunes_do_not_deadlock():
    first, second, benchmarking = make(name="first"), make(name="second"), threading.Event()

    def timed():
        if not benchmarking.is_set():
            benchmarking.set()
            time.sleep(0.2)  # real time, for the other thread to start tuning
        first(np.ones(2))

    threads = [
        threading.Thread(target=work, daemon=True)
        for work in (lambda: kg.bench(timed), lambda: benchmarking.wait() and second(np.ones(2)))
    ]
    for step in (threading.Thread.start, lambda thread: thread.join(120)):
        list(map(step, threads))
    assert not any(thread.is_alive() for thread in threads)
    assert first.best_config == second.best_config == {"ms": 0}


def test_a_tuned_function_can_call_another():
    inner = make()
    outer = kg.autotune({"n": [1, 2]})(lambda x, n: inner(x) + 1)
    assert outer(np.ones(2)).tolist() == [3, 3]
    assert inner.best_config == {"ms": 0}


def test_generated_kernels_choose_through_the_store():
    def choose(source, **options):
        configs = [{"ms": 2}, {"ms": 0}]
        return choose_config(make().__wrapped__, configs, (np.ones(2),), name="fused", source=source, **options)

    assert choose("a", on_miss="default", key={"n": 2}) == ({"ms": 2}, False)
    assert choose("a", key={"n": 2}) == choose("a", on_miss="error", key={"n": 2}) == ({"ms": 0}, True)
    assert not choose("b", on_miss="default", key={"n": 2}).settled
