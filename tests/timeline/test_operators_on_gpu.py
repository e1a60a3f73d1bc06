"""Operators, lines, idle time and sampled counters of real programs on the GPU."""

import inspect

import numpy as np
import pytest

import kgauge as kg

from processes import run_python

pytestmark = pytest.mark.gpu


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def work(t):
    found = t.activity()
    rows = [dict(zip(found, values, strict=True)) for values in zip(*found.values(), strict=True)]
    return [row for row in rows if row["kind"] != "call"]


@pytest.mark.parametrize("ops", [True, False])
def test_the_backward_thread_has_its_callers_zone_and_the_forward_lines(ops):
    import torch

    model, x = torch.nn.Sequential(torch.nn.Linear(256, 128)).cuda(), torch.randn(64, 256, device="cuda")
    model(x).tanh().sum().backward()
    with kg.trace(ops=ops) as t:
        line = next_line()
        hidden = model(x)
        loss = hidden.tanh().sum()
        with kg.zone("backward"):
            loss.backward()
    backward = [row for row in work(t) if row["zone"] == "backward"]
    assert len(backward) >= 4
    assert t.summary()["backward"].gpu_us == pytest.approx(sum(r["end_ns"] - r["start_ns"] for r in backward) / 1e3)
    if ops:
        origins = {(row["op"], row["line"], row["module"]) for row in backward}
        assert {("aten::mm", line, "Sequential.0"), ("aten::tanh_backward", line + 1, "")} <= origins


def test_launches_outside_torch_have_lines():
    import cupy
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def double(x):
        tl.store(x, 2 * tl.load(x))

    x, y, graph = torch.ones(3, 5, device="cuda"), cupy.ones(4), torch.cuda.CUDAGraph()
    kernel = kg.Kernel("__global__ void own() {}", "own")
    double[(1,)](x), cupy.negative(y), kernel.launch(1, 1)
    with torch.cuda.graph(graph):
        x.neg_()
    with kg.trace(ops=True) as t:
        line = next_line()
        double[(1,)](x)
        cupy.negative(y)
        kernel.launch(1, 1)
        graph.replay()
    found = work(t)
    assert [(row["file"], row["line"]) for row in found] == [(__file__, line + n) for n in range(4)]
    assert (found[0]["op"], found[0]["shapes"]) == ("triton::double", "float32[3, 5]")
    assert "(a CUDA graph)" in t.by("op")


def test_compiled_kernels_have_names_shapes_and_lines_and_compiling_is_a_gap():
    import torch

    def swish(x):
        return (x * x.sigmoid()).sum()

    compiled, x = torch.compile(swish), torch.randn(64, 32, device="cuda", requires_grad=True)
    with kg.trace(ops=True) as t:
        line = next_line()
        compiled(x).backward()
        with kg.zone("warm"):
            compiled(x).backward()
    kernels = [row for row in work(t) if row["zone"] == "warm" and row["name"].startswith("triton_")]
    assert len(kernels) >= 2
    for row in kernels:
        assert (row["op"], row["file"], "[64, 32]" in row["shapes"]) == (row["name"], __file__, True)
        assert row["line"] - swish.__code__.co_firstlineno in (0, 1)
    assert (t.gaps()[0].cause, t.gaps()[0].line) == ("compilation", line)


def test_waits_and_pageable_copies_are_gaps_at_their_lines():
    import torch

    x, host = torch.randn(4096, 4096, device="cuda"), torch.ones(1 << 22)
    (x @ x).sum().item(), host.cuda()
    with kg.trace(ops=True) as t:
        line = next_line()
        (x @ x).sum().item()
        host.cuda()
        x @ x
        torch.cuda.synchronize()
        x @ x
    found = {(gap.cause, gap.line) for gap in t.gaps()}
    assert {("wait", line), ("pageable copy", line + 1), ("wait", line + 3)} <= found
    assert sum(gap.total_us for gap in t.gaps()) + t.summary().busy_us == pytest.approx(t.summary().wall_us)


def test_samples_line_up_with_the_kernels_of_a_graph():
    import torch

    x, h, graph = (
        torch.randn(1 << 27, device="cuda"),
        torch.randn(4096, 4096, device="cuda").half(),
        torch.cuda.CUDAGraph(),
    )
    x.neg_(), h @ h
    with torch.cuda.graph(graph):
        x.neg_(), h @ h
    with kg.trace(metrics="sampled", interval_us=20) as t:
        for _ in range(5):
            graph.replay()
    kernels, samples = t.by("kernel"), t.samples()
    copy = next(row for name, row in kernels.items() if "neg" in name)
    matmul = max((row for row in kernels.values() if row is not copy), key=lambda row: row.total_us)
    assert (copy.dram > 0.7, copy.tensor < 0.01, matmul.tensor > 0.5) == (True, True, True), kernels
    assert samples["dram__bytes_write.sum"].sum() == pytest.approx(5 * (x.nbytes + h.nbytes), rel=0.05)
    assert np.median(samples["end_ns"] - samples["start_ns"]) == pytest.approx(20_000, rel=0.05)
    assert "kgauge: start the counters" not in str(t.summary()) and t.summary().wall_us < 200_000


AGAIN = """
import torch, kgauge as kg
x, graph = torch.zeros(1 << 20, device="cuda").add_(0), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    x.add_(1)
for _ in range(3):
    with kg.trace(ops=True) as t:
        graph.replay()
        x.add_(1)
    graph.replay()
    print(sum(row.count for row in t.by("kernel").values()), kg.bench(x.abs, timer="cupti").median_us > 0)
with torch.profiler.profile() as profile:
    x.abs().cpu()
print(x[0].item(), any(event.device_type.name == "CUDA" for event in profile.events()))
"""


def test_counters_work_after_cupti_is_detached():
    code = "import torch, kgauge as kg\nx = torch.ones(9, device='cuda')\nwith kg.trace(): x.neg_()\n"
    done = run_python("-c", code + "print(len(kg.count(x.neg_)))", timeout=100)
    assert done.stdout == "1\n", done.stderr


def test_graphs_timers_and_torch_profiler_work_after_cupti_is_detached():
    done = run_python("-c", AGAIN, timeout=100)
    assert done.stdout.splitlines() == ["2 True"] * 3 + ["9.0 True"], done.stderr
