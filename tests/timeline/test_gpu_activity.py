"""Traces of real programs on the GPU."""

import json
import threading

import numpy as np
import pytest

import kgauge as kg

from processes import run_python

pytestmark = pytest.mark.gpu
SPIN = kg.Kernel(
    """#include <kgauge/ptx.cuh>
    template <class T> __global__ void wait(T ns) {
      for (const auto start = kg::global_time_ns(); kg::global_time_ns() - start < ns;) {}
    }""",
    "wait<int>",
)


def rows(t, **wanted):
    found = t.activity()
    every = [dict(zip(found, values, strict=True)) for values in zip(*found.values(), strict=True)]
    return [row for row in every if all(row[name] == value for name, value in wanted.items())]


def test_kernels_copies_and_memsets_with_their_calls_and_nothing_of_kgauges_own():
    import torch

    from kgauge.runtime.selection import default_platform

    host, x = torch.ones(1000), torch.zeros(1000, device="cuda")
    with kg.trace() as t, kg.zone("step"):
        x.copy_(host)
        default_platform().fill(x.data_ptr(), 0, 400, 0)
        SPIN.launch((3, 2), 64, 100_000)
        kg.scope_buffer(1, 32)
        torch.cuda.synchronize()
    (kernel,), (copy,), (memset,) = (rows(t, kind=kind) for kind in ("kernel", "copy", "memset"))
    assert (kernel["name"], kernel["grid_x"], kernel["grid_y"], kernel["block_x"]) == ("void wait<int>(int)", 3, 2, 64)
    assert (copy["name"], copy["nbytes"], memset["nbytes"]) == ("Memcpy HtoD", 4000, 400)
    (call,), (wait,) = rows(t, kind="call", correlation=kernel["correlation"]), rows(t, name="cudaDeviceSynchronize")
    assert call["start_ns"] <= kernel["start_ns"] < kernel["end_ns"] <= wait["end_ns"]
    assert call["thread"] == threading.get_native_id()
    assert 100 <= t.summary()["wait<int>"].total_us <= t.summary()["step"].total_us


def test_a_graphs_kernels_appear_linked_to_its_launch(tmp_path):
    import torch

    x, graph = torch.zeros(8, device="cuda").add_(1).sin_(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1).sin_()
    with kg.trace(output=tmp_path / "run.json") as t:
        graph.replay()
    (launch,) = rows(t, name="cudaGraphLaunch")
    assert [row["graph"] > 0 for row in rows(t, kind="kernel", correlation=launch["correlation"])] == [True, True]
    events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    assert sum(event.get("cat") == "graph" for event in events) == 1


def test_torch_profiler_before_after_and_around():
    import torch

    def profile():
        return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])

    for _ in range(2):
        with profile() as theirs:
            for _ in range(5):
                SPIN.launch(1, 1, 100_000)
            torch.cuda.synchronize()
            with pytest.raises(kg.CuptiError, match=r"torch\.profiler"), kg.trace():
                pass
        assert min(e.device_time for e in theirs.events() if "wait" in e.name) == pytest.approx(101, abs=3)
        with kg.trace() as t:
            for _ in range(5):
                SPIN.launch(1, 1, 100_000)
        assert (t.summary()["wait<int>"].min_us, t.notes) == (pytest.approx(101, abs=3), ())
        assert len(rows(t, name="cuLaunchKernelEx")) == 5


TAKEN_OVER = """
import torch, kgauge as kg
x = torch.ones(8, device="cuda")
try:
    with kg.trace() as t, kg.zone("kept"), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
        x.add_(1).cpu()
except kg.CuptiError as error:
    print(str(error)[:16], list(t.summary()))
with kg.trace() as t:
    x.add_(1)
print(t.activity()["kind"].tolist())
"""


def test_a_torch_profiler_that_starts_inside_a_trace_is_an_error_and_the_next_trace_works():
    done = run_python("-c", TAKEN_OVER, timeout=60)
    assert done.stdout.splitlines() == ["Another profiler ['kept']", "['call', 'kernel']"], done.stderr


def test_without_cupti_zones_and_scopes_remain(monkeypatch):
    from kgauge.cupti import activity

    def missing():
        raise kg.SetupError("Recording GPU activity needs a C compiler.")

    monkeypatch.setattr(activity, "callbacks", missing)
    scoped = kg.Kernel('#include <kgauge/scope.cuh>\n__global__ void k() { KG_TRACE_KERNEL(); KG_SCOPE("s"); }', "k")
    with kg.trace() as t, kg.zone("z"):
        scoped.launch(2, 32)
    assert ({name: entry.count for name, entry in t.summary().items()}) == {"z": 1, "s": 2}
    assert "C compiler" in t.notes[0]


def test_cupy_on_a_stream_of_its_own():
    cupy = pytest.importorskip("cupy")
    source = """extern "C" __global__ void pause(long long ns) {
        long long start, now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
        do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < ns); }"""
    pause = cupy.RawKernel(source, "pause")
    with kg.trace() as t, cupy.cuda.Stream(non_blocking=True):
        for _ in range(5):
            pause((1,), (1,), (np.int64(500_000),))
    assert (t.summary()["pause"].count, t.summary()["pause"].min_us) == (5, pytest.approx(501, abs=3))


def test_jax_work_that_nobody_waits_for_is_all_there():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU")
    step = jax.jit(lambda x: jax.numpy.sin(x) + 1)
    x = step(jax.numpy.zeros(1 << 26)).block_until_ready()
    with kg.trace() as t:
        for _ in range(20):
            x = step(x)
    (entry,) = (entry for entry in t.summary().values() if entry.kind == "kernel")
    assert (entry.count, t.lost_records) == (20, 0)
    assert 2 * x.nbytes / (entry.min_us * 1e-6) < 20e12  # no card moves its bytes faster


@pytest.mark.parametrize("ranges", ["kernel", "zone"])
def test_live_counters_become_plots(tmp_path, ranges):
    import torch

    x = torch.zeros(1 << 22, device="cuda").add_(0)
    with kg.trace(metrics="live", ranges=ranges, output=tmp_path / "run.json") as t:
        for switch in (t.enable_metrics, t.disable_metrics, t.disable_metrics, t.enable_metrics):
            switch()
            with kg.zone("step"):
                x.add_(1)
    assert (x[0].item(), t.summary()["step"].count) == (4, 4)
    assert [found.kind for found in t.counters()] == [ranges] * 2
    plotted = [event for event in json.loads((tmp_path / "run.json").read_text())["traceEvents"] if event["ph"] == "C"]
    assert max(value for event in plotted for value in event["args"].values()) > 0
