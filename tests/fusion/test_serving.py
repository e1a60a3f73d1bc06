"""Fused calls inside graphs, on streams, from threads, after errors and across fork."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kgauge as kg
from kgauge.fusion.launch import specializer

from processes import run_python


def affine(x, k):
    return x * k + 1


@pytest.mark.parametrize("schedule", ["auto", "tma"])
def test_threads_with_changing_shapes_and_streams(device, schedule):
    fused = kg.fuse(affine, schedule=schedule)

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            for step in range(60):
                x = torch.full((64 * (1 + (seed + step) % 7),), float(step), device=device)
                assert torch.equal(fused(x, float(seed)), x * seed + 1)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_the_cache_is_bounded_and_keeps_no_array_alive(monkeypatch):
    monkeypatch.setattr(specializer, "MAX_SIGNATURES", 4)
    fused = kg.fuse(affine)
    for size in range(2, 20):
        x, out = np.ones(size), np.ones(size)
        fused(x, 2.0, out=out)
    watched = [weakref.ref(x), weakref.ref(out)]
    del x, out
    gc.collect()
    assert (len(fused._runners), [reference() for reference in watched]) == (4, [None, None])


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", ["vector", "tma", "bulk"])
def test_a_first_call_inside_a_graph_capture(schedule):
    fused, x, graph = (
        kg.fuse(lambda x: x * 7 - 3, schedule=schedule),
        torch.zeros(4096, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        y = fused(fused(x))
    x.fill_(1)
    graph.replay()
    assert y.unique().tolist() == [25]


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", ["vector", "tma", "bulk"])
def test_dependent_launches_each_see_the_one_before(schedule):
    step, x = kg.fuse(lambda x: x + 1, schedule=schedule), torch.zeros(1 << 20, device="cuda")
    assert step.plan(x).pdl
    torch.cuda._sleep(20_000_000)  # so that the launches queue up, and really overlap
    for _ in range(300):
        x = step(x)
    assert x.unique().tolist() == [300]


@pytest.mark.gpu
def test_cupy_runs_on_its_current_stream():
    import cupy

    fused = kg.fuse(affine)
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.arange(8.0)
        fused(x, 2.0)
        cupy.cuda.get_current_stream().begin_capture()
        y = fused(x, 3.0)
        cupy.cuda.get_current_stream().end_capture().launch()
        assert (type(y), y.tolist()) == (cupy.ndarray, [3 * k + 1 for k in range(8)])


@pytest.mark.gpu
def test_a_kernel_waits_for_the_stream_of_a_jax_or_interface_array():
    import jax

    add = kg.Kernel("__global__ void add(float* y, const float* x) { y[threadIdx.x] += x[threadIdx.x]; }", "add")
    y, producer = torch.zeros(32, device="cuda"), torch.cuda.Stream()
    add.compile(y)
    with torch.cuda.stream(producer):
        late = torch.zeros(32, device="cuda")
        torch.cuda._sleep(50_000_000)
        late.fill_(5)

    class Interface:
        __cuda_array_interface__ = late.__cuda_array_interface__ | {"version": 3, "stream": producer.cuda_stream}

    add.launch(1, 32, y, Interface())
    add.launch(1, 32, y, jax.numpy.full(32, 2.0) * 3)
    assert y.unique().tolist() == [11]


@pytest.mark.gpu
def test_the_call_after_running_out_of_memory_works():
    fused, x = kg.fuse(affine), torch.ones(1, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        fused(x.expand(1 << 38), 2.0)
    assert fused(x, 2.0).item() == 3


FORK = """
import os, signal, cupy, kgauge as kg
fused, x = kg.fuse(lambda x: x + 1), cupy.asarray([1.0])
fused(x)
if not os.fork():
    signal.alarm(20)
    try:
        fused(x)
    except kg.SetupError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.gpu
def test_a_forked_child_gets_a_clear_error():
    done = run_python("-c", FORK)
    assert '"spawn"' in done.stdout, done.stderr


def test_a_forked_child_can_use_sim():
    done = run_python(
        "-c", FORK.replace("cupy", "numpy").replace("        fused(x)\n", "        print(fused(x), flush=True)\n")
    )
    assert done.stdout == "[2.]\n", done.stderr
