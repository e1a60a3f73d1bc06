"""Scopes in CUDA C++, on sim and on the GPU."""

import threading
from collections import Counter

import numpy as np
import pytest

import kgauge as kg

HEADERS = "#include <kgauge/ptx.cuh>\n#include <kgauge/scope.cuh>\n"
PHASES = kg.Kernel(
    HEADERS
    + """
    template <class T> __device__ void bump(T* x) {
      KG_SCOPE("a name of more than one word");
      x[blockIdx.x * blockDim.x + threadIdx.x] += 1;
    }
    __global__ void __launch_bounds__(256) phases(long long* x, int rounds) {
      KG_TRACE_KERNEL();
      if (threadIdx.x < 32) KG_WARP_ROLE("first"); else KG_WARP_ROLE("rest");
      KG_SCOPE("all");
      for (int i = 0; i < rounds; ++i) {
        KG_SCOPE_BEGIN("round");
        bump(x);
        KG_SCOPE_END("round");
      }
      KG_MARK("done");
    }""",
    "phases",
)
SPIN = kg.Kernel(
    HEADERS
    + """
    __global__ void spin(long long* measured, long long ns) {
      KG_TRACE_KERNEL();
      KG_SCOPE("spinning");
      const long long start = kg::global_time_ns();
      long long elapsed;
      while ((elapsed = kg::global_time_ns() - start) < ns) {}
      measured[blockIdx.x] = elapsed;
    }""",
    "spin",
)


def kernel(body, parameters="long long* x"):
    return kg.Kernel(f"{HEADERS}__global__ void k({parameters}) {{ {body} }}", "k")


def test_nested_scopes_loops_marks_and_roles(zeros):
    x = zeros(3 * 96)
    with kg.trace() as t:
        PHASES.launch(3, 96, x, 5)
    s = t.scopes()
    assert x.tolist() == [5] * len(x)
    assert t.notes == ()
    expected = {("all", 0): 9, ("round", 1): 45, ("a name of more than one word", 2): 45, ("done", 1): 9}
    assert Counter(zip(s["name"], s["depth"].tolist(), strict=True)) == expected
    assert set(zip(s["warp"].tolist(), s["role"], strict=True)) == {(0, "first"), (1, "rest"), (2, "rest")}
    assert set(s["block"].tolist()) == {0, 1, 2}
    assert (s["instant"] == (s["name"] == "done")).all()
    assert (s["duration_ns"][s["name"] == "round"] >= s["duration_ns"][s["depth"] == 2]).all()
    shares = t.summary().kernels["phases"].shares
    assert 0 < shares["rest"]["round"] < shares["rest"]["all"] <= 1


@pytest.mark.parametrize("clock", ["cycle", "realtime"])
def test_a_scope_reads_what_the_kernel_measured_and_lies_in_its_slice(zeros, device, clock):
    measured = zeros(1)
    with kg.trace(clock=clock) as t:
        SPIN.launch(1, 1, measured, 2_000_000)
    s, found = t.scopes(), t.activity()
    (duration_ns,) = s["duration_ns"].tolist()
    # On sim the host may be descheduled between any two clock reads, which stretches a scope or skews the cycle rate.
    assert duration_ns >= (0.1 if (device, clock) == ("cpu", "cycle") else 0.99) * int(measured[0])
    if device == "cuda":
        assert duration_ns <= 1.01 * int(measured[0])
    (row,) = np.flatnonzero(found["kind"] == "kernel")
    assert found["start_ns"][row] - 2000 <= s["start_ns"][0] < s["end_ns"][0] <= found["end_ns"][row] + 2000
    assert t.summary()["spin"].platform == ("cuda" if device == "cuda" else "sim")


def test_overflow_counts_what_was_lost_and_shows_only_whole_scopes(zeros):
    with kg.trace(records_per_warp=20) as t:
        PHASES.launch(1, 32, zeros(32), 10)
    # The names take 1 + 1 + 1 + 5 slots. The other 12 hold the start of "all", two rounds, and three quarters of one.
    assert Counter(t.scopes()["name"]) == {"round": 2, "a name of more than one word": 3}
    assert t.lost_records == 44 - 12
    (note,) = t.notes
    with kg.trace(records_per_warp=int(note.rpartition("=")[2].rstrip("."))) as t:
        PHASES.launch(1, 32, zeros(32), 10)
    assert t.lost_records == 0


def test_blocks_and_warps_can_be_sampled(zeros):
    with kg.trace(block_stride=3, warps=[1, 3, 30]) as t:
        PHASES.launch(8, 128, zeros(1024), 1)
    s = t.scopes()
    assert set(zip(s["block"].tolist(), s["warp"].tolist(), strict=True)) == {(b, w) for b in (0, 3, 6) for w in (1, 3)}
    assert "one block in 3" in t.notes[0]
    assert t.summary().kernels["phases"].sm_imbalance is None


def test_threads_that_return_early_and_lanes_that_leave_a_loop(zeros):
    early = kernel("""KG_TRACE_KERNEL(); KG_SCOPE("whole");
        const int thread = threadIdx.y * blockDim.x + threadIdx.x;
        if (thread >= 40) return;
        for (int i = thread % 32; i < 3; ++i) { KG_SCOPE("loop"); x[thread] += 1; }
        __syncthreads();""")
    with kg.trace() as t:
        early.launch((2, 2, 2), (10, 10), zeros(100))
    assert Counter(t.scopes()["name"]) == {"whole": 8 * 4, "loop": 8 * 2 * 3}
    assert set(t.scopes()["block"].tolist()) == set(range(8))


def test_a_kernel_that_fills_shared_memory_still_records(zeros):
    full = kernel('extern __shared__ char bytes[]; KG_TRACE_KERNEL(); KG_SCOPE("s"); *bytes = 7; *x = *bytes;')
    x = zeros(1)
    from kgauge.runtime.selection import default_platform

    with kg.trace() as t:
        full.launch(1, 1, x, shared_bytes=default_platform().info.shared_bytes_per_block)
    assert (t.summary()["s"].count, int(x[0])) == (1, 7)


def test_launches_from_several_threads_keep_their_own_records(zeros, device):
    def work(rounds, x):
        stream = None
        if device == "cuda":
            import torch

            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.default_stream())
        for _ in range(10):
            PHASES.launch(4, 64, x, rounds, stream=stream)

    threads = [threading.Thread(target=work, args=(rounds, zeros(256))) for rounds in (20, 30, 40)]
    with kg.trace() as t:
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    s = t.scopes()
    assert Counter(np.bincount(s["launch"][s["name"] == "round"]).tolist()) == {160: 10, 240: 10, 320: 10}


def test_a_buffer_passed_as_an_argument(zeros):
    own = kernel('KG_TRACE_KERNEL(buffer); KG_SCOPE("s"); x[blockIdx.x] += 1;', "long long* x, void* buffer")
    x = zeros(4)
    own.launch(4, 1, x, kg.scope_buffer(4, 1))
    with kg.trace() as t:
        own.launch(4, 1, x, None)
        buffer = kg.scope_buffer(3, 1, name="mine", like=x)
        own.launch(4, 1, x, buffer)
        own.launch(4, 1, x, buffer)
    assert x.tolist() == [4] * 4
    assert t.summary().kernels["mine"].scopes["s"].count == 3
    assert "last blocks are missing" in t.notes[0] and "1 launches were overwritten" in t.notes[1]


@pytest.mark.parametrize("schedule", ["vector", "strided", "bulk", "tma", "transpose"])
def test_a_fused_kernel_marks_its_phases(device, schedule):
    import torch

    a, b = torch.rand(2, 136, 136, device=device)
    b = b.T if schedule == "transpose" else b
    fused = kg.fuse(lambda a, b: a * 2 + b, schedule=schedule, scopes=True)
    with kg.trace() as t:
        result = fused(a, b)
        fused(a, b)
    torch.testing.assert_close(result, a * 2 + b)
    (inside,) = t.summary().kernels.values()
    assert (set(inside.scopes), inside.launches, t.notes) == ({"load", "compute", "store"}, 2, ())
    assert inside.scopes["compute"].count == inside.scopes["store"].count >= inside.scopes["load"].count


def test_full_buffers_leave_later_launches_unrecorded_and_say_so():
    x = np.zeros(32, np.int64)
    with kg.trace(records_per_warp=112, max_bytes=2048) as t:
        for _ in range(5):
            PHASES.launch(1, 32, x, 1)
    assert (x[0], t.summary()["all"].count, t.summary()["phases"].count) == (5, 2, 5)
    assert "3 launches ran without scopes" in t.notes[0]


def test_too_little_memory_is_an_error():
    with pytest.raises(kg.TraceError, match="Too little memory"), kg.trace(records_per_warp=1000, max_bytes=4096):
        PHASES.launch(1, 32, np.zeros(32, np.int64), 1)


def test_256_names_work_however_often_they_are_used_and_257_do_not():
    def with_names(count):
        return kernel("KG_TRACE_KERNEL();" + "".join(f'{{ KG_SCOPE("n{i % count}"); }}' for i in range(260)), "")

    with kg.trace() as t:
        with_names(256).launch(1, 1)
        with pytest.raises(kg.TraceError, match="More than 256 scope names"):
            with_names(257).launch(1, 1)
    assert t.scopes()["name"].tolist() == [f"n{i % 256}" for i in range(260)]


def test_a_kernel_from_a_header_and_names_of_any_text(tmp_path):
    body = 'KG_TRACE_KERNEL(); KG_SCOPE("é \\"q\\" [b]\\n"); *x = N;'
    (tmp_path / "k.cuh").write_text(
        f"{HEADERS}namespace ns {{ template <int N> __global__ void k(long long* x) {{ {body} }} }}"
    )
    x = np.zeros(1, np.int64)
    with kg.trace() as t:
        kg.Kernel('#include "k.cuh"\n__global__ void other() {}', "ns::k<3>", include_dirs=[tmp_path]).launch(1, 1, x)
    assert (x[0], t.scopes()["name"].tolist()) == (3, ['é "q" [b]\n'])


def test_scopes_that_overlap_or_never_end():
    odd = kernel("""KG_TRACE_KERNEL(); KG_SCOPE_BEGIN("a"); KG_SCOPE_BEGIN("b"); KG_SCOPE_END("a"); KG_SCOPE_END("b");
        KG_SCOPE_END("b"); KG_SCOPE_BEGIN("open");""")
    with kg.trace() as t:
        odd.launch(1, 1, np.zeros(1, np.int64))
    s = t.scopes()
    assert s["name"].tolist() == ["a", "b"]
    assert s["start_ns"][0] < s["start_ns"][1] < s["end_ns"][0] < s["end_ns"][1]
    assert "2 records had no matching begin or end" in t.notes[0]


@pytest.mark.gpu
def test_captured_graphs_keep_their_own_records_and_outlive_the_trace():
    import torch

    arrays, graphs = torch.zeros(2, 256, dtype=torch.int64, device="cuda"), []
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    with kg.trace() as t:
        for x, rounds in zip(arrays, (30, 50), strict=True):
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[-1]):
                PHASES.launch(4, 64, x, rounds)
        for graph, stream in 2 * list(zip(graphs, streams, strict=True)):
            with torch.cuda.stream(stream):
                graph.replay()
    s = t.scopes()
    assert np.bincount(s["launch"][s["name"] == "round"]).tolist() == [240, 400]
    assert "2 launches were overwritten" in t.notes[0]
    del t
    graphs[0].replay()
    assert arrays[:, 0].tolist() == [90, 100]


@pytest.mark.gpu
def test_recording_does_not_wait_for_the_launch():
    import torch

    measured = torch.zeros(1, dtype=torch.int64, device="cuda")
    with kg.trace():
        SPIN.launch(1, 1, measured, 1000)
        SPIN.launch(1, 1, measured, 200_000_000)
        kg.scope_buffer(1, 32)
        SPIN.launch(1, 1, measured, 1000)
        assert not torch.cuda.current_stream().query()
